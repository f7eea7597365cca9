"""The insides of datasets and iterators: their specs, their state, and dropping one while it prefetches.

TensorFlow tops a distributed pipeline with `with_options`. When the iterator goes, it frees that top before it stops
the thread that reads through it, and the process can die of a segmentation fault. Only a pipeline that tf.data does not
rewrite is hit, and Keras makes one of those from arrays. Any real op on top is kept alive by its own iterator.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.none_tensor import NoneTensorSpec

from tf_hooks.core.api.values import Nest
from tf_hooks.core.tf_internals import patches
from tf_hooks.core.tf_internals.iterator_states import SPENT_INPUT, IteratorState


def _pipelines(dataset: object) -> list[tf.data.Dataset]:
    if not isinstance(dataset, tf.distribute.DistributedDataset):
        return []
    name = "_datasets" if hasattr(dataset, "_datasets") else "_cloned_datasets"
    return list(getattr(dataset, name))


def _with_a_lasting_top(pipeline: tf.data.Dataset, *args: Any, **kwargs: Any) -> tf.data.Dataset:
    return type(pipeline).with_options(pipeline, *args, **kwargs).take(-1)


@contextlib.contextmanager
def safe_to_drop(dataset: object) -> Iterator[None]:
    """Iterators made of `dataset` inside the block can be dropped at any time, also after it."""
    with contextlib.ExitStack() as stack:
        for pipeline in _pipelines(dataset):
            repaired = functools.partial(_with_a_lasting_top, pipeline)
            stack.enter_context(patches.patched(pipeline, "with_options", repaired))
        yield


def repair_strategy(strategy: tf.distribute.Strategy) -> tf.distribute.Strategy:
    """Does the same, for good, to every dataset that `strategy` distributes: those of a bare `fit` too."""

    def distribute(*args: Any, **kwargs: Any) -> Any:
        dataset = type(strategy).experimental_distribute_dataset(strategy, *args, **kwargs)
        for pipeline in _pipelines(dataset):
            vars(pipeline)["with_options"] = functools.partial(_with_a_lasting_top, pipeline)
        return dataset

    vars(strategy)["experimental_distribute_dataset"] = distribute
    return strategy


def stands_for_none(spec: tf.TypeSpec) -> bool:
    """A None in a batch has a spec of its own, or travels through tf.data as an empty Optional."""
    return isinstance(spec, (tf.OptionalSpec, NoneTensorSpec))


def replica_spec(element_spec: Nest) -> Nest:
    """Returns the spec of one replica's share of a batch."""
    return tf.nest.map_structure(lambda spec: getattr(spec, "_value_specs", [spec])[0], element_spec)


def _resource(iterator: object) -> tf.Tensor | None:
    return getattr(getattr(iterator, "source", iterator), "_iterator_resource", None)


def serialize(iterator: object) -> np.ndarray | None:
    """Returns an iterator's state, or None where it cannot be saved. That of a random op or a variable is left out."""
    resource = _resource(iterator)
    if resource is None:
        return None
    try:
        with tf.device(resource.device):
            state = tf.raw_ops.SerializeIterator(resource_handle=resource, external_state_policy=1)
            content = tf.io.serialize_tensor(state).numpy()
    except tf.errors.OpError:
        return None
    return None if _would_hang(content) else np.frombuffer(content, np.uint8)


def _would_hang(content: bytes) -> bool:
    """A restored mix of datasets counts those that had ended as still open, and waits for them for ever."""
    return SPENT_INPUT in content and IteratorState(np.frombuffer(content, np.uint8)).has_a_spent_input()


def deserialize(iterator: object, state: np.ndarray) -> bool:
    resource, content = _resource(iterator), state.tobytes()
    if resource is None or _would_hang(content):
        return False
    try:
        with tf.device(resource.device):
            serialized = tf.io.parse_tensor(content, tf.variant)
            tf.raw_ops.DeserializeIterator(resource_handle=resource, serialized=serialized)
    except tf.errors.OpError:
        return False
    return True
