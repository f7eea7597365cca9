"""A table in a checkpoint's files, read some rows at a time. TensorFlow would read all of each stored slice."""

from __future__ import annotations

import math
import struct
import uuid
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from tf_hooks.checkpoints.bundle_index import BundleIndex
from tf_hooks.core.api.pieces import InPieces
from tf_hooks.storage import files

# That of CRC-32C, with its bits reversed; and what TensorFlow adds to a checksum that it stores.
_POLYNOMIAL, _MASK = 0x82F63B78, 0xA282EAD8
_ONE, _BITS = 1 << 31, 2**32 - 1


class StoredRows(InPieces):
    """Reading raises `tf.errors.DataLossError` at the end of a slice whose checksum is wrong."""

    def __init__(self, prefix: str, index: BundleIndex, key: str) -> None:
        whole = index.entry_of(key)
        self.shape = tuple(dimension.size for dimension in whole.shape.dim)
        self.dtype = np.dtype(tf.as_dtype(whole.dtype).as_numpy_dtype)
        self._prefix, self._index, self._key, self._entries = prefix, index, key, index.stored_entries_of(key)
        self._row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def is_stored_by_rows(self) -> bool:
        """Only then can it be read."""
        shapes = [tuple(dimension.size for dimension in entry.shape.dim) for entry in self._entries]
        is_whole = sum(entry.size for entry in self._entries) == self.shape[0] * self._row_bytes
        return is_whole and not self.dtype.hasobject and all(shape[1:] == self.shape[1:] for shape in shapes)

    def pieces(self) -> Iterator[tuple[int, np.ndarray]]:
        first = 0
        for entry in self._entries:
            path, checksum = self._prefix + self._index.ending(entry.shard_id), 0
            for rows in self.ranges(0, entry.shape.dim[0].size):
                length = len(rows) * self._row_bytes
                content = files.read(path, length, start=entry.offset + rows.start * self._row_bytes)
                if len(content) < length:
                    raise tf.errors.DataLossError(None, None, f"the data of {self._key} is cut short")
                checksum = _times(checksum, _shift_by(length)) ^ _checksum_of(content)
                yield first + rows.start, np.frombuffer(content, self.dtype).reshape(len(rows), *self.shape[1:])
            if checksum != _unmasked(entry.crc32c):
                raise tf.errors.DataLossError(None, None, f"the checksum of {self._key} does not match")
            first += entry.shape.dim[0].size

    def check(self) -> None:
        for _ in self.pieces():
            pass


def _checksum_of(content: bytes) -> int:
    """Python has no CRC-32C, but a TFRecord ends with that of its content."""
    path = f"ram://tf_hooks-{uuid.uuid4().hex}"
    try:
        with tf.io.TFRecordWriter(path) as writer:
            writer.write(content)
        with tf.io.gfile.GFile(path, "rb") as file:
            file.seek(file.size() - 4)
            return _unmasked(*struct.unpack("<I", file.read(4)))
    finally:
        files.discard(path)


def _unmasked(stored: int) -> int:
    rotated = (stored - _MASK) & _BITS
    return (rotated >> 17 | rotated << 15) & _BITS


def _times(left: int, right: int) -> int:
    """Multiplies two polynomials modulo that of the checksum. The highest bit is the constant term."""
    product = 0
    for bit in reversed(range(32)):
        if left >> bit & 1:
            product ^= right
        right = right >> 1 ^ (_POLYNOMIAL if right & 1 else 0)
    return product


def _shift_by(length: int) -> int:
    """Returns the factor by which so many more bytes change the checksum of those before them."""
    factor, square = _ONE, _ONE >> 8
    while length:
        if length & 1:
            factor = _times(factor, square)
        square, length = _times(square, square), length >> 1
    return factor
