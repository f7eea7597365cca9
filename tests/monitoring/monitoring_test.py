import time

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tf_hooks
from tests import helpers
from tests.helpers import Fetch, fit, shared_model
from tf_hooks import testing


def board(directory):
    return EventAccumulator(str(directory), {"scalars": 0, "histograms": 0, "images": 0}).Reload()


class LoggingTest(helpers.TestCase):
    def test_lines_name_the_task_and_give_the_batchs_loss(self):
        fetch, hook = Fetch("loss"), tf_hooks.LoggingTensorHook({"l": "loss"}, every_n_iter=4, at_end=True)
        with testing.tf_config("worker", 1), self.assertLogs("tf_hooks") as logs:
            fit(shared_model(), [hook, fetch])
        lines = [record.getMessage().split(" (")[0] for record in logs.records if record.levelname == "INFO"]
        self.assertEqual(lines, [f"[worker-1] step {step}: l = {fetch.seen[step]!s}" for step in (1, 5, 8)])

    def test_only_at_the_end_with_any_fetch(self):
        seen = []
        fit(
            shared_model("mirrored", 4),
            [tf_hooks.LoggingTensorHook(["hidden", "mae"], at_end=True, formatter=seen.append)],
        )
        self.assertEqual([values["hidden"].shape for values in seen], [(6, 5)])
        with self.assertRaisesRegex(ValueError, "Did you mean 'loss'"):
            fit(model := shared_model(), [tf_hooks.LoggingTensorHook(["los"], at_end=True)])
        self.assertEqual(tf_hooks.global_step(model), 0)

    @helpers.long
    def test_a_plain_script_sees_each_line_once_and_outside_the_progress_bar(self):
        code = (
            "import logging, sys, tf_hooks; from tests import helpers; sys.stderr = sys.stdout\n"
            "for _ in range(2):\n"
            "    helpers.fit(helpers.shared_model(), [tf_hooks.LoggingTensorHook(['loss'], 4)], verbose=1)\n"
            "    logging.basicConfig(format='%(message)s')"
        )
        lines = [line for line in helpers.python("-c", code).stdout.split("\n") if "loss =" in line]
        self.assertEqual([line[:7] for line in lines], ["step 1:", "step 5:"] * 2)


class SummariesTest(helpers.TestCase):
    @parameterized.parameters(1, 4)
    def test_step_rates(self, steps_per_execution):
        clock, slow = self.fake_clock(), helpers.dataset().map(lambda x, y: (x, y))
        ticking = [helpers.At(step, lambda run: setattr(clock, "now", 1e9 + run.step / 2)) for step in (1, 4, 7)]
        fit(
            shared_model("mirrored", steps_per_execution),
            [*ticking, tf_hooks.StepCounterHook(3, output_dir=self.dir)],
            slow,
        )
        for tag, value in (("global_step/sec", 2), ("examples/sec", 12)):
            self.assertEqual(
                [(event.step, event.value) for event in board(self.dir).Scalars(tag)], [(4, value), (7, value)]
            )

    @parameterized.parameters(1, 4)
    def test_a_slow_input_shows_as_waiting(self, steps_per_execution):
        def sleepy(x, y):
            return tf.ensure_shape(tf.numpy_function(lambda x: time.sleep(0.05) or x, [x], x.dtype), x.shape), y

        options = tf.data.Options()
        options.autotune.enabled = False
        source = helpers.dataset(16).map(sleepy).with_options(options)
        fit(shared_model("default", steps_per_execution), [tf_hooks.StepCounterHook(7, output_dir=self.dir)], source)
        self.assertBetween(board(self.dir).Scalars("input_wait_share")[-1].value, 0.1, 1)

    def test_curves_carry_on_across_a_crash(self):
        def hooks():
            kinds = {"scalars": ["loss"], "histograms": ["gradients/*"], "images": {"rows": "features"}}
            return [
                tf_hooks.SummarySaverHook(2, output_dir=self.dir, **kinds),
                tf_hooks.CheckpointSaverHook(self.dir, save_steps=4),
            ]

        self.assertRaises(ZeroDivisionError, fit, shared_model(), [*hooks(), helpers.At(6, lambda _: 1 / 0)])
        fit(shared_model(), [*hooks(), fetch := Fetch("loss")])
        events = board(self.dir)
        for series in (events.Scalars("loss"), events.Histograms("gradients/hidden/kernel"), events.Images("rows")):
            self.assertEqual([event.step for event in series], [1, 3, 5, 7])
        self.assertEqual(events.Scalars("loss")[-1].value, fetch.seen[7])
        self.assertEqual(
            (events.Histograms("gradients/hidden/kernel")[0].histogram_value.num, events.Images("rows")[0].height),
            (20, 6),
        )

    def test_defaults_a_writer_of_ones_own_and_only_the_chief(self):
        with testing.tf_config("worker"):
            fit(shared_model(), [tf_hooks.SummarySaverHook(2, output_dir=self.dir)])
        self.assertEqual(list(self.dir.iterdir()), [])
        fit(shared_model(), [tf_hooks.SummarySaverHook(2, summary_writer=tf.summary.create_file_writer(str(self.dir)))])
        self.assertCountEqual(board(self.dir).Tags()["scalars"], ["loss", "learning_rate", "mae"])

    def test_profiles_hold_the_steps_ops(self):
        from tensorflow.tsl.profiler.protobuf import xplane_pb2

        fit(shared_model("default", 4), [tf_hooks.ProfilerHook(3, output_dir=self.dir)])
        traces = sorted(self.dir.glob("plugins/profile/*/*.xplane.pb"))
        self.assertEqual([int(trace.parent.name[-9:]) for trace in traces], [3, 6])
        planes = xplane_pb2.XSpace.FromString(traces[0].read_bytes()).planes
        self.assertTrue(any("MatMul" in event.name for plane in planes for event in plane.event_metadata.values()))


class FeedAndFinalTest(helpers.TestCase):
    def test_feeds_come_before_the_step(self):
        model, fetch, values = shared_model("mirrored"), Fetch(["predictions", "learning_rate"]), iter(range(8))
        feed = tf_hooks.FeedFnHook(
            lambda: [(model.weights[2], np.zeros((5, 1))), ("out/bias", [next(values)]), ("learning_rate", 0.0)]
        )
        fit(model, [fetch, feed])
        self.assertEqual([(seen[0][5, 0], seen[1]) for seen in fetch.seen.values()], [(step, 0) for step in range(8)])
        self.assertRaisesRegex(
            ValueError, "Did you mean 'out/bias'", fit, model, [tf_hooks.FeedFnHook(lambda: {"out/bais": 0})]
        )

    def test_final_values_are_trainings_and_not_validations(self):
        model = shared_model()
        hook = tf_hooks.FinalOpsHook(
            {"mae": "mae", "rest": ["global_step", lambda: model.weights[3] + 1]}, {"out/bias": [41]}
        )
        history = fit(model, [hook], validation_data=helpers.data(1, seed=3)).history
        self.assertEqual(hook.final_ops_values, {"mae": history["mae"][0], "rest": [8, [42]]})
        self.assertLess(model.weights[3][0], 1)


if __name__ == "__main__":
    absltest.main()
