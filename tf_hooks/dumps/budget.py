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
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

from tf_hooks.common import checks, log
from tf_hooks.dumps import dump_format
from tf_hooks.storage import files, locks, urls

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


def checked_folder(name: str, value: Any) -> str:
    path = urls.checked(name, value)
    if os.path.isfile(path):
        raise ValueError(f"{name} must be a folder, and this is a file. Received: {name}={value!r}.")
    return path


def sizes_under(root: str) -> dict[str, int]:
    found = files.sizes_under(root).items()
    return {files.join(root, name): size for name, size in found if name.endswith(dump_format.SUFFIX)}


def dump_files(paths: Iterable[str]) -> list[tuple[int, str]]:
    """Returns the files of step dumps with their numbers, oldest first. Fault bundles are not among them."""
    matches = ((_DUMP_NAME.fullmatch(os.path.basename(path)), path) for path in paths)
    return sorted((int(match.group(1)), path) for match, path in matches if match)


class Budget:
    """Admits a record only if the folder's tensor bytes stay below the limit, and its overhead below a cap.

    On a disk the writers share a ledger, under a lock. A store has no locks, so there each lists the folder before it
    writes, and again afterwards: if several have passed the limit together, they take their records back.
    """

    def __init__(self, root: str, limit: int) -> None:
        files.require_access(root)
        self._root = root
        self.limit = limit
        self._overhead_cap = max(MIN_OVERHEAD_CAP, limit // 4)
        self._counted = False
        self._ledger: BinaryIO | None = None
        self._oldest: collections.deque[str] = collections.deque()
        #: The tensor bytes of each file of a store, by its path and size.
        self._known: dict[tuple[str, int], int] = {}
        self.used = self._overhead = self._last_number = 0

    @property
    def is_on_a_disk(self) -> bool:
        return files.abilities(self._root).is_a_disk

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Brings the totals up to date, for one write. The first time they are counted afresh, as files may be gone."""
        if not self.is_on_a_disk:
            self._recount()
            yield
            return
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

    def _cost(self, path: str, size: int | None) -> tuple[int, int]:
        """Returns the tensor bytes and the overhead of a file; none for one that is gone."""
        try:
            tensor_bytes = self._known.get((path, size or 0))
            tensor_bytes = dump_format.tensor_bytes_in(path) if tensor_bytes is None else tensor_bytes
        except FileNotFoundError:
            return 0, 0
        return (0, 0) if size is None else (tensor_bytes, size - tensor_bytes + _FILE_COST)

    def _recount(self) -> None:
        sizes = sizes_under(self._root)
        costs = {item: self._cost(*item) for item in sizes.items()}
        self.used, self._overhead = sum(cost[0] for cost in costs.values()), sum(cost[1] for cost in costs.values())
        self._last_number = max([self._last_number, *(number for number, _ in dump_files(sizes))])
        self._known = {} if self.is_on_a_disk else {item: cost[0] for item, cost in costs.items()}
        self._counted = True

    def _book(self, tensor_bytes: int, overhead: int) -> None:
        self.used += tensor_bytes
        self._overhead += overhead
        if self._ledger is not None:
            self._ledger.seek(0)
            self._ledger.write(_TOTALS.pack(self.used, self._overhead, self._last_number))

    def new_file_name(self) -> str:
        self._last_number += 1
        return f"dump-{self._last_number:09d}{dump_format.SUFFIX}"

    @contextlib.contextmanager
    def admitting(
        self,
        record: dump_format.DumpRecord,
        path: str,
        undo: Callable[[], None],
        *,
        evict: bool = False,
        extra: int = 0,
    ) -> Iterator[None]:
        """Books a record that the block writes, within `held`.

        Args:
            record: What is written.
            path: Its file, under the root.
            undo: Takes the record back from a store.
            evict: Whether to make room by deleting the oldest dumps.
            extra: Bytes of overhead that are written beside it.
        """
        overhead = record.overhead + extra + (0 if self.is_on_a_disk and os.path.exists(path) else _FILE_COST)
        problem = self._problem(record.tensor_bytes, overhead)
        if problem is not None and not (evict and self._make_room(record.tensor_bytes, overhead)):
            raise DumpLimitError(problem)
        try:
            # Booked first: a kill in between must leave the totals too high, not too low.
            self._book(record.tensor_bytes, overhead)
            yield
        except OSError as error:
            self._counted = False
            cause = error.__cause__ or error
            if getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise DumpLimitError(
                    f"The disk of {self._root} is full, or a quota is reached ({log.first_line(cause)}). "
                    "Make room, or dump elsewhere."
                ) from error
            raise
        if not self.is_on_a_disk:
            self._known[path, record.overhead + record.tensor_bytes] = record.tensor_bytes
            self._recount()
            if self._problem(0, 0) is not None and not (evict and self._make_room(0, 0)):
                undo()
                self._book(-record.tensor_bytes, -overhead)
                raise DumpLimitError(self._problem(record.tensor_bytes, overhead))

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
        if not self.is_on_a_disk:
            return None
        disk = shutil.disk_usage(self._root)
        if disk.free - tensor_bytes - overhead < min(DISK_RESERVE, disk.total // 20):
            return f"The disk of {self._root} is at its limit: nearly full, with {disk.free} bytes free. Make room."
        return None

    def _make_room(self, tensor_bytes: int, overhead: int) -> bool:
        """Deletes as few of the oldest dumps as will admit a record; none, if even all of them would not."""
        doomed = self._enough_of_the_oldest(tensor_bytes, overhead)
        if doomed is None:
            # The list may be out of date, since all who share the folder add to it.
            self._oldest = collections.deque(path for _, path in dump_files(sizes_under(self._root)))
            doomed = self._enough_of_the_oldest(tensor_bytes, overhead)
        if doomed is None:
            return False
        for its_bytes, its_overhead in doomed:
            files.remove(self._oldest.popleft())
            self._book(-its_bytes, -its_overhead)
        return True

    def _enough_of_the_oldest(self, tensor_bytes: int, overhead: int) -> list[tuple[int, int]] | None:
        """Returns the cost of each dump that has to go, in the order of `_oldest`."""
        costs = []
        for path in self._oldest:
            its_bytes, its_overhead = self._cost(path, files.size(path))
            costs.append((its_bytes, its_overhead))
            tensor_bytes, overhead = tensor_bytes - its_bytes, overhead - its_overhead
            if self._problem(tensor_bytes, overhead) is None:
                return costs
        return None
