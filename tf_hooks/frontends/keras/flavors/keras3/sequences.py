"""A `PyDataset` behind Keras 3's adapter, as data that can begin at any batch."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

from tf_hooks.core.api.values import Foreign, Nest
from tf_hooks.core.data.training_input import BatchListener
from tf_hooks.core.tf_internals import patches
from tf_hooks.frontends.keras.flavors.shared import sequences


class _Rest(sequences.Rest, keras.utils.PyDataset):
    def __init__(self, whole: Foreign, order: list[int] | None, start: int) -> None:
        options = whole.workers, whole.use_multiprocessing, whole.max_queue_size
        keras.utils.PyDataset.__init__(self, *options)
        sequences.Rest.__init__(self, whole, order, start)

    @property
    def num_batches(self) -> int | None:
        return self.length


class _Indices:
    """Gives each batch's index for the batch."""

    def __init__(self, num_batches: int) -> None:
        self.num_batches = num_batches

    def __getitem__(self, index: int) -> int:
        return index


class PyDatasetAccess:
    """
    Args:
        adapter: Keras' adapter.
        distribute: Does to a dataset what was done to the adapter's own.
    """

    def __init__(self, adapter: Any, distribute: Callable[[Any], Iterable[Nest]]) -> None:
        self._adapter, self._distribute = adapter, distribute

    def reporting(self, listener: BatchListener) -> contextlib.AbstractContextManager[None]:
        return sequences.reporting(self._adapter, listener)

    def without_workers(self) -> contextlib.AbstractContextManager[None]:
        return patches.patched(self._adapter, "enqueuer", None)

    def order(self) -> list[int] | None:
        length = self._adapter.py_dataset.num_batches
        if length is None:
            return None
        lister = copy.copy(self._adapter)
        lister.py_dataset, lister._standardize_batch = _Indices(length), int
        return list(lister._finite_generator())

    @contextlib.contextmanager
    def batches(self, order: list[int] | None, start: int, listener: BatchListener) -> Iterator[Iterable[Nest]]:
        own = self._adapter
        adapter = type(own)(_Rest(own.py_dataset, order, start), class_weight=own.class_weight)
        adapter._output_signature = own._output_signature
        with sequences.reporting(adapter, listener):
            try:
                yield self._distribute(adapter.get_tf_dataset())
            finally:
                adapter.on_epoch_end()
