"""A local copy of a checkpoint in a store that TensorFlow cannot read. It has only the parts that are asked for."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator, Sequence

from tensorflow.core.protobuf.tensor_bundle_pb2 import BundleEntryProto, BundleHeaderProto

from tf_hooks.common import varints
from tf_hooks.storage import files

FOOTER_BYTES = 48
# To read over a gap is quicker than another request.
_LARGEST_GAP = 2**20


def _block(index: bytes, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """Each key shares its first bytes with the one before. The block ends with a list of offsets, and its length."""
    if index[offset + size] != 0:
        raise ValueError("its index is compressed; copy it to a local disk")
    (offsets,) = struct.unpack_from("<I", index, offset + size - 4)
    end, key = offset + size - 4 * (offsets + 1), b""
    while offset < end:
        (shared, unshared, length), offset = varints.read(index, offset, 3)
        key, offset = key[:shared] + index[offset : offset + unshared], offset + unshared
        yield key, index[offset : offset + length]
        offset += length


def _rows(index: bytes) -> Iterator[tuple[bytes, bytes]]:
    """An index is a LevelDB table: its footer points to a block that points to the others."""
    (_, _, offset, size), _ = varints.read(index, len(index) - FOOTER_BYTES, 4)
    for _, handle in _block(index, offset, size):
        yield from _block(index, *varints.read(handle, 0, 2)[0])


class BundleMirror:
    """
    Args:
        prefix: The checkpoint in the store.
        index: The content of its index, which TensorFlow has found whole.
        local_prefix: Where the copy is to be, with that index beside it.
    """

    def __init__(self, prefix: str, index: bytes, local_prefix: str) -> None:
        self._prefix, self._local_prefix = prefix, local_prefix
        self._rows = dict(_rows(index))
        self._shards = BundleHeaderProto.FromString(self._rows.pop(b"", b"")).num_shards

    def _entries_of(self, key: str) -> list[BundleEntryProto]:
        entry = BundleEntryProto.FromString(self._rows[key.encode()])
        if not entry.slices:
            return [entry]
        start = b"\0" + key.encode() + b"\0\1"
        return [BundleEntryProto.FromString(row) for name, row in self._rows.items() if name.startswith(start)]

    def _ending(self, shard: int) -> str:
        return f".data-{shard:05d}-of-{self._shards:05d}"

    def fetch(self, keys: Sequence[str]) -> None:
        """Gets the bytes of these tensors, in place of those that it had."""
        folder, name = os.path.split(self._local_prefix)
        for old in os.listdir(folder):
            if old.startswith(f"{name}.data-"):
                os.remove(os.path.join(folder, old))
        spans: dict[int, list[list[int]]] = {}
        for entry in sorted((one for key in keys for one in self._entries_of(key)), key=lambda one: one.offset):
            of_the_shard = spans.setdefault(entry.shard_id, [])
            if not of_the_shard or entry.offset > of_the_shard[-1][1] + _LARGEST_GAP:
                of_the_shard.append([entry.offset, 0])
            of_the_shard[-1][1] = max(of_the_shard[-1][1], entry.offset + entry.size)
        for shard, found in spans.items():
            ranges = [(start, end - start) for start, end in found]
            files.download(self._prefix + self._ending(shard), self._local_prefix + self._ending(shard), ranges)
