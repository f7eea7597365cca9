"""A `Sequence` behind tf_keras' adapter, as data that can begin at any batch."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tf_hooks.core.api.values import Foreign, Nest
from tf_hooks.core.data.training_input import BatchListener
from tf_hooks.frontends import keras_kinds
from tf_hooks.frontends.keras.flavors.shared import sequences


@functools.cache
def _rest_of(base: type) -> type:
    return type("Rest", (sequences.Rest, base), {"__len__": lambda self: self.length})


class SequenceAccess:
    """
    Args:
        adapter: That of tf_keras.
        handle: Returns a data handler like the adapter's own, for other data.
    """

    def __init__(self, adapter: Any, handle: Callable[[Foreign], Foreign]) -> None:
        self._adapter, self._handle = adapter, handle

    def reporting(self, listener: BatchListener) -> contextlib.AbstractContextManager[None]:
        return sequences.reporting(self._adapter, listener)

    def without_workers(self) -> contextlib.AbstractContextManager[None]:
        """Its workers start only with the first batch that is read."""
        return contextlib.nullcontext()

    def drop_workers(self) -> None:
        """Each pass has its own."""

    def order(self) -> list[int]:
        order = list(range(len(self._adapter._keras_sequence)))
        if self._adapter._shuffle_sequence:
            random.shuffle(order)
        return order

    @contextlib.contextmanager
    def batches(self, order: list[int] | None, start: int, listener: BatchListener) -> Iterator[Iterable[Nest]]:
        whole = self._adapter._keras_sequence
        handler = self._handle(_rest_of(keras_kinds.package_of(whole).utils.Sequence)(whole, order, start))
        with sequences.reporting(handler._adapter, listener):
            try:
                yield handler._dataset
            finally:
                handler._adapter.on_epoch_end()
