"""Reads `.keras` and `.weights.h5` files, from Keras 3 or tf_keras."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tf_hooks.common.unique_names import unique
from tf_hooks.frontends.keras.flavors.keras3 import file_layout
from tf_hooks.warm_starting.sources import hdf5
from tf_hooks.warm_starting.sources.source import Format, Naming, Source

_STATE = re.compile(r"(^|/)_?(\w*optimizer|metrics|\w*_metrics|loss_tracker|compile_loss|seed_generators?)/")
#: Where an optimizer's variables lie: inside one that scales the loss, or else at the top.
OPTIMIZER_KEYS = ("optimizer/inner_optimizer/vars", "optimizer/vars")


def is_its_format(contents: hdf5.Hdf5Contents) -> bool:
    return any(re.search(r"(^|/)vars/[^/]+$", key) for key in contents.datasets)


def read(path: str, contents: hdf5.Hdf5Contents) -> Source:
    """Lists the weights as `<layer>/<number>` where the file has names for layers, and otherwise by their keys."""
    source = Source(path, Format.KERAS_3, naming=Naming.NUMBERED)
    layer_names = {}
    for key, group in contents.groups.items():
        if key.endswith("/vars") and isinstance(group.attrs.get("name"), str):
            layer_names[_tidy(key).removesuffix("/vars")] = group.attrs["name"]
    source.layer_keys = {_path_of(key, layer_names): key for key in layer_names if not _is_state(f"{key}/")}

    for written_key, dataset in contents.datasets.items():
        key = _tidy(written_key)
        name = written_key.replace("\\", "/")
        is_weight = not _is_state(key)
        owner, _, number = f"/{key}".rpartition("/vars/")
        owner = owner.lstrip("/")
        if is_weight and (not owner or owner in layer_names):
            name = unique(f"{_path_of(owner, layer_names)}/{number}".lstrip("/"), source.tensors)
        elif is_weight:
            source.naming = Naming.NONE
        source.tensors[name] = hdf5.stored(dataset, is_weight=is_weight)
        source.aliases[written_key] = name
        if is_weight:
            source.keys[name] = key

    for optimizer in OPTIMIZER_KEYS:
        count = source.tensors.get(f"{optimizer}/0")
        if count is not None and count.shape == ():
            source.step = int(count.read())
            break
    return source


def _tidy(key: str) -> str:
    """Files from Windows have backslashes, and early versions have another name for a model's layers."""
    return key.replace("\\", "/").replace("_layer_checkpoint_dependencies", "layers")


def _is_state(key: str) -> bool:
    # What follows `layers/` is the name of a class, which may end in anything.
    return bool(_STATE.search(key.replace("layers/", "layers:")))


def _path_of(key: str, layer_names: Mapping[str, str]) -> str:
    parts = key.split("/")
    owners = ["/".join(parts[:end]) for end in range(1, len(parts) + 1)]
    return "/".join(layer_names[owner] for owner in owners if owner in layer_names)


def add_config(source: Source, config: Mapping[str, Any]) -> None:
    """Takes names from a `.keras` file's config. Before Keras 3.6, the weights themselves have none."""
    if source.naming is Naming.NONE:
        source.layer_keys = dict(_layer_keys(config, "", ""))
    optimizer = (config.get("compile_config") or {}).get("optimizer")
    if isinstance(optimizer, dict):
        source.optimizer = optimizer.get("config", {}).get("inner_optimizer", optimizer).get("class_name")


def _layer_keys(model: Mapping[str, Any], path: str, key: str) -> Iterator[tuple[str, str]]:
    if model.get("class_name") not in ("Sequential", "Functional", "Model"):
        return
    counts: collections.Counter[str] = collections.Counter()
    for layer in model["config"].get("layers", ()):
        inner_path = path + str(layer["config"].get("name"))
        inner_key = f"{key}layers/{file_layout.key_in_a_list(layer['class_name'], counts)}"
        yield inner_path, inner_key
        yield from _layer_keys(layer, f"{inner_path}/", f"{inner_key}/")
