"""A feed for runs that keep no position in their data."""

from __future__ import annotations

from collections.abc import Iterator

import tensorflow as tf

from tf_hooks.core.api.values import Nest
from tf_hooks.core.tf_internals import batch_barrier


class IteratorFeed:
    """Gives the batches of an iterator.

    Args:
        iterator: One of `tf.data`, or of Python.
        position: The batches that the run has behind it.
        limit: The most batches to give.
    """

    def __init__(self, iterator: Iterator[Nest], position: int = 0, limit: int | None = None) -> None:
        self._source = iterator
        self.position = position
        self.left = limit

    @property
    def iterator(self) -> tf.data.Iterator | None:
        return self._source if hasattr(self._source, "get_next_as_optional") else None

    def pull(self) -> Nest | None:
        return batch_barrier.next_batch(self._source)

    def passes_over(self, error: tf.errors.OpError) -> bool:
        return False

    def advance(self, batches: int, *, ran_out: bool = False, failed: bool = False) -> None:
        self.position += batches
        if ran_out:
            self.left = 0
        elif self.left is not None:
            self.left -= batches
