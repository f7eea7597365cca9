"""Writes frozen weights seldom, and makes their file a part of later checkpoints.

A disk gets two such files, which are linked in turn, so no checkpoint shares one with the checkpoint that a restart
falls back to. A store gets one, and copies it by itself.
"""

from __future__ import annotations

import math
import os
from typing import Any, NamedTuple

import numpy as np

from tf_hooks.checkpoints import checkpoint_format, fingerprints
from tf_hooks.checkpoints.bundle_reader import INDEX
from tf_hooks.core.api import values
from tf_hooks.core.api.state import Snapshot, Value, Values
from tf_hooks.storage import files
from tf_hooks.storage.backend import FileInfo

ENDING = checkpoint_format.TWO_FILES[1]
# Less than this is not worth a second file.
_LEAST_BYTES = 2**19


class _FrozenFile(NamedTuple):
    fingerprints: dict[str, list[Any]]
    index_file: bytes
    #: The latest checkpoint that has the data file, and that file's signature.
    prefix: str
    signature: str


class FrozenValues(NamedTuple):
    """The frozen values of one snapshot."""

    values: Values
    fingerprints: dict[str, list[Any]]
    #: Whether the file of an earlier checkpoint holds just these.
    is_unchanged: bool


class FrozenWeights:
    """A callback can assign to a frozen weight, so each save compares fingerprints. Each run writes its own files."""

    def __init__(self) -> None:
        #: The latest last.
        self._written: list[_FrozenFile] = []
        self._reused: _FrozenFile | None = None
        self._staged_index = b""
        self._copy: FileInfo | None = None
        #: Those that have changed all the same. They are saved with the rest from then on.
        self._restless: set[str] = set()
        #: The host's memory that each had at the last save, with its fingerprints.
        self._held: dict[str, tuple[list[np.ndarray], list[Any]]] = {}
        #: What the last save took from a device. It serves for the next, until there are files enough to reuse.
        self._on_the_host: FrozenValues | None = None

    def part_of(self, snapshot: Snapshot) -> FrozenValues | None:
        """Returns None where too little is frozen, or the checkpoint has more files than two in any case."""
        if snapshot.has_split_tables:
            return None
        candidates = {name: snapshot.values[name] for name in sorted(snapshot.frozen - self._restless)}
        self._held = {name: held for name, held in self._held.items() if name in candidates}
        if sum(bytes_of(value) for replicas in candidates.values() for value in replicas) < _LEAST_BYTES:
            return None
        found = self._fingerprints_of(candidates)
        before = self._written[-1].fingerprints if self._written else {}
        self._restless |= {name for name, now in found.items() if before.get(name, now) != now}
        kept = {name: now for name, now in found.items() if name not in self._restless}
        return FrozenValues({name: candidates[name] for name in kept}, kept, is_unchanged=kept == before)

    def _fingerprints_of(self, candidates: Values) -> dict[str, list[Any]]:
        """A variable on a CPU shares its memory with a snapshot, and never writes to memory that is shared.

        So while that memory is held, the same address means the same values, and it costs nothing to hold.
        """
        arrays = {
            name: list(map(np.asarray, replicas))
            for name, replicas in candidates.items()
            if not any(map(values.is_off_the_host, replicas))
        }
        found = {
            name: its
            for name, (old, its) in self._held.items()
            if list(map(_address, arrays.get(name, ()))) == list(map(_address, old))
        }
        unknown = [name for name in candidates if name not in found]
        new = iter(fingerprints.of_each([value for name in unknown for value in candidates[name]]))
        found.update({name: [next(new) for _ in candidates[name]] for name in unknown})
        self._held = {name: (now, found[name]) for name, now in arrays.items()}
        return found

    def write(self, prefix: str, part: FrozenValues, the_rest: dict[str, Any], neighbour: str | None) -> None:
        """Writes a local checkpoint of two data files, neither of which is a link to one of the checkpoint `neighbour`.

        A file that a store is to copy is left empty.
        """
        frozen, changing = f"{prefix}-frozen", f"{prefix}-changing"
        checkpoint_format.write(changing, the_rest)
        fitting = [one for one in self._written[::-1] if one.fingerprints == part.fingerprints]
        self._reused, self._copy = next((one for one in fitting if _reuse(one, frozen, neighbour)), None), None
        if self._reused is None:
            self._write_frozen(frozen, part)
        else:
            self._on_the_host = None
        self._staged_index = files.read(frozen + INDEX)
        checkpoint_format.merge([changing, frozen], prefix)

    def copy_in_the_store(self, prefix: str, part: FrozenValues, target: str) -> bool:
        """Follows `write` to `prefix`. Returns False if the file has to be uploaded, and then it is not empty."""
        if self._reused is None or files.is_local(self._reused.prefix):
            return False
        source = self._reused.prefix + ENDING
        found = files.info(source)
        if found is not None and found.signature == self._reused.signature:
            self._copy = files.copy(source, target, found.size)
            return True
        self._write_frozen(f"{prefix}-frozen", part)
        os.replace(f"{prefix}-frozen{checkpoint_format.DATA}", prefix + ENDING)
        return False

    def note_commit(self, prefix: str, part: FrozenValues) -> None:
        """Follows `write`, once that checkpoint is in place under `prefix`."""
        others = [one for one in self._written if one is not self._reused and one.prefix != prefix]
        found = self._copy or files.info(prefix + ENDING)
        written = _FrozenFile(part.fingerprints, self._staged_index, prefix, found.signature if found else "")
        self._written = [*others[-1:], written]

    def _write_frozen(self, prefix: str, part: FrozenValues) -> None:
        if self._on_the_host is None or self._on_the_host.fingerprints != part.fingerprints:
            copied = {name: list(map(values.on_the_host, replicas)) for name, replicas in part.values.items()}
            self._on_the_host = part._replace(values=copied)
        tensors = checkpoint_format.by_key(self._on_the_host.values)
        checkpoint_format.write(prefix, {**tensors, checkpoint_format.FROZEN_END_KEY: 0})


def _reuse(written: _FrozenFile, prefix: str, neighbour: str | None) -> bool:
    """Returns False where a disk has no hard links, or the file on it has been touched or removed."""
    if files.is_local(written.prefix):
        if written.prefix == neighbour or not files.abilities(os.path.dirname(written.prefix)).link:
            return False
        found = files.info(written.prefix + ENDING)
        if found is None or found.signature != written.signature:
            return False
        try:
            os.link(written.prefix + ENDING, prefix + checkpoint_format.DATA)
        except OSError:
            return False
    else:
        files.write(prefix + checkpoint_format.DATA, b"")
    files.write(prefix + INDEX, written.index_file)
    return True


def _address(array: np.ndarray) -> int:
    return int(array.ctypes.data)


def bytes_of(value: Value) -> int:
    dtype = getattr(value.dtype, "as_numpy_dtype", value.dtype)
    return int(math.prod(value.shape) * np.dtype(dtype).itemsize)
