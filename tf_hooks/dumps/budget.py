"""The byte budget of a dump folder, shared by all threads and processes that write to it."""

from __future__ import annotations

import collections
import contextlib
import errno
import os
import pathlib
import re
import shutil
import struct
from collections.abc import Iterator
from typing import Any

from tf_hooks.common import checks
from tf_hooks.dumps import dump_format
from tf_hooks.storage import files, locks

LIMIT_VARIABLE = "TFDBG_DISK_BYTES_LIMIT"
DEFAULT_LIMIT = 100 * 2**30
MIN_OVERHEAD_CAP = 4 * 2**20
#: Room that dumps leave on a disk, since checkpoints need it more.
DISK_RESERVE = 256 * 2**20
_FILE_COST = 4096
_LEDGER = ".tf_hooks-ledger"
# Tensor bytes, overhead, and the number of the last file.
_TOTALS = struct.Struct("<qqq")
_DUMP_NAME = re.compile(r"dump-([0-9]+)\.tfdump")


class DumpLimitError(ValueError):
    """A dump would pass the limit of its folder, so it was not written."""


def limit_from(max_bytes: Any) -> int:
    """Returns `max_bytes`, else the environment's limit, else 100 GiB."""
    if max_bytes is not None:
        return checks.integer("max_bytes", max_bytes, minimum=0)
    text = os.environ.get(LIMIT_VARIABLE, "").strip()
    if text and not re.fullmatch(r"[0-9]{1,20}", text):
        raise ValueError(f"{LIMIT_VARIABLE} must be a whole number of bytes, such as 1000000. Received: {text!r}.")
    return int(text) if text else DEFAULT_LIMIT


def local_folder(name: str, value: Any) -> str:
    path = checks.path(name, value).removeprefix("file://")
    if not files.is_local(path) or os.path.isfile(path):
        raise ValueError(f"{name} must be a folder on a local or mounted disk. Received: {name}={value!r}.")
    return path


def files_under(root: str) -> Iterator[str]:
    for folder, _, names in os.walk(root):
        yield from (os.path.join(folder, name) for name in names if name.endswith(dump_format.SUFFIX))


def dump_files(root: str) -> list[tuple[int, str]]:
    """Returns the files of step dumps with their numbers, oldest first. Fault bundles are not among them."""
    matches = ((_DUMP_NAME.fullmatch(os.path.basename(path)), path) for path in files_under(root))
    return sorted((int(match.group(1)), path) for match, path in matches if match)


def _cost(path: str) -> tuple[int, int]:
    tensor_bytes = dump_format.tensor_bytes_in(path)
    return tensor_bytes, os.path.getsize(path) - tensor_bytes + _FILE_COST


class Budget:
    """Admits a record only if the folder's tensor bytes stay below the limit, and its overhead below a cap."""

    def __init__(self, root: str, limit: int) -> None:
        self._root = root
        self.limit = limit
        self._overhead_cap = max(MIN_OVERHEAD_CAP, limit // 4)
        self._counted = False
        self._oldest: collections.deque[str] = collections.deque()
        self.used = self._overhead = self._last_number = 0

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Locks the folder and reads its totals. The first time they are counted afresh, as files may be gone."""
        os.makedirs(self._root, exist_ok=True)
        ledger = pathlib.Path(self._root, _LEDGER)
        with locks.locked(f"{ledger}.lock", wait=True), contextlib.ExitStack() as stack:
            ledger.touch()
            self._ledger = stack.enter_context(ledger.open("r+b", buffering=0))
            saved = self._ledger.read(_TOTALS.size)
            if self._counted and len(saved) == _TOTALS.size:
                self.used, self._overhead, self._last_number = _TOTALS.unpack(saved)
            else:
                self._recount()
            yield

    def _recount(self) -> None:
        costs = [_cost(path) for path in files_under(self._root)]
        self.used, self._overhead = sum(cost[0] for cost in costs), sum(cost[1] for cost in costs)
        self._last_number = max((number for number, _ in dump_files(self._root)), default=0)
        self._counted = True

    def _book(self, tensor_bytes: int, overhead: int) -> None:
        self.used += tensor_bytes
        self._overhead += overhead
        self._ledger.seek(0)
        self._ledger.write(_TOTALS.pack(self.used, self._overhead, self._last_number))

    def new_file_name(self) -> str:
        self._last_number += 1
        return f"dump-{self._last_number:09d}{dump_format.SUFFIX}"

    def write(self, record: dump_format.DumpRecord, path: str, *, evict: bool = False, extra: int = 0) -> None:
        """Appends a record to `path`, within `held`.

        Args:
            record: What to write.
            path: A file under the root.
            evict: Whether to make room by deleting the oldest dumps.
            extra: Bytes of overhead that the caller will write beside it.
        """
        overhead = record.overhead + extra + (0 if os.path.exists(path) else _FILE_COST)
        problem = self._problem(record.tensor_bytes, overhead)
        if problem is not None and not (evict and self._make_room(record.tensor_bytes, overhead)):
            raise DumpLimitError(problem)
        try:
            # Booked first: a kill in between must leave the totals too high, not too low.
            self._book(record.tensor_bytes, overhead)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            record.append_to(path)
        except OSError as error:
            self._counted = False
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise DumpLimitError(
                    f"The disk of {self._root} is full, or a quota is reached ({error.strerror}). "
                    "Make room, or dump elsewhere."
                ) from error
            raise

    def _problem(self, tensor_bytes: int, overhead: int) -> str | None:
        if self.used + tensor_bytes >= self.limit:
            return (
                f"Dumping {tensor_bytes} more bytes would reach the limit of {self.limit} bytes for {self._root}, "
                f"which holds {self.used}. Watch fewer tensors, or raise max_bytes or {LIMIT_VARIABLE}."
            )
        if self._overhead + overhead > self._overhead_cap:
            return (
                f"The names and files in {self._root} would pass their limit of {self._overhead_cap} bytes. "
                f"Watch fewer tensors, dump less often, or raise max_bytes or {LIMIT_VARIABLE}."
            )
        disk = shutil.disk_usage(self._root)
        if disk.free - tensor_bytes - overhead < min(DISK_RESERVE, disk.total // 20):
            return f"The disk of {self._root} is at its limit: nearly full, with {disk.free} bytes free. Make room."
        return None

    def _make_room(self, tensor_bytes: int, overhead: int) -> bool:
        """Deletes as few of the oldest dumps as will admit a record; none, if even all of them would not."""
        doomed = self._enough_of_the_oldest(tensor_bytes, overhead)
        if doomed is None:
            # The list may be out of date, since all who share the folder add to it.
            self._oldest = collections.deque(path for _, path in dump_files(self._root))
            doomed = self._enough_of_the_oldest(tensor_bytes, overhead)
        if doomed is None:
            return False
        for its_bytes, its_overhead in doomed:
            with contextlib.suppress(FileNotFoundError):
                os.remove(self._oldest.popleft())
            self._book(-its_bytes, -its_overhead)
        return True

    def _enough_of_the_oldest(self, tensor_bytes: int, overhead: int) -> list[tuple[int, int]] | None:
        """Returns the cost of each dump that has to go, in the order of `_oldest`."""
        costs = []
        for path in self._oldest:
            its_bytes, its_overhead = _cost(path) if os.path.exists(path) else (0, 0)
            costs.append((its_bytes, its_overhead))
            tensor_bytes, overhead = tensor_bytes - its_bytes, overhead - its_overhead
            if self._problem(tensor_bytes, overhead) is None:
                return costs
        return None
