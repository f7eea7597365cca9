"""Variables, batches and tensors, as any framework has them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeAlias, TypeGuard

import numpy as np
import tensorflow as tf

from tf_hooks.core.api import pieces

#: Lists, tuples and dicts in any arrangement, with tensors, arrays or fetches as their leaves.
Nest: TypeAlias = Any
#: A model, a layer, an optimizer or a metric. Only a front end, or the user's hook, knows its class.
Foreign: TypeAlias = Any

HOST = "/device:CPU:0"
_SERVERS = "/job:ps/"


class Variable(Protocol):
    """A `tf.Variable`, or a framework's variable that holds one as its `value`."""

    name: str
    trainable: bool
    shape: Sequence[int]
    value: Any

    def assign(self, value: Any) -> Any: ...

    def numpy(self) -> Any: ...


def is_variable(thing: object) -> TypeGuard[Variable]:
    kind = type(thing)
    return isinstance(thing, tf.Variable) or (hasattr(kind, "assign") and hasattr(kind, "value"))


def is_metric(thing: object) -> bool:
    return hasattr(thing, "update_state") and hasattr(thing, "result")


def is_layer(thing: object) -> bool:
    return hasattr(thing, "call") and hasattr(type(thing), "trainable_weights")


def stored(variable: Variable) -> tf.Variable:
    """Returns the `tf.Variable` that holds the value."""
    if isinstance(variable, tf.Variable):
        return variable
    return variable.value


def copies(variable: Variable) -> tuple[tf.Variable, ...]:
    """Returns each local replica's own copy. Using these starts no collective op."""
    value = stored(variable)
    if isinstance(value, tf.distribute.DistributedValues):
        return tuple(value.values)
    return (value,)


def read(copy: tf.Variable) -> tf.Tensor:
    """Returns a copy's value, which shares its memory until the next write. It is one op, on the copy's device."""
    if pieces.is_split(copy):
        return copy.read_value()
    return tf.raw_ops.ReadVariableOp(resource=copy.handle, dtype=copy.dtype)


def first_values(copy: tf.Variable, count: int) -> np.ndarray:
    """Copies no more than those from the device."""
    with tf.device(copy.device):
        rows = copy.sparse_read(tf.range(min(count, copy.shape[0]))) if pieces.is_split(copy) else read(copy)
        flat = tf.raw_ops.Reshape(tensor=rows, shape=[-1])
        return np.asarray(tf.raw_ops.Slice(input=flat, begin=[0], size=[min(count, flat.shape[0])]))


def note_origin(variable: Variable, source: str | None) -> None:
    """Notes a digest of what a variable has been warm-started from, outside any run."""
    vars(copies(variable)[0])["_tf_hooks_origin"] = source


def origins_of(variables: Iterable[Variable]) -> list[str]:
    return sorted({vars(copies(variable)[0]).get("_tf_hooks_origin") for variable in variables} - {None})


def is_off_the_host(value: Any) -> TypeGuard[tf.Tensor]:
    """Returns whether it is a tensor in another device's memory."""
    return isinstance(value, tf.Tensor) and (not value.backing_device.endswith(HOST) or is_on_a_server(value))


def is_on_a_server(thing: tf.Tensor | tf.Variable) -> bool:
    return bool(thing.device.startswith(_SERVERS))


def on_the_host(value: Any) -> Any:
    """Returns a tensor that holds no memory of another device's. One that is on the host already is not copied."""
    if is_off_the_host(value):
        with tf.device(HOST):
            return tf.identity(value)
    return value


def plain_name(thing: Foreign) -> str:
    return str(thing.name).removesuffix(":0")


def to_numpy(value: Any) -> Any:
    """Converts a tensor. Ragged and sparse ones keep their class, and `IndexedSlices` gets NumPy parts."""
    if isinstance(value, tf.Tensor):
        return value.numpy()
    if isinstance(value, tf.IndexedSlices):
        return tf.IndexedSlices(to_numpy(value.values), to_numpy(value.indices), to_numpy(value.dense_shape))
    if is_variable(value):
        return read(copies(value)[0]).numpy()
    return value


def as_tensor(value: Any) -> Any:
    """Returns a dense, ragged or sparse tensor; None for what cannot be one."""
    if value is None:
        return None
    if isinstance(value, tf.__internal__.CompositeTensor) and not isinstance(value, tf.Variable):
        return value
    try:
        return tf.convert_to_tensor(value)
    except (TypeError, ValueError):
        return None


def parts_of(batch: Nest) -> tuple[Nest, Nest, Nest]:
    """Returns the features, labels and sample weights. A batch that is no tuple of those is all features."""
    if isinstance(batch, (tuple, list)) and 1 <= len(batch) <= 3:
        padded = [*batch, None, None]
        return padded[0], padded[1], padded[2]
    return batch, None, None


def some_rows(leaf: tf.Tensor | None, start: int | tf.Tensor, size: int | tf.Tensor) -> tf.Tensor | None:
    if leaf is None or leaf.shape.rank == 0:
        return leaf
    if isinstance(leaf, tf.SparseTensor):
        others = leaf.dense_shape[1:]
        first, count = (tf.cast([number], tf.int64) for number in (start, size))
        return tf.sparse.slice(leaf, tf.concat([first, 0 * others], 0), tf.concat([count, others], 0))
    return leaf[start : start + size]


def rows_in(share: Nest) -> int | tf.Tensor:
    """Returns the rows in a batch, or in one replica's share of it: an int where that is known, else a tensor."""
    leaf = share
    if not isinstance(share, tf.Tensor):
        leaf = next((leaf for leaf in tf.nest.flatten(share) if leaf is not None), None)
    if leaf is None or leaf.shape.rank == 0:
        return 1
    if leaf.shape.rank and leaf.shape[0] is not None:
        return leaf.shape[0]
    if isinstance(leaf, tf.RaggedTensor):
        return tf.cast(leaf.nrows(), tf.int32)
    return tf.cast(tf.shape(leaf)[0], tf.int32)
