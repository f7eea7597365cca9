"""Builds a table for a new vocabulary, with little memory to spare."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_hooks.core.api import pieces
from tf_hooks.core.tf_internals import graphs

# These draw each value by itself, whatever the shape.
_ELEMENTWISE = ("Zeros", "Ones", "RandomNormal", "RandomUniform", "TruncatedNormal")


def _fan(shape: tuple[int, ...], mode: str) -> float:
    field = math.prod(shape[:-2])
    fan_in, fan_out = (shape[0], shape[0]) if len(shape) == 1 else (shape[-2] * field, shape[-1] * field)
    return max(1.0, {"fan_in": fan_in, "fan_out": fan_out}.get(mode, (fan_in + fan_out) / 2))


def backup_values(
    initializer: Any, shape: tuple[int, ...], axis: int, new: np.ndarray, dtype: Any, seed: int | None
) -> Any:
    """Returns the values at the positions `new` that `initializer` would give the whole table.

    Args:
        initializer: A Keras or TensorFlow initializer, its name, a function of shape and dtype, or None for zeros.
        shape: The whole table's.
        axis: The vocabulary's.
        new: Positions along it.
        dtype: The table's.
        seed: For an initializer that has none, where all workers must draw the same values.
    """
    if initializer is None or not new.size:
        return np.zeros((), dtype.as_numpy_dtype)
    if isinstance(initializer, (str, type)):
        initializer = keras.initializers.get(initializer) if isinstance(initializer, str) else initializer()
    with contextlib.suppress(AttributeError, NotImplementedError, TypeError):
        config = initializer.get_config()
        if seed is not None and config.get("seed", 0) is None:
            initializer = type(initializer).from_config({**config, "seed": seed})
    part = (*shape[:axis], len(new), *shape[axis + 1 :])
    kinds = {
        kind.__name__ for kind in type(initializer).__mro__ if kind.__module__.startswith(("keras.", "tensorflow."))
    }
    whole = "VarianceScaling" not in kinds and kinds.isdisjoint(_ELEMENTWISE)
    if "Constant" in kinds and np.ndim(initializer.value) == 0:
        whole = False
    values = np.asarray(
        initializer(shape if whole else part, dtype=dtype.name if "Initializer" not in kinds else dtype)
    )
    if whole:
        return np.take(np.broadcast_to(values, shape), new, axis)
    if "VarianceScaling" in kinds:
        return values * values.dtype.type(math.sqrt(_fan(part, initializer.mode) / _fan(shape, initializer.mode)))
    return values


def rearranged(old: np.ndarray, positions: np.ndarray, axis: int, backup: Any) -> tf.Tensor:
    """Returns the old values in their new places, and `backup` where the position is -1."""
    shape = (*old.shape[:axis], len(positions), *old.shape[axis + 1 :])
    # TensorFlow keeps the memory that a variable frees, so only a tensor of its own can use that again.
    tensor, table = (
        graphs.blank_tensor(shape, old.dtype) if old.dtype.kind == "f" else (None, np.empty(shape, old.dtype))
    )
    np.take(old, positions, axis, out=table, mode="clip")
    table[(slice(None),) * axis + (positions < 0,)] = backup
    return tf.constant(table) if tensor is None else tensor


def fill_split_table(table: tf.Variable, old: Any, positions: np.ndarray | None, axis: int, backup: Any) -> None:
    """Does the same to a table on parameter servers, a piece at a time. With no `positions` it takes `old` as it is."""
    if positions is None:
        table.assign(old)
        return
    if axis != 0:
        table.assign(rearranged(np.asarray(old), positions, axis, backup))
        return
    order = np.argsort(positions)
    in_order = positions[order]
    for first, rows in pieces.of(old).pieces():
        places = order[slice(*np.searchsorted(in_order, [first, first + len(rows)]))]
        table.scatter_update(tf.IndexedSlices(rows[positions[places] - first], places))
    new = np.flatnonzero(positions < 0)
    for first, rows in pieces.of(np.broadcast_to(backup, (len(new), *table.shape[1:]))).pieces():
        table.scatter_update(tf.IndexedSlices(rows, new[first : first + len(rows)]))


def swap_in(copies: tuple[tf.Variable, ...], value: tf.Tensor) -> None:
    """Assigns a value of any shape. An empty one frees the variable's memory."""
    for copy in copies:
        with tf.device(copy.device):
            tf.raw_ops.AssignVariableOp(resource=copy.handle, value=value)
