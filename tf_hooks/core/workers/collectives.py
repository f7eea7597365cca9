"""Tensors across workers and replicas."""

from __future__ import annotations

from typing import TypeVar

import tensorflow as tf

from tf_hooks.core.tf_internals import coordination

T = TypeVar("T")


def sum_over_workers(strategy: tf.distribute.Strategy, value: tf.Tensor) -> tf.Tensor:
    """Adds up one tensor per worker, traced or eager. With several workers, that is a collective op."""
    if coordination.rank_and_size(strategy)[1] == 1:
        return value
    local = len(strategy.extended.worker_devices)

    def on_replica(context: tf.distribute.experimental.ValueContext) -> tf.Tensor:
        if context.replica_id_in_sync_group % local == 0:
            return value
        return tf.zeros_like(value)

    parts = strategy.experimental_distribute_values_from_function(on_replica)
    return tf.reshape(strategy.reduce("SUM", parts, axis=None), tf.shape(value))


def in_batch_order(by_worker: list[list[T]]) -> list[T]:
    """Puts each worker's per-replica parts in the order in which `tf.distribute` cut the batch."""
    return [part for parts in zip(*by_worker, strict=True) for part in parts]
