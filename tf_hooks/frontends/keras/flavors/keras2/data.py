"""tf_keras' view of the data that it was given."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import keras
import tensorflow as tf

from tf_hooks.core.api.session import Data
from tf_hooks.core.api.values import Foreign, Nest
from tf_hooks.core.data.training_input import Indexed, Kind, Walk
from tf_hooks.core.tf_internals.pipelines import Pipeline
from tf_hooks.frontends import keras_kinds
from tf_hooks.frontends.keras.flavors.keras2.sequences import SequenceAccess


class Input:
    """The dataset behind one of tf_keras' data handlers. That of arrays holds all the epochs, one after another."""

    def __init__(
        self,
        handler: Foreign,
        given: Data = None,
        class_weight: dict[int, float] | None = None,
        workers: Mapping[str, Any] | None = None,
    ) -> None:
        self._handler, self._adapter, self._class_weight = handler, handler._adapter, class_weight
        self.dataset = handler._dataset
        self.kind = _kind_of(self._adapter)
        self.given, self.pipeline = given, Pipeline(self.dataset)
        self.indexed: Indexed | None = None
        if hasattr(self._adapter, "_keras_sequence"):
            # A class that is made on the spot cannot be sent to another process.
            in_threads = {**(workers or {}), "use_multiprocessing": False}
            self.indexed = SequenceAccess(self._adapter, lambda rest: self._handler_for(rest, **in_threads))
        self.batch_size: int | None = self._adapter.batch_size() or self.pipeline.batch_size
        self.walk: Walk = "epochs, each anew" if self._adapter.should_recreate_iterator() else "epochs of one pass"
        self.steps_per_epoch: int | None = handler.inferred_steps
        self.num_batches: int | None = None
        if self.walk == "epochs, each anew" and handler._steps_per_epoch is None:
            self.steps_per_epoch, self.num_batches = None, handler.inferred_steps
        # A distributed dataset has this as a property.
        cardinality = self.dataset.cardinality
        self.endless = bool((cardinality() if callable(cardinality) else cardinality) == tf.data.INFINITE_CARDINALITY)

    def prepare(self, data: Data) -> Iterable[Nest]:
        return Input(self._handler_for(data)).dataset

    def _handler_for(self, data: Data, **more: Any) -> Foreign:
        options = {"steps_per_epoch": 1, "class_weight": self._class_weight, "model": self._handler._model}
        return type(self._handler)(data, **options, **more)

    def first_batch(self) -> Nest | None:
        return None if self.indexed is None else self._adapter._keras_sequence[0]

    def begin_epoch(self) -> None:
        """A `Sequence` is told only of the end."""

    def end_epoch(self) -> None:
        self._adapter.on_epoch_end()


def _kind_of(adapter: Foreign) -> Kind:
    names = [kind.__name__ for kind in type(adapter).__mro__]
    if "DatasetAdapter" in names:
        return "dataset"
    return "python" if "GeneratorDataAdapter" in names else "arrays"


def local_input(model: keras.Model, x: Data, y: Data, sample_weight: Data) -> Input:
    """Returns data for an evaluation as an undistributed input, which ends where the data does."""
    # tf_keras takes an endless dataset only with a number of steps.
    steps = 1 if isinstance(x, tf.data.Dataset) else None
    make_handler = keras_kinds.package_of(model).__internal__.utils.get_data_handler
    found = Input(make_handler(x=x, y=y, sample_weight=sample_weight, steps_per_epoch=steps, model=model))
    if steps:
        found.steps_per_epoch = found.num_batches = None
    return found
