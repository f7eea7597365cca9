"""Where each tensor of a TensorFlow checkpoint lies in its data files."""

from __future__ import annotations

import struct
from collections.abc import Iterator

from tensorflow.core.protobuf.tensor_bundle_pb2 import BundleEntryProto, BundleHeaderProto

from tf_hooks.common import varints

FOOTER_BYTES = 48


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


class BundleIndex:
    """
    Args:
        index: The content of an index file, which TensorFlow has found whole.
    """

    def __init__(self, index: bytes) -> None:
        self._rows = dict(_rows(index))
        self._shards = BundleHeaderProto.FromString(self._rows.pop(b"", b"")).num_shards

    def ending(self, shard: int) -> str:
        return f".data-{shard:05d}-of-{self._shards:05d}"

    def entry_of(self, key: str) -> BundleEntryProto:
        return BundleEntryProto.FromString(self._rows[key.encode()])

    def stored_entries_of(self, key: str) -> list[BundleEntryProto]:
        """Returns those that have the bytes. A partitioned tensor has one for each slice, in the order of its rows."""
        entry = self.entry_of(key)
        if not entry.slices:
            return [entry]
        start = b"\0" + key.encode() + b"\0\1"
        return [BundleEntryProto.FromString(row) for name, row in self._rows.items() if name.startswith(start)]
