"""Every variable of a run under a stable name: snapshot and restore."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_hooks.core import derived, naming
from tf_hooks.core.bridge import models, optimizers, privates

#: Values by variable name: one for a variable that all replicas share, else one per replica.
Values = dict[str, list[Any]]

KINDS = ("weight", "optimizer", "seed", "metric")


@dataclasses.dataclass(frozen=True)
class Entry:
    variable: Any
    kind: str
    #: Whether replicas can hold different values, as they do for batch-norm statistics.
    per_replica: bool

    @property
    def copies(self) -> tuple[tf.Variable, ...]:
        return models.copies(self.variable)


class TrainingState:
    """The variables that a model has at the time that this is made."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self.written: set[int] | None = privates.memo(model, create=False).get("written")
        layers = naming.layers_of(model)
        self.stems = naming.automatic_stems(layers.values())
        self.layers = naming.Directory({path: layer for path, layer in layers.items() if path}, self.stems)
        self.weights = naming.Directory(naming.weights_of(layers), self.stems)
        self.optimizers = naming.optimizers_of(layers)
        self.entries: dict[str, Entry] = {}
        for name, variable in self.weights.items():
            self._add(name, variable, "weight", per_replica=not variable.trainable)
        for prefix, optimizer in self.optimizers.items():
            for name, variable in naming.slots_of(optimizer, self.weights).items():
                self._add(f"{prefix}/{name}", variable, "optimizer", per_replica=False)
        for name, variable in naming.seeds_of(layers).items():
            self._add(f"seeds/{name}", variable, "seed", per_replica=True)
        # A subclass that overrides `metrics` hides the ones that Keras made for it.
        metrics = {id(metric): metric for metric in (*model.metrics, *keras.Model.metrics.fget(model))}
        for index, metric in enumerate(metrics.values()):
            for position, variable in enumerate(metric.variables):
                self._add(f"metrics/{index}/{position}", variable, "metric", per_replica=True)

    def _add(self, name: str, variable: Any, kind: str, *, per_replica: bool) -> None:
        if models.raw(variable) is not None:
            self.entries[naming.unique(name, self.entries)] = Entry(variable, kind, per_replica)

    @property
    def is_distributed(self) -> bool:
        return any(entry.copies[0] is not models.raw(entry.variable) for entry in self.entries.values())

    def snapshot(self, kinds: Sequence[str] = KINDS) -> Values:
        """Returns this worker's values. They share memory with the variables until those are next written."""
        return {
            name: [models.read(copy) for copy in (entry.copies if entry.per_replica else entry.copies[:1])]
            for name, entry in self.entries.items()
            if entry.kind in kinds
        }

    def restore(self, values: Mapping[str, Sequence[Any]]) -> None:
        """Assigns to each local replica its own value, or the only one."""
        for name, replicas in values.items():
            for index, copy in enumerate(self.entries[name].copies):
                copy.assign(replicas[index % len(replicas)], read_value=False)

    def step_writes(self, name: str) -> bool:
        return self.written is None or id(self.entries[name].copies[0].handle) in self.written

    def refresh(self) -> None:
        """Has the layers work out anew what they derive from their weights."""
        derived.refresh([self.model, *self.layers.values()])

    def preserved(self, kinds: Sequence[str] = KINDS) -> contextlib.AbstractContextManager[None]:
        return self.restored_if(lambda: True, kinds)

    @contextlib.contextmanager
    def restored_if(self, condition: Callable[[], bool], kinds: Sequence[str]) -> Iterator[None]:
        before = self.snapshot(kinds)
        try:
            yield
        finally:
            if condition():
                self.restore(before)

    @contextlib.contextmanager
    def localized(self, *, averaged: bool = False, detached: bool = False) -> Iterator[None]:
        """Makes the model an undistributed one on the first replica's variables, which needs no other worker.

        Args:
            averaged: Use the moving averages of the weights, where an optimizer keeps them.
            detached: Use new variables, which can be saved as if there had never been a strategy.
        """
        values = {id(entry.variable): (entry.variable, entry.copies[0]) for entry in self.entries.values()}
        if averaged:
            for optimizer in self.optimizers.values():
                for weight, average in optimizers.averages(optimizer):
                    values[id(weight)] = weight, models.copies(average)[0]
        cores = [part for one in self.optimizers.values() for part in (one, optimizers.inner(one))]
        with contextlib.ExitStack() as stack:
            stack.enter_context(models.localized(self.model, values.values(), cores))
            if detached:
                fresh = [
                    (
                        variable,
                        tf.Variable(models.read(value), name=naming.plain_name(variable), trainable=variable.trainable),
                    )
                    for variable, value in values.values()
                ]
                stack.enter_context(models.localized(self.model, fresh, ()))
            yield
