"""What a front end tells the core about the things being trained."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from tf_hooks.core.api.state import Role, Value
from tf_hooks.core.api.values import Foreign, Variable

#: A value that a user may change in the script between two starts.
Setting = bool | int | float | str | None


class NonVariableState(Protocol):
    """State that is no variable."""

    @property
    def layer(self) -> Foreign: ...

    def read(self) -> list[Value]: ...

    def assign(self, contents: Sequence[Value]) -> None: ...

    def has_other_tokens_than(self, contents: Sequence[Value]) -> bool: ...


class Remap(NamedTuple):
    """How a table follows a change of the vocabulary that indexes it."""

    variable: Variable
    axis: int
    #: For each of its rows or columns, that of the old table; -1 for a new token.
    positions: np.ndarray


#: Returns the shape that a variable has in a checkpoint; None if it is not there.
SavedShape = Callable[[Variable], tuple[int, ...] | None]


@dataclasses.dataclass
class Inventory:
    """The parts that a subject has at one moment, each kind by name."""

    layers: dict[str, Foreign] = dataclasses.field(default_factory=dict)
    weights: dict[str, Variable] = dataclasses.field(default_factory=dict)
    optimizers: dict[str, Foreign] = dataclasses.field(default_factory=dict)
    #: The variables of the optimizers, each after its optimizer's name.
    slots: dict[str, Variable] = dataclasses.field(default_factory=dict)
    seeds: dict[str, Variable] = dataclasses.field(default_factory=dict)
    #: The random generators of Python and NumPy, which hold no variable.
    generators: dict[str, Foreign] = dataclasses.field(default_factory=dict)
    metric_variables: dict[str, Variable] = dataclasses.field(default_factory=dict)
    tables: dict[str, Foreign] = dataclasses.field(default_factory=dict)
    vocabularies: dict[str, NonVariableState] = dataclasses.field(default_factory=dict)
    #: Variables of no other kind, such as the states of a stateful RNN or a weight of the loss.
    others: dict[str, Variable] = dataclasses.field(default_factory=dict)
    #: The weights that lie in a `tf.Module` or a loss, and that the framework does not list as the model's.
    found_in_modules: frozenset[str] = frozenset()
    #: The names that the framework numbers by itself, such as `dense`.
    stems: frozenset[str] = frozenset()
    #: What the user calls the model, whose name is not part of the others.
    root_name: str = ""

    def variables(self) -> dict[str, Variable]:
        """Returns all that has a `tf.Variable` inside."""
        seeds = {f"seeds/{name}": variable for name, variable in self.seeds.items()}
        metrics = {f"metrics/{name}": variable for name, variable in self.metric_variables.items()}
        return {**self.weights, **self.slots, **seeds, **metrics, **self.others}


@dataclasses.dataclass
class Memo:
    """What lasts from one run on a subject to the next. A front end adds its own fields."""

    #: The steps done, where no optimizer counts them.
    own_step_count: int | None = None
    #: The steps that were done before the optimizer began to count, as under an earlier one.
    step_offset: int = 0
    #: Those that the last run started with, and those that it ended with.
    settings: tuple[dict[str, Setting], dict[str, Setting]] = dataclasses.field(default_factory=lambda: ({}, {}))
    #: The folders in which it has ended a fit.
    trained_in: set[str] = dataclasses.field(default_factory=set)
    #: What hooks keep here.
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)


class Subject(Protocol):
    """A model, or whatever else holds the variables of a run."""

    @property
    def model(self) -> Foreign: ...

    @property
    def strategy(self) -> tf.distribute.Strategy:
        """The default strategy while `localized`."""

    @property
    def memo(self) -> Memo: ...

    def discover(self) -> Inventory: ...

    def discover_in(self, things: Mapping[str, Foreign]) -> Inventory:
        """Returns what some objects outside the subject hold."""

    def lookups_behind(self, handles: Sequence[tf.Tensor]) -> list[Foreign]:
        """Returns the lookup layers whose tables these are."""

    def names_of_owners(self, variables: Sequence[tf.Variable]) -> list[str]:
        """Returns words for the layers that hold these variables."""

    def remaps(
        self, contents: NonVariableState, saved: Sequence[Value], layers: Mapping[str, Foreign], saved_shape: SavedShape
    ) -> list[Remap] | None:
        """Returns how tables follow a vocabulary that is no longer the `saved` one; None if the saved one is to stay.

        Raises:
            ValueError: If it is not evident which tables it indexes.
        """

    def settings(self, inventory: Inventory) -> dict[str, Setting]:
        """Returns what a user may change between two starts, such as a learning rate."""

    def role_of(self, name: str) -> Role:
        """Returns what the variable with this name is for."""

    def metric_names(self) -> list[str]: ...

    def name_of_metric(self, metric: Foreign) -> str: ...

    def metric_results(self) -> dict[str, Any]:
        """Returns each metric over all replicas. All workers call this together."""

    def reset_metrics(self) -> None: ...

    def learning_rate(self, optimizer: Foreign) -> np.floating: ...

    def refresh(self, inventory: Inventory) -> None:
        """Has the layers work out anew what they derive from their weights."""

    def revision(self) -> int:
        """Returns a number that changes when a refresh has made earlier traces wrong."""

    def has_averages(self, inventory: Inventory) -> bool:
        """Returns whether an optimizer has moving averages of the weights to offer."""

    def localized(self, inventory: Inventory, *, averaged: bool, detached: bool) -> AbstractContextManager[None]:
        """See `RunState.localized`."""

    def reporting_assignments(self, variable: Variable, report: Callable[[], None]) -> AbstractContextManager[None]:
        """Calls `report` when Python code assigns to a variable between steps."""
