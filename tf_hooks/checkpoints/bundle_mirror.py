"""A local copy of a checkpoint in a store that TensorFlow cannot read. It has only the parts that are asked for."""

from __future__ import annotations

import os
from collections.abc import Sequence

from tf_hooks.checkpoints.bundle_index import BundleIndex
from tf_hooks.storage import files

# To read over a gap is quicker than another request.
_LARGEST_GAP = 2**20


class BundleMirror:
    """
    Args:
        prefix: The checkpoint in the store.
        index: The content of its index, which TensorFlow has found whole.
        local_prefix: Where the copy is to be, with that index beside it.
    """

    def __init__(self, prefix: str, index: bytes, local_prefix: str) -> None:
        self._prefix, self._local_prefix = prefix, local_prefix
        self._index = BundleIndex(index)

    def fetch(self, keys: Sequence[str]) -> None:
        """Gets the bytes of these tensors, in place of those that it had."""
        folder, name = os.path.split(self._local_prefix)
        for old in os.listdir(folder):
            if old.startswith(f"{name}.data-"):
                os.remove(os.path.join(folder, old))
        spans: dict[int, list[list[int]]] = {}
        for entry in sorted(
            (one for key in keys for one in self._index.stored_entries_of(key)), key=lambda one: one.offset
        ):
            of_the_shard = spans.setdefault(entry.shard_id, [])
            if not of_the_shard or entry.offset > of_the_shard[-1][1] + _LARGEST_GAP:
                of_the_shard.append([entry.offset, 0])
            of_the_shard[-1][1] = max(of_the_shard[-1][1], entry.offset + entry.size)
        for shard, found in spans.items():
            ranges = [(start, end - start) for start, end in found]
            ending = self._index.ending(shard)
            files.download(self._prefix + ending, self._local_prefix + ending, ranges)
