"""A job with state in odd places is stopped twice, and ends with the same bits as one that never was.

It has a stateful LSTM, a loss whose weight a callback lowers, and an augmentation layer in its input.
"""

import sys
import tempfile

import keras
import numpy as np
import tensorflow as tf

import tf_hooks

BATCH = 8


class Smooth(keras.Loss):
    """The squared error, and a fading penalty on large predictions."""

    def __init__(self):
        super().__init__()
        self.penalty = keras.Variable(0.5, trainable=False, name="penalty")

    def call(self, labels, predictions):
        return keras.ops.mean((labels - predictions) ** 2 + self.penalty * predictions**2, axis=-1)


def job(folder, last_step=None):
    keras.utils.set_random_seed(0)
    waves = np.sin(np.arange(10 * 4 + 1) / 5 + np.arange(BATCH)[:, None]).astype("float32")
    windows = waves[:, :-1].reshape(BATCH, 10, 4, 1).swapaxes(0, 1)
    noise = keras.layers.GaussianNoise(0.05, seed=1)
    data = tf.data.Dataset.from_tensor_slices((windows, waves[:, 4::4].T[..., None]))
    data = data.map(lambda window, label: (noise(window, training=True), label))

    lstm = keras.layers.LSTM(8, stateful=True, unroll=True)
    model = keras.Sequential([keras.Input((4, 1), batch_size=BATCH), lstm, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.02), loss := Smooth())
    callbacks = [
        keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: loss.penalty.assign(loss.penalty / 2)),
        tf_hooks.CheckpointSaverHook(folder, save_secs=600),
    ]
    if last_step is not None:
        callbacks.append(tf_hooks.StopAtStepHook(last_step=last_step))
    return model.fit(data, epochs=4, shuffle=False, verbose=0, callbacks=callbacks).history["loss"]


def main(root):
    straight = job(f"{root}/straight")
    for last_step in (13, 27):
        job(f"{root}/stopped", last_step)
    resumed = job(f"{root}/stopped")
    print(f"Never stopped: {straight}\nStopped twice: {resumed}")
    return straight, resumed


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp())
