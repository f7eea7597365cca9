"""Finds variables by their own names, and by those of their layers."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Iterator, Mapping

from tf_hooks.core.state import stable_names
from tf_hooks.frontends import keras_kinds
from tf_hooks.warm_starting.matching import by_order, by_path
from tf_hooks.warm_starting.matching.source_prefix import Candidates, Pairs, Portion
from tf_hooks.warm_starting.sources.source import Format, Naming
from tf_hooks.warm_starting.targets import Target

#: Takes a path, and returns the part of it to compare.
View = Callable[[str], str]
_MODEL_STEMS = ("sequential", "model", "functional")


def by_name(target: Target, portion: Portion) -> Candidates:
    """Returns the tensors that the names of each variable and its layers could mean."""
    source = portion.source
    if source.format is Format.KERAS_3:
        return _among_numbered(target, portion)
    if source.naming is Naming.NONE:
        return {}
    if source.naming is Naming.PLAIN:
        return aligned({name: name for name in target.variables}, portion.paths, target.stems)
    best: Candidates = {}
    for our_view, their_view in _views(target):
        found = _among_scopes(target, portion, our_view, their_view)
        if len(found) > len(best):
            best = found
        if best.keys() >= target.listed.keys():
            break
    return best


def _views(target: Target) -> Iterator[tuple[View, View]]:
    """Whether a name of Keras 2 has the models around its layer in it depends on how the model was built."""
    models = {layer.name for layer in target.layers.values() if keras_kinds.is_model(layer)}

    def whole(path: str) -> str:
        return path

    def without_the_first(path: str) -> str:
        return path.partition("/")[2] or path

    def without_models(path: str) -> str:
        *scopes, leaf = path.split("/")
        layers = [scope for scope in scopes if scope not in models and _stem(scope) not in _MODEL_STEMS]
        return "/".join([*layers, leaf])

    def without_inner_models(path: str) -> str:
        first, slash, rest = path.partition("/")
        return first + slash + without_models(rest)

    yield whole, whole
    yield whole, without_the_first
    yield target.without_models, whole
    yield target.without_models, without_the_first
    yield without_inner_models, without_inner_models
    yield target.without_models, without_models


def _among_scopes(target: Target, portion: Portion, our_view: View, their_view: View) -> Candidates:
    theirs = {tensor: their_view(path) for tensor, path in portion.paths.items()}
    found = aligned({name: our_view(name) for name in target.variables}, theirs, target.stems)
    if found.keys() >= target.listed.keys():
        return found

    tensors_by_scope = collections.defaultdict(list)
    for tensor in filter(theirs.__contains__, portion.source.order):
        for scope in _scopes_of(theirs[tensor]):
            tensors_by_scope[scope].append(tensor)

    def pair(layer: str, scope: str) -> Pairs:
        tensors = tensors_by_scope[scope]
        has_inner_names = any("/" in theirs[tensor].removeprefix(f"{scope}/") for tensor in tensors)
        if keras_kinds.is_model(target.layers[layer]) and has_inner_names:
            return {}
        return by_order.in_order(target, target.weights_in_order(layer), portion.source, tensors)

    ours = {}
    for layer in _layers_with_weights(target):
        # A view may leave out this very layer.
        viewed = our_view(f"{layer}/").removesuffix("/")
        if viewed.rpartition("/")[2] == layer.rpartition("/")[2]:
            ours[layer] = viewed
    scopes = aligned(ours, {scope: scope for scope in tensors_by_scope}, target.stems)
    return _completed(target, found, scopes, pair)


def _among_numbered(target: Target, portion: Portion) -> Candidates:
    source = portion.source
    found = {}
    if source.naming is Naming.NUMBERED:
        ours = {name: by_path.numbered(target, name, name) for name in target.listed}
        found = aligned(ours, portion.paths, target.stems)
    if found.keys() >= target.listed.keys():
        return found

    scopes = {scope for key in source.keys.values() for scope in _scopes_of(key)}
    theirs = {
        key: portion.rest_of(path)
        for path, key in source.layer_keys.items()
        if key in scopes and path.startswith(portion.prefix) and key != portion.key
    }
    keys = aligned({layer: layer for layer in _layers_with_weights(target)}, theirs, target.stems)

    def pair(layer: str, key: str) -> Pairs:
        if keras_kinds.is_model(target.layers[layer]) and source.naming is Naming.NUMBERED:
            return {}
        return by_path.by_place(target, layer, source, key)

    return _completed(target, found, keys, pair)


def _completed(target: Target, found: Candidates, saved: Candidates, pair: Callable[[str, str], Pairs]) -> Candidates:
    """Adds the weights of layers that have been found, though the weights' own names differ.

    Args:
        target: The variables.
        found: What their own names have matched.
        saved: For each layer's path, the source's layers that its name could mean.
        pair: Takes one of each, and matches their weights.
    """
    found = dict(found)
    for layer in sorted(saved, key=lambda path: path.count("/"), reverse=True):
        if found.keys() >= set(target.weights_in_order(layer)):
            continue
        added = collections.defaultdict(list)
        for saved_layer in saved[layer]:
            pairs = pair(layer, saved_layer)
            if any(pairs[name] not in found[name] for name in pairs.keys() & found.keys()):
                continue
            for name in pairs.keys() - found.keys():
                if not _names_differ(target, layer, name, pairs[name]):
                    added[name].append(pairs[name])
        found.update(added)
    return found


def _names_differ(target: Target, layer: str, variable: str, tensor: str) -> bool:
    """Whether the user has named an inner layer in one way here, and in another in the source."""
    ours, theirs = variable.split("/")[:-1], tensor.split("/")[:-1]
    inner = ours[layer.count("/") + 1 :]
    has_new_name = any(not target.is_automatic(part) and part not in theirs for part in inner)
    return has_new_name and any(not target.is_automatic(part) and part not in ours for part in theirs[1:])


def _layers_with_weights(target: Target) -> list[str]:
    scopes = {scope for name in target.listed for scope in _scopes_of(name)}
    return [path for path in target.layers if path in scopes]


def _scopes_of(path: str) -> list[str]:
    """Returns `a` and `a/b` for `a/b/c`."""
    parts = path.split("/")
    return ["/".join(parts[:end]) for end in range(1, len(parts))]


def _stem(part: str) -> str:
    return stable_names.split_number(part)[0]


def aligned(ours: Mapping[str, str], theirs: Mapping[str, str], stems: Collection[str]) -> Candidates:
    """Matches things whose paths are equal, automatic names by their order.

    Args:
        ours: The path of each thing to find.
        theirs: The path of each thing to choose from.
        stems: The names that Keras numbers by itself.
    """
    our_things, their_things = _by_path(ours), _by_path(theirs)
    our_families, their_families = _families(our_things, stems), _families(their_things, stems)
    by_portable_name = {portable: path for path, portable in stable_names.renumbered(their_things, stems).items()}
    found = {}
    for path, portable in stable_names.renumbered(our_things, stems).items():
        family = stable_names.family(path, stems)
        paths = []
        if portable in by_portable_name:
            paths.append(by_portable_name[portable])
        if our_families[family] == their_families[family]:
            paths = [path]
        elif our_families[family] < their_families[family] and path not in paths:
            # All of our names being there among others may mean a part of that very model, or just other numbers.
            paths.append(path)
        if paths:
            found[our_things[path]] = [their_things[one] for one in paths]
    return found


def _by_path(paths: Mapping[str, str]) -> dict[str, str]:
    """Leaves out a path that two things share."""
    counts = collections.Counter(paths.values())
    return {path: thing for thing, path in paths.items() if counts[path] == 1}


def _families(paths: Collection[str], stems: Collection[str]) -> dict[str, set[str]]:
    families = collections.defaultdict(set)
    for path in paths:
        families[stable_names.family(path, stems)].add(path)
    return families
