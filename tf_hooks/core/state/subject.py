"""What a front end tells the core about the things being trained."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from tf_hooks.core.api.values import Foreign, Variable


@dataclasses.dataclass
class Inventory:
    """The parts that a subject has at one moment, each kind by name."""

    layers: dict[str, Foreign] = dataclasses.field(default_factory=dict)
    weights: dict[str, Variable] = dataclasses.field(default_factory=dict)
    optimizers: dict[str, Foreign] = dataclasses.field(default_factory=dict)
    #: The variables of the optimizers, each after its optimizer's name.
    slots: dict[str, Variable] = dataclasses.field(default_factory=dict)
    seeds: dict[str, Variable] = dataclasses.field(default_factory=dict)
    metric_variables: dict[str, Variable] = dataclasses.field(default_factory=dict)
    tables: dict[str, Foreign] = dataclasses.field(default_factory=dict)
    #: The names that the framework numbers by itself, such as `dense`.
    stems: frozenset[str] = frozenset()
    #: What the user calls the model, whose name is not part of the others.
    root_name: str = ""


class Subject(Protocol):
    """A model, or whatever else holds the variables of a run."""

    @property
    def model(self) -> Foreign: ...

    @property
    def strategy(self) -> tf.distribute.Strategy:
        """The default strategy while `localized`."""

    @property
    def memo(self) -> dict[str, Any]:
        """Notes that last from one run to the next."""

    def discover(self) -> Inventory: ...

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
