"""The variables that a step writes, and putting their old values back."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import tensorflow as tf

from tf_hooks.core.api import values
from tf_hooks.core.api.state import Role
from tf_hooks.core.state.training_state import TableEntry, TrainingState, VariableEntry
from tf_hooks.core.tf_internals import graphs, resources


class WrittenVariable(NamedTuple):
    """One replica's copy of a variable that the step may change."""

    copy: tf.Variable
    #: "state" or "update" if a value in it that is not finite is a fault.
    symptom: str | None
    is_a_statistic: bool = False

    @property
    def is_checked(self) -> bool:
        return self.symptom is not None and bool(self.copy.dtype.is_floating)


class Writes(NamedTuple):
    variables: list[WrittenVariable]
    tables: list[TableEntry]


def possible_writes(state: TrainingState) -> Writes:
    found: dict[int, WrittenVariable] = {}
    tables = []
    for entry in state.entries.values():
        if isinstance(entry, TableEntry):
            tables.append(entry)
        elif isinstance(entry, VariableEntry):
            for index, copy in enumerate(entry.copies):
                found.setdefault(id(copy), WrittenVariable(copy, _symptom(entry, index), entry.role is Role.STATISTIC))
    return Writes(list(found.values()), tables)


def _symptom(entry: VariableEntry, replica: int) -> str | None:
    if entry.kind not in ("weight", "optimizer", "state"):
        return None
    if entry.per_replica:
        return "state"
    # The other copies are the same.
    return "update" if replica == 0 else None


def writes_of(function: graphs.Concrete, state: TrainingState) -> Writes:
    """Returns those of `possible_writes` that a traced function may make."""
    handles, possible = graphs.written_handles(function), possible_writes(state)
    tables = [entry for entry in possible.tables if id(entry.variable.resource_handle) in handles]
    if tables and not resources.usage_of(function).writes_to_tables:
        tables = []
    return Writes([item for item in possible.variables if id(item.copy.handle) in handles], tables)


class Undo:
    """Made before a step, traced or eager, it holds the old values.

    Reading a variable copies nothing: the update copies on write. A table is copied.
    """

    def __init__(self, writes: Writes) -> None:
        self.written = writes.variables
        self.old_values = [read(item.copy) for item in self.written]
        self._old_tables = [(table, table.read()) for table in writes.tables]

    @property
    def devices(self) -> set[str]:
        """Those that `put_back` writes to. A table is always on the host."""
        return devices_of(self.written) | ({values.HOST.lstrip("/")} if self._old_tables else set())

    def checked(self) -> list[tuple[WrittenVariable, tf.Tensor]]:
        """Returns the variables in which a value that is not finite is a fault, each with its old value."""
        return [(item, old) for item, old in zip(self.written, self.old_values, strict=True) if item.is_checked]

    def put_back(self) -> None:
        for item, old in zip(self.written, self.old_values, strict=True):
            _assign(item.copy, old)
        for table, contents in self._old_tables:
            table.assign(contents)


class HostCopies:
    """Holds old values on the host, eagerly and one variable at a time, so the device needs no room for them."""

    def __init__(self, written: list[WrittenVariable]) -> None:
        self._copies = [item.copy for item in written]
        self._old_values: list[tf.Tensor] = []

    def take(self) -> None:
        self._old_values = [values.on_the_host(read(copy)) for copy in self._copies]

    def release(self, *, put_back: bool) -> None:
        old_values, self._old_values = self._old_values, []
        for copy, old in zip(self._copies, old_values, strict=True) if put_back else ():
            _assign(copy, old)


def devices_of(written: Iterable[WrittenVariable]) -> set[str]:
    return {item.copy.device.rpartition("/")[2] for item in written}


def _assign(copy: tf.Variable, value: tf.Tensor) -> None:
    with tf.device(copy.device):
        tf.raw_ops.AssignVariableOp(resource=copy.handle, value=value)


def read(copy: tf.Variable) -> tf.Tensor:
    with tf.device(copy.device):
        value = values.read(copy)
    value.set_shape(copy.shape)
    return value
