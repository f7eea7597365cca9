"""Jobs that are killed again and again. Each kill comes at a random time after a random step."""

import os
import random
import signal
import threading
import time

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest

import tf_hooks
from tests import helpers
from tests.core.resume import counting, parts
from tf_hooks import testing


class KillSoon(tf_hooks.Hook):
    """The run may take a few more steps meanwhile, and then waits for its end."""

    def __init__(self, step, delay_secs):
        super().__init__()
        self._step, self._timer = step, threading.Timer(delay_secs, os.kill, [os.getpid(), signal.SIGKILL])

    def after_run(self, run_context, run_values):
        if run_context.step >= self._step and not self._timer.ident:
            self._timer.start()
        if run_context.step >= self._step + 4:
            time.sleep(60)

    def get_state(self):
        return {}


class Noise(keras.Layer):
    def call(self, rows, training=False):
        return rows + 0.1 * tf.random.normal(tf.shape(rows)) if training else rows


def augmented_job(folder, run, *kill):
    model = helpers.make_model(layers=lambda: [Noise(), keras.layers.Dense(5, "tanh"), keras.layers.Dense(1)])
    flip = keras.layers.RandomFlip("horizontal")
    data = parts.shuffled(folder).map(lambda x, y: (flip(x[:, None, :, None])[:, 0, :, 0], y / 200)).prefetch(3)
    hooks = [parts.Saver(f"{folder}/{run}", save_steps=3), *([KillSoon(*kill)] if kill else [])]
    history = helpers.fit(model, hooks, data, epochs=8)
    return model.get_weights(), history.history


class CountsByEpoch(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.counts = []

    def on_epoch_end(self, epoch, logs=None):
        self.counts.append(np.unique(np.round(self.model.get_weights()[0], 3)).tolist())


def counting_job(folder, kind, *kill):
    hooks = [by_epoch := CountsByEpoch(), *([KillSoon(*kill)] if kill else [])]
    counting.count_rows(tf_hooks.make_strategy(), folder, kind, *hooks, epochs=4, save_steps=2)
    return by_epoch.counts


@helpers.long
class SoakTest(parts.TestCase):
    def test_twenty_kills_change_no_bit(self):
        parts.write_shards(self.dir, shards=6, rows=34)
        moments, reached = random.Random(0), []
        for step in sorted(moments.sample(range(1, 260), 20)):
            arguments = str(self.dir), "killed", step, moments.uniform(0, 0.05)
            code = f"from tests.core.resume.soak_test import augmented_job; augmented_job{arguments!r}"
            self.assertEqual(helpers.python("-c", code, check=False).returncode, -signal.SIGKILL)
            reached.append(tf_hooks.latest_step(self.dir / "killed"))
        self.assertGreater(len(set(reached)), 12)
        (weights, history), (expected, its_history) = (augmented_job(self.dir, run) for run in ("killed", "calm"))
        self.assert_same_weights(weights, expected)
        self.assertEqual(history, its_history)

    def test_another_number_of_workers_at_each_restart_trains_on_each_row_once_in_each_epoch(self):
        parts.write_shards(self.dir, shards=counting.FILES, rows=counting.ROWS // counting.FILES)
        moments = random.Random(0)
        for workers, step in zip((2, 3, 1, 3, 2, 1, 2), range(9, 90, 12), strict=True):
            arguments = [str(self.dir), "files", step, moments.uniform(0, 0.05)]
            tasks = testing.run_cluster(counting_job, arguments, workers=workers, check=False, timeout_secs=300)
            self.assertBetween(tf_hooks.latest_step(self.dir / "files"), step - 4, step + 4, tasks["chief-0"].output)
        tasks = testing.run_cluster(counting_job, [str(self.dir), "files"], workers=3, timeout_secs=300)
        self.assertEqual(tasks["chief-0"].value, [[1], [2], [3], [4]])


if __name__ == "__main__":
    absltest.main()
