"""Predicts made-up house prices, four of which were typed in cents. The guard names those rows, and trains past them.

python examples/wrong_labels.py
"""

import keras
import numpy as np

import tf_hooks

BATCH, WRONG = 32, [1234, 2900, 4321, 6100]


def houses(count, seed):
    random = np.random.default_rng(seed)
    features = {name: random.normal(size=(count, 1)).astype("float32") for name in ("area", "age", "distance")}
    prices = 3 + features["area"] * np.exp(-0.2 * features["distance"]) - 0.3 * np.abs(features["age"])
    return features, (prices + 0.1 * random.normal(size=(count, 1))).astype("float32")


def loss_after(features, prices, hooks):
    keras.utils.set_random_seed(0)
    inputs = {name: keras.Input((1,), name=name) for name in features}
    hidden = keras.layers.Dense(32, "relu", name="hidden")(keras.layers.Concatenate()(list(inputs.values())))
    model = keras.Model(inputs, keras.layers.Dense(1, name="price")(hidden))
    model.compile(keras.optimizers.Adam(0.005), "mse")
    model.fit(features, prices, BATCH, epochs=4, shuffle=False, verbose=0, callbacks=hooks)
    return model.evaluate(*houses(2000, seed=1), 500, verbose=0)


def main():
    features, prices = houses(6400, seed=0)
    clean = loss_after(features, prices, [])
    prices[WRONG] *= 100
    bare = loss_after(features, prices, [])
    guard = tf_hooks.NumericsGuard("skip", spike_sigmas=6)
    guarded = loss_after(features, prices, [guard])
    rows = {row for report in guard.reports for row in report.source_rows}
    print(f"Skipped {len(guard.reports)} batches, for rows {sorted(rows)}.")
    print(f"Test loss: {clean:.4f} on clean data; with the wrong labels {bare:.4f} bare, {guarded:.4f} with the guard.")
    return sorted(rows), clean, bare, guarded


if __name__ == "__main__":
    main()
