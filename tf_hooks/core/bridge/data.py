"""Keras' view of the data that it was given."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework.none_tensor import NoneTensorSpec

from tf_hooks.core.bridge import privates


class Input:
    """The dataset behind one of Keras' epoch iterators."""

    def __init__(self, epoch_iterator: Any) -> None:
        privates.require(epoch_iterator, "_get_iterator", "data_adapter", "steps_per_epoch", "catch_stop_iteration")
        self._adapter = epoch_iterator.data_adapter
        self.dataset = epoch_iterator._get_iterator()
        self.steps_per_epoch: int | None = epoch_iterator.steps_per_epoch
        self.num_batches: int | None = self._adapter.num_batches
        self.kind = {"TFDatasetAdapter": "dataset", "ArrayDataAdapter": "arrays"}.get(
            type(self._adapter).__name__, "python"
        )

    def begin_epoch(self) -> None:
        self._adapter.on_epoch_begin()

    def end_epoch(self) -> None:
        self._adapter.on_epoch_end()


def local_input(data: Any, batch_size: int | None = None) -> Input:
    """Returns anything that `evaluate` takes, or a tuple of arrays, as an undistributed input."""
    from keras.src.backend.tensorflow.trainer import TFEpochIterator

    x, y, weights = keras.utils.unpack_x_y_sample_weight(data) if isinstance(data, tuple) else (data, None, None)
    strategy = tf.distribute.get_strategy()
    return Input(TFEpochIterator(strategy, x=x, y=y, sample_weight=weights, batch_size=batch_size))


def stands_for_none(spec: Any) -> bool:
    """Keras hands a None through tf.data as an empty Optional."""
    return isinstance(spec, (tf.OptionalSpec, NoneTensorSpec))


def replica_spec(element_spec: Any) -> Any:
    """Returns the spec of one replica's share of a batch."""
    return tf.nest.map_structure(lambda spec: getattr(spec, "_value_specs", [spec])[0], element_spec)


@functools.cache
def keras_traces_static_shapes() -> bool:
    """Whether Keras traces a single step on the first batch's own shape, and not on the dataset's spec.

    The two round differently, since TensorFlow turns division by a constant into multiplication.
    """
    try:
        return "iterator.get_next()" not in inspect.getsource(keras.Model._make_function)
    except (OSError, AttributeError):
        return True


def serialize_iterator(iterator: Any) -> bytes | None:
    """Returns an iterator's state, or None where it has some that cannot be saved."""
    if not hasattr(iterator, "_iterator_resource"):
        return None
    refuse_external_state = 2
    try:
        state = tf.raw_ops.SerializeIterator(
            resource_handle=iterator._iterator_resource, external_state_policy=refuse_external_state
        )
        return bytes(tf.io.serialize_tensor(state).numpy())
    except tf.errors.OpError:
        return None


def deserialize_iterator(iterator: Any, state: np.ndarray) -> bool:
    if not hasattr(iterator, "_iterator_resource"):
        return False
    try:
        tf.raw_ops.DeserializeIterator(
            resource_handle=iterator._iterator_resource, serialized=tf.io.parse_tensor(state.tobytes(), tf.variant)
        )
    except tf.errors.OpError:
        return False
    return True
