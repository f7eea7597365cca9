"""How tf_keras lays out a layer in `.keras` and `.weights.h5` files."""

from __future__ import annotations

import keras
import tensorflow as tf


def keys_in_keras_files(layer: keras.Layer) -> dict[int, str]:
    """Returns the key under which tf_keras saves each of a layer's own weights, by its id."""
    idf_weights = vars(layer).get("idf_weights")
    if isinstance(idf_weights, tf.Variable):
        return {id(idf_weights): "idf_weights"}
    weights = [*layer._trainable_weights, *layer._non_trainable_weights]
    return {id(weight): str(index) for index, weight in enumerate(weights)}
