"""Makes sure that a folder of checkpoints has one writer.

A disk has a lock, and the second job is refused. Elsewhere the job that started later wins: the other finds a
stranger's token in the folder before it completes its next checkpoint.
"""

from __future__ import annotations

import contextlib
import pathlib
import socket
import time
import uuid

from tf_hooks.common import log
from tf_hooks.storage import files, locks
from tf_hooks.storage.backend import StorageError

OWNER, _LOCK = ".tf_hooks-owner", ".tf_hooks-lock"
_OWNER_BYTES = 1000
# One each second. NFS has leases of 90 seconds.
_LOCK_TRIES = 120


class FolderDeletedError(OSError):
    """The folder has lost its token, and so probably all its files."""


def _this_boot() -> str:
    """Containers on one machine share its locks, and a machine that has started again has none of its old ones."""
    with contextlib.suppress(OSError):
        return pathlib.Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


class Ownership:
    def __init__(self, directory: str) -> None:
        self._directory, self._path = directory, files.join(directory, OWNER)
        self._token = f"{uuid.uuid4().hex} {_this_boot()}".encode()
        self._lock = contextlib.ExitStack()

    def claim(self) -> None:
        files.make_folder(self._directory)
        if files.abilities(self._directory).is_a_disk:
            self._take_the_lock()
        files.write_atomically(self._path, self._token)

    def _take_the_lock(self) -> None:
        """A network disk keeps the lock of a machine that has died until its lease is over."""
        for tries in range(_LOCK_TRIES, -1, -1):
            try:
                self._lock.enter_context(locks.locked(files.join(self._directory, _LOCK), wait=False))
                return
            except BlockingIOError:
                holder = (files.read_if_there(self._path, _OWNER_BYTES) or b"").partition(b" ")[2]
                if not tries or holder in (b"", _this_boot().encode()):
                    raise self._taken() from None
            if tries == _LOCK_TRIES:
                log.info(f"Another machine has the lock on {self._directory}. Waiting for up to {_LOCK_TRIES} s.")
            time.sleep(1)

    def _taken(self) -> RuntimeError:
        return RuntimeError(f"Another job is writing checkpoints to {self._directory}. Give each job its own folder.")

    def check(self) -> None:
        owner = files.read_if_there(self._path, _OWNER_BYTES)
        if owner is None:
            raise FolderDeletedError(f"{self._directory} has been deleted")
        if owner != self._token:
            raise self._taken()

    def was_deleted(self) -> bool:
        """A folder that cannot be looked at has not been deleted."""
        with contextlib.suppress(StorageError):
            return not files.exists(self._path)
        return False

    def release(self) -> None:
        self._lock.close()
