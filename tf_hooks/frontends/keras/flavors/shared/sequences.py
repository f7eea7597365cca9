"""What is the same for a `PyDataset` of Keras 3 and a `Sequence` of tf_keras."""

from __future__ import annotations

import contextlib

from tf_hooks.core.api.values import Foreign, Nest
from tf_hooks.core.data.training_input import BatchListener
from tf_hooks.core.tf_internals import patches


class Rest:
    """The batches of `whole` in an order, from `start` on. With no order, they count up for ever."""

    def __init__(self, whole: Foreign, order: list[int] | None, start: int) -> None:
        self._whole, self._order, self._start = whole, order, start
        self.length = None if order is None else len(order) - start

    def __getitem__(self, index: int) -> Nest:
        return self._whole[self._start + index if self._order is None else self._order[self._start + index]]


def reporting(adapter: Foreign, listener: BatchListener) -> contextlib.AbstractContextManager[None]:
    """Either adapter passes each batch through this method, as soon as it has been made."""
    standardize = adapter._standardize_batch

    def report(batch: Nest) -> Nest:
        listener()
        return standardize(batch)

    return patches.patched(adapter, "_standardize_batch", report)
