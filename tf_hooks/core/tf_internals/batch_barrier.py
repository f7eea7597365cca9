"""How the workers of a cluster take a batch: each its own share, and then all through one small collective op.

At that barrier they learn who has a batch. Nobody starts a step before all have come to it, so a worker whose input
hangs or raises leaves the others with their variables whole. TensorFlow's own iterator has such an op only for finite
data, and hides which of the two waits it is in.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import tensorflow as tf
from tensorflow.python.distribute import input_lib

from tf_hooks.core.api.activity import Doing
from tf_hooks.core.api.values import Nest
from tf_hooks.core.tf_internals import coordination, saveable_iterators

# What a worker says of its share. One that has none takes an empty one, unless its batches have a fixed size.
_HAS_ONE, _CAN_DO_WITHOUT, _CANNOT_GO_ON = 1, 0, -1
_PLACE = "a wait for the other workers' input"


class BarrierResult(NamedTuple):
    """What all workers know after the barrier."""

    has_batch: tf.Tensor
    #: Whether any of them has raised its flag.
    flag: tf.Tensor
    #: For each worker, whether it has a share of its own.
    by_worker: tf.Tensor


def _distributed(iterator: object) -> input_lib.DistributedIteratorBase | None:
    if isinstance(iterator, saveable_iterators.SaveableIterator):
        return iterator.distribution.around(iterator.source)
    if isinstance(iterator, input_lib.DistributedIteratorBase):
        return iterator
    return None


def is_shared(iterator: object) -> bool:
    """Returns whether several workers read through this iterator together."""
    if isinstance(iterator, saveable_iterators.SaveableIterator):
        return coordination.rank_and_size(iterator.distribution.strategy)[1] > 1
    distributed = _distributed(iterator)
    return distributed is not None and coordination.rank_and_size(distributed._strategy)[1] > 1


class LocalBatch:
    """This worker's part of the next batch, traced or eager. Making one waits for this worker's input alone."""

    def __init__(self, iterator: Iterator[Nest]) -> None:
        distributed = _distributed(iterator)
        assert distributed is not None
        self._iterator, self.strategy = distributed, distributed._strategy
        self.device = distributed._input_workers.worker_devices[0]
        with tf.device(self.device):
            self._optionals = distributed._iterators[0].get_next_as_optional_list()
            present = [optional.has_value() for optional in self._optionals]
            if distributed._enable_get_next_as_optional:
                self.state = tf.where(tf.reduce_any(present), _HAS_ONE, _CAN_DO_WITHOUT)
            else:
                self.state = tf.where(tf.reduce_all(present), _HAS_ONE, _CANNOT_GO_ON)

    def pass_barrier(self, flag: tf.Tensor | bool = False) -> BarrierResult:
        """Waits for the other workers."""
        rank, size = coordination.rank_and_size(self.strategy)
        with tf.device(self.device):
            mine = tf.scatter_nd([[rank], [size]], [self.state, tf.cast(flag, tf.int32)], [size + 1])
        everyones = tf.reshape(self.strategy.reduce("SUM", tf.cast(mine, tf.int64), axis=None), [size + 1])
        states, flags = everyones[:size], everyones[size]
        by_worker = tf.equal(states, _HAS_ONE)
        return BarrierResult(tf.reduce_any(by_worker) & (tf.reduce_min(states) > _CANNOT_GO_ON), flags > 0, by_worker)

    def get_value(self) -> Nest:
        """Returns the batch, once the barrier has said that there is one."""
        iterator = self._iterator
        shares = input_lib._get_value_or_dummy(
            iterator._input_workers, [self._optionals], produce_dummy=iterator._enable_get_next_as_optional
        )
        if iterator._replica_order is not None:
            shares = iterator._reorder_replicas(shares)
        return input_lib._create_per_replica(shares, self.strategy)


def next_batch(
    iterator: Iterator[Nest],
    *,
    all_need_one: bool = False,
    passes_over: Callable[[tf.errors.OpError], bool] = lambda error: False,
) -> Nest | None:
    """Returns the next batch of any iterator; None at its end.

    In a cluster, a worker whose input raises an error that it `passes_over` asks again, while the others wait.

    Raises:
        ValueError: With `all_need_one`, on every worker, if only some have a share.
    """
    if not is_shared(iterator):
        with Doing("input"):
            return next(iterator, None)
    share = None
    while share is None:
        try:
            with Doing("input"):
                share = LocalBatch(iterator)
        except tf.errors.OpError as error:
            if not passes_over(error):
                raise
    with Doing("collective", _PLACE):
        verdict = share.pass_barrier()
    if all_need_one:
        require_a_share_for_each(coordination.task_names(share.strategy), verdict.by_worker.numpy().tolist())
    if not verdict.has_batch:
        return None
    return share.get_value()


def require_a_share_for_each(names: list[str], has_one: list[bool]) -> None:
    if any(has_one) and not all(has_one):
        empty = [name for name, has in zip(names, has_one, strict=True) if not has]
        raise ValueError(
            f"The share of the training data is empty on {', '.join(empty)}. Give every worker some: as many files "
            "as workers at least, or the same dataset with AutoShardPolicy.DATA."
        )


class BarrierIterator:
    """An iterator for a framework that takes each batch itself, with `next`."""

    def __init__(self, source: Iterator[Nest]) -> None:
        self.source = source

    def __iter__(self) -> BarrierIterator:
        return self

    def __next__(self) -> Nest:
        batch = next_batch(self.source)
        if batch is None:
            raise StopIteration
        return batch
