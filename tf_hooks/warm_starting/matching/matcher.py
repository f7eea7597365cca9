"""Weighs what names say against what the structure of the model says."""

from __future__ import annotations

from tf_hooks.core.state.stable_names import by_position
from tf_hooks.warm_starting.matching import by_name, by_structure
from tf_hooks.warm_starting.matching.source_prefix import Candidates, Pairs, Portion
from tf_hooks.warm_starting.sources.source import Format, Naming
from tf_hooks.warm_starting.targets import Target


def find(target: Target, portion: Portion, *, fill_gaps: bool) -> Candidates:
    """Returns the candidates of each variable that has any.

    Args:
        target: The variables.
        portion: The tensors.
        fill_gaps: Whether a layer that no name matches may take what lies at its place in the model.
    """
    found = _among_weights(target, portion, fill_gaps=fill_gaps)
    for name in target.variables.keys() - found.keys():
        # The name of state, such as global_step, is taken only as it is written.
        exact = portion.find(name)
        if exact is not None and not portion.source.tensors[exact].is_weight:
            found[name] = [exact]
    return found


def _among_weights(target: Target, portion: Portion, *, fill_gaps: bool) -> Candidates:
    naming = portion.source.naming
    named = by_name.by_name(target, portion)
    named = _merged(named, _by_position(target, portion, named))
    if naming is Naming.PLAIN:
        return named
    if naming is not Naming.NONE and named.keys() >= target.listed.keys():
        # An automatic name says only when its layer was made. Two lines of an `__init__` may have changed places.
        held = by_structure.by_attributes(target, portion)
        return _merged(named, {name: tensor for name, tensor in held.items() if target.has_an_automatic_layer(name)})
    placed = by_structure.by_structure(target, portion)
    if naming is Naming.NONE and not named and not placed:
        return by_structure.by_shape(target, portion)
    if naming is Naming.NONE:
        return _merged(named, placed)
    if not named:
        return _all_renamed(target, portion, placed)
    if fill_gaps and all(placed[name] in named[name] for name in named.keys() & placed.keys()):
        gaps = {name: tensor for name, tensor in placed.items() if _was_not_renamed(target, name, tensor)}
        return _merged(named, gaps)
    return named


def _all_renamed(target: Target, portion: Portion, placed: Pairs) -> Candidates:
    """Other names mean other code, in which branches of the same shapes may have changed places."""
    found = _merged({}, placed)
    # The other formats say which attribute of a subclassed model held each layer.
    for names in target.parallel_weights(in_subclasses=portion.source.format is Format.KERAS_2):
        for name in found.keys() & names:
            found[name] = list(dict.fromkeys([*found[name], *filter(None, map(placed.get, names))]))
    return found


def _by_position(target: Target, portion: Portion, named: Candidates) -> Pairs:
    """For the formats that list the layers in the model's order. Keras 2's does so only for the outermost model."""
    source = portion.source
    if source.format not in (Format.OURS, Format.KERAS_2) or not target.layers:
        return {}
    order = source.weights if source.format is Format.OURS else source.order
    listed = set(order)
    pairs = {name: named[name][0] for name in target.variables if len(named.get(name, ())) == 1}
    pairs = {name: tensor for name, tensor in pairs.items() if source.format is Format.OURS or name.count("/") == 1}
    pairs = {name: tensor for name, tensor in pairs.items() if tensor in listed and target.has_an_automatic_layer(name)}
    return by_position(pairs, order, target.stems)


def _merged(named: Candidates, placed: Pairs) -> Candidates:
    """Where the two differ, the result is ambiguous."""
    merged = dict(named)
    for name, tensor in placed.items():
        merged[name] = list(dict.fromkeys([*named.get(name, []), tensor]))
    return merged


def _was_not_renamed(target: Target, variable: str, tensor: str) -> bool:
    """People give a layer a new name so that it is not loaded."""
    layers = target.without_models(variable).split("/")[:-1]
    return all(target.is_automatic(layer) or layer in tensor.split("/") for layer in layers)
