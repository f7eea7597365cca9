"""Five kinds of job, each with a learning-rate schedule, and three ways to spoil one of their batches."""

from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from sklearn.datasets import load_digits

layers, optimizers = keras.layers, keras.optimizers
STEPS, BATCH = 2500, 32
KINDS = ("a label", "noise", "other units")


class Job(NamedTuple):
    #: Returns the compiled model.
    model: Callable
    #: From a generator and a number of rows to float32 features and labels; with `held_out`, rows to test on.
    rows: Callable
    #: From features to the same in other units; None for ids, which have none.
    in_other_units: Callable | None


def _warm_up_and_decay(peak):
    return optimizers.schedules.CosineDecay(peak / 100, STEPS - 200, 0.02, warmup_target=peak, warmup_steps=200)


def _in_steps(rate):
    return optimizers.schedules.PiecewiseConstantDecay([STEPS // 2, 3 * STEPS // 4], [rate, rate / 5, rate / 25])


def _compiled(stack, optimizer, loss):
    model = keras.Sequential(stack)
    model.compile(optimizer, loss, jit_compile=False)
    return model


def _from_logits():
    return keras.losses.CategoricalCrossentropy(from_logits=True)


def _table():
    stack = [keras.Input((8,)), layers.Dense(64, "relu"), layers.Dense(64, "relu"), layers.Dense(1)]
    return _compiled(stack, optimizers.Adam(_warm_up_and_decay(5e-3)), "mse")


def _table_rows(random, count, held_out=False):
    """The noise has heavy tails, as that of prices has."""
    x = random.normal(size=(count, 8))
    y = 2 + np.sin(2 * x[:, :1]) + x[:, 1:2] * x[:, 2:3] + 0.5 * x[:, 3:4] + 0.2 * random.standard_t(8, (count, 1))
    return x, y


def _images():
    stack = [keras.Input((8, 8, 1)), layers.Conv2D(16, 3, activation="relu"), layers.BatchNormalization()]
    stack += [layers.Conv2D(16, 3, activation="relu"), layers.Flatten(), layers.Dropout(0.2), layers.Dense(10)]
    return _compiled(stack, optimizers.SGD(_in_steps(0.03), momentum=0.9), _from_logits())


_DIGITS = load_digits()


def _image_rows(random, count, held_out=False):
    """The handwritten digits: UCI data, by E. Alpaydin and C. Kaynak. Training fits them to a loss near zero."""
    chosen = np.arange(1400, 1797) if held_out else random.integers(1400, size=count)
    return _DIGITS.images[chosen, ..., None] / 16, np.eye(10)[_DIGITS.target[chosen]]


class _Attention(keras.Layer):
    def build(self, shape):
        self.places = self.add_weight(shape[1:], "uniform")
        self.attend, self.norm = layers.MultiHeadAttention(2, 16), layers.LayerNormalization()
        self.widen, self.narrow = layers.Dense(64, "gelu"), layers.Dense(shape[-1])

    def call(self, x):
        x = x + self.places
        x = self.norm(x + self.attend(x, x, use_causal_mask=True))
        return x + self.narrow(self.widen(x))


def _language():
    stack = [keras.Input((12,)), layers.Embedding(24, 32), _Attention(), layers.Dense(24)]
    return _compiled(stack, optimizers.AdamW(_warm_up_and_decay(5e-3)), _from_logits())


def _language_rows(random, count, held_out=False):
    """Nine tokens in ten follow from the one three places back."""
    tokens = random.integers(24, size=(count, 13))
    for place in range(3, 13):
        tokens[:, place] = np.where(random.random(count) < 0.9, (5 * tokens[:, place - 3] + 1) % 24, tokens[:, place])
    return tokens[:, :-1], np.eye(24)[tokens[:, 1:]]


def _ratings():
    stack = [keras.Input((2,)), layers.Embedding(600, 8), layers.Flatten(), layers.Dense(32, "relu"), layers.Dense(1)]
    return _compiled(stack, optimizers.Adagrad(_in_steps(0.3)), "mse")


_TASTES = np.random.default_rng(0).normal(size=(600, 2))


def _rating_rows(random, count, held_out=False):
    """A few items get most of the ratings."""
    users, items = random.integers(300, size=count), 300 + np.minimum(random.geometric(0.02, count), 299)
    stars = 3 + 0.5 * (_TASTES[users, 0] + _TASTES[items, 0] + _TASTES[users, 1] * _TASTES[items, 1])
    return np.stack([users, items], 1), (stars + 0.3 * random.normal(size=count))[:, None]


def _forecast():
    stack = [keras.Input((10, 1)), layers.GRU(24, unroll=True), layers.Dense(1)]
    return _compiled(stack, optimizers.RMSprop(_warm_up_and_decay(5e-3)), "mse")


def _forecast_rows(random, count, held_out=False):
    size, pace, start = (random.uniform(*span, (count, 1)) for span in ((0.3, 1.5), (0.2, 0.9), (0, 7)))
    series = size * np.sin(start + pace * np.arange(11)) + 0.05 * random.normal(size=(count, 11))
    return series[:, :-1, None], series[:, -1:]


JOBS = {
    "MLP on a table, Adam": Job(_table, _table_rows, lambda x: x * np.where(np.arange(8) == 3, 1000, 1)),
    "CNN on digits, SGD": Job(_images, _image_rows, lambda x: x * 255),
    "Transformer on tokens, AdamW": Job(_language, _language_rows, None),
    "embeddings on ratings, Adagrad": Job(_ratings, _rating_rows, None),
    "GRU on a series, RMSprop": Job(_forecast, _forecast_rows, lambda x: x * 1000),
}


def batch(job, random, count=BATCH, held_out=False):
    return tuple(part.astype("float32") for part in job.rows(random, count, held_out))


def spoiled(job, random, clean):
    """Returns a copy of the `clean` batch with a spike of any kind."""
    x, y = map(np.copy, clean)
    row, kind = random.integers(len(x)), random.choice(KINDS[: 3 if job.in_other_units else 2])
    if kind == "a label":
        y[row] *= 100
    elif kind == "noise":
        # Each feature and the label come from another row.
        x, y = random.permuted(x, axis=0), random.permutation(y)
    else:
        rows = [row] if random.random() < 0.5 else slice(None)
        x[rows] = job.in_other_units(x[rows])
    return x, y
