"""Digests of arrays, files and batches. What is too large to read in a moment is sampled."""

from __future__ import annotations

import hashlib
import math
import os
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_hooks.storage import files, urls

#: An array with more bytes or rows than this is known by a sample of its rows.
_WHOLE_BYTES, _WHOLE_ROWS = 2**28, 2**22
_SAMPLED_BYTES, _SAMPLED_ROWS = 2**25, 4096
#: What is read of all files together, and the least that is read of each.
_BYTES_OF_FILES, _BYTES_OF_A_FILE = 2**27, 3 * 2**12
_BLOCKS_OF_A_FILE = 64
_BYTES_OF_A_REMOTE_FILE = 2**16
_VALUES_OF_A_BATCH = 2**13
#: The digest of a file that is not there, and of a tensor with no rows.
NOTHING = 0


def of_text(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


def of_hashes(hashes: np.ndarray) -> str:
    return hashlib.blake2b(np.ascontiguousarray(hashes).data, digest_size=8).hexdigest()


def is_read_whole(array: Any) -> bool:
    return bool(array.shape[0] <= _WHOLE_ROWS and array.shape[0] * _bytes_in_a_row(array) <= _WHOLE_BYTES)


def _bytes_in_a_row(array: Any) -> int:
    return max(1, math.prod(array.shape[1:]) * int(getattr(array.dtype, "itemsize", 8)))


def of_rows(array: Any) -> np.ndarray:
    """Returns a hash for each row of anything that can be indexed like an array; of a large one, for some rows."""
    if not is_read_whole(array):
        count = min(_SAMPLED_ROWS, max(2, _SAMPLED_BYTES // _bytes_in_a_row(array)))
        array = array[np.unique(np.linspace(0, array.shape[0] - 1, count).astype(np.int64))]
    rows = np.asarray(array[...])
    if not rows.size:
        return np.zeros(len(rows), np.uint64)
    if rows.dtype.hasobject:
        rows = np.array([_as_bytes(item) for item in rows.ravel()], object).reshape(len(rows), -1)
    else:
        rows = np.ascontiguousarray(rows).reshape(len(rows), -1).view(np.uint8)
    with tf.device("CPU:0"):
        return np.asarray(tf.fingerprint(rows)).view(np.uint64).ravel()


def _as_bytes(item: object) -> bytes:
    if isinstance(item, bytes):
        return item
    if isinstance(item, np.ndarray):
        return of_array(item).encode()
    return str(item).encode(errors="backslashreplace")


def of_array(array: Any) -> str:
    """Returns a digest of its shape and of its rows in their order."""
    rows = array if len(array.shape) else np.asarray(array).reshape(1)
    if isinstance(rows, np.ndarray) and not rows.dtype.hasobject and rows.size <= _VALUES_OF_A_BATCH:
        return of_text(array.shape, rows.tobytes())
    return of_text(tuple(array.shape), of_hashes(of_rows(rows)))


def joined(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Returns a hash for each row, given the hashes of its columns."""
    return columns[0] if len(columns) == 1 else of_rows(np.stack(columns, 1))


def is_file(path: str) -> bool:
    """A string in the data can be any URL, and only those that tf.data itself could open are looked at."""
    if files.is_local(path):
        return os.path.isfile(path)
    found = files.info(path) if urls.is_tensorflows(urls.scheme_of(path)) else None
    return found is not None and not found.is_folder


def of_files(paths: Sequence[str]) -> np.ndarray:
    """Returns a hash of each file's length and content. The more there are, the less is read of each."""
    budget = _budget_for_each(paths)
    return np.array([_of_file(path, budget) for path in paths], np.uint64)


def of_named_files(paths: Sequence[str]) -> np.ndarray:
    """Like `of_files` for a few that the user has named. A copy on any storage has the same hash."""
    budget = _budget_for_each(paths)
    return np.array([_combined(*_sample_of(path, budget)) for path in paths], np.uint64)


def _budget_for_each(paths: Sequence[str]) -> int:
    return max(_BYTES_OF_A_FILE, _BYTES_OF_FILES // max(1, len(paths)))


def _combined(size: int, checksum: int) -> int:
    return (size + 1) % 2**32 << 32 | checksum


def _of_file(path: str, budget: int) -> int:
    if not is_file(path):
        return NOTHING
    if not files.is_local(path):
        return _combined(files.size(path) or 0, zlib.crc32(files.read(path, _BYTES_OF_A_REMOTE_FILE)))
    return _combined(*_sample_of(path, budget))


def _sample_of(path: str, budget: int) -> tuple[int, int]:
    """Returns the length, and a checksum of blocks that are spread evenly from the first byte to the last."""
    with open(path, "rb", buffering=0) if files.is_local(path) else files.opened(path) as file:
        size = file.seek(0, os.SEEK_END)
        if size <= budget:
            file.seek(0)
            return size, zlib.crc32(file.read(size))
        blocks = min(_BLOCKS_OF_A_FILE, budget // 2**12)
        length, checksum = budget // blocks, 0
        for block in range(blocks):
            file.seek((size - length) * block // (blocks - 1))
            checksum = zlib.crc32(file.read(length), checksum)
    return size, checksum


def of_batch(tensors: Sequence[Any]) -> list[int]:
    """Returns a checksum for each tensor. It is cheap enough for the steps of a run."""
    return [_of_tensor(np.asarray(tensor)) if tensor.dtype != tf.variant else NOTHING for tensor in tensors]


def _of_tensor(array: np.ndarray) -> int:
    if not array.size:
        return NOTHING
    values = array.ravel()[:: (array.size // _VALUES_OF_A_BATCH) | 1]
    if array.dtype.hasobject:
        return zlib.crc32(b"".join(_as_bytes(value)[-_VALUES_OF_A_BATCH:] for value in values))
    return zlib.crc32(values.tobytes())


def is_uniform(tensor: Any) -> bool:
    """Returns whether all rows of a batch are alike in this tensor, so that it cannot tell them from others."""
    if tensor.dtype == tf.variant:
        return True
    array = np.asarray(tensor)
    return bool(array.ndim and len(array) != 1 and (array == array[:1]).all())
