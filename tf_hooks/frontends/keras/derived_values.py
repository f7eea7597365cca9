"""Values that layers work out from their weights, such as the mean that `Normalization` subtracts.

A layer computes them when Keras loads it, and a trace holds them as constants. So after we have loaded weights,
the layers must compute them again, and older traces must go.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_hooks.common import live_objects, log
from tf_hooks.core.api import values
from tf_hooks.frontends import keras_kinds
from tf_hooks.frontends.keras import model_memo, models
from tf_hooks.frontends.keras.flavors.shared import layers as insides

_changes = 0


def changes() -> int:
    """Counts the refreshes that changed something. A layer does not know which models, and so which traces, use it."""
    return _changes


def refresh(layers: Iterable[keras.Layer]) -> None:
    """Does to each layer what `load_weights` does after assigning. Give outer layers before inner ones."""
    changed = [layer for layer in reversed(list(layers)) if _derives_values(layer) and _refresh_layer(layer)]
    if changed:
        note_change(changed)


def note_change(layers: list[keras.Layer]) -> None:
    """Makes every trace of these layers stale."""
    global _changes
    _changes += 1
    for model in _models_around(layers):
        model_memo.remake_functions(model)


def _models_around(layers: list[keras.Layer]) -> list[keras.Model]:
    wanted = set(map(id, layers))
    built = filter(_has_run, live_objects.instances_of(keras_kinds.classes("Model")))
    return [model for model in built if not wanted.isdisjoint(map(id, insides.all_layers(model)))]


def _has_run(model: keras.Model) -> bool:
    """A model of tf_keras that has only steps of its own never counts as built."""
    return bool(vars(model).get("built") or vars(model).get("_is_compiled"))


def _loads_in_its_own_way(layer: keras.Layer) -> bool:
    # Keras' own versions of this method convert layouts and clear LoRA factors, and derive nothing.
    return not type(layer).load_own_variables.__module__.startswith(keras_kinds.MODULES)


def _derives_values(layer: keras.Layer) -> bool:
    # In tf_keras every layer has this method.
    finalizes = getattr(getattr(layer, "finalize_state", None), "__qualname__", "Layer.").partition(".")[0] != "Layer"
    return (finalizes or _loads_in_its_own_way(layer)) and bool(models.weights_inside(layer))


def _refresh_layer(layer: keras.Layer) -> bool:
    """Returns whether any attribute changed. The weights stay as they are."""
    before = _constants(layer)
    weights = [(copy, values.read(copy)) for weight in models.weights_inside(layer) for copy in values.copies(weight)]
    try:
        if _loads_in_its_own_way(layer):
            store: dict[str, Any] = {}
            layer.save_own_variables(store)
            layer.load_own_variables({key: _as_stored(value) for key, value in store.items()})
        if hasattr(layer, "finalize_state"):
            layer.finalize_state()
    except Exception as error:
        raise ValueError(
            f"The layer {layer.name!r} could not be refreshed after its weights were loaded "
            f"({type(error).__name__}: {log.first_line(error)}), so what it derives from them would be out of date. "
            "Derive those values in a finalize_state method that can be called at any time."
        ) from error
    finally:
        for copy, value in weights:
            copy.assign(value, read_value=False)
    return _constants(layer) != before


def _as_stored(value: Any) -> np.ndarray:
    return np.asarray(values.to_numpy(value))


def _constants(layer: keras.Layer) -> dict[str, list[Any]]:
    """Returns a layer's attributes in a form that compares by value."""
    return {name: list(map(_comparable, _leaves(value))) for name, value in vars(layer).items()}


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value]


def _comparable(leaf: Any) -> Any:
    if isinstance(leaf, (np.ndarray, np.generic, int, float, str)) or (
        isinstance(leaf, tf.Tensor) and not tf.is_symbolic_tensor(leaf) and leaf.dtype.is_numpy_compatible
    ):
        array = np.asarray(leaf)
        return array.shape, array.tolist() if array.dtype.hasobject else array.tobytes()
    return id(leaf)
