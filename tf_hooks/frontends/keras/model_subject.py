"""Keras objects as the subject of a run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_hooks.common import live_objects
from tf_hooks.core.api import values
from tf_hooks.core.api.state import Role, Value
from tf_hooks.core.api.values import Foreign, Variable
from tf_hooks.core.state.subject import Inventory, NonVariableState, Remap, SavedShape, Setting
from tf_hooks.core.tf_internals import split_variables, variables
from tf_hooks.frontends import keras_kinds
from tf_hooks.frontends.keras import (
    derived_values,
    keras_settings,
    layer_names,
    lookup_vocabularies,
    model_memo,
    state_discovery,
)
from tf_hooks.frontends.keras.flavors.choice import flavor_of
from tf_hooks.frontends.keras.flavors.keras3 import models as models3


class KerasParts:
    """What is the same for any subject that holds Keras' layers and optimizers, and perhaps plain variables."""

    model: Foreign

    def discover_in(self, things: Mapping[str, Foreign]) -> Inventory:
        found = state_discovery.contents_of(state_discovery.checked_state(things))
        return state_discovery.inventory_of(found, found.metrics.values())

    def lookups_behind(self, handles: Sequence[tf.Tensor]) -> list[keras.Layer]:
        return lookup_vocabularies.behind(handles)

    def names_of_owners(self, variables: Sequence[tf.Variable]) -> list[str]:
        if not variables:
            return []
        names = {id(variable): f"the variable {values.plain_name(variable)}" for variable in variables}
        for layer in live_objects.instances_of(keras_kinds.classes("layers.Layer")):
            seeds = flavor_of(layer).models.own_seeds(layer) if "_trainable" in vars(layer) else []
            for seed in (values.copies(seed)[0] for seed in seeds if models3.has_value(seed)):
                if id(seed) in names:
                    names[id(seed)] = f"the layer {layer.name}"
        return list(dict.fromkeys(names.values()))

    def remaps(
        self, contents: NonVariableState, saved: Sequence[Value], layers: Mapping[str, Foreign], saved_shape: SavedShape
    ) -> list[Remap] | None:
        return (
            contents.remaps(saved, layers, saved_shape)
            if isinstance(contents, lookup_vocabularies.Vocabulary)
            else None
        )

    def settings(self, inventory: Inventory) -> dict[str, Setting]:
        return keras_settings.settings_of(self.model, inventory)

    def learning_rate(self, optimizer: keras.Optimizer) -> np.floating:
        return flavor_of(optimizer).optimizers.learning_rate(optimizer)

    def refresh(self, inventory: Inventory) -> None:
        derived_values.refresh(self._all_layers(inventory))

    def revision(self) -> int:
        return derived_values.changes()

    def role_of(self, name: str) -> Role:
        return layer_names.role_of(name)

    def has_averages(self, inventory: Inventory) -> bool:
        return any(
            flavor_of(optimizer).optimizers.averages(optimizer, inventory.weights)
            for optimizer in inventory.optimizers.values()
        )

    @contextlib.contextmanager
    def localized(self, inventory: Inventory, *, averaged: bool, detached: bool) -> Iterator[None]:
        everything = list(inventory.variables().values())
        stand_ins = {id(variable): values.copies(variable)[0] for variable in everything}
        if averaged:
            for optimizer in inventory.optimizers.values():
                for weight, average in flavor_of(optimizer).optimizers.averages(optimizer, inventory.weights):
                    stand_ins[id(weight)] = values.copies(average)[0]
        with contextlib.ExitStack() as stack:
            if tf.distribute.has_strategy():
                stack.enter_context(variables.outside_strategy_scope())
            for layer in self._all_layers(inventory):
                if keras_kinds.is_model(layer):
                    stack.enter_context(flavor_of(layer).models.without_strategy(layer))
            for optimizer in inventory.optimizers.values():
                stack.enter_context(flavor_of(optimizer).optimizers.without_strategy(optimizer))
            for variable in everything:
                stack.enter_context(_standing_for(variable, stand_ins[id(variable)], detached=detached))
            yield

    def reporting_assignments(
        self, variable: Variable, report: Callable[[], None]
    ) -> contextlib.AbstractContextManager[None]:
        if isinstance(variable, keras.Variable):
            return models3.reporting_assignments(variable, report)
        return variables.reporting_assignments(variable, report)

    def _all_layers(self, inventory: Inventory) -> list[keras.Layer]:
        """Returns outer layers before inner ones."""
        layers = list(inventory.layers.values())
        if keras_kinds.is_layer(self.model):
            return [self.model, *layers]
        return layers


def _standing_for(variable: Variable, copy: tf.Variable, *, detached: bool) -> contextlib.AbstractContextManager[None]:
    """Makes a variable compute with the value of one `tf.Variable`."""
    if isinstance(variable, keras.Variable):
        if detached:
            copy = tf.Variable(values.read(copy), name=values.plain_name(variable), trainable=variable.trainable)
        return models3.with_value(variable, copy)
    if detached and values.is_on_a_server(variable):
        return split_variables.as_one_on_the_chief(variable, copy)
    return variables.as_plain(variable, copy, for_an_export=detached)


class ModelSubject(KerasParts):
    """A model with all that it holds."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model

    @property
    def strategy(self) -> tf.distribute.Strategy:
        return self.model.distribute_strategy

    @property
    def memo(self) -> model_memo.ModelMemo:
        return model_memo.of(self.model)

    def discover(self) -> Inventory:
        found = state_discovery.inventory_of(
            state_discovery.contents_of({"": self.model}), flavor_of(self.model).models.metrics_of(self.model)
        )
        found.metric_variables.update(flavor_of(self.model).models.counters_of(self.model))
        return found

    def metric_names(self) -> list[str]:
        return layer_names.metric_names(self.model.metrics)

    def name_of_metric(self, metric: keras.Metric) -> str:
        return str(metric.name)

    def metric_results(self) -> dict[str, Any]:
        return dict(self.model.get_metrics_result())

    def reset_metrics(self) -> None:
        self.model.reset_metrics()
