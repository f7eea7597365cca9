"""`prefix`, and errors that share a cause."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.warm_starting.parts import randomized, stack
from tf_hooks import WarmStartError, warm_start

Dense = keras.layers.Dense


def tower(name):
    return stack((4,), Dense(4), Dense(4), name=name)


def variables(shape=()):
    return {f"layer{index}/kernel": tf.Variable(tf.zeros(shape)) for index in range(100)}


class PrefixTest(helpers.TestCase):
    @parameterized.parameters("ours", "m.keras", "m.h5", "object")
    def test_one_of_two_towers(self, file):
        left, right = tower("left"), tower("right")
        old, path = randomized(stack((4,), left, right)), self.dir / file
        if file == "ours":
            old.compile("sgd", "mse")
            helpers.fit(old, [tf_hooks.CheckpointSaverHook(path, 600), tf_hooks.StopAtStepHook(0)])
        elif file == "object":
            tf.train.Checkpoint(left=left, right=right).write(str(path))
        else:
            old.save(path)
        new = tower("new")
        for prefix, expected in (("right/", right), ("left", left)):
            warm_start(new, tf_hooks.WarmStartSettings(path, prefix=prefix))
            self.assert_same_weights(new, expected)
        if file in ("ours", "m.keras"):
            self.assertRaisesRegex(WarmStartError, "prefix='left/' or prefix='right/'", warm_start, new, path)

    def test_a_missing_prefix_is_one_line(self):
        path = self.dir / "m.npz"
        np.savez(path, **{f"bert.{name.replace('/', '.')}": np.float32(1) for name in variables()})
        target, options = variables(), {"var_name_to_prev_var_name": lambda name: name.replace("/", ".")}
        for wrong in ({}, {"prefix": "brt.", "on_missing": "skip"}):
            with self.assertRaisesRegex(WarmStartError, r"^[^\n]{,400}and 96 more[^\n]*prefix='bert\.'\.$"):
                warm_start(target, path, **options, **wrong)
        with self.assertWarnsRegex(UserWarning, "Nothing is loaded.*prefix='bert.'"):
            warm_start(target, path, on_missing="skip", **options)
        self.assertLen(warm_start(target, path, prefix="bert.", **options).loaded, 100)

    def test_a_prefix_on_the_side_of_the_model(self):
        np.savez(self.dir / "m.npz", w=np.float32(1))
        with self.assertRaisesRegex(WarmStartError, r"removeprefix\('backbone/'\)"):
            warm_start({"backbone/w": tf.Variable(0.0)}, self.dir / "m.npz")

    def test_each_cause_is_told_once_and_all_fit_on_a_screen(self):
        arrays = [np.ones(2, "float32"), np.float64(0.1)] * 40
        np.savez(self.dir / "m.npz", **dict(zip(variables(), arrays, strict=False)))
        with self.assertRaises(WarmStartError) as raised:
            warm_start(variables(), self.dir / "m.npz")
        for problem, remedy in zip(raised.exception.problems, ("on_mismatch", "transform", "on_missing"), strict=True):
            self.assertIn(remedy, problem)
        self.assertLess(len(str(raised.exception)), 1500)
        self.assertLen(str(WarmStartError(*"a" * 50)).splitlines(), 10)

    def test_a_prefix_is_text(self):
        self.assertRaisesRegex(TypeError, "Received: prefix=3", tf_hooks.WarmStartSettings, "somewhere", prefix=3)

    def test_an_argument_that_no_source_would_use_is_refused(self):
        settings = tf_hooks.WarmStartSettings(self.dir)
        with self.assertRaisesRegex(ValueError, "Received prefix='a/' beside WarmStartSettings"):
            warm_start(helpers.shared_model(), settings, prefix="a/")


if __name__ == "__main__":
    absltest.main()
