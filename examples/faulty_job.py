"""A job with a planted fault: one row of zeros, which a layer divides by its own sum.

tf-hooks launch --workers 2 -- python examples/faulty_job.py
tf-hooks report runs/faulty -o report.html
"""

import keras
import numpy as np

import tf_hooks


class Normalize(keras.Layer):
    def call(self, x):
        return x / keras.ops.sum(x, axis=1, keepdims=True)


def build_model():
    layers = [Normalize(name="normalize"), keras.layers.Dense(16, "relu"), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile(keras.optimizers.Adam(0.01), "mse")
    return model


if __name__ == "__main__":
    with tf_hooks.make_strategy().scope():
        model = tf_hooks.prepare_multi_worker(build_model())
    x = np.random.default_rng(0).uniform(size=(3200, 4)).astype("float32")
    x[2000] = 0
    hooks = [
        tf_hooks.NumericsGuard("skip", report_dir="runs/faulty"),
        tf_hooks.HealthPillHook("runs/faulty", every_n_steps=5),
    ]
    model.fit(x, x[:, :1] - x[:, 1:2], shuffle=False, verbose=0, callbacks=hooks)
