"""Stable names for a model's layers, variables and optimizers."""

from __future__ import annotations

import collections
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from tf_hooks.core.bridge import models, optimizers

_NUMBERED = re.compile(r"(.*?)(?:_([0-9]{1,9}))?", re.DOTALL)


def unique(name: str, taken: Collection[str]) -> str:
    """Returns `name`, or `name_1`, `name_2`... if it is taken."""
    number, result = 0, name
    while result in taken:
        number += 1
        result = f"{name}_{number}"
    return result


def layers_of(root: Any) -> dict[str, Any]:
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


def _attributes(owner: Any, kind: type | tuple[type, ...]) -> Iterator[tuple[str, Any]]:
    """Yields the attributes of one kind, also from inside lists and dicts."""
    for name, value in list(vars(owner).items()):
        if isinstance(value, kind):
            yield name, value
        elif isinstance(value, (list, tuple, dict)) and not name.startswith("_self_"):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if isinstance(item, kind):
                    yield f"{name}_{key}", item


def plain_name(variable: Any) -> str:
    return str(variable.name).removesuffix(":0")


def weights_of(layers: Mapping[str, Any]) -> dict[str, Any]:
    """Returns every weight as `<layer>/<weight>`, and any plain `tf.Variable` that a layer holds."""
    found: dict[str, Any] = {}
    seen: set[int] = set()
    for path, layer in layers.items():
        plain = [variable for _, variable in _attributes(layer, tf.Variable)]
        for variable in (*models.own_weights(layer), *plain):
            if id(models.raw(variable)) not in seen and models.raw(variable) is not None:
                seen.add(id(models.raw(variable)))
                name = plain_name(variable).rpartition("/")[2]
                found[unique(f"{path}/{name}".lstrip("/"), found)] = variable
    return found


def seeds_of(layers: Mapping[str, Any]) -> dict[str, Any]:
    found = {}
    for path, layer in layers.items():
        generators = [generator.state for _, generator in _attributes(layer, tf.random.Generator)]
        for index, state in enumerate([*models.own_seeds(layer), *generators]):
            found[f"{path}/seed{index}".lstrip("/")] = state
    if (shared := models.global_seed()) is not None:
        found["global"] = shared
    return found


def optimizers_of(layers: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the optimizers of a model and of the models inside it, under their attribute names."""
    found: dict[str, Any] = {}
    for path, layer in layers.items():
        if isinstance(layer, keras.Model):
            for attribute, optimizer in _attributes(layer, keras.optimizers.Optimizer):
                parts = getattr(optimizer, "optimizers", [optimizer])
                for part in parts:
                    if not any(part is known for known in found.values()):
                        found[unique(f"{path}/{attribute}".lstrip("/"), found)] = part
    return found


def slots_of(optimizer: Any, weights: Mapping[str, Any]) -> dict[str, Any]:
    """Returns an optimizer's variables, a slot as `<weight>/<slot>`: `dense/kernel/momentum`."""
    names = {id(models.raw(variable)): name for name, variable in weights.items()}
    owners = collections.defaultdict(list)
    for index, variable in enumerate(optimizers.trained_variables(optimizer)):
        # Keras 3.8 calls each of Adagrad's slots just `accumulator`: those go under the empty stem.
        for stem in (re.sub("[/:]", "_", getattr(variable, "path", variable.name)) + "_", ""):
            owners[stem].append(names.get(id(models.raw(variable)), f"variable{index}"))
    found: dict[str, Any] = {}
    uses: collections.Counter[str] = collections.Counter()
    for variable in optimizers.own_variables(optimizers.inner(optimizer)):
        name = variable.name
        cuts = [0] if name == "accumulator" else [index + 1 for index, char in enumerate(name) if char == "_"]
        for cut in reversed(cuts):
            if uses[name] < len(owners.get(name[:cut], ())):
                uses[name] += 1
                name = f"{owners[name[:cut]][uses[name] - 1]}/{name[cut:]}"
                break
        found[unique(name, found)] = variable
    if optimizers.scales_loss(optimizer):
        found.update({f"loss_scale/{variable.name}": variable for variable in optimizers.own_variables(optimizer)})
    return found


def automatic_stems(layers: Iterable[Any]) -> frozenset[str]:
    """Returns the names that Keras numbers by itself among these layers and their weights."""
    return frozenset({"variable", *map(models.automatic_name, layers)})


def split_number(part: str) -> tuple[str, int]:
    stem, number = _NUMBERED.fullmatch(part).groups()  # type: ignore[union-attr]
    return stem, int(number or 0)


def renumbered(names: Iterable[str], stems: Collection[str]) -> dict[str, str]:
    """Maps each name to the one that it would have if its parent's automatic names counted from zero.

    Among `dense_2/kernel` and `dense_3/kernel`, these are `dense/kernel` and `dense_1/kernel`.
    """
    paths = {name: name.split("/") for name in names}
    siblings = collections.defaultdict(set)
    for parts in paths.values():
        for depth, part in enumerate(parts):
            stem, number = split_number(part)
            if stem in stems:
                siblings[(*parts[:depth], stem)].add(number)
    ranks = {key: {number: rank for rank, number in enumerate(sorted(group))} for key, group in siblings.items()}

    def renumber(parts: list[str], depth: int) -> str:
        stem, number = split_number(parts[depth])
        if stem not in stems:
            return parts[depth]
        rank = ranks[(*parts[:depth], stem)][number]
        return f"{stem}_{rank}" if rank else stem

    return {name: "/".join(renumber(parts, depth) for depth in range(len(parts))) for name, parts in paths.items()}


class Directory(dict[str, Any]):
    """Things by name, which also answers to `dense` for `dense_2`, and to the end of a path if that is unique."""

    def __init__(self, things: Mapping[str, Any], stems: Collection[str]) -> None:
        super().__init__(things)
        self.portable = renumbered(things, stems)
        self.by_portable = {portable: name for name, portable in self.portable.items()}
        self._by_id = {id(thing): name for name, thing in things.items()}

    def find(self, wanted: Any) -> str | None:
        """Returns the name of a thing given as itself or by any of its names."""
        if not isinstance(wanted, str):
            return self._by_id.get(id(wanted))
        if wanted in self:
            return wanted
        endings = [name for name in self if name.endswith("/" + wanted)]
        return self.by_portable.get(wanted) or (endings[0] if len(endings) == 1 else None)
