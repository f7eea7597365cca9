"""Finite spikes: which are refused, and what the report says of them."""

import functools
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.helpers import fit, make_model, shared_model
from tests.numerics.parts import MODELS
from tf_hooks.core.api.faults import SpikeRule
from tf_hooks.core.guard import spike_detection, step_halves

Guard, Saver, layers = tf_hooks.NumericsGuard, tf_hooks.CheckpointSaverHook, keras.layers
RULE = SpikeRule(6, 128, np.inf, np.inf)


def steady(batches):
    x, _ = helpers.data(batches)
    return x, 3 + np.tanh(x[:, :1])


def wrong_labels(*batches, count=32):
    """Returns data with a wrong label in the second replica's share of these batches, and the same without them."""
    x, y = steady(count)
    keep = ~np.isin(np.arange(len(x)) // 6, batches)
    clean = x[keep], y[keep]
    y[[6 * batch + 4 for batch in batches]] *= 100
    return (x, y), clean


def skipping(**options):
    return Guard("skip", spike_sigmas=6, **options)


@functools.cache
def judging():
    memory = spike_detection.SpikeMemory()
    memory.start(RULE, None)
    return memory, tf.function(lambda figures, rows: memory.judge(RULE, figures, rows).is_spike)


def refused(losses, rows=32):
    """Returns the places of the spikes in a series."""
    memory, judge = judging()
    memory.write(None)
    pairs = zip(losses, np.broadcast_to(np.float32(rows), len(losses)), strict=True)
    return [at for at, (loss, count) in enumerate(pairs) if judge(np.float32([loss, np.nan, np.nan]), np.array(count))]


def noisy(count=400, rows=32):
    """Returns the losses of a model that makes normal errors."""
    return np.random.default_rng(0).chisquare(rows, count) / rows


def changed(series, places, factor):
    series = series.copy()
    series[places] *= factor
    return series


class StatisticTest(helpers.TestCase):
    @parameterized.named_parameters(
        ("steady", noisy()),
        ("small batches", noisy(rows=4)),
        ("falling fast", noisy() * np.geomspace(1e4, 1, 400)),
        ("crossing zero", 0.05 * noisy() + np.linspace(1, -1, 400)),
        ("negative", noisy() - 9),
        ("flat", np.where(np.arange(400) % 97 == 96, 2.001, 2)),
        ("zero", np.where(np.arange(400) % 97 == 96, 1e-9, 0)),
        ("tiny in the end", changed(noisy() * np.geomspace(1, 1e-40, 400), [150, 250], 1e4)),
        ("a dip", changed(noisy(), [100, 200, 201], 1e-6)),
        ("a lasting fall", changed(noisy(), slice(200, None), 0.01)),
    )
    def test_a_healthy_curve_passes_and_a_spike_in_it_does_not(self, losses):
        self.assertEqual(refused(losses), [])
        self.assertEqual(refused(np.where(np.arange(400) == 300, 30 * abs(losses[290:300]).max() + 1, losses)), [300])

    def test_spikes_do_not_hide_one_another(self):
        places = [8, 100, 101, 102, 120, 140, 160, 180, 200]
        self.assertEqual(refused(changed(changed(noisy(), places, 50), places[::2], 1e6)), places)

    def test_a_lasting_rise_is_learnt_and_a_spike_on_top_of_it_is_seen(self):
        losses = changed(changed(noisy(), slice(200, None), 100), [220], 20)
        self.assertEqual(refused(losses), [200, 201, 202, 203, 204, 220])

    def test_so_is_a_rise_in_every_fourth_batch(self):
        self.assertBetween(len(refused(changed(noisy(), slice(150, None, 4), 100))), 5, 13)

    def test_a_short_last_batch_scatters_more(self):
        losses, is_short = changed(noisy(), [199, 399], 6), np.arange(400) % 200 == 199
        self.assertEqual((refused(losses), refused(losses, np.where(is_short, 1, 32))), ([199, 399], []))

    def test_a_value_that_is_not_finite_is_not_remembered(self):
        self.assertEqual(refused(changed(changed(noisy(), slice(50, 250), np.nan), [250], 20)), [250])


class RefusalTest(helpers.TestCase):
    def assert_skips_exactly(self, make):
        dirty, clean = wrong_labels(24, 29)
        expected, guarded, guard = make(), make(), skipping()
        history = fit(expected, [tf_hooks.Hook()], clean).history
        self.assertEqual(fit(guarded, [guard], dirty).history, history)
        self.assert_same_weights(helpers.all_values(guarded), helpers.all_values(expected))
        found = [(report.phase, report.rows, report.inputs) for report in guard.reports]
        self.assertEqual(found, [("spike", [4], ["labels"])] * 2)

    @parameterized.parameters(helpers.sample(MODELS, "mirrored_stretches", "jit_stretches", "mixed"))
    def test_skipping_equals_never_having_seen_the_batch(self, name):
        self.assert_skips_exactly(MODELS[name])

    def test_so_it_does_in_a_large_model(self):
        with mock.patch.object(step_halves, "LEAST_BYTES", 1):
            self.assert_skips_exactly(make_model)

    @helpers.long
    def test_the_same_steps_are_refused_in_any_stretches_and_across_restarts(self):
        (x, y), outcomes = wrong_labels(10, 21)[0], []
        y[6 * 23 :] += 300
        for steps_per_execution, stops in ((1, [99]), (4, [99]), (4, [9, 20, 21, 99])):
            steps, folder = [], self.dir / str(len(outcomes))
            for stop in stops:
                hooks = [guard := skipping(max_skips=0), Saver(folder, 600), tf_hooks.StopAtStepHook(last_step=stop)]
                fit(model := shared_model("default", steps_per_execution), hooks, (x, y))
                steps += [report.step for report in guard.reports]
            outcomes.append((steps, tf_hooks.global_step(model)))
        self.assertEqual(outcomes, [([11, 21, 22, 22, 22, 22], 26)] * 3)

    def test_in_a_loop_of_ones_own(self):
        weight = tf.Variable(0.0)

        def step(batch):
            weight.assign_add(0.01 * tf.reduce_mean(batch[1] - weight))
            return tf.reduce_mean((batch[1] - weight) ** 2)

        source = tf.data.Dataset.from_tensor_slices(wrong_labels(24)[0]).batch(6)
        with tf_hooks.MonitoredSession(step, source, state={"w": weight}, hooks=[guard := skipping()]) as loop:
            while not loop.should_stop():
                loop.run()
        self.assertEqual(([report.rows for report in guard.reports], loop.session.global_step), ([[4]], 31))
        with self.assertRaisesRegex(ValueError, "max_gradient_norm has nothing to limit"):
            tf_hooks.MonitoredSession(step, source, state={"w": weight}, hooks=[Guard(max_gradient_norm=1)]).__enter__()

    @parameterized.parameters(("max_loss", "loss"), ("max_gradient_norm", "gradient_norm"))
    @helpers.one_case_if_quick
    def test_a_fixed_limit_holds_from_the_first_batch_and_is_never_learnt(self, argument, figure):
        fit(shared_model(), [guard := Guard("skip", **{argument: 50})], wrong_labels(0, 5, count=8)[0])
        found = [
            (report.step, report.rows, report.spikes[0].figure, report.spikes[0].limit) for report in guard.reports
        ]
        self.assertEqual(found, [(1, [4], figure, 50), (5, [4], figure, 50)])
        with self.assertRaisesRegex(tf_hooks.NumericsError, "max_skips=2"):
            fit(shared_model(), [Guard("skip", max_skips=2, **{argument: 0.01})])

    def test_a_rollback_is_for_weights_that_have_gone_wrong_and_not_for_a_row(self):
        model, guard = shared_model(), Guard("rollback", spike_sigmas=6, snapshot_every_steps=10)

        def ruin_once(_):
            if len(guard.reports) < 2:
                model.weights[-1].assign([1e3])

        fit(model, [guard, helpers.At(23, ruin_once)], wrong_labels(15)[0])
        found = [(report.step, report.action, report.has_diverged) for report in guard.reports]
        self.assertEqual(found, [(16, "skip", False), (24, "rollback", True)])
        self.assertLess(abs(model.weights[-1].numpy()[0]), 3)

    def test_a_lasting_rise_that_is_not_in_the_data_gets_one_rollback_and_is_then_learnt(self):
        factor = tf.Variable(1.0, trainable=False)
        model = make_model(loss=lambda labels, predictions: factor * (labels - predictions) ** 2)
        factors = iter([1.0] * 32 + [1000.0] * 32)
        raising = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_, **__: factor.assign(next(factors)))
        fit(model, [guard := Guard("rollback", spike_sigmas=6, snapshot_every_steps=32), raising], steady(32), epochs=2)
        self.assertEqual([report.action for report in guard.reports], ["rollback"] + ["skip"] * 5)


class ReportTest(helpers.TestCase):
    def report(self, model, source, **arguments):
        with self.assertRaises(tf_hooks.NumericsError) as raised:
            fit(model, [Guard(spike_sigmas=6, report_dir=self.dir)], source, **arguments)
        return raised.exception.report

    @helpers.long
    def test_rows_of_very_different_weight_are_all_named_and_the_bundle_replays(self):
        x, y = steady(200)
        y[32 * 30 + np.array([3, 17, 30]), 0] = [1e5, 300, -900]
        report = self.report(shared_model(), (x, y), batch_size=32)
        self.assertEqual((report.step, report.phase, report.rows), (31, "spike", [3, 17, 30]))
        self.assertRegex(str(report), r"labels\[3\] is 1e\+05, where other rows have 2(?s:.*)lately about \d")
        self.assertCountEqual(report.gradient_growth, ["hidden", "out"])
        loss = report.spikes[0]
        self.assertEqual(sorted(loss[1:]), [loss.low, loss.usual, loss.high, loss.limit, loss.value])
        self.assertEqual(Guard.replay(report.bundle, shared_model()).to_json(), {**report.to_json(), "action": None})

    @parameterized.parameters(([2],), (list(range(6)),))
    def test_a_feature_in_other_units_that_batch_norm_hides_from_the_loss(self, rows):
        features = {"size": keras.Input((3,), name="size"), "age": keras.Input((1,), name="age")}
        joined = layers.BatchNormalization()(layers.Concatenate()(list(features.values())))
        model = keras.Model(features, layers.Dense(1)(joined))
        model.compile("sgd", "mse")
        x, y = steady(32)
        x[6 * 25 + np.array(rows), 1] = 1000 * (1 + np.arange(len(rows)))
        report = self.report(model, ({"size": x[:, :3], "age": x[:, 3:]}, y))
        self.assertEqual((report.step, report.rows, report.inputs), (26, rows, ["features['size']"]))
        self.assertEqual([spike.figure for spike in report.spikes], ["statistics"])
        self.assertIn(f"features['size'][{rows[-1]}, 1] is", report.detail)

    def test_a_wrong_label_that_is_in_range_among_ragged_features(self):
        x = tf.ragged.constant([[1.0] * (1 + row % 3) for row in range(192)])
        y = np.float32(1 + np.arange(192) % 3)
        y[6 * 25 + 3] = 3
        model = keras.Sequential([keras.Input((None,), ragged=True), RowSums()])
        model.compile("sgd", "mse")
        report = self.report(model, tf.data.Dataset.from_tensor_slices((x, y)).batch(6))
        self.assertEqual((report.step, report.rows, report.inputs), (26, [3], []))


class RowSums(keras.Layer):
    def build(self, shape):
        self.factor = self.add_weight((), "ones")

    def call(self, inputs):
        return self.factor * tf.reduce_sum(inputs, 1)

    def compute_output_shape(self, shape):
        return shape[:1]


if __name__ == "__main__":
    absltest.main()
