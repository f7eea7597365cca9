"""The benchmark's models and data. They also build under TensorFlow 2.15's Keras."""

import numpy as np
import tensorflow as tf

layers = tf.keras.layers


def _mlp(x, layers=layers):
    return layers.Dense(256, "relu")(layers.BatchNormalization()(layers.Dense(256, "relu")(x)))


def _cnn(x, layers=layers):
    for filters in (16, 32):
        x = layers.MaxPooling2D()(layers.BatchNormalization()(layers.Conv2D(filters, 3, activation="relu")(x)))
    return layers.Flatten()(x)


def _transformer(x):
    for _ in range(3):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(256, "relu")(x)))
    return layers.GlobalAveragePooling1D()(x)


def _deep(x, depth):
    for _ in range(depth):
        x = layers.Dense(8, "tanh")(x)
    return x


# The body, the shape of a row, and the batch size.
MODELS = {
    "MLP": (_mlp, (64,), 64),
    "CNN": (_cnn, (28, 28, 1), 64),
    "Transformer": (_transformer, (32, 64), 32),
    "30 layers": (lambda x: _deep(x, 30), (8,), 32),
    "300 layers": (lambda x: _deep(x, 300), (8,), 32),
}


def compiled(name, keras=tf.keras, **options):
    """Only the MLP and the CNN can be made with another `keras`."""
    body, shape, _ = MODELS[name]
    inputs = keras.Input(shape)
    hidden = body(inputs) if keras is tf.keras else body(inputs, keras.layers)
    model = keras.Model(inputs, keras.layers.Dense(10)(hidden))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"], **options)
    return model


def dataset(name):
    _, shape, batch = MODELS[name]
    random = np.random.default_rng(0)
    data = random.normal(size=(16, batch, *shape)).astype("float32"), random.integers(0, 10, (16, batch))
    # There is nothing to tune, and each fit would end by waiting for the tuner's thread.
    options = tf.data.Options()
    options.autotune.enabled = False
    return tf.data.Dataset.from_tensor_slices(data).repeat().with_options(options)
