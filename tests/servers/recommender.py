"""A model with a table that parameter servers split, and its data. The tasks that serve never import Keras."""

import numpy as np

ROWS, WIDTH, BATCH = 40_002, 8, 16


def data(batches, seed=0):
    """The first id of each row is the row's number."""
    random, count = np.random.default_rng(seed), batches * BATCH
    ids = np.stack([np.arange(count) % ROWS, random.integers(ROWS - 50, ROWS, count)], axis=1)
    numbers = random.normal(size=(count, 3)).astype("float32")
    return (ids, numbers), (numbers[:, :1] > 0).astype("float32")


def model(keras, strategy, optimizer=None, *, layers=(), embedding=None, **compile_arguments):
    """Its metric "rows" counts the rows of an epoch."""

    class Rows(keras.metrics.Sum):
        def update_state(self, y_true, y_pred, sample_weight=None):
            return super().update_state(y_true * 0 + 1)

    keras.utils.set_random_seed(0)
    with strategy.scope():
        ids, numbers = keras.Input((2,), dtype="int64"), keras.Input((3,))
        vectors = keras.layers.Embedding(ROWS, WIDTH, name="table", **embedding or {})(ids)
        hidden = keras.layers.Concatenate()([keras.layers.Flatten()(vectors), numbers])
        for layer in (keras.layers.Dense(8, "relu", name="hidden"), *(make() for make in layers)):
            hidden = layer(hidden)
        built = keras.Model([ids, numbers], keras.layers.Dense(1, "sigmoid", name="out")(hidden))
        optimizer = optimizer() if optimizer else keras.optimizers.Adagrad(0.1)
        built.compile(optimizer, "binary_crossentropy", metrics=[Rows("rows")], **compile_arguments)
    return built
