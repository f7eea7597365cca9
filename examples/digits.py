"""The handwritten digits (UCI data, by E. Alpaydin and C. Kaynak) and a small model, for the other examples."""

import keras
import tensorflow as tf
from sklearn.datasets import load_digits


def load():
    """Returns (features, labels) to train on, and the same to test on."""
    digits = load_digits()
    x, y = (digits.data / 16).astype("float32"), digits.target.astype("int32")
    return (x[:1500], y[:1500]), (x[1500:], y[1500:])


def batches(data, size=50):
    return tf.data.Dataset.from_tensor_slices(data).shuffle(1500, seed=0).batch(size)


def build_model(steps_per_execution=1, learning_rate=0.005):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(128, "relu", name="hidden"), keras.layers.Dense(10, name="logits")]
    model = keras.Sequential([keras.Input((64,)), *layers], name="digits")
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(
        keras.optimizers.Adam(learning_rate), loss, metrics=["accuracy"], steps_per_execution=steps_per_execution
    )
    return model
