"""Lists what HDF5 files hold, and follows nothing that leads out of them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import h5py
import numpy as np

from tf_hooks.common import codec
from tf_hooks.warm_starting.sources.source import SourceTensor, natural_order

_MAX_OBJECTS = 1_000_000


@dataclasses.dataclass
class Hdf5Contents:
    """The objects of a file or of its shards.

    Attributes:
        groups: By path. The root has the empty one.
        datasets: By path, in natural order.
    """

    groups: dict[str, h5py.Group]
    datasets: dict[str, h5py.Dataset]


def contents_of(shards: Sequence[h5py.File]) -> Hdf5Contents:
    groups: dict[str, h5py.Group] = {"": shards[0]}
    datasets: dict[str, h5py.Dataset] = {}
    for shard in shards:
        for key, item in _walk(shard).items():
            if isinstance(item, h5py.Dataset):
                datasets.setdefault(key, item)
            elif key not in groups or "name" in item.attrs:
                groups[key] = item
    return Hdf5Contents(groups, {key: datasets[key] for key in sorted(datasets, key=natural_order)})


def _walk(file: h5py.File) -> dict[str, h5py.HLObject]:
    found: dict[str, h5py.HLObject] = {}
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


def stored(dataset: h5py.Dataset, *, is_weight: bool) -> SourceTensor:
    dtype = dataset.dtype
    if dataset.attrs.get("dtype") == "bfloat16":
        dtype = codec.dtype_named("bfloat16")
    return SourceTensor(tuple(dataset.shape or ()), dtype.name, functools.partial(_read, dataset, dtype), is_weight)


def _read(dataset: h5py.Dataset, dtype: np.dtype) -> np.ndarray:
    array = np.asarray(dataset[()])
    return array.view(dtype) if array.dtype.kind == "V" else array
