"""Reads the HDF5 files of Keras 2 and Keras 3."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from tf_hooks.common import codec
from tf_hooks.common.names import unique
from tf_hooks.warm_starting.sources.source import Source, Stored, natural_order

_MAX_OBJECTS = 1_000_000
_STATE = re.compile(r"(^|/)_?(\w*optimizer|metrics|\w*_metrics|loss_tracker|compile_loss|seed_generators?)/")


def _walk(file: h5py.File) -> dict[str, Any]:
    """Returns every group and dataset by path, and refuses any that leads to another file."""
    found: dict[str, Any] = {}
    pending, seen = [("", file)], {file["/"].id}
    while pending:
        prefix, group = pending.pop()
        for key in group:
            if not isinstance(group.get(key, getlink=True), h5py.HardLink):
                raise ValueError(f"{prefix + key!r} is a link, and links are never followed")
            item = found[prefix + key] = group[key]
            if isinstance(item, h5py.Dataset) and (item.external or item.is_virtual):
                raise ValueError(f"{prefix + key!r} keeps its values in another file, which is never opened")
            if isinstance(item, h5py.Group) and item.id not in seen:
                seen.add(item.id)
                pending.append((f"{prefix}{key}/", item))
            if len(found) > _MAX_OBJECTS:
                raise ValueError(f"it holds over {_MAX_OBJECTS:,} objects")
    return found


def _stored(dataset: h5py.Dataset, *, is_weight: bool = True) -> Stored:
    dtype = codec.dtype_named("bfloat16") if dataset.attrs.get("dtype") == "bfloat16" else dataset.dtype
    return Stored(tuple(dataset.shape), dtype.name, functools.partial(_read, dataset, dtype), is_weight)


def _read(dataset: h5py.Dataset, dtype: np.dtype) -> np.ndarray:
    array = np.asarray(dataset[()])
    return array.view(dtype) if array.dtype.kind == "V" else array


def read_hdf5(path: str, shards: Sequence[h5py.File]) -> Source:
    objects: dict[str, Any] = {}
    for shard in shards:
        for key, item in _walk(shard).items():
            if key not in objects or "name" in item.attrs:
                objects[key] = item
    datasets = {
        key: objects[key] for key in sorted(objects, key=natural_order) if isinstance(objects[key], h5py.Dataset)
    }
    if any(re.search(r"(^|/)vars/[^/]+$", key) for key in datasets):
        return _keras3(path, objects, datasets)
    return _keras2(path, datasets)


def _keras3(path: str, objects: dict[str, Any], datasets: dict[str, Any]) -> Source:
    def layer_name(group: str) -> str | None:
        name = objects[f"{group}/vars"].attrs.get("name") if f"{group}/vars" in objects else None
        return name if isinstance(name, str) else None

    source = Source(path, "Keras 3", naming="indexed")
    for key, dataset in datasets.items():
        parts, name = key.split("/"), key
        is_weight = not _STATE.search(key.replace("layers/", "layers:"))
        if is_weight and (len(parts) == 2 or layer_name("/".join(parts[:-2]))):
            owners = [layer_name("/".join(parts[:end])) for end in range(1, len(parts) - 1)]
            name = unique("/".join([*filter(None, owners), parts[-1]]), source.tensors)
        elif is_weight:
            source.naming = "none"
        source.tensors[name], source.aliases[key] = _stored(dataset, is_weight=is_weight), name
    iterations = next(
        (key for key in ("optimizer/inner_optimizer/vars/0", "optimizer/vars/0") if key in datasets), None
    )
    if iterations and datasets[iterations].shape == ():
        source.step = int(datasets[iterations][()])
    return source


def _keras2(path: str, datasets: dict[str, Any]) -> Source:
    source = Source(path, "Keras 2 HDF5", naming="keras2")
    # A weight lies at <layer>/<its own name>, and that name usually starts with the layer's again.
    for key, dataset in datasets.items():
        is_weight = not key.startswith("optimizer_weights/")
        inside = key.removeprefix("model_weights/").removesuffix(":0")
        group, _, name = inside.partition("/")
        if is_weight and group != "top_level_model_weights" and not name.startswith(f"{group}/"):
            name = name if f"/{group}/" in name else inside
        name = unique(name or inside, source.tensors)
        source.tensors[name], source.aliases[inside] = _stored(dataset, is_weight=is_weight), name
        if not is_weight and re.search(r"(^|/)iter(ation)?$", name):
            source.step = int(dataset[()])
        elif is_weight:
            source.aliases.setdefault(inside.partition("/")[2], name)
    return source
