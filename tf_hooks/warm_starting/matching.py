"""Finds each variable in a source by its name."""

from __future__ import annotations

import collections
import re
from collections.abc import Collection

import keras

from tf_hooks.core.state import naming
from tf_hooks.frontends.keras3 import models as models3
from tf_hooks.warm_starting.sources.source import Source
from tf_hooks.warm_starting.targets import Target


def by_name(target: Target, source: Source) -> dict[str, list[str]]:
    """Returns the tensors that each variable's own name could mean: more than one is an ambiguity."""
    if source.naming == "none":
        return {}
    ours = [{name: spelled_for(source, target, name, name) for name in target.variables}]
    theirs = [{name: name for name in source.weights}]
    if source.naming == "keras2":
        theirs = [{name: re.sub(r"/depthwise_kernel$", "/kernel", name) for name in source.weights}]
        if "_kernel" in "".join(target.variables):
            theirs.append({name: name for name in source.weights})
        theirs += [{name: path.partition("/")[2] or path for name, path in view.items()} for view in theirs]
        ours.append({name: _without_models(target, name) for name in target.variables})
    found = max((_align(mine, other, target.stems) for mine in ours for other in theirs), key=len)
    for name in target.variables:
        # A key or a name of state, such as global_step, is taken only as it is written.
        if name not in found and (exact := source.find(name)) and not source.tensors[exact].is_weight:
            found[name] = [exact]
    return found


def spelled_for(source: Source, target: Target, variable: str, name: str) -> str:
    """Returns `<layer>/<weight>` as `<layer>/<index>` where the source numbers a layer's weights."""
    layer = target.layers.get(variable.rpartition("/")[0])
    path, _, leaf = name.rpartition("/")
    if source.naming != "indexed" or layer is None or leaf.isdecimal():
        return name
    key = models3.keys_in_keras_files(layer).get(id(target.variables[variable]))
    return name if key is None else f"{path}/{key}".lstrip("/")


def _without_models(target: Target, name: str) -> str:
    parts = name.split("/")
    return "/".join(
        part
        for depth, part in enumerate(parts)
        if not isinstance(target.layers.get("/".join(parts[: depth + 1])), keras.Model)
    )


def _unrepeated(view: dict[str, str]) -> dict[str, str]:
    counts = collections.Counter(view.values())
    return {path: name for name, path in view.items() if counts[path] == 1}


def _family(path: str, stems: Collection[str]) -> tuple[str, ...]:
    return tuple(stem if (stem := naming.split_number(part)[0]) in stems else part for part in path.split("/"))


def _align(mine: dict[str, str], other: dict[str, str], stems: Collection[str]) -> dict[str, list[str]]:
    """Matches paths, automatic names by their order."""
    ours, theirs = _unrepeated(mine), _unrepeated(other)
    by_order = {portable: path for path, portable in naming.renumbered(theirs, stems).items()}
    families: list[dict[tuple[str, ...], set[str]]] = [collections.defaultdict(set), collections.defaultdict(set)]
    for side, paths in zip(families, (ours, theirs), strict=True):
        for path in paths:
            side[_family(path, stems)].add(path)
    found = {}
    for path, portable in naming.renumbered(ours, stems).items():
        candidates = [by_order[portable]] if portable in by_order else []
        # All of our names being there among others may mean a part of that very model, or just other numbers.
        if families[0][_family(path, stems)] <= families[1][_family(path, stems)] and path not in candidates:
            same = families[0][_family(path, stems)] == families[1][_family(path, stems)]
            candidates = [path] if same else [*candidates, path]
        if candidates:
            found[ours[path]] = [theirs[candidate] for candidate in candidates]
    return found
