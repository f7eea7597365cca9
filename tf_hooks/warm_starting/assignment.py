"""Writes planned values to their variables, all of them or none."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Callable, Collection

import keras
import numpy as np
import tensorflow as tf

from tf_hooks.core.api import pieces
from tf_hooks.core.api.values import copies, stored
from tf_hooks.warm_starting import table_remap
from tf_hooks.warm_starting.planned_values import Value

_LARGE_TABLE_BYTES = 64 * 2**20


def assign_all(values: Collection[Value], afterwards: Callable[[], None]) -> None:
    """Assigns the values and calls `afterwards`. Ctrl-C takes effect before all that, or after it."""
    tables = {value.name: _small_table(value) for value in values}

    def commit() -> None:
        for value in values:
            _assign(value, tables.pop(value.name))
        afterwards()

    # Python raises KeyboardInterrupt in the main thread alone.
    with concurrent.futures.ThreadPoolExecutor(1, "tf_hooks-warm-start") as thread:
        # Leaving the block waits only for a thread that has finished starting.
        thread.submit(lambda: None).result()
        thread.submit(commit).result()


def _goes_in_pieces(value: Value) -> bool:
    return pieces.is_split(copies(value.variable)[0])


def _small_table(value: Value) -> tf.Tensor | None:
    """Remaps a vocabulary before any variable has changed, unless the table is too large to hold once more."""
    if value.positions is None or _goes_in_pieces(value) or value.array.nbytes > _LARGE_TABLE_BYTES:
        return None
    return table_remap.rearranged(value.array, value.positions, value.axis, value.backup)


def _assign(value: Value, table: tf.Tensor | None) -> None:
    array, replicas = value.array, copies(value.variable)
    value.array = np.empty(0)
    if _goes_in_pieces(value):
        table_remap.fill_split_table(replicas[0], array, value.positions, value.axis, value.backup)
        return
    if table is not None:
        tensor = table
    elif value.positions is None:
        tensor = tf.constant(array)
    else:
        # Everything has been read and checked, so the variable's own memory can go to the new table.
        table_remap.swap_in(replicas, tf.zeros(0, replicas[0].dtype))
        tensor = table_remap.rearranged(array, value.positions, value.axis, value.backup)
        table_remap.swap_in(replicas, tensor)
    if (
        isinstance(value.variable, keras.Variable)
        or stored(value.variable).synchronization != tf.VariableSynchronization.ON_READ
    ):
        # Through the variable itself, so that a run on several workers hears of it.
        value.variable.assign(tensor)
    else:
        # Assigning to a variable that is summed on reading would divide the value among its copies.
        for copy in replicas:
            copy.assign(tensor)
