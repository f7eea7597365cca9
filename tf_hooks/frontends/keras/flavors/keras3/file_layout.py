"""How `.keras` and `.weights.h5` files lay out a model, and the weights that they leave out."""

from __future__ import annotations

import collections
import math

import keras
import tensorflow as tf
from keras.src.utils.naming import to_snake_case

from tf_hooks.frontends.keras.flavors.keras3 import models


def keys_in_keras_files(layer: keras.Layer) -> dict[int, str]:
    """Returns the key under which Keras saves each of a layer's own weights, by its id."""
    if not type(layer).save_own_variables.__module__.startswith("keras."):
        return {id(weight): str(index) for index, weight in enumerate(models.own_weights(layer))}
    store: dict[str, object] = {}
    with models.without_lora(layer):
        layer.save_own_variables(store)
    # A lookup layer saves the value of an attribute, under that attribute's name.
    saved = {key: vars(layer).get(key, value) for key, value in store.items()}
    return {id(variable): key for key, variable in saved.items() if isinstance(variable, (keras.Variable, tf.Variable))}


def key_in_a_list(class_name: str, counts: collections.Counter[str]) -> str:
    """Returns the key of a list's next member, such as `dense_1`, and counts it in `counts`."""
    stem = str(to_snake_case(class_name))
    number = counts[stem]
    counts[stem] += 1
    return f"{stem}_{number}" if number else stem


def lora_factors(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the two that `enable_lora` has added, or none. The second starts as zeros."""
    if not getattr(layer, "lora_enabled", False):
        return []
    return [weight for weight in models.own_weights(layer) if weight.name.startswith("lora_")]


def layers_by_attribute(model: keras.Layer) -> object:
    """Returns `model.layers` in the order that tf_keras would have. It differs only in a subclass of Keras 3's."""
    listed = getattr(model, "layers", None)
    if not isinstance(model, keras.Model) or isinstance(model, (keras.Sequential, keras.Function)):
        return listed
    attributes = [value for name, value in vars(model).items() if name != "_layers"]
    places: dict[int, float] = {}
    for place, layer in enumerate(_layers_in(attributes)):
        places.setdefault(id(layer), place)
    return sorted(model.layers, key=lambda layer: places.get(id(layer), math.inf))


def _layers_in(thing: object) -> list[keras.Layer]:
    if isinstance(thing, dict):
        thing = [thing[key] for key in sorted(thing, key=str)]
    if isinstance(thing, (list, tuple)):
        return [layer for item in thing for layer in _layers_in(item)]
    return [thing] if isinstance(thing, keras.Layer) else []
