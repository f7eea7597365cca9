"""Reads safetensors and `.npz` files."""

from __future__ import annotations

import functools
import json
import math
import re
import struct
import zipfile

import numpy as np

from tf_hooks.common import codec
from tf_hooks.warm_starting.sources.source import MAX_JSON_BYTES, Source, Stored, natural_order

_SAFETENSORS_KINDS = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint", "C": "complex"}
_SAFETENSORS_OTHERS = {"BOOL": "bool", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}


def read_safetensors(path: str, shards: list[str]) -> Source:
    source = Source(path, "safetensors")
    for shard in shards:
        with open(shard, "rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            if length > MAX_JSON_BYTES:
                raise ValueError(f"its header is over the limit of {MAX_JSON_BYTES:,} bytes")
            header, room = json.loads(file.read(length)), file.seek(0, 2) - 8 - length
        for name, entry in header.items():
            if name == "__metadata__":
                continue
            kind = entry["dtype"].rstrip("0123456789")
            dtype = codec.dtype_named(
                _SAFETENSORS_OTHERS.get(entry["dtype"]) or _SAFETENSORS_KINDS[kind] + entry["dtype"][len(kind) :]
            )
            shape, (begin, end) = tuple(entry["shape"]), entry["data_offsets"]
            if not 0 <= begin <= end <= room or end - begin != math.prod(shape) * dtype.itemsize:
                raise ValueError(f"{name!r} does not fit in the file, which may have been cut short")
            source.tensors[name] = Stored(
                shape, dtype.name, functools.partial(_read_at, shard, 8 + length + begin, dtype, shape)
            )
    return source


def _read_at(path: str, offset: int, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    return np.fromfile(path, np.uint8, math.prod(shape) * dtype.itemsize, offset=offset).view(dtype).reshape(shape)


def read_npz(path: str, archive: zipfile.ZipFile) -> Source:
    def read(member: str) -> np.ndarray:
        with archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    source = Source(path, "npz")
    for member in archive.namelist():
        with archive.open(member) as file:
            first = np.lib.format.read_magic(file) == (1, 0)
            shape, _, dtype = (np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0)(
                file
            )
        if dtype.hasobject:
            raise ValueError(f"{member} holds pickled objects, which are never loaded")
        source.tensors[member.removesuffix(".npy")] = Stored(shape, dtype.name, functools.partial(read, member))
    if all(re.fullmatch(r"arr_[0-9]+", name) for name in source.tensors):
        source.naming, source.sequences = "none", [sorted(source.tensors, key=natural_order)]
    return source
