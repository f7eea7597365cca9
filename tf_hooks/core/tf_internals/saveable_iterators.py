"""A distributed iterator whose position can be saved.

TensorFlow's own reads through a multi-device iterator, which has no state to give. This one takes each local replica's
batch from an ordinary iterator over the worker's pipeline, and leaves the rest to TensorFlow: short last batches, and
the workers' agreement on the end. The price is that batches are not copied to a GPU ahead of their step.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import tensorflow as tf
from tensorflow.core.function.trace_type import default_types
from tensorflow.python.distribute import input_lib

from tf_hooks.core.api.values import Nest


class _Replicas(NamedTuple):
    """Stands where TensorFlow has a worker's multi-device iterator."""

    source: tf.data.Iterator
    count_of_replicas: int

    def get_next_as_list(self, name: str | None = None) -> list[Nest]:
        return [self.source.get_next() for _ in range(self.count_of_replicas)]

    def get_next_as_optional_list(self) -> list[tf.experimental.Optional]:
        return [self.source.get_next_as_optional() for _ in range(self.count_of_replicas)]


class _Distribution:
    """How a dataset is distributed. To a `tf.function`, two that are of the same kind need no new trace."""

    def __init__(self, dataset: tf.distribute.DistributedDataset) -> None:
        self._workers, self.strategy = dataset._input_workers, dataset._strategy
        self._cardinality, self._may_be_short = dataset._cardinality, dataset._enable_get_next_as_optional
        self._order, self._spec = dataset._replica_order, dataset.element_spec
        self.local_replicas = len(self._workers.compute_devices_for_worker(0))
        self._kind = id(self.strategy), min(int(self._cardinality), 1), self._may_be_short, repr(self._spec)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Distribution) and self._kind == other._kind

    def __hash__(self) -> int:
        return hash(self._kind)

    def __tf_tracing_type__(self, context: object) -> tf.types.experimental.TraceType:
        return default_types.Literal(self)

    def around(self, source: tf.data.Iterator) -> input_lib.DistributedIteratorBase:
        replicas = _Replicas(source, self.local_replicas)
        iterator = input_lib.DistributedIteratorBase(
            self._workers, [replicas], self.strategy, self._cardinality, self._may_be_short, self._order
        )
        iterator._element_spec = self._spec
        return iterator


class SaveableIterator(NamedTuple):
    """It is a tuple so that it can be an argument of a `tf.function`."""

    source: tf.data.Iterator
    distribution: _Distribution

    def __next__(self) -> Nest:
        return next(self.distribution.around(self.source))

    def get_next_as_optional(self) -> tf.experimental.Optional:
        return self.distribution.around(self.source).get_next_as_optional()


def iterator_of(dataset: Nest) -> Iterator[Nest]:
    """Like `iter`, but for a distributed dataset too the result is one that `iterators.serialize` takes."""
    if not isinstance(dataset, tf.distribute.DistributedDataset):
        return iter(dataset)
    pipelines = getattr(dataset, "_datasets", None) or dataset._cloned_datasets
    if len(pipelines) != 1:
        # There is a pipeline for each replica.
        return iter(dataset)
    with tf.device(dataset._input_workers.worker_devices[0]):
        source = iter(_without_symbolic_checkpoints(pipelines[0]))
    return SaveableIterator(source, _Distribution(dataset))


def local_part(iterator: Iterator[Nest]) -> tuple[Iterator[Nest], int | None]:
    """Returns an iterator that this worker can read alone, and how many of its elements are the shares of one batch.

    For one that gives whole batches, that is None.
    """
    if isinstance(iterator, SaveableIterator):
        return iterator.source, iterator.distribution.local_replicas
    return iterator, None


def _without_symbolic_checkpoints(pipeline: tf.data.Dataset) -> tf.data.Dataset:
    """The stages that a strategy adds do not support those, so with them nothing could be saved."""
    if not pipeline.options().experimental_symbolic_checkpoint:
        return pipeline
    options = tf.data.Options()
    options.experimental_symbolic_checkpoint = False
    return tf.data.Dataset.with_options(pipeline, options).take(-1)
