"""Frozen weights are written once, and each checkpoint is whole all the same."""

import errno
import os
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest

import tf_hooks
from tests import helpers
from tests.helpers import At, fit
from tf_hooks.checkpoints import checkpoint_format, store
from tf_hooks.core.api.state import Snapshot

Saver, Stop, FROZEN = tf_hooks.CheckpointSaverHook, tf_hooks.StopAtStepHook, checkpoint_format.TWO_FILES[1]
TABLE = np.arange(2**18, dtype="float32")


def fine_tuned(strategy="default", seed=0):
    def layers():
        frozen = [keras.layers.Dense(width, "tanh", name=f"base{width}", trainable=False) for width in (2048, 512)]
        return [*frozen, keras.layers.Dense(1, name="out")]

    return helpers.make_model(strategy, layers=layers, seed=seed)


def snapshot(step):
    values = {"w": [np.float32(step)], "table": [TABLE]}
    return Snapshot(step, values, dict.fromkeys(values, "weight"), {}, frozenset({"table"}))


class FrozenTest(helpers.TestCase):
    def saved(self, *steps):
        writer = store.CheckpointStore(str(self.dir), None, None)
        self.addCleanup(writer.close)
        for step in steps:
            writer.save(snapshot(step))
        return writer

    def assert_latest_is_whole(self, steps, directory=None):
        (_, found), _ = store.load_latest(str(directory or self.dir))
        self.assertIn(found.step, steps)
        np.testing.assert_equal(found.values, snapshot(found.step).values)

    def test_later_checkpoints_are_small_and_outlive_the_first(self):
        fit(straight := fine_tuned("mirrored"), [tf_hooks.Hook()])
        fit(fine_tuned("mirrored"), [Saver(self.dir, save_steps=2, keep_max=3), Stop(last_step=6)])
        self.assertEqual(helpers.kept(self.dir), [2, 4, 6])
        sizes = {path.stat().st_ino: path.stat().st_size for path in self.dir.glob("model.ckpt-*")}
        self.assertLess(sum(sizes.values()), 1.05 * 2 * 4 * straight.count_params())
        kernel = tf.train.load_variable(str(self.dir), "base512/kernel")
        np.testing.assert_array_equal(kernel, straight.get_layer("base512").kernel)
        tf_hooks.warm_start(other := fine_tuned(seed=1), self.dir)
        np.testing.assert_array_equal(kernel, other.get_layer("base512").kernel)
        fit(resumed := fine_tuned("mirrored", seed=1), [Saver(self.dir, save_steps=2)])
        self.assert_same_weights(resumed, straight)

    def test_a_frozen_weight_that_a_hook_assigns_is_saved_anew(self):
        kernel = (model := fine_tuned()).get_layer("base512").kernel
        changes = [At(step, lambda _, step=step: kernel.assign(np.full(kernel.shape, step))) for step in (3, 5)]
        fit(model, [Saver(self.dir, save_steps=2), *changes])
        found = [tf.train.load_variable(f"{self.dir}/model.ckpt-{step}", "base512/kernel") for step in (2, 4, 6, 8)]
        self.assertEqual([round(float(array.mean())) for array in found], [0, 3, 5, 5])

    def test_a_disk_without_hard_links_gets_whole_files(self):
        with mock.patch.object(os, "link", side_effect=OSError(errno.EPERM, "no links")):
            self.saved(1, 2)
        self.assertEqual((self.dir / f"model.ckpt-2{FROZEN}").stat().st_nlink, 1)
        self.assert_latest_is_whole([2])

    def test_a_file_that_has_been_damaged_is_not_linked_again(self):
        writer = self.saved(1)
        os.truncate(self.dir / f"model.ckpt-1{FROZEN}", 1000)
        self.assertIsNone(tf_hooks.latest_step(self.dir))
        writer.save(snapshot(2))
        self.assert_latest_is_whole([2])


if __name__ == "__main__":
    absltest.main()
