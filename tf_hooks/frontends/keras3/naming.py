"""The layers, variables and optimizers inside Keras objects, by name."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Iterator, Mapping

import keras
import tensorflow as tf

from tf_hooks.common.names import unique
from tf_hooks.core.api.values import Foreign, Variable, plain_name, stored
from tf_hooks.frontends.keras3 import models, optimizers

Layers = Mapping[str, keras.Layer]


def layers_of(root: keras.Layer) -> dict[str, keras.Layer]:
    """Returns `root` under the empty path, and every layer inside it under one such as `block/dense`."""
    found, seen = {"": root}, {id(root)}
    queue = collections.deque([("", root)])
    while queue:
        prefix, parent = queue.popleft()
        for layer in models.children(parent):
            if id(layer) not in seen:
                seen.add(id(layer))
                path = unique(prefix + layer.name, found)
                found[path] = layer
                queue.append((path + "/", layer))
    return found


def attributes(owner: object, kind: type | tuple[type, ...]) -> Iterator[tuple[str, Foreign]]:
    """Yields the attributes of one kind, also from inside lists and dicts."""
    for name, value in list(vars(owner).items()):
        if isinstance(value, kind):
            yield name, value
        elif isinstance(value, (list, tuple, dict)) and not name.startswith("_self_"):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            for key, item in items:
                if isinstance(item, kind):
                    yield f"{name}_{key}", item


def weights_of(layers: Layers) -> dict[str, Variable]:
    """Returns every weight as `<layer>/<weight>`, and any plain `tf.Variable` that a layer holds."""
    found: dict[str, Variable] = {}
    seen: set[int] = set()
    for path, layer in layers.items():
        plain = [variable for _, variable in attributes(layer, tf.Variable)]
        for variable in (*models.own_weights(layer), *plain):
            if models.has_value(variable) and id(stored(variable)) not in seen:
                seen.add(id(stored(variable)))
                name = plain_name(variable).rpartition("/")[2]
                found[unique(f"{path}/{name}".lstrip("/"), found)] = variable
    return found


def seeds_of(layers: Layers) -> dict[str, Variable]:
    found = {}
    for path, layer in layers.items():
        generators = [generator.state for _, generator in attributes(layer, tf.random.Generator)]
        for index, state in enumerate([*models.own_seeds(layer), *generators]):
            found[f"{path}/seed{index}".lstrip("/")] = state
    shared = models.global_seed()
    if shared is not None:
        found["global"] = shared
    return {name: state for name, state in found.items() if models.has_value(state)}


def optimizers_of(layers: Layers) -> dict[str, keras.Optimizer]:
    """Returns the optimizers that any of the layers holds, under their attribute names."""
    found: dict[str, keras.Optimizer] = {}
    for path, layer in layers.items():
        for attribute, optimizer in attributes(layer, keras.Optimizer):
            add_optimizer(found, f"{path}/{attribute}".lstrip("/"), optimizer)
    return found


def add_optimizer(found: dict[str, keras.Optimizer], name: str, optimizer: keras.Optimizer) -> None:
    """Adds an optimizer unless it is there already. The parts of a group get the name, and the group one of its own."""
    named = [(name, optimizer)]
    if optimizers.is_group(optimizer):
        named = [*((name, part) for part in optimizers.workers_of(optimizer)), (f"{name}_group", optimizer)]
    for wanted, one in named:
        if not any(one is known for known in found.values()):
            found[unique(wanted, found)] = one


def slots_of(optimizer: keras.Optimizer, weights: Mapping[str, Variable]) -> dict[str, Variable]:
    """Returns an optimizer's variables, a slot as `<weight>/<slot>`: `dense/kernel/momentum`."""
    owners = _weights_by_stem(optimizer, weights)
    found: dict[str, Variable] = {}
    uses: collections.Counter[str] = collections.Counter()
    for variable in optimizers.own_variables(optimizers.inner(optimizer)):
        name = variable.name
        # Weights can share a stem. Then the first slot of a name is the first weight's, and so on.
        for stem in _stems_of(name):
            if uses[name] < len(owners.get(stem, ())):
                weight = owners[stem][uses[name]]
                uses[name] += 1
                name = f"{weight}/{name.removeprefix(stem)}"
                break
        found[unique(name, found)] = variable
    if optimizers.scales_loss(optimizer):
        found.update({f"loss_scale/{variable.name}": variable for variable in optimizers.own_variables(optimizer)})
    return {name: variable for name, variable in found.items() if models.has_value(variable)}


def _weights_by_stem(optimizer: keras.Optimizer, weights: Mapping[str, Variable]) -> dict[str, list[str]]:
    """Keras names a slot after its weight's path: `dense_kernel_momentum` has the stem `dense_kernel_`."""
    names = {id(stored(variable)): name for name, variable in weights.items()}
    owners = collections.defaultdict(list)
    for index, variable in enumerate(optimizers.trained_variables(optimizer)):
        name = names.get(id(stored(variable)), f"variable{index}")
        owners[re.sub("[/:]", "_", getattr(variable, "path", variable.name)) + "_"].append(name)
        owners[""].append(name)
    return owners


def _stems_of(slot: str) -> list[str]:
    """Returns the stems that a slot's name may have, the longest first."""
    if slot == "accumulator":  # All that Keras 3.8 calls Adagrad's slots.
        return [""]
    return [slot[: index + 1] for index in reversed(range(len(slot))) if slot[index] == "_"]


def all_slots(found: Mapping[str, keras.Optimizer], weights: Mapping[str, Variable]) -> dict[str, Variable]:
    return {
        f"{prefix}/{name}": variable
        for prefix, optimizer in found.items()
        for name, variable in slots_of(optimizer, weights).items()
    }


def metric_variables(metrics: Iterable[keras.Metric]) -> dict[str, Variable]:
    distinct = {id(metric): metric for metric in metrics}.values()
    return {
        f"{index}/{position}": variable
        for index, metric in enumerate(distinct)
        for position, variable in enumerate(metric.variables)
        if models.has_value(variable)
    }


def metric_names(metrics: Iterable[keras.Metric]) -> list[str]:
    """Returns the names of metrics, and for one that only holds others, theirs."""
    names = []
    for metric in metrics:
        if hasattr(metric, "metrics"):
            names += metric_names(metric.metrics)
        else:
            names.append(metric.name)
    return names


def automatic_stems(layers: Iterable[keras.Layer]) -> frozenset[str]:
    """Returns the names that Keras numbers by itself among these layers and their weights."""
    stems = set(map(models.automatic_name, layers))
    # A Bidirectional names its two layers after the one that it was given.
    return frozenset({"variable", *stems, *(f"{side}_{stem}" for side in ("forward", "backward") for stem in stems)})
