"""Trains a small Transformer on the digits twice: clean, and with a few corrupt rows that the guard skips.

python examples/guarded_transformer.py runs/guarded && tf-hooks report runs/guarded
"""

import sys

import digits
import keras
import numpy as np

import tf_hooks

BATCH, CORRUPT = 30, [123, 800, 1444]


def build_model():
    keras.utils.set_random_seed(0)
    layers, pixels = keras.layers, keras.Input((64,))
    tokens = layers.EinsumDense("btp,tpd->btd", (8, 32), bias_axes="td", name="embed")(layers.Reshape((8, 8))(pixels))
    tokens = layers.LayerNormalization()(tokens + layers.MultiHeadAttention(2, 16, name="attention")(tokens, tokens))
    tokens = layers.LayerNormalization()(tokens + layers.Dense(32)(layers.Dense(64, "relu")(tokens)))
    model = keras.Model(pixels, layers.Dense(10, name="logits")(layers.Flatten()(tokens)))
    model.compile(keras.optimizers.Adam(0.002), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def accuracy_after(x, y, test, hooks):
    model = build_model()
    model.fit(x, y, BATCH, epochs=10, shuffle=False, verbose=0, callbacks=hooks)
    return np.mean(np.argmax(model(test[0]), axis=1) == test[1])


def main(report_dir):
    (x, y), test = digits.load()
    clean = accuracy_after(x, y, test, [])
    x[CORRUPT, 20] = [np.nan, np.inf, np.nan]
    guard, batch, rows = tf_hooks.NumericsGuard("skip", report_dir=report_dir), [0], set()
    # A report gives rows within the batch, and a Keras callback hears which batch that is.
    counter = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda index, logs: batch.append(index))

    class NameRows(tf_hooks.Hook):
        run_order = guard.run_order + 1

        def after_fault(self, run_context, fault):
            rows.update(batch[-1] * BATCH + row for row in guard.reports[-1].rows)

    guarded = accuracy_after(x, y, test, [guard, counter, NameRows(), tf_hooks.HealthPillHook(report_dir)])
    print(f"Skipped {len(guard.reports)} batches, for rows {sorted(rows)}.")
    print(f"Test accuracy: {clean:.1%} on clean data, {guarded:.1%} with the corrupt rows.")
    return sorted(rows), clean, guarded


if __name__ == "__main__":
    main(sys.argv[1])
