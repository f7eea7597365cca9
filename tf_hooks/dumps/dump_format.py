"""The dump file format: records of named tensors, one after another."""

from __future__ import annotations

import json
import math
import os
import struct
import time
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from tf_hooks.common import codec
from tf_hooks.common.format_versions import check_version
from tf_hooks.health import pills
from tf_hooks.storage import files

VERSION = 1
SUFFIX = ".tfdump"
MAX_HEADER_BYTES = 256 * 2**20
_MAGIC = b"TFHD"
# Magic, version, header length, payload length.
_PREAMBLE = struct.Struct("<4sHIQ")


class Tensor(NamedTuple):
    """A tensor about to be written."""

    name: str
    op_type: str
    debug_op: str
    value: np.ndarray
    #: Whether the tensor, which `value` may only summarize, holds a NaN or an Inf.
    bad: bool = False


class DumpedTensor(NamedTuple):
    """Where a written tensor is, and what is known of it without reading it."""

    step: int
    name: str
    op_type: str
    debug_op: str
    dtype: str
    shape: tuple[int, ...]
    size: int
    bad: bool
    path: str
    offset: int

    @property
    def node_name(self) -> str:
        return self.name.rpartition(":")[0] or self.name

    def read(self) -> np.ndarray:
        raw = files.read(self.path, self.size, start=self.offset) if self.size else b""
        if self.dtype == "string":
            return np.array([text.encode("latin-1") for text in json.loads(raw)], object).reshape(self.shape)
        return np.frombuffer(bytearray(raw), codec.dtype_named(self.dtype)).reshape(self.shape)


def tensor(name: str, op_type: str, value: Any, debug_op: str = "DebugIdentity") -> Tensor:
    array = np.asarray(value, object) if isinstance(value, bytes) else pills.as_array(value)
    if debug_op == "DebugIdentity":
        return Tensor(name, op_type, debug_op, array, bool(pills.bad_values(array).any()))
    pill = pills.health_pill(array)
    return Tensor(name, op_type, debug_op, pill.to_array(), not pill.is_finite)


class DumpRecord:
    """One step's tensors, ready to append."""

    def __init__(self, step: int, tensors: Sequence[Tensor]) -> None:
        self._payloads = [_payload(item.value) for item in tensors]
        rows = [
            [t.name, t.op_type, t.debug_op, _dtype_name(t.value), t.value.shape, len(payload), t.bad]
            for t, payload in zip(tensors, self._payloads, strict=True)
        ]
        header = json.dumps(
            {"step": step, "time": round(time.time(), 3), "tensors": rows}, separators=(",", ":")
        ).encode()
        self.tensor_bytes = sum(map(len, self._payloads))
        self._head = _PREAMBLE.pack(_MAGIC, VERSION, len(header), self.tensor_bytes) + header
        self.overhead = len(self._head)

    def as_bytes(self) -> bytes:
        return b"".join([self._head, *self._payloads])

    def append_to(self, path: str) -> None:
        """Appends the record whole, or not at all."""
        before = os.path.getsize(path) if os.path.exists(path) else 0
        try:
            with open(path, "ab") as file:
                file.writelines([self._head, *self._payloads])
        except BaseException:
            if before and os.path.exists(path):
                os.truncate(path, before)
            elif os.path.exists(path):
                os.remove(path)
            raise


def _dtype_name(array: np.ndarray) -> str:
    return "string" if array.dtype.kind in "OSU" else array.dtype.name


def _payload(array: np.ndarray) -> bytes | memoryview:
    if array.dtype.kind not in "OSU":
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    texts = [(item.encode() if isinstance(item, str) else item).decode("latin-1") for item in array.ravel().tolist()]
    return json.dumps(texts).encode()


def _records(path: str) -> Iterator[tuple[BinaryIO, int, int]]:
    """Yields the open file at each whole record's header, with the lengths of header and payload."""
    with files.opened(path) as file:
        end = file.seek(0, os.SEEK_END)
        file.seek(0)
        while True:
            preamble = file.read(_PREAMBLE.size)
            if len(preamble) < _PREAMBLE.size:
                return
            magic, version, header_length, payload_length = _PREAMBLE.unpack(preamble)
            following = file.tell() + header_length + payload_length
            if magic != _MAGIC or header_length > MAX_HEADER_BYTES or following > end:
                return
            check_version(version, VERSION, path)
            yield file, header_length, payload_length
            file.seek(following)


def tensor_bytes_in(path: str) -> int:
    return sum(payload_length for _, _, payload_length in _records(path))


def scan(path: str) -> Iterator[DumpedTensor]:
    """Yields a file's tensors, up to where a killed writer stopped."""
    for file, header_length, payload_length in _records(path):
        try:
            header = json.loads(file.read(header_length))
            offset, found = file.tell(), []
            for name, op_type, debug_op, dtype, shape, size, bad in header["tensors"]:
                if size < 0 or (dtype != "string" and size != math.prod(shape) * codec.dtype_named(dtype).itemsize):
                    return
                found.append(
                    DumpedTensor(
                        int(header["step"]), name, op_type, debug_op, dtype, tuple(shape), size, bad, path, offset
                    )
                )
                offset += size
        except (ValueError, KeyError, TypeError, RecursionError):
            return
        if offset - file.tell() != payload_length:
            return
        yield from found
