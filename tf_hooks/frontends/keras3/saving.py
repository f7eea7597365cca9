"""How `.keras` and `.weights.h5` files lay out a model, and the weights that they leave out."""

from __future__ import annotations

import collections

import keras
import tensorflow as tf
from keras.src.utils.naming import to_snake_case

from tf_hooks.frontends.keras3 import models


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
