"""Looks through objects, and finds all the state that they hold."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping

import keras
import tensorflow as tf

from tf_hooks.common.unique_names import unique
from tf_hooks.core.api import values
from tf_hooks.core.api.values import Foreign, Variable
from tf_hooks.core.data import python_random
from tf_hooks.core.state.subject import Inventory
from tf_hooks.core.tf_internals import variables
from tf_hooks.frontends import keras_kinds
from tf_hooks.frontends.keras import layer_names, lookup_vocabularies
from tf_hooks.frontends.keras.flavors.choice import flavor_of
from tf_hooks.frontends.keras.flavors.keras3 import models as models3
from tf_hooks.frontends.keras.flavors.shared import layers as insides

_KINDS = "a model, a layer, a tf.Module, an optimizer, a metric, a variable, a table or a random generator"


@dataclasses.dataclass
class DiscoveredState:
    """Each kind of thing by its path, such as `generator/dense`."""

    layers: dict[str, keras.Layer] = dataclasses.field(default_factory=dict)
    #: Those outside any layer.
    variables: dict[str, Variable] = dataclasses.field(default_factory=dict)
    optimizers: dict[str, keras.Optimizer] = dataclasses.field(default_factory=dict)
    #: The variables of optimizers that are not Keras'.
    other_slots: dict[str, Variable] = dataclasses.field(default_factory=dict)
    seeds: dict[str, Variable] = dataclasses.field(default_factory=dict)
    generators: dict[str, Foreign] = dataclasses.field(default_factory=dict)
    metrics: dict[str, keras.Metric] = dataclasses.field(default_factory=dict)
    tables: dict[str, Foreign] = dataclasses.field(default_factory=dict)
    #: What the layers hold beside their weights.
    hidden: DiscoveredState | None = None


def _hidden_kinds() -> tuple[type, ...]:
    return tf.Module, keras.Variable, *keras_kinds.classes("losses.Loss"), *variables.TABLES


def is_optimizer(thing: object) -> bool:
    return hasattr(thing, "apply_gradients")


def checked_state(state: object) -> dict[str, Foreign]:
    """Returns the argument `state`, with an item of its own for each member of a list or dict in it."""
    if not isinstance(state, Mapping):
        raise TypeError(
            f"state must be a dict such as {{'model': model, 'optimizer': optimizer}}. Received: {state!r}."
        )
    flat = {}
    for name, thing in state.items():
        if not isinstance(name, str) or not name:
            raise ValueError(f"Each key of state must be a name. Received: {name!r}.")
        if isinstance(thing, Mapping):
            flat.update(checked_state({f"{name}/{key}": item for key, item in thing.items()}))
        elif isinstance(thing, (list, tuple)):
            flat.update(checked_state({f"{name}/{index}": item for index, item in enumerate(thing)}))
        elif _can_hold_state(thing):
            flat[name] = thing
        else:
            raise TypeError(f"state[{name!r}] must be {_KINDS}. Received: {thing!r}.")
    return flat


def _can_hold_state(thing: object) -> bool:
    of_keras = keras.Layer, keras.Metric, keras.random.SeedGenerator
    return (
        isinstance(thing, (*of_keras, tf.__internal__.tracking.Trackable))
        or values.is_variable(thing)
        or is_optimizer(thing)
        or python_random.is_generator(thing)
    )


def contents_of(things: Mapping[str, Foreign]) -> DiscoveredState:
    """What lies under two paths goes by the first."""
    search = _StateSearch()
    for path, thing in things.items():
        search.visit(path, thing)
    search.visit_what_layers_hide()
    return search.found


def inventory_of(found: DiscoveredState, metrics: Iterable[keras.Metric], root_name: str = "") -> Inventory:
    """Names all the variables.

    Args:
        found: What a search has found.
        metrics: The metrics that are part of the run.
        root_name: What the user calls the model.
    """
    hidden = found.hidden or DiscoveredState()
    weights = layer_names.weights_of(found.layers)
    _add_new(weights, found.variables)
    # Of what Keras does not list, only that which is trained counts as a weight.
    unlisted = {**layer_names.weights_of(hidden.layers), **hidden.variables}
    listed = set(weights)
    _add_new(weights, {name: variable for name, variable in unlisted.items() if variable.trainable})
    layers = {**found.layers, **hidden.layers}
    all_optimizers = dict(found.optimizers)
    for name, optimizer in {**layer_names.optimizers_of(layers), **hidden.optimizers}.items():
        layer_names.add_optimizer(all_optimizers, name, optimizer)
    slots = layer_names.all_slots(all_optimizers, weights)
    # An optimizer of the user's own may hold the weights that it trains.
    weight_ids = set(map(id, weights.values()))
    slots.update(
        {name: one for name, one in {**found.other_slots, **hidden.other_slots}.items() if id(one) not in weight_ids}
    )
    return Inventory(
        layers={path: layer for path, layer in layers.items() if path},
        weights=weights,
        optimizers=all_optimizers,
        slots=slots,
        seeds={**found.seeds, **layer_names.seeds_of(layers), **hidden.seeds},
        generators={**found.generators, **hidden.generators},
        metric_variables=layer_names.metric_variables(metrics),
        tables={**found.tables, **hidden.tables},
        vocabularies=lookup_vocabularies.among(layers),
        others={name: one for name, one in unlisted.items() if not one.trainable and models3.has_value(one)},
        found_in_modules=frozenset(weights.keys() - listed),
        stems=layer_names.automatic_stems(layers.values()),
        root_name=root_name,
    )


def _add_new(weights: dict[str, Variable], candidates: Mapping[str, Variable]) -> None:
    known = {id(values.stored(weight)) for weight in weights.values()}
    for name, variable in candidates.items():
        if models3.has_value(variable) and id(values.stored(variable)) not in known:
            weights[unique(name, weights)] = variable


def _inside(path: str, name: str) -> str:
    return f"{path}/{name}".lstrip("/")


class _StateSearch:
    def __init__(self) -> None:
        self.found = DiscoveredState()
        self._seen: set[int] = set()

    def visit(self, path: str, thing: Foreign) -> None:
        if id(thing) in self._seen:
            return
        self._seen.add(id(thing))
        found = self.found
        if values.is_variable(thing):
            found.variables[unique(path, found.variables)] = thing
        elif keras_kinds.is_layer(thing):
            self._visit_layers(path, thing)
        elif keras_kinds.is_optimizer(thing):
            layer_names.add_optimizer(found.optimizers, path, thing)
        elif keras_kinds.is_metric(thing):
            found.metrics[path] = thing
        elif isinstance(thing, (tf.random.Generator, keras.random.SeedGenerator)):
            found.seeds[path] = thing.state
        elif python_random.is_generator(thing):
            found.generators[path] = thing
        elif isinstance(thing, variables.TABLES):
            found.tables[path] = thing
        elif is_optimizer(thing):
            self._visit_other_optimizer(path, thing)
        elif isinstance(thing, (tf.__internal__.tracking.AutoTrackable, *keras_kinds.classes("losses.Loss"))):
            self._visit_attributes(path, thing)

    def _visit_layers(self, path: str, outer: keras.Layer) -> None:
        for inner_path, layer in layer_names.layers_of(outer).items():
            if layer is outer or id(layer) not in self._seen:
                self._seen.add(id(layer))
                self.found.layers[unique(_inside(path, inner_path).rstrip("/"), self.found.layers)] = layer

    def visit_what_layers_hide(self) -> None:
        """Keras lists a layer's weights, and not its modules, tables, losses and loose variables."""
        own, self.found = self.found, DiscoveredState()
        self._seen.update(
            id(weight) for layer in own.layers.values() for weight in flavor_of(layer).models.own_weights(layer)
        )
        for path, layer in own.layers.items():
            if lookup_vocabularies.has_vocabulary(layer):
                continue  # Its tables serve only `adapt`.
            for attribute, thing in insides.attributes(layer, _hidden_kinds()):
                self.visit(_inside(path, attribute.lstrip("_")), thing)
        own.hidden, self.found = self.found, own

    def _visit_attributes(self, path: str, module: object) -> None:
        for attribute, value in vars(module).items():
            if not attribute.startswith("_self_"):
                self._visit_attribute(path, attribute.lstrip("_"), value)

    def _visit_attribute(self, path: str, attribute: str, value: Foreign) -> None:
        """As under `fit`, a layer and a variable go by their own names, if they have been given one."""
        if isinstance(value, Mapping):
            for index, (key, item) in enumerate(value.items()):
                # Other keys, such as a variable's id or reference, differ from one process to the next.
                label = key if isinstance(key, str) else index
                self._visit_attribute(path, f"{attribute}_{label}", item)
        elif isinstance(value, (list, tuple)):
            for index, item in enumerate(value):
                self._visit_attribute(path, f"{attribute}_{index}", item)
        elif keras_kinds.is_layer(value):
            self.visit(_inside(path, value.name), value)
        elif values.is_variable(value):
            own_name = values.plain_name(value).rpartition("/")[2]
            is_automatic = own_name.lower().rstrip("_0123456789") == "variable"
            self.visit(_inside(path, attribute if is_automatic else own_name), value)
        else:
            self.visit(_inside(path, attribute), value)

    def _visit_other_optimizer(self, path: str, optimizer: Foreign) -> None:
        own = getattr(optimizer, "variables", None)
        if isinstance(optimizer, tf.compat.v1.train.Optimizer):
            own = variables.of_a_v1_optimizer(optimizer)
        elif own is None:
            search = _StateSearch()
            search._visit_attributes("", optimizer)
            own = search.found.variables.values()
        elif callable(own):
            own = own()
        self.found.other_slots.update({f"{path}/{index}": variable for index, variable in enumerate(own)})
