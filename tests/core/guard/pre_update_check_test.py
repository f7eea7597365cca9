"""The checks of a large model, on small ones that are made to count as large."""

from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.helpers import fit, make_model
from tests.numerics.parts import MODELS, embedded, spoiled
from tf_hooks.core.guard import step_halves
from tf_hooks.frontends.keras.flavors.shared import finite_update_bounds

Guard, optimizers = tf_hooks.NumericsGuard, keras.optimizers
FORESEEN = [name for name in MODELS if name != "eager"]


def linear():
    return [keras.layers.Dense(1, kernel_initializer="zeros")]


class PreUpdateCheckTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(mock.patch.object(step_halves, "LEAST_BYTES", 1))
        kind = step_halves.StepHalves
        spy = mock.patch.object(kind, "run_second", autospec=True, side_effect=kind.run_second)
        self.traced = self.enter_context(spy)

    def assert_skips_exactly(self, make):
        dirty, clean = spoiled(2, 5)
        expected, guarded, guard = make(), make(), Guard("skip")
        history = fit(expected, [tf_hooks.Hook()], clean).history
        self.assertEqual(fit(guarded, [guard], dirty).history, history)
        self.assert_same_weights(*(helpers.all_values(model) for model in (guarded, expected)))
        self.assertLen(guard.reports, 2)
        self.traced.assert_called()

    @parameterized.parameters(helpers.sample(FORESEEN, "mirrored_stretches", "mixed", "gan"))
    def test_skipping_equals_never_having_seen_the_batch(self, name):
        self.assert_skips_exactly(MODELS[name])

    @parameterized.parameters(helpers.sample(finite_update_bounds._KINDS, "Adagrad"))
    def test_so_it_does_with_sparse_gradients_for_each_known_optimizer(self, name):
        self.assert_skips_exactly(lambda: make_model(optimizer=getattr(optimizers, name), layers=embedded))

    @parameterized.named_parameters(
        ("a slot", lambda: optimizers.Adam(), 1e-8, 1e21),
        ("a weight", lambda: optimizers.SGD(1e35), 1e4, 1e3),
    )
    def test_finite_gradients_that_would_overflow_are_refused(self, optimizer, label, feature):
        model = make_model(optimizer=optimizer, layers=linear, loss="mae")
        with self.assertRaises(tf_hooks.NumericsError) as raised:
            fit(model, [Guard()], (np.full((6, 4), 10 * feature, "float32"), np.full((6, 1), label, "float32")))
        self.assertEqual(raised.exception.report.phase, "update")
        self.assertFalse(any(np.any(weight) for weight in model.get_weights()))
        self.traced.assert_called()

    def test_slots_that_were_loaded_huge_are_not_trusted(self):
        model = make_model(optimizer=lambda: optimizers.SGD(0.01, momentum=0.9), layers=linear, loss="mae")
        fit(model, [Guard()])
        model.weights[0].assign(np.full((4, 1), 3e38))
        model.optimizer.momentums[0].assign(np.full((4, 1), 3e38))
        with self.assertRaises(tf_hooks.NumericsError):
            fit(model, [Guard()], (np.zeros((6, 4), "float32"), np.zeros((6, 1), "float32")))
        self.assertTrue(np.isfinite(model.get_weights()[0]).all())

    def test_an_optimizer_that_we_do_not_know_is_checked_after_its_update(self):
        class Wild(optimizers.SGD):
            def update_step(self, gradient, variable, learning_rate):
                self.assign(variable, tf.math.log(-tf.abs(gradient)))

        self.assertRaises(tf_hooks.NumericsError, fit, model := make_model(optimizer=Wild, layers=linear), [Guard()])
        self.assertFalse(np.any(model.get_weights()[0]))
        self.traced.assert_not_called()

    def test_a_healthy_step_updates_a_table_where_it_lies(self):
        def address():
            return model.weights[0].value.read_value()._numpy().ctypes.data

        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(100_000, 1)])
        model.compile("adam", "mse")
        addresses = set()
        note = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: addresses.add(address()))
        fit(model, [Guard(), note], (np.arange(18), np.ones((18, 1))))
        self.assertLen(addresses, 1)


if __name__ == "__main__":
    absltest.main()
