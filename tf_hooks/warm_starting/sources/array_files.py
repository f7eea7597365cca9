"""Reads and writes safetensors and `.npz` files."""

from __future__ import annotations

import functools
import json
import math
import re
import struct
import zipfile
from collections.abc import Mapping

import numpy as np

from tf_hooks.common import codec
from tf_hooks.warm_starting.sources import averages
from tf_hooks.warm_starting.sources.source import (
    MAX_JSON_BYTES,
    Format,
    Naming,
    Source,
    SourceTensor,
    natural_order,
    unreadable,
)

_SAFETENSORS_DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"C{bits}": f"complex{bits}" for bits in (64, 128)},
    "BF16": "bfloat16",
    "BOOL": "bool",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
}


def read_safetensors(path: str, shards: list[str]) -> Source:
    """Lists the tensors of local files. `path` is what the user calls them."""
    source = Source(path, Format.SAFETENSORS)
    metadata: dict[str, str] = {}
    for shard in shards:
        with open(shard, "rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            if length > MAX_JSON_BYTES:
                raise ValueError(f"its header is over the limit of {MAX_JSON_BYTES:,} bytes")
            header = json.loads(file.read(length))
            room = file.seek(0, 2) - 8 - length
        metadata = header.pop("__metadata__", None) or {}
        for name, entry in header.items():
            shape, kind = tuple(entry["shape"]), entry["dtype"]
            if kind not in _SAFETENSORS_DTYPES:
                message = f"{name} in {path} has the dtype {kind}, which cannot be read. Save it as F32 or BF16."
                source.tensors[name] = unreadable(shape, kind, message)
                continue
            dtype = codec.dtype_named(_SAFETENSORS_DTYPES[kind])
            begin, end = entry["data_offsets"]
            if not 0 <= begin <= end <= room or end - begin != math.prod(shape) * dtype.itemsize:
                raise ValueError(f"{name!r} does not fit in the file, which may have been cut short")
            read = functools.partial(_read_at, shard, 8 + length + begin, dtype, shape)
            source.tensors[name] = SourceTensor(shape, dtype.name, read)
    return averages.described(source, metadata[averages.KEY]) if averages.KEY in metadata else source


def write_safetensors(path: str, tensors: Mapping[str, SourceTensor], description: str) -> None:
    """Reads one tensor at a time, which the library's writer does not."""
    kinds = {name: kind for kind, name in _SAFETENSORS_DTYPES.items()}
    header: dict[str, object] = {"__metadata__": {averages.KEY: description}}
    end = 0
    for name, tensor in tensors.items():
        if tensor.dtype not in kinds:
            raise ValueError(f"{name} holds {tensor.dtype} values, which cannot be written to an average.")
        begin, end = end, end + math.prod(tensor.shape) * codec.dtype_named(tensor.dtype).itemsize
        header[name] = {
            "dtype": kinds[tensor.dtype],
            "shape": list(map(int, tensor.shape)),
            "data_offsets": [begin, end],
        }
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for tensor in tensors.values():
            file.write(np.ascontiguousarray(tensor.read()).reshape(-1).view(np.uint8).data)


def _read_at(path: str, offset: int, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    return np.fromfile(path, np.uint8, math.prod(shape) * dtype.itemsize, offset=offset).view(dtype).reshape(shape)


def read_npz(path: str, archive: zipfile.ZipFile) -> Source:
    """Lists the arrays of an open archive."""

    def read(member: str) -> np.ndarray:
        with archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    source = Source(path, Format.NPZ)
    for member in archive.namelist():
        if member == averages.KEY:
            continue
        with archive.open(member) as file:
            if np.lib.format.read_magic(file) == (1, 0):
                shape, _, dtype = np.lib.format.read_array_header_1_0(file)
            else:
                shape, _, dtype = np.lib.format.read_array_header_2_0(file)
        name = member.removesuffix(".npy")
        if dtype.hasobject:
            message = f"{name} in {path} holds pickled objects, which are never loaded. Save each array by itself."
            source.tensors[name] = unreadable(shape, dtype.name, message)
        else:
            source.tensors[name] = SourceTensor(shape, dtype.name, functools.partial(read, member))
    if all(re.fullmatch(r"arr_[0-9]+", name) for name in source.tensors):
        source.naming = Naming.NONE
        source.order = sorted(source.tensors, key=natural_order)
    if averages.KEY not in archive.namelist():
        return source
    with archive.open(averages.KEY) as file:
        return averages.described(source, file.read(MAX_JSON_BYTES))


def write_npz(path: str, tensors: Mapping[str, SourceTensor], description: str) -> None:
    """Reads one tensor at a time. A float type that NumPy lacks becomes float32."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, tensor in tensors.items():
            array = tensor.read()
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(
                    file, array.astype("float32") if array.dtype.kind == "V" else array, allow_pickle=False
                )
        archive.writestr(averages.KEY, description)
