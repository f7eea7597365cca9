"""The insides of distributed variables, and tables."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.saved_model import save_context

from tf_hooks.core.api import values
from tf_hooks.core.tf_internals import patches

TABLES = (tf.lookup.experimental.MutableHashTable, tf.lookup.experimental.DenseHashTable)


@contextlib.contextmanager
def outside_strategy_scope() -> Iterator[None]:
    """Leaves the `strategy.scope()` that a user has put around a run."""
    graph = tf.compat.v1.get_default_graph()
    before = graph._distribution_strategy_stack, graph._variable_creator_stack
    graph._distribution_strategy_stack, graph._variable_creator_stack = [], []
    try:
        yield
    finally:
        graph._distribution_strategy_stack, graph._variable_creator_stack = before


def as_first_replica() -> contextlib.AbstractContextManager[None]:
    """Makes each distributed variable stand for its first copy, in this thread, as it does while it is saved."""
    if save_context.in_save_context():
        return contextlib.nullcontext()
    return save_context.save_context(tf.saved_model.SaveOptions())


@contextlib.contextmanager
def as_plain(variable: tf.Variable, like: tf.Variable, *, for_an_export: bool) -> Iterator[None]:
    """Makes a variable act as its first copy, with the value of `like`. It has nothing inside that could be swapped."""
    first = values.copies(variable)[0]
    with contextlib.ExitStack() as stack:
        if like is not first:
            stack.callback(first.assign, values.read(first), read_value=False)
            first.assign(values.read(like), read_value=False)
        if isinstance(variable, tf.distribute.DistributedValues):
            # To read a statistic over all replicas would be a collective op.
            for owner in (variable, vars(variable).get("_variable", variable)):
                stack.enter_context(patches.patched(owner, "_get_cross_replica", first.read_value))
            # An export does this by itself, and fails inside it.
            if not for_an_export:
                stack.enter_context(as_first_replica())
        yield


def is_between_steps() -> bool:
    """Whether the caller runs eagerly, and not on a replica."""
    on_replica = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
    return tf.executing_eagerly() and not on_replica and not save_context.in_save_context()


@contextlib.contextmanager
def reporting_assignments(variable: tf.Variable, report: Callable[[], None]) -> Iterator[None]:
    """Calls `report` when Python code outside a step assigns to a distributed variable."""

    def reporting(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if is_between_steps():
            report()
        return result

    with contextlib.ExitStack() as stack:
        for method in ("assign", "assign_add", "assign_sub"):
            wrapper = tf.autograph.experimental.do_not_convert(functools.partial(reporting, getattr(variable, method)))
            stack.enter_context(patches.patched(variable, method, wrapper))
        yield


def read_table(table: Any) -> list[tf.Tensor]:
    """Returns a copy of a mutable table's keys and values."""
    return list(table.export())


def merged_table(table: Any, exports: list[tuple[Any, Any]]) -> list[tf.Tensor]:
    """Returns what `read_table` would of all these contents together. The first that has a key gives its value."""
    held = read_table(table)
    assign_table(table, *exports[-1])
    for keys, rows in reversed(exports[:-1]):
        keys, rows = tf.convert_to_tensor(keys, table.key_dtype), tf.convert_to_tensor(rows, table.value_dtype)
        if isinstance(table, tf.lookup.experimental.DenseHashTable):
            # It exports its empty buckets too, and all as matrices.
            unused = [tf.reduce_all(keys == tf.reshape(key, [-1]), 1) for key in (table._empty_key, table._deleted_key)]
            keys, rows = (part[~(unused[0] | unused[1])] for part in (keys, rows))
            keys = tf.reshape(keys, [-1, *table._empty_key.shape])
            rows = tf.reshape(rows, [-1, *table._value_shape])
        table.insert(keys, rows)
    merged = read_table(table)
    assign_table(table, *held)
    return merged


def refill_static_table(table: tf.lookup.StaticHashTable, like: tf.lookup.StaticHashTable) -> None:
    """Gives a table another's contents. It is made anew under its old name, by which datasets look it up."""
    keys, values = like.export()
    tf.raw_ops.DestroyResourceOp(resource=table.resource_handle, ignore_lookup_error=True)
    tf.raw_ops.LookupTableImportV2(table_handle=table._create_resource(), keys=keys, values=values)


def assign_table(table: Any, keys: tf.Tensor, values: tf.Tensor) -> None:
    """Replaces all that a table holds with what `read_table` gave."""
    tf.raw_ops.LookupTableImportV2(
        table_handle=table.resource_handle,
        keys=tf.convert_to_tensor(keys, table.key_dtype),
        values=tf.convert_to_tensor(values, table.value_dtype),
    )


def of_a_v1_optimizer(optimizer: tf.compat.v1.train.Optimizer) -> list[tf.Variable]:
    """Its own list is sorted by names that depend on what else the process has made."""
    slots = [slot for by_weight in optimizer._slots.values() for slot in by_weight.values()]
    return [*optimizer._non_slot_variables(), *slots]
