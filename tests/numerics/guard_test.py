import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.helpers import fit, make_model, shared_model
from tests.numerics.parts import MODELS, half, spoiled

Guard, layers, optimizers = tf_hooks.NumericsGuard, keras.layers, keras.optimizers


class RefusalTest(helpers.TestCase):
    @parameterized.named_parameters(MODELS.items())
    def test_skipping_equals_never_having_seen_the_batch(self, make):
        dirty, clean = spoiled(2, 5)
        expected, guarded, guard = make(), make(), Guard("skip")
        history = fit(expected, [tf_hooks.Hook()], clean).history
        found = fit(guarded, [guard, tf_hooks.NanTensorHook(), keras.callbacks.TerminateOnNaN()], dirty).history
        self.assert_same_weights(guarded, expected)
        self.assert_same_weights(helpers.all_values(guarded), helpers.all_values(expected))
        self.assertEqual(found, history)
        self.assertEqual(tf_hooks.global_step(guarded), tf_hooks.global_step(expected))
        self.assertEqual([(report.phase, report.rows) for report in guard.reports], [("input", [4])] * 2)

    @parameterized.parameters("raise", "stop")
    def test_the_model_and_its_checkpoints_stay_clean(self, action):
        fit(model := shared_model("default", 4), [tf_hooks.StopAtStepHook(5)])
        expected, alerts = model.get_weights(), []
        hooks = [tf_hooks.CheckpointSaverHook(self.dir, save_steps=5), Guard(action, on_alert=alerts.append)]
        try:
            fit(model := shared_model("default", 4), hooks, spoiled(5)[0])
            self.assertIs(tf_hooks.stop_reason(model).hook, hooks[1])
        except tf_hooks.NumericsError as error:
            self.assertEqual((action, error.report.step), ("raise", 6))
        self.assert_same_weights(model, expected)
        self.assertEqual((tf_hooks.latest_step(self.dir), [alert.nan_count for alert in alerts]), (5, [1]))
        model.save(self.dir / "model.keras")

    def test_too_many_skips_in_a_row(self):
        fit(shared_model(), [Guard("skip", max_skips=2)], spoiled(0, 1, 3, 4, 6, 7)[0])
        with self.assertRaisesRegex(tf_hooks.NumericsError, "3 batches in a row.*max_skips=2"):
            fit(model := shared_model(), [Guard("skip", max_skips=2)], spoiled(2, 3, 4)[0])
        self.assertEqual(tf_hooks.global_step(model), 2)

    def test_a_due_hook_surrounds_the_step_that_is_taken(self):
        fetch = helpers.Fetch("features", every_n_steps=3)
        fit(shared_model(), [Guard("skip"), fetch], spoiled(2)[0])
        np.testing.assert_array_equal(fetch.seen[3], helpers.data()[0][18:24])

    def test_rollback_goes_back_and_on_past_the_data(self):
        (x, y), rows = helpers.data(), np.r_[0:18, 36:48]
        fit(expected := make_model(rich=True), source=(x[rows], y[rows]))
        saver = tf_hooks.CheckpointSaverHook(self.dir, save_steps=1)
        fit(model := make_model(rich=True), [Guard("rollback", snapshot_every_steps=3), saver], spoiled(5)[0])
        self.assert_same_weights(model, expected)
        np.testing.assert_array_equal(tf.train.load_variable(str(self.dir), "out/kernel"), expected.layers[-1].kernel)

    def test_a_second_fault_goes_further_back_and_then_it_raises(self):
        with self.assertRaisesRegex(tf_hooks.NumericsError, "max_rollbacks=2") as raised:
            guard = Guard("rollback", snapshot_every_steps=2, max_rollbacks=2)
            fit(shared_model(), [guard], spoiled(4, 5, 6)[0])
        self.assertEqual([report.step for report in guard.reports], [5, 5, 3])
        self.assertIs(raised.exception.report, guard.reports[-1])

    def test_an_overflow_on_the_second_replica_lowers_the_scale(self):
        x, y = helpers.data(2)
        y[10] = 1e4
        model = make_model("mirrored", lambda: optimizers.LossScaleOptimizer(optimizers.SGD(), 64.0), layers=half)
        fit(model, [guard := Guard()], (x, y))
        self.assertEqual(
            (guard.reports, tf_hooks.global_step(model), model.optimizer.dynamic_scale.numpy()), ([], 1, 32)
        )
        self.assertTrue(np.isfinite(model.get_weights()[0]).all())

    def test_healthy_models_raise_no_alarm(self):
        class Masked(layers.Layer):
            def build(self, shape):
                self.mask = self.add_weight((4,), lambda *_, **__: tf.constant([0, 0, 0, -np.inf]), trainable=False)
                self.huge = self.add_weight((4,), keras.initializers.Constant(3e38))

            def call(self, inputs):
                self.mask.assign(self.mask + 0)
                return tf.nn.softmax(tf.where(tf.math.is_nan(inputs), 0.0, inputs) + self.mask) + 0 * self.huge

        model = make_model(layers=lambda: [Masked(), layers.Dense(1)])
        fit(model, [Guard()], spoiled(1, 2)[0])
        self.assertEqual(tf_hooks.global_step(model), 8)

    def test_dumps_and_pills_get_the_refused_batch(self):
        alerts = []
        hooks = [
            tf_hooks.DumpingDebugHook(self.dir, on_fault_only=True),
            tf_hooks.HealthPillHook(self.dir, ["hidden"], on_alert=alerts.append),
        ]
        self.assertRaises(tf_hooks.NumericsError, fit, shared_model(), [Guard(), *hooks], spoiled(3)[0])
        self.assertEqual((tf_hooks.DebugDumpDir(self.dir).first_bad().step, len(alerts)), (4, 1))

    @parameterized.parameters(
        {"on_fault": "ignore"}, {"max_skips": -1}, {"max_bytes": "ten"}, {"snapshot_every_steps": 0}
    )
    def test_bad_arguments(self, **arguments):
        self.assertRaisesRegex(ValueError, next(iter(arguments)), Guard, **arguments)


if __name__ == "__main__":
    absltest.main()
