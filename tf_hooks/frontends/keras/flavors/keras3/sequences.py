"""A `PyDataset` behind Keras 3's adapter, as data that can begin at any batch."""

from __future__ import annotations

import contextlib
import copy
import queue
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

from tf_hooks.core.api.values import Foreign, Nest
from tf_hooks.core.data.training_input import BatchListener
from tf_hooks.core.tf_internals import patches
from tf_hooks.frontends.keras.flavors.shared import sequences


class _Rest(sequences.Rest, keras.utils.PyDataset):
    def __init__(self, whole: Foreign, order: list[int] | None, start: int) -> None:
        sequences.Rest.__init__(self, whole, order, start)
        # Keras would wait for ever for workers that have nothing to make.
        options = () if self.length == 0 else (whole.workers, whole.use_multiprocessing, whole.max_queue_size)
        keras.utils.PyDataset.__init__(self, *options)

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

    def drop_workers(self) -> None:
        own = self._adapter
        if own.enqueuer is not None:
            _stop_workers(own)
            own.enqueuer = type(own)(own.py_dataset, shuffle=own.shuffle).enqueuer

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
                _stop_workers(adapter)


def _stop_workers(adapter: Foreign) -> None:
    """Keras' own way would raise the error of a batch that has been made ahead, and that nobody has asked for."""
    if adapter.enqueuer is not None:
        adapter.enqueuer.stop(drain_queue_and_join=False)
        # The thread that hands out the work may be waiting for room.
        with contextlib.suppress(queue.Empty):
            while True:
                adapter.enqueuer.future_queue.get(timeout=0.1)
