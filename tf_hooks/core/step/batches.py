"""Batches as flat lists of tensors, which is how traced functions and loops carry them."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tf_hooks.core.api.values import Nest, rows_in
from tf_hooks.core.data.training_input import Shares
from tf_hooks.core.tf_internals import iterators

Flat = list[tf.Tensor]
Shapes = tuple[tuple[int, ...], ...]


class BatchLayout:
    """Converts between a distributed batch, its flat tensors, and each local replica's share."""

    def __init__(self, element_spec: Nest, strategy: tf.distribute.Strategy) -> None:
        self._strategy = strategy
        self._distributed = strategy.num_replicas_in_sync > 1
        #: How many replicas this worker has.
        self.replicas = len(strategy.extended.worker_devices) if self._distributed else 1
        #: The spec of one share, and of each flat tensor.
        self.spec = iterators.replica_spec(element_spec)
        self._present = [not iterators.stands_for_none(leaf) for leaf in tf.nest.flatten(self.spec)]
        self._leaf_specs = self._kept(self.spec)
        self._dense = all(isinstance(spec, tf.TensorSpec) for spec in self._leaf_specs)
        components = tf.nest.flatten(self._leaf_specs, expand_composites=True)
        self._per_share = len(components)
        self.specs = [tf.TensorSpec(spec.shape, spec.dtype) for spec in components] * self.replicas

    def _kept(self, share: Nest) -> list[Nest]:
        return [leaf for leaf, present in zip(tf.nest.flatten(share), self._present, strict=True) if present]

    def flatten(self, batch: Nest) -> Flat:
        if isinstance(batch, Shares):
            shares = batch.by_replica
        elif self._distributed:
            shares = self._strategy.experimental_local_results(batch)
        else:
            shares = (batch,)
        leaves = [leaf for share in shares for leaf in self._kept(share)]
        if self._dense:
            return leaves
        return list(tf.nest.flatten(leaves, expand_composites=True))

    def count_rows(self, flat: Sequence[tf.Tensor]) -> int:
        if self._dense and flat:
            return int(sum(map(rows_in, flat[:: self._per_share])))
        return int(sum(map(rows_in, self.shares(flat))))

    def shares(self, flat: Sequence[tf.Tensor]) -> list[Nest]:
        shares = []
        for replica in range(self.replicas):
            components = list(flat[replica * self._per_share : (replica + 1) * self._per_share])
            leaves = iter(tf.nest.pack_sequence_as(self._leaf_specs, components, expand_composites=True))
            with_nones = [next(leaves) if present else None for present in self._present]
            shares.append(tf.nest.pack_sequence_as(self.spec, with_nones))
        return shares


def shapes_of(flat: Sequence[tf.Tensor]) -> Shapes:
    return tuple(tuple(tensor.shape.as_list()) for tensor in flat)


def on_the_default_device(flat: Flat) -> Flat:
    """Is for a call in a graph that must wait for ops on an accelerator. Inputs on the host would wait there too."""
    return [tensor if tensor.dtype == tf.string else tf.identity(tensor) for tensor in flat]


def empty(spec: tf.TensorSpec, unknown: int = 0) -> tf.Tensor:
    """Returns zeros that fit `spec`, with `unknown` for each size that it leaves open."""
    if spec.shape.rank is None:
        return tf.zeros([], spec.dtype)
    return tf.zeros([unknown if size is None else size for size in spec.shape], spec.dtype)
