"""Finds variables without their names, where structure and shapes leave one answer."""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping, Sequence

import tensorflow as tf

from tf_hooks.core.api.values import is_variable
from tf_hooks.frontends import keras_kinds
from tf_hooks.frontends.keras.flavors.choice import flavor_of
from tf_hooks.warm_starting.matching import by_order, by_path
from tf_hooks.warm_starting.matching.source_prefix import Candidates, Pairs, Portion
from tf_hooks.warm_starting.sources.object_graph import ObjectGraph
from tf_hooks.warm_starting.sources.source import Format, Naming, Source
from tf_hooks.warm_starting.targets import Target


def by_structure(target: Target, portion: Portion) -> Pairs:
    """Matches the whole target or nothing. With a layer more or less, a place means another layer."""
    source = portion.source
    if source.format is Format.KERAS_3 and target.root_path is not None:
        return by_path.by_place(target, target.root_path, source, portion.key)
    if source.format is Format.KERAS_2:
        return _layer_by_layer(target, source, [layer for layer in source.layers if layer[0] in portion.paths])
    if source.format is Format.NPZ:
        return _by_sequence(target, source, [name for name in source.order if name in portion.paths])
    if source.graph is not None and portion.node is not None:
        return _among_objects(target, source, source.graph, portion.node)
    return {}


def by_attributes(target: Target, portion: Portion) -> Pairs:
    """Is `by_structure` for a source that says which attribute held each layer. Otherwise it matches nothing."""
    source = portion.source
    if source.naming is Naming.NUMBERED and target.root_path is not None and flavor_of(target.root).has_attribute_paths:
        return by_path.by_place(target, target.root_path, source, portion.key)
    if source.graph is None or portion.node is None:
        return {}
    for node in (portion.node, *source.graph.children[portion.node].values()):
        pairs = _by_attributes(target, source.graph, node)
        if _is_whole(pairs, target, [name for name in source.graph.tensors_under(node) if name in portion.paths]):
            return pairs
    return {}


def _is_whole(pairs: Pairs, target: Target, tensors: Collection[str]) -> bool:
    return pairs.keys() >= target.listed.keys() and sorted(pairs.values()) == sorted(tensors)


def _layer_by_layer(target: Target, source: Source, saved_layers: Sequence[Sequence[str]]) -> Pairs:
    """Matches the model's layers that have weights with the source's, in order."""
    layers = target.weights_by_layer()
    if len(layers) != len(saved_layers):
        return {}
    pairs: Pairs = {}
    for variables, tensors in zip(layers, saved_layers, strict=True):
        pairs.update(by_order.in_order(target, variables, source, tensors))
    return pairs if _is_whole(pairs, target, [tensor for layer in saved_layers for tensor in layer]) else {}


def _among_objects(target: Target, source: Source, graph: ObjectGraph, root: int) -> Pairs:
    """The model may be the checkpoint's root, or one of the things that the root holds."""

    def weights_under(node: int) -> list[str]:
        return [name for name in graph.tensors_under(node) if source.tensors[name].is_weight]

    answers = []
    for node in (root, *graph.children[root].values()):
        weights = weights_under(node)
        if len(weights) < len(target.listed):
            continue
        pairs = _by_attributes(target, graph, node)
        if not _is_whole(pairs, target, weights):
            pairs = _layer_by_layer(target, source, list(filter(None, map(weights_under, graph.layers_of(node)))))
        if _is_whole(pairs, target, weights) and pairs not in answers:
            answers.append(pairs)
    if answers:
        return answers[0] if len(answers) == 1 else {}
    for attribute in ("weights", "variables"):
        listed = [name for name in graph.listed(root, attribute) if source.tensors[name].is_weight]
        pairs = _by_sequence(target, source, listed)
        if pairs:
            return pairs
    return {}


def _by_attributes(target: Target, graph: ObjectGraph, root: int) -> Pairs:
    """Follows the same attributes in the target and in the checkpoint."""
    pairs: Pairs = {}
    if not (keras_kinds.is_layer(target.root) or isinstance(target.root, tf.Module)):
        return pairs
    pending = collections.deque([(target.root, root)])
    seen = set()
    while pending:
        owner, node = pending.popleft()
        if owner is None or (id(owner), node) in seen or keras_kinds.is_optimizer(owner):
            continue
        seen.add((id(owner), node))
        if is_variable(owner):
            name = target.variables.find(owner)
            if name is not None and node in graph.tensors:
                pairs.setdefault(name, graph.tensors[node])
            continue
        members = _members_of(owner)
        for key, child in graph.children[node].items():
            # One Keras has made an attribute private, and the other has not.
            spellings = [spelling for spelling in (key, f"_{key}", key.lstrip("_")) if spelling in members]
            if spellings:
                pending.append((members[spellings[0]], child))
    return pairs


def _members_of(owner: object) -> Mapping[str, object]:
    if isinstance(owner, (list, tuple)):
        return {str(index): item for index, item in enumerate(owner)}
    if isinstance(owner, Mapping):
        return owner
    return getattr(owner, "__dict__", {})


def _by_sequence(target: Target, source: Source, tensors: Sequence[str]) -> Pairs:
    """Matches a list of all the weights, as `get_weights` gives it."""
    variables = target.root.weights if keras_kinds.is_layer(target.root) else target.variables.values()
    names = list(filter(None, map(target.variables.find, variables)))
    if [source.tensors[tensor].shape for tensor in tensors] != list(map(target.shape_of, names)):
        return {}
    if source.naming is Naming.SCOPED and target.root_path is not None:
        # The two Keras list a layer's untrained weights in different places, and here the names tell.
        return by_order.in_order(target, names, source, tensors)
    return dict(zip(names, tensors, strict=True))


def by_shape(target: Target, portion: Portion) -> Candidates:
    """Returns for each variable the tensors of its shape."""
    tensors = collections.defaultdict(list)
    for name in portion.paths:
        tensors[portion.source.tensors[name].shape].append(name)
    wanted = collections.Counter(map(target.shape_of, target.listed))
    found = {}
    for name in target.listed:
        shape = target.shape_of(name)
        if shape in tensors:
            # One tensor that two variables could take is no less ambiguous than the reverse.
            found[name] = tensors[shape] * min(2, wanted[shape])
    return found
