"""Models of tf_keras as targets."""

import unittest
import warnings

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.warm_starting.parts import randomized, stack

try:
    import tf_keras
except ImportError:
    tf_keras = None

OPTIMIZERS = {
    "Adam": {"amsgrad": True},
    "Adagrad": {},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "SGD": {"momentum": 0.9},
}
FAMILIES = ("keras", "tf_keras", "legacy")
FILES = ("ours", "m.keras", "m.h5", "object")
# These files hold no slots, or none under a name that says whose they are.
WITHOUT_SLOTS = {("legacy", "m.keras"), ("keras", "m.h5")}
JOBS = [
    (name, writer, file)
    for name in OPTIMIZERS
    for writer in FAMILIES
    for file in FILES
    if (writer, file) not in WITHOUT_SLOTS
]


def make(family="tf_keras", optimizer="SGD", **options):
    package = keras if family == "keras" else tf_keras
    layers = package.layers.Dense(4, "tanh", name="hidden"), package.layers.Dense(4), package.layers.Dense(1)
    model = stack((4,), *layers, package=package)
    kinds = package.optimizers.legacy if family == "legacy" else package.optimizers
    model.compile(getattr(kinds, optimizer)(0.01, **options), "mse")
    return model


@unittest.skipIf(tf_keras is None, "tf_keras is not installed")
class TfKerasTargetsTest(helpers.TestCase):
    def test_a_layer_and_a_model_that_is_not_built(self):
        old, new = randomized(make("keras")), make()
        old.save(self.dir / "m.keras")
        report = tf_hooks.warm_start(new.layers[0], self.dir / "m.keras")
        self.assertEqual(list(report.loaded), ["hidden/kernel", "hidden/bias"])
        self.assert_same_weights(new.layers[0], old.layers[0])
        with self.assertRaisesRegex(tf_hooks.WarmStartError, "Build it first"):
            tf_hooks.warm_start(tf_keras.Sequential([tf_keras.layers.Dense(1)]), self.dir / "m.keras")

    @parameterized.parameters("tf_keras", "legacy")
    def test_the_hook_takes_over_an_estimator_job(self, family):
        legacy = helpers.reference("legacy/expected.json")
        model = tf_keras.Sequential([tf_keras.layers.Dense(1, name="out")])
        kinds = tf_keras.optimizers.legacy if family == "legacy" else tf_keras.optimizers
        model.compile(kinds.Adam(0.05), "mse")
        hook = tf_hooks.WarmStartHook(tf_hooks.WarmStartSettings(helpers.DATA / "legacy/adam", training_state=True))
        data = np.float32(legacy["x"]), np.float32(legacy["y"])
        helpers.fit(model, [hook, tf_hooks.StopAtStepHook(last_step=10)], data, epochs=99)
        self.assert_same_weights(model, legacy["adam"], atol=1e-5)

    @parameterized.parameters(helpers.sample(JOBS, ("Adam", "keras", "m.keras")))
    def test_a_job_goes_on_under_either_keras(self, optimizer, writer, file):
        self.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        old, path = make(writer, optimizer, **OPTIMIZERS[optimizer]), self.dir / file
        helpers.fit(old, [tf_hooks.CheckpointSaverHook(path, 600)] if file == "ours" else [])
        if file == "object":
            tf.train.Checkpoint(model=old).write(str(path))
        elif file != "ours":
            old.save(path)
        batch = helpers.data(1)
        old.train_on_batch(*batch)
        for family in helpers.sample(FAMILIES, "tf_keras", "legacy"):
            new = make(family, optimizer, **OPTIMIZERS[optimizer])
            self.assertEqual(tf_hooks.warm_start(new, path, training_state=True).step, 8)
            new.train_on_batch(*batch)
            self.assert_same_weights(new, old, atol=2e-5)

    def test_plain_sgd_needs_no_slots_and_another_optimizer_is_refused(self):
        old = make("keras")
        old.optimizer.build(old.trainable_variables)
        old.optimizer.iterations.assign(5)
        old.save(self.dir / "m.keras")
        self.assertEqual(tf_hooks.warm_start(make(), self.dir / "m.keras", training_state=True).step, 5)
        old = make("keras", "Adagrad")
        old.optimizer.build(old.trainable_variables)
        old.save(self.dir / "m.keras")
        with self.assertRaisesRegex(tf_hooks.WarmStartError, "has no momentum"):
            tf_hooks.warm_start(make(momentum=0.9), self.dir / "m.keras", training_state=True)


if __name__ == "__main__":
    absltest.main()
