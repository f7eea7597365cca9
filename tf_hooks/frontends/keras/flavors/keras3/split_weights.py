"""Has a weight of Keras 3 pass lookups on to a table that is split over servers. It would read all of that."""

from __future__ import annotations

import inspect
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.util import dispatch

from tf_hooks.core.tf_internals import split_variables


@dispatch.register_dispatchable_type
class _SplitWeight(keras.Variable):
    def sparse_read(self, indices: Any, name: str | None = None) -> tf.Tensor:
        """`tf.gather` looks for this method."""
        return tf.gather(self.value, indices)


def adopt(initial_value: Any) -> None:
    """Takes the function that a weight has given `tf.Variable`, which refers to that weight."""
    if inspect.isfunction(initial_value):
        weight = inspect.getclosurevars(initial_value).nonlocals.get("self")
        if type(weight) is keras.Variable:
            weight.__class__ = _SplitWeight


tf.experimental.dispatch_for_api(tf.shape, {"input": _SplitWeight})(split_variables.shape_of)


@tf.experimental.dispatch_for_api(tf.nn.embedding_lookup, {"params": _SplitWeight})
def _embedding_lookup(params: Any, ids: Any, max_norm: Any = None, name: str | None = None) -> Any:
    return tf.nn.embedding_lookup(params.value, ids, max_norm, name)
