"""Writes frozen weights once, and makes that file a part of each later checkpoint through a hard link."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_hooks.checkpoints import bundles
from tf_hooks.checkpoints.reader import INDEX
from tf_hooks.common import files
from tf_hooks.core.api.state import Snapshot, Value, Values

# Less than this is not worth a second file.
_LEAST_BYTES = 2**19


class _Written(NamedTuple):
    fingerprints: dict[str, list[Any]]
    index_file: bytes
    #: The data file as the latest checkpoint has it, and its length and time of change.
    path: str
    signature: tuple[int, int]


class Part(NamedTuple):
    """The frozen values of one snapshot."""

    values: Values
    fingerprints: dict[str, list[Any]]
    #: Whether the file of an earlier checkpoint holds just these.
    is_unchanged: bool


class FrozenWeights:
    """A callback can assign to a frozen weight, so each save compares fingerprints. Each run writes its own file."""

    def __init__(self) -> None:
        self._written: _Written | None = None
        self._staged_index = b""
        #: Those that have changed all the same. They are saved with the rest from then on.
        self._restless: set[str] = set()
        #: The memory that each had at the last save, with its fingerprints; None for one that is copied for each save.
        self._held: dict[str, tuple[list[np.ndarray], list[Any]] | None] = {}

    def part_of(self, snapshot: Snapshot) -> Part | None:
        """Returns None where too little is frozen."""
        candidates = {name: snapshot.values[name] for name in sorted(snapshot.frozen - self._restless)}
        self._held = {name: held for name, held in self._held.items() if name in candidates}
        if sum(_bytes_of(value) for replicas in candidates.values() for value in replicas) < _LEAST_BYTES:
            return None
        fingerprints = {name: self._fingerprints_of(name, replicas) for name, replicas in candidates.items()}
        before = {} if self._written is None else self._written.fingerprints
        self._restless |= {name for name, now in fingerprints.items() if before.get(name, now) != now}
        kept = {name: now for name, now in fingerprints.items() if name not in self._restless}
        return Part({name: candidates[name] for name in kept}, kept, is_unchanged=kept == before)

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

    def write(self, prefix: str, part: Part, the_rest: dict[str, Any]) -> None:
        """Writes a checkpoint of two data files."""
        frozen, changing = f"{prefix}-frozen", f"{prefix}-changing"
        bundles.write(changing, the_rest)
        files.discard(frozen + bundles.DATA)
        if not (part.is_unchanged and self._link(frozen)):
            bundles.write(frozen, {**bundles.by_key(part.values), bundles.FROZEN_END_KEY: 0})
        self._staged_index = files.read(frozen + INDEX)
        with tf.device("CPU:0"):
            tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=[changing, frozen], destination_prefix=prefix, delete_old_dirs=False
            )

    def _link(self, prefix: str) -> bool:
        """Returns False where the file has been touched or removed, or the disk has no hard links."""
        assert self._written is not None
        try:
            if _signature(self._written.path) != self._written.signature:
                return False
            os.link(self._written.path, prefix + bundles.DATA)
        except OSError:
            return False
        files.write(prefix + INDEX, self._written.index_file)
        return True

    def note_commit(self, prefix: str, part: Part) -> None:
        """Follows `write`, once that checkpoint is in place under `prefix`."""
        path = prefix + bundles.TWO_FILES[1]
        self._written = _Written(part.fingerprints, self._staged_index, path, _signature(path))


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
