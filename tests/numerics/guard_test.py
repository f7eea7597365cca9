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
    @helpers.one_case_if_quick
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

    def test_looking_at_a_gradient_that_is_a_product_changes_no_bit(self):
        bare, guarded = (make_model(optimizer=lambda: optimizers.SGD(0.01, 0.9), rich=True) for _ in range(2))
        fit(bare)
        fit(guarded, [Guard(), helpers.Fetch("gradient_norm", every_n_steps=2)])
        self.assert_same_weights(helpers.all_values(guarded), helpers.all_values(bare))

    @parameterized.parameters("raise", "stop")
    def test_the_model_and_its_checkpoints_stay_clean(self, action):
        fit(model := shared_model("default", 4), [tf_hooks.StopAtStepHook(5)])
        expected, alerts = model.get_weights(), []
        hooks = [tf_hooks.CheckpointSaverHook(self.dir, save_steps=5), Guard(action, on_alert=alerts.append)]
        model = shared_model("default", 4)
        if action == "raise":
            self.assertRaisesRegex(tf_hooks.NumericsError, "at step 6", fit, model, hooks, spoiled(5)[0])
        else:
            fit(model, hooks, spoiled(5)[0])
            self.assertIs(tf_hooks.stop_reason(model).hook, hooks[1])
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
        saver, source = tf_hooks.CheckpointSaverHook(self.dir, save_steps=1), helpers.overflowing((x, y), 34)
        fit(model := make_model(rich=True), [Guard("rollback", snapshot_every_steps=3), saver], source)
        self.assert_same_weights(model, expected)
        np.testing.assert_array_equal(tf.train.load_variable(str(self.dir), "out/kernel"), expected.layers[-1].kernel)

    def test_a_fault_in_the_input_is_skipped_and_not_rolled_back(self):
        dirty, clean = spoiled(2, 5)
        fit(model := shared_model(), [tf_hooks.Hook()], clean)
        expected = model.get_weights()
        fit(model := shared_model(), [guard := Guard("rollback", max_rollbacks=0)], dirty)
        self.assert_same_weights(model, expected)
        self.assertEqual([report.action for report in guard.reports], ["skip", "skip"])

    def test_a_flood_is_counted_and_summed_up_and_still_names_each_row(self):
        x, y = helpers.data(240)
        bad = [(batch, batch % 5) for batch in range(0, 240, 2)]
        x[[6 * batch + row for batch, row in bad], 0] = np.nan
        y[6 * 201] = 1e30
        guard, alerts = Guard("skip", report_dir=self.dir, on_alert=lambda alert: alerts.append(alert)), []
        with self.logs_about("") as lines:
            fit(shared_model(), [guard], (x, y))
        of_the_input = [report for report in guard.reports if report.phase == "input"]
        self.assertEqual([report.rows for report in of_the_input], [[row] for _, row in bad])
        self.assertEqual(sum(alert.nan_count for alert in alerts), 120)
        self.assertEqual(sum(report.repeats_step is None for report in of_the_input), 10)
        self.assertLen(list(self.dir.glob("fault-*")), 11)
        self.assertLess(len("\n".join(lines).splitlines()), 60)
        self.assertRegex("\n".join(lines), r"100 batches refused so far(?s:.*)Square(?s:.*)120 batches refused in all")

    def test_a_repeat_that_was_not_replayed_blames_no_op(self):
        fit(shared_model(), [guard := Guard("skip")], helpers.overflowing(helpers.data(24), *range(0, 144, 12)))
        self.assertEqual([report.op_type for report in guard.reports], ["Square"] * 10 + [None] * 2)
        self.assertRegex(str(guard.reports[-1]), "not replayed, and has the symptoms of step 10, where Square")

    def test_a_second_fault_goes_further_back_and_then_it_raises(self):
        with self.assertRaisesRegex(tf_hooks.NumericsError, "max_rollbacks=2") as raised:
            guard = Guard("rollback", snapshot_every_steps=2, max_rollbacks=2)
            fit(shared_model(), [guard], helpers.overflowing(helpers.data(), 24, 30, 36))
        self.assertEqual([report.step for report in guard.reports], [5, 5, 3])
        self.assertIs(raised.exception.report, guard.reports[-1])

    @helpers.long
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
        {"on_fault": "ignore"},
        {"max_skips": -1},
        {"max_bytes": "ten"},
        {"snapshot_every_steps": 0},
        {"spike_sigmas": 0},
        {"spike_window": 1},
        {"max_loss": np.nan},
        {"max_gradient_norm": "1"},
    )
    def test_bad_arguments(self, **arguments):
        self.assertRaisesRegex(ValueError, next(iter(arguments)), Guard, **arguments)


if __name__ == "__main__":
    absltest.main()
