"""What is worked out in the same way for a model or a layer of either Keras."""

from __future__ import annotations

import weakref

import keras

from tf_hooks.core.api.session import Data
from tf_hooks.core.api.values import Variable
from tf_hooks.core.data.training_input import Input
from tf_hooks.frontends.keras.flavors.choice import flavor_of
from tf_hooks.frontends.keras.flavors.shared import layers

_prepared_for_workers: weakref.WeakSet[keras.Model] = weakref.WeakSet()


def weights_inside(layer: keras.Layer) -> list[Variable]:
    """Returns a layer's own and those of its sublayers, whether or not it counts as built."""
    return [
        weight
        for inner in layers.all_layers(layer)
        for weight in (*flavor_of(inner).models.own_weights(inner), *flavor_of(inner).models.loose_weights(inner))
    ]


def parts_of(data: Data) -> tuple[Data, Data, Data]:
    """Returns `x`, `y` and `sample_weight`, given anything that `evaluate` takes or a tuple of arrays."""
    if isinstance(data, tuple):
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        return x, y, sample_weight
    return data, None, None


def local_input(model: keras.Model, data: Data) -> Input:
    """Returns the same kinds of data as an undistributed input."""
    return flavor_of(model).local_input(model, *parts_of(data))


def note_prepared_for_workers(model: keras.Model) -> None:
    _prepared_for_workers.add(model)


def is_prepared_for_workers(model: keras.Model) -> bool:
    return model in _prepared_for_workers
