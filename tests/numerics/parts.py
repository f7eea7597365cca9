"""Models of each kind that the guard must serve, and bad data for them."""

import keras
import numpy as np
import tensorflow as tf

from tests import helpers
from tests.helpers import make_model

layers, optimizers = keras.layers, keras.optimizers


def spoiled(*batches):
    """Returns data with a NaN in the second replica's share of these batches, and the same without them."""
    x, y = helpers.data()
    keep = ~np.isin(np.arange(48) // 6, batches)
    clean = x[keep], y[keep]
    x[[6 * batch + 4 for batch in batches], 1] = np.nan
    return (x, y), clean


def embedded():
    def lookup(x):
        return tf.cast(x > 0, tf.int32)

    inputs = keras.Input((4,))
    rows = layers.Flatten()(layers.Embedding(2, 1)(layers.Lambda(lookup, output_shape=(4,))(inputs)))
    return [keras.Model(inputs, rows * inputs), layers.Dense(1)]


def half():
    return [layers.Dense(5, dtype="mixed_float16"), layers.BatchNormalization(), layers.Dense(1)]


MODELS = {
    "default": lambda: make_model(rich=True),
    "one_device": lambda: make_model("one_device"),
    "mirrored_stretches": lambda: make_model("mirrored", rich=True, steps_per_execution=4),
    "jit_stretches": lambda: make_model(rich=True, jit_compile=True, steps_per_execution=4),
    "eager": lambda: make_model(rich=True, run_eagerly=True),
    "mixed": lambda: make_model(
        "default", lambda: optimizers.LossScaleOptimizer(optimizers.Adam(), 2.0**17), layers=half
    ),
    "accumulated_clipped": lambda: make_model(
        "mirrored", lambda: optimizers.Adam(gradient_accumulation_steps=2, clipvalue=0.1)
    ),
    "sparse": lambda: make_model("mirrored", optimizers.SGD, layers=embedded),
    "sparse_adagrad": lambda: make_model("default", optimizers.Adagrad, layers=embedded),
    "gan": helpers.gan,
}
