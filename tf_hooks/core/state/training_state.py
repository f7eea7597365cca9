"""Every variable of a run under a stable name: snapshot and restore."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import tensorflow as tf

from tf_hooks.common import log
from tf_hooks.common.unique_names import unique
from tf_hooks.core.api import pieces, values
from tf_hooks.core.api.state import KINDS, EntryKind, Role, RunState, Snapshot, Value, Values
from tf_hooks.core.api.values import Foreign, Variable
from tf_hooks.core.state import stable_names
from tf_hooks.core.state.stable_names import Directory
from tf_hooks.core.state.subject import Inventory, NonVariableState, Setting, Subject
from tf_hooks.core.tf_internals import coordination, graphs, patches, resources, variables

#: How the names start of what the step captures outside the subject, and of what the user has added.
CAPTURED, INCLUDED = "captured/", "state/"
_LARGE = 2**14


@dataclasses.dataclass(frozen=True)
class VariableEntry:
    variable: Variable
    kind: EntryKind
    per_replica: bool
    role: Role = Role.NONE

    @property
    def copies(self) -> tuple[tf.Variable, ...]:
        return values.copies(self.variable)

    @property
    def handles(self) -> list[tf.Tensor]:
        return [copy.handle for copy in self.copies]

    def read(self) -> list[Value]:
        if self.per_replica:
            return [values.read(copy) for copy in self.copies]
        return [values.read(self.copies[0])]

    def assign(self, replicas: Sequence[Value]) -> None:
        for index, copy in enumerate(self.copies):
            copy.assign(replicas[index % len(replicas)], read_value=False)


@dataclasses.dataclass(frozen=True)
class SplitEntry(VariableEntry):
    """A table, or one of its slots, that is split over parameter servers."""

    @property
    def handles(self) -> list[tf.Tensor]:
        return [variable.handle for variable in (*self.copies[0].parts, self.copies[0])]

    def read(self) -> list[Value]:
        return [self.copies[0].in_pieces()]


@dataclasses.dataclass(frozen=True)
class StreamEntry(VariableEntry):
    """The seeds and the place of a `tf.random` op. Each replica has an op and a plain variable of its own."""

    replicas: tuple[tf.Variable, ...] = ()

    @property
    def copies(self) -> tuple[tf.Variable, ...]:
        return self.replicas


@dataclasses.dataclass(frozen=True)
class TableEntry:
    """A mutable table. Each worker has its own, which its replicas share."""

    variable: Foreign
    kind: EntryKind = "table"
    per_replica: bool = True
    role: Role = Role.NONE
    copies: tuple[tf.Variable, ...] = ()

    @property
    def handles(self) -> list[tf.Tensor]:
        return [self.variable.resource_handle]

    def read(self) -> list[Value]:
        return variables.read_table(self.variable)

    def assign(self, keys_and_values: Sequence[Value]) -> None:
        variables.assign_table(self.variable, *keys_and_values)


@dataclasses.dataclass(frozen=True)
class VocabularyEntry:
    contents: NonVariableState
    kind: EntryKind = "vocabulary"
    per_replica: bool = False
    role: Role = Role.NONE
    copies: tuple[tf.Variable, ...] = ()
    handles: tuple[tf.Tensor, ...] = ()

    @property
    def variable(self) -> Foreign:
        return self.contents

    def read(self) -> list[Value]:
        return self.contents.read()

    def assign(self, tokens: Sequence[Value]) -> None:
        self.contents.assign(tokens)


AnyEntry = VariableEntry | TableEntry | VocabularyEntry


class TrainingState(RunState):
    """What a subject holds, what its step captures beside that, and what the user has added."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self._written: set[int] | None = None
        self._is_trained = self._weights_are_final = False
        #: Whether the variables hold other values for a time, which must not be saved.
        self.is_disturbed = False
        #: The variables and tables that the step uses and the subject does not hold.
        self._captured: list[Foreign] = []
        #: The handles whose owners have been looked for, by their ids.
        self._looked_up: dict[int, tf.Tensor] = {}
        self._included: Mapping[str, Foreign] = {}
        self._written_by_input: Sequence[tf.Variable] = ()
        #: For each `tf.random` op of the step, its variable on each local replica.
        self.random_streams: list[list[tf.Variable]] = []
        self.rediscover()

    def rediscover(self) -> None:
        """Takes in the variables that building or tracing has made."""
        found = self.subject.discover()
        self._layers = Directory(found.layers, found.stems, found.root_name)
        self._weights = Directory(found.weights, found.stems, found.root_name)
        entries = _entries_of(found)
        for index, stream in enumerate(self.random_streams):
            entries[f"seeds/tf.random/{index}"] = StreamEntry(stream[0], "seed", True, replicas=tuple(stream))
        captured = _captured_entries(self._captured, entries)
        entries.update(captured)
        included = self.subject.discover_in(self._included) if self._included else Inventory()
        entries.update(_included_entries(included, entries))
        self._included_inventory = included
        others = {name: entry.variable for name, entry in captured.items() if entry.copies}
        self._inventory = dataclasses.replace(found, others=found.others | others, stems=found.stems | included.stems)
        # Those that the input changes run ahead of the steps, and are saved with the position in the data.
        of_the_input = set(map(_identity, self._written_by_input))
        self._entries = {
            name: dataclasses.replace(entry, role=self.subject.role_of(name))
            for name, entry in entries.items()
            if _identity(entry.variable) not in of_the_input
        }
        self._share_what_is_frozen()

    def _share_what_is_frozen(self) -> None:
        """Replicas hold the same in a large variable that training never writes, so one copy stands for all.

        A small one may be a statistic in which an earlier phase of training has left them different.
        """
        if not self._is_trained:
            return
        for name in self.frozen_names():
            entry = self._entries[name]
            if isinstance(entry, VariableEntry) and (entry.copies[0].shape.num_elements() or 0) >= _LARGE:
                self._entries[name] = dataclasses.replace(entry, per_replica=False)

    def frozen_names(self) -> frozenset[str]:
        """Returns those of the weights and other state that the step is known not to write."""
        names = [name for name, entry in self._entries.items() if entry.kind in ("weight", "state")]
        return frozenset(name for name in names if not self.step_writes(name))

    def note_trace(self, function: graphs.Concrete, *, trains: bool) -> None:
        """Takes in what a trace of the step captures and writes."""
        self._written, self._is_trained = graphs.written_handles(function), trains
        self.note_use(resources.handles_of(function), function.variables)
        self._share_what_is_frozen()

    def note_use(self, handles: Sequence[tf.Tensor], likely_owners: Iterable[tf.Variable] = ()) -> None:
        """Takes in the variables and tables behind the handles that the step uses."""
        own = [entry for name, entry in self._entries.items() if not name.startswith(INCLUDED)]
        known = {id(handle) for entry in own for handle in entry.handles}
        known.update(map(id, coordination.ordering_tokens(self.subject.strategy)))
        new = [handle for handle in handles if id(handle) not in known and id(handle) not in self._looked_up]
        self._looked_up.update({id(handle): handle for handle in new})
        owners = resources.owners_of(new, likely_owners)
        if owners:
            self._captured += owners
            self.rediscover()

    def forget_the_step(self) -> None:
        self._written, self._captured, self._looked_up = None, [], {}
        self.rediscover()

    def set_surroundings(self, included: Mapping[str, Foreign], written_by_input: Sequence[tf.Variable]) -> None:
        """Takes what differs from one run to the next: more objects to keep, and the variables of the input."""
        if included or written_by_input or self._included or self._written_by_input:
            self._included, self._written_by_input = included, written_by_input
            self.rediscover()

    def not_held(self, candidates: Sequence[tf.Variable]) -> list[tf.Variable]:
        return list(_not_among(self._entries, {str(index): one for index, one in enumerate(candidates)}).values())

    def settings(self) -> dict[str, Setting]:
        """Returns what a user may change between two starts."""
        found = self.subject.settings(self._inventory)
        found.update({f"{name}/trainable": bool(weight.trainable) for name, weight in self._weights.items()})
        for name, entry in self._entries.items():
            # A single number that the step only reads, such as the weight of a term of the loss.
            is_number = entry.kind == "state" and entry.copies[0].shape.rank == 0 and entry.copies[0].dtype.is_floating
            if is_number and not name.startswith(INCLUDED) and not self.step_writes(name):
                found[name] = float(entry.read()[0])
        return found

    @property
    def vocabulary_names(self) -> list[str]:
        """Those of the subject, which every worker has."""
        return [name for name in self._entries if name.startswith("vocabularies/")]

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
    def all_layers(self) -> dict[str, Foreign]:
        """Those of the subject, and the subject itself."""
        return {**({"": self.model} if values.is_layer(self.model) else {}), **self._layers}

    def has_other_tokens_than(self, snapshot: Snapshot) -> bool:
        """Returns whether any vocabulary has other tokens, and not only another order."""
        for name, saved in stable_names.paired(self._entries, snapshot.values, self.stems).items():
            entry = self._entries[name]
            if isinstance(entry, VocabularyEntry) and entry.contents.has_other_tokens_than(snapshot.values[saved]):
                return True
        return False

    @property
    def optimizers(self) -> dict[str, Foreign]:
        return self._inventory.optimizers

    @property
    def generators(self) -> dict[str, Foreign]:
        """Python's and NumPy's. They are no entries, since a skip or a rollback must not repeat their numbers."""
        found = {**self._included_inventory.generators, **self._inventory.generators}
        return {INCLUDED + name: generator for name, generator in found.items()}

    @property
    def entries(self) -> dict[str, AnyEntry]:
        return self._entries

    @property
    def stems(self) -> frozenset[str]:
        return self._inventory.stems

    @property
    def is_distributed(self) -> bool:
        variables = [entry.variable for entry in self._entries.values() if entry.copies]
        return any(isinstance(values.stored(variable), tf.distribute.DistributedValues) for variable in variables)

    @property
    def is_on_an_accelerator(self) -> bool:
        return any("CPU" not in copy.device for entry in self._entries.values() for copy in entry.copies)

    @property
    def has_averages(self) -> bool:
        return not self._weights_are_final and self.subject.has_averages(self._inventory)

    @contextlib.contextmanager
    def with_final_weights(self) -> Iterator[None]:
        """In the block the weights are what the user is left with, and no moving average stands in for them."""
        self._weights_are_final = True
        try:
            yield
        finally:
            self._weights_are_final = False

    def optimizer_of(self, name: str) -> str | None:
        """Returns the name of the optimizer that an entry belongs to."""
        return next((optimizer for optimizer in self.optimizers if name.startswith(f"{optimizer}/")), None)

    def weight_of(self, name: str) -> str | None:
        """Returns the weight whose slot an entry is."""
        weight = name.removeprefix(f"{self.optimizer_of(name)}/").rpartition("/")[0]
        return weight if self._entries[name].kind == "optimizer" and weight in self._weights else None

    def counts(self) -> dict[str, str]:
        """Returns, by optimizer, the entry that counts its updates."""
        counts = {name.rpartition("/")[0]: name for name, entry in self._entries.items() if entry.role is Role.COUNT}
        return {optimizer: name for optimizer, name in counts.items() if optimizer in self.optimizers}

    def is_unlisted(self, name: str) -> bool:
        """Returns whether an entry is a table, or a weight that the framework does not list as the model's."""
        return self._entries[name].kind == "table" or name in self._inventory.found_in_modules

    def step_writes(self, name: str) -> bool:
        entry = self._entries[name]
        return self._written is None or not entry.copies or id(entry.handles[0]) in self._written

    def snapshot(self, kinds: Collection[str] = KINDS) -> Values:
        return {name: entry.read() for name, entry in self._entries.items() if entry.kind in kinds}

    def snapshot_on_the_host(self) -> Values:
        """Returns one that can be kept through steps. It holds no memory on a device, but for a split table's copy."""
        return {
            name: [values.on_the_host(pieces.kept(one)) for one in parts] for name, parts in self.snapshot().items()
        }

    def with_written_ones_on_the_host(self, held: Values) -> Values:
        """Returns values that can outlast a step, which would else need room on the device for a copy of its writes."""
        return {
            name: list(map(values.on_the_host, parts)) if self.step_writes(name) else parts
            for name, parts in held.items()
        }

    def restore(self, values: Mapping[str, Sequence[Value]]) -> None:
        for name, replicas in values.items():
            self._entries[name].assign(replicas)

    def restore_what_fits(self, values: Values) -> None:
        """Restores values from before the step changed, and perhaps its optimizer with it."""
        for name, replicas in values.items():
            entry = self._entries.get(name)
            if entry is not None and (not entry.copies or entry.copies[0].shape == replicas[0].shape):
                entry.assign(replicas)

    def refresh(self) -> None:
        """Follows a load of weights: the layers work out anew what they derive from those."""
        self.subject.refresh(self._inventory)
        if self._included_inventory.layers:
            revision = self.subject.revision()
            self.subject.refresh(self._included_inventory)
            if self.subject.revision() != revision:
                log.warn(
                    "A layer in state= has been given the checkpoint's statistics in place of the script's. A dataset "
                    "that maps it still computes with the script's. Adapt it on the same data, or put it in the model."
                )

    def preserved(self, kinds: Collection[str] = KINDS) -> contextlib.AbstractContextManager[None]:
        return self._restoring(self.snapshot(kinds))

    @contextlib.contextmanager
    def preserved_through_a_step(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._restoring(self.with_written_ones_on_the_host(self.snapshot())))
            for entry in self._entries.values():
                if isinstance(entry, SplitEntry):
                    stack.enter_context(patches.patched(entry.copies[0].layout, "is_read_only", True))
            yield

    @contextlib.contextmanager
    def _restoring(self, before: Values) -> Iterator[None]:
        with self._disturbed():
            try:
                yield
            finally:
                self.restore(before)

    @contextlib.contextmanager
    def localized(self, *, averaged: bool = False, detached: bool = False) -> Iterator[None]:
        averaged = averaged and not self._weights_are_final
        with self._disturbed(), self.subject.localized(self._inventory, averaged=averaged, detached=detached):
            yield

    @contextlib.contextmanager
    def _disturbed(self) -> Iterator[None]:
        before, self.is_disturbed = self.is_disturbed, True
        try:
            yield
        finally:
            self.is_disturbed = before


def _entries_of(found: Inventory) -> dict[str, AnyEntry]:
    entries: dict[str, AnyEntry] = {}
    for name, variable in found.weights.items():
        entries[name] = _entry_for(variable, "weight")
    for name, variable in found.slots.items():
        entries[unique(name, entries)] = _class_for(variable)(variable, "optimizer", per_replica=False)
    for name, variable in found.seeds.items():
        entries[unique(f"seeds/{name}", entries)] = VariableEntry(variable, "seed", per_replica=True)
    for name, variable in found.metric_variables.items():
        entries[unique(f"metrics/{name}", entries)] = VariableEntry(variable, "metric", per_replica=True)
    for name, table in found.tables.items():
        entries[unique(f"tables/{name}", entries)] = TableEntry(table)
    for name, contents in found.vocabularies.items():
        entries[unique(f"vocabularies/{name}", entries)] = VocabularyEntry(contents)
    for name, variable in _not_among(entries, found.others).items():
        entries[unique(name, entries)] = _entry_for(variable, "state")
    return entries


def _entry_for(variable: Variable, kind: EntryKind) -> VariableEntry:
    return _class_for(variable)(variable, kind, per_replica=not variable.trainable)


def _class_for(variable: Variable) -> type[VariableEntry]:
    return SplitEntry if pieces.is_split(values.stored(variable)) else VariableEntry


def _identity(thing: Foreign) -> int:
    """Is the same for a variable and for whatever wraps or distributes it."""
    return id(values.copies(thing)[0]) if values.is_variable(thing) else id(thing)


def _not_among(entries: Mapping[str, AnyEntry], candidates: Mapping[str, Foreign]) -> dict[str, Foreign]:
    if not candidates:
        return {}
    known = {_identity(entry.variable) for entry in entries.values()}
    return {name: thing for name, thing in candidates.items() if _identity(thing) not in known}


def _captured_entries(captured: Sequence[Foreign], known: Mapping[str, AnyEntry]) -> dict[str, AnyEntry]:
    """Numbers in a name depend on what else the process has made, so they give way to the order of use."""
    entries: dict[str, AnyEntry] = {}
    for thing in _not_among(known, {str(_identity(thing)): thing for thing in captured}).values():
        if values.is_variable(thing):
            name = re.sub(r"_[0-9]+", "", values.plain_name(thing))
            entries[unique(CAPTURED + name, entries)] = _entry_for(thing, "state")
        else:
            entries[unique(CAPTURED + "table", entries)] = TableEntry(thing)
    return entries


def _included_entries(found: Inventory, known: Mapping[str, AnyEntry]) -> dict[str, AnyEntry]:
    """Only the workers with a saver know of these, so the chief's first copy stands for all."""
    entries: dict[str, AnyEntry] = {}
    for name, variable in _not_among(known, found.variables()).items():
        entries[INCLUDED + name] = _class_for(variable)(variable, "state", per_replica=False)
    for name, table in _not_among(known, found.tables).items():
        entries[INCLUDED + name] = TableEntry(table, per_replica=False)
    held = {id(entry.contents.layer) for entry in known.values() if isinstance(entry, VocabularyEntry)}
    for name, contents in found.vocabularies.items():
        if id(contents.layer) not in held:
            entries[INCLUDED + name] = VocabularyEntry(contents)
    return entries
