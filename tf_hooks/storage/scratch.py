"""Local folders for files on their way to or from a store. They lie in the system's temporary folder."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator

import fasteners

_PREFIX, _LOCK, _FILES = "tf_hooks-scratch-", "lock", "files"
# A lock keeps out only other processes.
_ours: set[str] = set()


@contextlib.contextmanager
def folder() -> Iterator[str]:
    """Yields an empty folder that only its owner can read, and removes it afterwards."""
    _clear_what_killed_jobs_left(tempfile.gettempdir())
    root = tempfile.mkdtemp(prefix=_PREFIX)
    with contextlib.ExitStack() as stack:
        _ours.add(root)
        stack.callback(_ours.discard, root)
        stack.callback(shutil.rmtree, root, ignore_errors=True)
        lock = fasteners.InterProcessLock(os.path.join(root, _LOCK))
        # That is the library's error for a file system without locks.
        with contextlib.suppress(threading.ThreadError):
            lock.acquire()
            stack.callback(lock.release)
        os.mkdir(os.path.join(root, _FILES))
        yield os.path.join(root, _FILES)


@functools.cache
def _clear_what_killed_jobs_left(parent: str) -> None:
    """The inner folder is made under the lock, so one that is there with the lock free has no owner."""
    for name in os.listdir(parent):
        root = os.path.join(parent, name)
        if name.startswith(_PREFIX) and root not in _ours and os.path.isdir(os.path.join(root, _FILES)):
            lock = fasteners.InterProcessLock(os.path.join(root, _LOCK))
            with contextlib.suppress(OSError, threading.ThreadError):
                if not os.path.islink(root) and lock.acquire(blocking=False):
                    shutil.rmtree(root, ignore_errors=True)
                    lock.release()
