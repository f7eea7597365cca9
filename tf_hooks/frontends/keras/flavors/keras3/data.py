"""Keras' view of the data that it was given."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from tf_hooks.core.api.session import Data
from tf_hooks.core.api.values import Nest
from tf_hooks.core.data.training_input import Indexed, Kind, Walk
from tf_hooks.core.tf_internals import sharding
from tf_hooks.core.tf_internals.pipelines import Pipeline
from tf_hooks.core.tf_internals.private_names import version_of
from tf_hooks.frontends.keras.flavors.keras3.sequences import PyDatasetAccess

_KINDS: dict[str, Kind] = {"TFDatasetAdapter": "dataset", "ArrayDataAdapter": "arrays"}


class Input:
    """The dataset behind one of Keras' epoch iterators."""

    walk: Walk = "epochs"

    def __init__(self, epoch_iterator: Any, given: Data = None, class_weight: dict[int, float] | None = None) -> None:
        self._adapter = epoch_iterator.data_adapter
        self.dataset = epoch_iterator._get_iterator()
        self.given, self.pipeline = given, Pipeline(self.dataset)
        self.indexed: Indexed | None = None
        if hasattr(self._adapter, "py_dataset"):
            self.indexed = PyDatasetAccess(self._adapter, functools.partial(sharding.distributed_like, self.dataset))
        self._kind_of_iterator: Any = type(epoch_iterator)
        self._strategy, self._class_weight = epoch_iterator._distribute_strategy, class_weight
        self.steps_per_epoch: int | None = epoch_iterator.steps_per_epoch
        self.num_batches: int | None = self._adapter.num_batches
        self.kind = _KINDS.get(type(self._adapter).__name__, "python")
        self.is_generator = type(self._adapter).__name__ == "GeneratorDataAdapter"
        self.batch_size: int | None = self._adapter.batch_size if self.kind == "arrays" else self.pipeline.batch_size
        # A distributed dataset has this as a property.
        cardinality = self.dataset.cardinality
        if callable(cardinality):
            cardinality = cardinality()
        self.endless = bool(cardinality == tf.data.INFINITE_CARDINALITY)

    def prepare(self, data: Data) -> Iterable[Nest]:
        return Input(self._kind_of_iterator(self._strategy, x=data, class_weight=self._class_weight)).dataset

    def first_batch(self) -> Nest | None:
        if self.indexed is not None:
            return self._adapter.py_dataset[0]
        return next(iter(getattr(self._adapter, "_first_batches", ())), None)

    def begin_epoch(self) -> None:
        self._adapter.on_epoch_begin()

    def end_epoch(self) -> None:
        self._adapter.on_epoch_end()


def local_input(model: keras.Model, x: Data, y: Data, sample_weight: Data) -> Input:
    """Returns data for an evaluation as an undistributed input."""
    from keras.src.backend.tensorflow.trainer import TFEpochIterator

    return Input(TFEpochIterator(tf.distribute.get_strategy(), x=x, y=y, sample_weight=sample_weight))


@functools.cache
def keras_traces_static_shapes() -> bool:
    """Whether Keras traces a single step on the first batch's own shape, and not on the dataset's spec.

    The two round differently, since TensorFlow turns division by a constant into multiplication.
    """
    return version_of(keras.__version__) >= (3, 16)
