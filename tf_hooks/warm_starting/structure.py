"""Finds variables in a source that has no usable names, where structure and shapes leave one answer."""

from __future__ import annotations

import collections
import contextlib
from typing import Any

import keras
import tensorflow as tf

from tf_hooks.core.api.values import is_variable
from tf_hooks.frontends.any_keras import models
from tf_hooks.frontends.keras3 import models as models3
from tf_hooks.warm_starting.sources.source import Source
from tf_hooks.warm_starting.targets import Target


def by_structure(target: Target, source: Source) -> dict[str, list[str]]:
    """Returns each variable's candidates: more than one is an ambiguity."""
    for match in (_by_keras_position, _by_attributes, _by_sequence):
        if pairs := match(target, source):
            return {name: [tensor] for name, tensor in pairs.items()}
    return _by_shape(target, source) if source.naming == "none" else {}


def _covers_both(pairs: dict[str, str], target: Target, tensors: Any) -> dict[str, str]:
    """With a layer more or less, a position means another layer, so only a whole match counts."""
    return pairs if pairs.keys() >= target.listed.keys() and sorted(pairs.values()) == sorted(tensors) else {}


def _by_keras_position(target: Target, source: Source) -> dict[str, str]:
    if source.format != "Keras 3" or not isinstance(target.root, keras.Layer):
        return {}
    positions = models3.positions_in_keras_files(target.root)
    aliases = {key.replace("_layer_checkpoint_dependencies", "layers"): name for key, name in source.aliases.items()}
    found = {name: aliases.get(positions.get(id(variable), "")) for name, variable in target.variables.items()}
    return _covers_both({name: tensor for name, tensor in found.items() if tensor}, target, source.weights)


def _by_attributes(target: Target, source: Source) -> dict[str, str]:
    """Follows the same attributes in the target and in an object-based checkpoint, from its root or a child."""
    if not source.children or not isinstance(target.root, (keras.Layer, tf.Module)):
        return {}
    matches = []
    for root in (0, *source.children[0].values()):
        pairs = _covers_both(_walk_together(target, source, root), target, _weights_under(source, root))
        if pairs and pairs not in matches:
            matches.append(pairs)
    return matches[0] if len(matches) == 1 else _by_keras2_layers(target, source)


def _attributes(owner: Any) -> dict[str, Any]:
    if isinstance(owner, (list, tuple)):
        return {str(index): item for index, item in enumerate(owner)}
    if isinstance(owner, dict):
        return dict(owner)
    with contextlib.suppress(TypeError):
        return vars(owner)
    return {}


def _walk_together(target: Target, source: Source, root: int) -> dict[str, str]:
    pairs: dict[str, str] = {}
    pending, seen = collections.deque([(target.root, root)]), set()
    while pending:
        owner, node = pending.popleft()
        if (id(owner), node) in seen or isinstance(owner, keras.optimizers.Optimizer):
            continue
        seen.add((id(owner), node))
        if is_variable(owner):
            if (name := target.variables.find(owner)) and node in source.variables:
                pairs.setdefault(name, source.variables[node])
        else:
            attributes = _attributes(owner)
            pending += [(attributes[key], child) for key, child in source.children[node].items() if key in attributes]
    return pairs


def _weights_under(source: Source, root: int) -> list[str]:
    seen, pending = {root}, [root]
    while pending:
        fresh = set(source.children[pending.pop()].values()) - seen
        seen |= fresh
        pending += fresh
    names = (source.variables[node] for node in seen if node in source.variables)
    return [name for name in names if source.tensors[name].is_weight]


def _by_keras2_layers(target: Target, source: Source) -> dict[str, str]:
    """Keras 2 numbers a model's layers that have weights, and keeps each weight under its attribute."""
    if not isinstance(target.root, keras.Model):
        return {}
    pairs = {}
    for index, layer in enumerate(layer for layer in target.root.layers if layer.weights):
        for weight in models.own_weights(layer):
            if tensor := source.find(f"layer_with_weights-{index}/{weight.name}"):
                pairs[target.variables.find(weight) or ""] = tensor
    return _covers_both(pairs, target, source.weights)


def _shape(variable: Any) -> tuple[int, ...]:
    return tuple(variable.shape)


def _by_sequence(target: Target, source: Source) -> dict[str, str]:
    variables = target.root.weights if isinstance(target.root, keras.Layer) else target.variables.values()
    names = [name for name in map(target.variables.find, variables) if name]
    for sequence in source.sequences:
        if [source.tensors[tensor].shape for tensor in sequence] == [_shape(target.variables[name]) for name in names]:
            return dict(zip(names, sequence, strict=True))
    return {}


def _by_shape(target: Target, source: Source) -> dict[str, list[str]]:
    tensors = collections.defaultdict(list)
    for name in source.weights:
        tensors[source.tensors[name].shape].append(name)
    wanted = collections.Counter(map(_shape, target.listed.values()))
    # One tensor that two variables could take is no less ambiguous than the reverse.
    return {
        name: tensors[_shape(variable)] * min(2, wanted[_shape(variable)])
        for name, variable in target.listed.items()
        if _shape(variable) in tensors
    }
