"""Batches as flat lists of tensors, which is how traced functions and loops carry them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_hooks.core.bridge import data

Shapes = tuple[tuple[int, ...], ...]


class BatchLayout:
    """Converts between a distributed batch, its flat tensors, and each local replica's share."""

    def __init__(self, element_spec: Any, strategy: tf.distribute.Strategy) -> None:
        self._strategy = strategy
        self._distributed = strategy.num_replicas_in_sync > 1
        #: How many replicas this worker has.
        self.replicas = len(strategy.extended.worker_devices) if self._distributed else 1
        self.spec = data.replica_spec(element_spec)
        self._present = [not data.stands_for_none(leaf) for leaf in tf.nest.flatten(self.spec)]
        self._leaf_specs = self._kept(self.spec)
        self._dense = all(isinstance(spec, tf.TensorSpec) for spec in self._leaf_specs)
        components = tf.nest.flatten(self._leaf_specs, expand_composites=True)
        self.specs = [tf.TensorSpec(spec.shape, spec.dtype) for spec in components] * self.replicas

    def _kept(self, share: Any) -> list[Any]:
        return [leaf for leaf, present in zip(tf.nest.flatten(share), self._present, strict=True) if present]

    def flatten(self, batch: Any) -> list[tf.Tensor]:
        shares = self._strategy.experimental_local_results(batch) if self._distributed else (batch,)
        leaves = [leaf for share in shares for leaf in self._kept(share)]
        return leaves if self._dense else tf.nest.flatten(leaves, expand_composites=True)

    def count_rows(self, flat: Sequence[tf.Tensor]) -> int:
        firsts = flat[:: len(flat) // self.replicas] if self._dense else self.shares(flat)
        return int(sum(map(rows_in, firsts)))

    def shares(self, flat: Sequence[tf.Tensor]) -> list[Any]:
        size = len(self.specs) // self.replicas
        shares = []
        for start in range(0, len(flat), size):
            leaves = iter(tf.nest.pack_sequence_as(self._leaf_specs, list(flat[start : start + size]), True))
            shares.append(tf.nest.pack_sequence_as(self.spec, [next(leaves) if p else None for p in self._present]))
        return shares


def shapes_of(flat: Sequence[tf.Tensor]) -> Shapes:
    return tuple(tuple(tensor.shape.as_list()) for tensor in flat)


def rows_in(share: Any) -> Any:
    """Returns the rows in one replica's share: an int where that is known, else a tensor."""
    leaf = share if isinstance(share, tf.Tensor) else next(leaf for leaf in tf.nest.flatten(share) if leaf is not None)
    if leaf.shape.rank == 0:
        return 1
    if leaf.shape.rank and leaf.shape[0] is not None:
        return leaf.shape[0]
    return tf.cast(leaf.nrows() if isinstance(leaf, tf.RaggedTensor) else tf.shape(leaf)[0], tf.int32)


def empty(spec: tf.TensorSpec, unknown: int = 0) -> tf.Tensor:
    """Returns zeros that fit `spec`."""
    return tf.zeros([] if spec.shape.rank is None else [unknown if d is None else d for d in spec.shape], spec.dtype)
