"""The layers, variables and optimizers inside Keras objects, by name."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping

import keras
import tensorflow as tf

from tf_hooks.common.unique_names import unique
from tf_hooks.core.api.state import Role
from tf_hooks.core.api.values import Variable, stored
from tf_hooks.frontends import keras_kinds
from tf_hooks.frontends.keras.flavors.choice import flavor_of
from tf_hooks.frontends.keras.flavors.keras3 import models as models3
from tf_hooks.frontends.keras.flavors.shared import layers as insides

Layers = Mapping[str, keras.Layer]

_ROLES = {
    "/learning_rate": Role.LEARNING_RATE,
    "/iteration": Role.COUNT,
    "/average": Role.AVERAGE,
    "/gradient_accumulator": Role.ACCUMULATOR,
    "moving_mean": Role.STATISTIC,
    "moving_variance": Role.STATISTIC,
}


def layers_of(root: keras.Layer) -> dict[str, keras.Layer]:
    """Returns `root` under the empty path, and every layer inside it under one such as `block/dense`."""
    found, seen = {"": root}, {id(root)}
    queue = collections.deque([("", root)])
    while queue:
        prefix, parent = queue.popleft()
        for layer in insides.children(parent):
            if id(layer) not in seen:
                seen.add(id(layer))
                path = unique(prefix + flavor_of(layer).models.name_of(layer), found)
                found[path] = layer
                queue.append((path + "/", layer))
    return found


def weights_of(layers: Layers) -> dict[str, Variable]:
    """Returns every weight as `<layer>/<weight>`, and any plain `tf.Variable` that a layer holds."""
    found: dict[str, Variable] = {}
    seen: set[int] = set()
    for path, layer in layers.items():
        for variable in (*flavor_of(layer).models.own_weights(layer), *flavor_of(layer).models.loose_weights(layer)):
            if models3.has_value(variable) and id(stored(variable)) not in seen:
                seen.add(id(stored(variable)))
                name = flavor_of(layer).models.name_in(layer, variable)
                found[unique(f"{path}/{name}".lstrip("/"), found)] = variable
    return found


def seeds_of(layers: Layers) -> dict[str, Variable]:
    found = {}
    for path, layer in layers.items():
        generators = [generator.state for _, generator in insides.attributes(layer, tf.random.Generator)]
        for index, state in enumerate([*flavor_of(layer).models.own_seeds(layer), *generators]):
            found[f"{path}/seed{index}".lstrip("/")] = state
    shared = models3.global_seed()
    if shared is not None:
        found["global"] = shared
    return {name: state for name, state in found.items() if models3.has_value(state)}


def optimizers_of(layers: Layers) -> dict[str, keras.Optimizer]:
    """Returns the optimizers that any of the layers holds, under their attribute names."""
    found: dict[str, keras.Optimizer] = {}
    for path, layer in layers.items():
        for attribute, optimizer in insides.attributes(layer, keras_kinds.optimizers()):
            add_optimizer(found, f"{path}/{attribute}".lstrip("/"), optimizer)
    return found


def add_optimizer(found: dict[str, keras.Optimizer], name: str, optimizer: keras.Optimizer) -> None:
    """Adds an optimizer unless it is there already. The parts of a group get the name, and the group one of its own."""
    named = [(name, optimizer)]
    if flavor_of(optimizer).optimizers.is_group(optimizer):
        named = [
            *((name, part) for part in flavor_of(optimizer).optimizers.workers_of(optimizer)),
            (f"{name}_group", optimizer),
        ]
    for wanted, one in named:
        if not any(one is known for known in found.values()):
            found[unique(wanted, found)] = one


def all_slots(found: Mapping[str, keras.Optimizer], weights: Mapping[str, Variable]) -> dict[str, Variable]:
    return {
        f"{prefix}/{name}": variable
        for prefix, optimizer in found.items()
        for name, variable in flavor_of(optimizer).optimizers.slots_of(optimizer, weights).items()
    }


def metric_variables(metrics: Iterable[keras.Metric]) -> dict[str, Variable]:
    distinct = {id(metric): metric for metric in metrics}.values()
    return {
        f"{index}/{position}": variable
        for index, metric in enumerate(distinct)
        for position, variable in enumerate(metric.variables)
        if models3.has_value(variable)
    }


def metric_names(metrics: Iterable[keras.Metric]) -> list[str]:
    """Returns the names of metrics, and for one that only holds others, theirs."""
    names = []
    for metric in metrics:
        if flavor_of(metric).models.holds_metrics(metric):
            names += metric_names(metric.metrics)
        else:
            names.append(metric.name)
    return names


def automatic_stems(layers: Iterable[keras.Layer]) -> frozenset[str]:
    """Returns the names that Keras numbers by itself among these layers and their weights."""
    stems = set(map(insides.automatic_name, layers))
    # A Bidirectional names its two layers after the one that it was given.
    return frozenset({"variable", *stems, *(f"{side}_{stem}" for side in ("forward", "backward") for stem in stems)})


def role_of(name: str) -> Role:
    return next((role for ending, role in _ROLES.items() if f"/{name}".endswith(ending)), Role.NONE)
