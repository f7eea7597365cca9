"""Writes frozen weights twice, and makes those files a part of later checkpoints in turn, through hard links.

So no checkpoint shares a file with the one before it, to which a restart falls back.
"""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_hooks.checkpoints import checkpoint_format
from tf_hooks.checkpoints.bundle_reader import INDEX
from tf_hooks.core.api.state import Snapshot, Value, Values
from tf_hooks.storage import files

# Less than this is not worth a second file.
_LEAST_BYTES = 2**19


class _FrozenFile(NamedTuple):
    fingerprints: dict[str, list[Any]]
    index_file: bytes
    #: The latest checkpoint that has the data file, and that file's length and time of change.
    prefix: str
    signature: tuple[int, int]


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
        self._linked: _FrozenFile | None = None
        self._staged_index = b""
        #: Those that have changed all the same. They are saved with the rest from then on.
        self._restless: set[str] = set()
        #: The memory that each had at the last save, with its fingerprints; None for one that is copied for each save.
        self._held: dict[str, tuple[list[np.ndarray], list[Any]] | None] = {}

    def part_of(self, snapshot: Snapshot) -> FrozenValues | None:
        """Returns None where too little is frozen."""
        candidates = {name: snapshot.values[name] for name in sorted(snapshot.frozen - self._restless)}
        self._held = {name: held for name, held in self._held.items() if name in candidates}
        if sum(_bytes_of(value) for replicas in candidates.values() for value in replicas) < _LEAST_BYTES:
            return None
        fingerprints = {name: self._fingerprints_of(name, replicas) for name, replicas in candidates.items()}
        before = self._written[-1].fingerprints if self._written else {}
        self._restless |= {name for name, now in fingerprints.items() if before.get(name, now) != now}
        kept = {name: now for name, now in fingerprints.items() if name not in self._restless}
        return FrozenValues({name: candidates[name] for name in kept}, kept, is_unchanged=kept == before)

    def _fingerprints_of(self, name: str, replicas: list[Value]) -> list[Any]:
        """A variable on a CPU shares its memory with a snapshot, and never writes to memory that is shared.

        So while that memory is held, the same address means the same values, and it costs nothing to hold.
        """
        arrays, held = list(map(np.asarray, replicas)), self._held.get(name)
        if held is not None and list(map(_address, arrays)) == list(map(_address, held[0])):
            return held[1]
        fingerprints = list(map(_fingerprint, replicas))
        self._held[name] = None if name in self._held else (arrays, fingerprints)
        return fingerprints

    def write(self, prefix: str, part: FrozenValues, the_rest: dict[str, Any], neighbour: str | None) -> None:
        """Writes a checkpoint of two data files, neither of which the checkpoint `neighbour` has."""
        frozen, changing = f"{prefix}-frozen", f"{prefix}-changing"
        checkpoint_format.write(changing, the_rest)
        files.discard(frozen + checkpoint_format.DATA)
        fitting = [one for one in self._written if one.fingerprints == part.fingerprints and one.prefix != neighbour]
        self._linked = next((one for one in fitting[::-1] if _link(one, frozen)), None)
        if self._linked is None:
            checkpoint_format.write(
                frozen, {**checkpoint_format.by_key(part.values), checkpoint_format.FROZEN_END_KEY: 0}
            )
        self._staged_index = files.read(frozen + INDEX)
        with tf.device("CPU:0"):
            tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=[changing, frozen], destination_prefix=prefix, delete_old_dirs=False
            )

    def note_commit(self, prefix: str, part: FrozenValues) -> None:
        """Follows `write`, once that checkpoint is in place under `prefix`."""
        others = [one for one in self._written if one is not self._linked and one.prefix != prefix]
        signature = _signature(prefix + checkpoint_format.TWO_FILES[1])
        self._written = [*others[-1:], _FrozenFile(part.fingerprints, self._staged_index, prefix, signature)]


def _link(written: _FrozenFile, prefix: str) -> bool:
    """Returns False where the file has been touched or removed, or the disk has no hard links."""
    path = written.prefix + checkpoint_format.TWO_FILES[1]
    try:
        if _signature(path) != written.signature:
            return False
        os.link(path, prefix + checkpoint_format.DATA)
    except OSError:
        return False
    files.write(prefix + INDEX, written.index_file)
    return True


def _signature(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def _address(array: np.ndarray) -> int:
    return int(array.ctypes.data)


def _bytes_of(value: Value) -> int:
    return int(tf.TensorShape(value.shape).num_elements() * tf.as_dtype(value.dtype).size)


def _fingerprint(value: Value) -> list[Any]:
    with tf.device("CPU:0"):
        hashed = tf.fingerprint(tf.reshape(value, [1, -1]))
    return [tuple(value.shape), value.dtype.name, hashed.numpy().tobytes()]
