"""Every variable of a run under a stable name: snapshot and restore."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence

import tensorflow as tf

from tf_hooks.common.names import unique
from tf_hooks.core.api import values
from tf_hooks.core.api.state import KINDS, EntryKind, RunState, Value, Values
from tf_hooks.core.api.values import Foreign, Variable
from tf_hooks.core.runtime import variables
from tf_hooks.core.state.naming import Directory
from tf_hooks.core.state.subject import Inventory, Subject


@dataclasses.dataclass(frozen=True)
class VariableEntry:
    variable: Variable
    kind: EntryKind
    per_replica: bool

    @property
    def copies(self) -> tuple[tf.Variable, ...]:
        return values.copies(self.variable)

    def read(self) -> list[Value]:
        if self.per_replica:
            return [values.read(copy) for copy in self.copies]
        return [values.read(self.copies[0])]

    def assign(self, replicas: Sequence[Value]) -> None:
        for index, copy in enumerate(self.copies):
            copy.assign(replicas[index % len(replicas)], read_value=False)


@dataclasses.dataclass(frozen=True)
class TableEntry:
    """A mutable table. Each worker has its own, which its replicas share."""

    variable: Foreign
    kind: EntryKind = "table"
    per_replica: bool = True
    copies: tuple[tf.Variable, ...] = ()

    def read(self) -> list[Value]:
        return variables.read_table(self.variable)

    def assign(self, keys_and_values: Sequence[Value]) -> None:
        variables.assign_table(self.variable, *keys_and_values)


class TrainingState(RunState):
    """The variables that a subject had when it was last looked at."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self._written: set[int] | None = None
        self.rediscover()

    def rediscover(self) -> None:
        """Takes in the variables that building or tracing has made."""
        found = self._inventory = self.subject.discover()
        self._layers = Directory(found.layers, found.stems, found.root_name)
        self._weights = Directory(found.weights, found.stems, found.root_name)
        self._entries = _entries_of(found)

    @property
    def model(self) -> Foreign:
        return self.subject.model

    @property
    def weights(self) -> Directory[Variable]:
        return self._weights

    @property
    def layers(self) -> Directory[Foreign]:
        return self._layers

    @property
    def optimizers(self) -> dict[str, Foreign]:
        return self._inventory.optimizers

    @property
    def entries(self) -> dict[str, VariableEntry | TableEntry]:
        return self._entries

    @property
    def stems(self) -> frozenset[str]:
        return self._inventory.stems

    @property
    def is_distributed(self) -> bool:
        variables = [entry.variable for entry in self._entries.values() if entry.copies]
        return any(isinstance(values.stored(variable), tf.distribute.DistributedValues) for variable in variables)

    @property
    def has_averages(self) -> bool:
        return self.subject.has_averages(self._inventory)

    def note_writes(self, handles: set[int]) -> None:
        """Takes the ids of the resource handles that a trace of the step writes to."""
        self._written = handles

    def step_writes(self, name: str) -> bool:
        copies = self._entries[name].copies
        return self._written is None or not copies or id(copies[0].handle) in self._written

    def snapshot(self, kinds: Collection[str] = KINDS) -> Values:
        return {name: entry.read() for name, entry in self._entries.items() if entry.kind in kinds}

    def restore(self, values: Mapping[str, Sequence[Value]]) -> None:
        for name, replicas in values.items():
            self._entries[name].assign(replicas)

    def refresh(self) -> None:
        """Follows a load of weights: the layers work out anew what they derive from those."""
        self.subject.refresh(self._inventory)

    @contextlib.contextmanager
    def preserved(self, kinds: Collection[str] = KINDS) -> Iterator[None]:
        before = self.snapshot(kinds)
        try:
            yield
        finally:
            self.restore(before)

    def localized(self, *, averaged: bool = False, detached: bool = False) -> contextlib.AbstractContextManager[None]:
        return self.subject.localized(self._inventory, averaged=averaged, detached=detached)


def _entries_of(found: Inventory) -> dict[str, VariableEntry | TableEntry]:
    entries: dict[str, VariableEntry | TableEntry] = {}
    for name, variable in found.weights.items():
        entries[name] = VariableEntry(variable, "weight", per_replica=not variable.trainable)
    for name, variable in found.slots.items():
        entries[unique(name, entries)] = VariableEntry(variable, "optimizer", per_replica=False)
    for name, variable in found.seeds.items():
        entries[unique(f"seeds/{name}", entries)] = VariableEntry(variable, "seed", per_replica=True)
    for name, variable in found.metric_variables.items():
        entries[unique(f"metrics/{name}", entries)] = VariableEntry(variable, "metric", per_replica=True)
    for name, table in found.tables.items():
        entries[unique(f"tables/{name}", entries)] = TableEntry(table)
    return entries
