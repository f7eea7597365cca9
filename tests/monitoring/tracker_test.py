from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import absltest

import tf_hooks
from tests import helpers
from tests.helpers import At, fit, shared_model
from tf_hooks import testing
from tf_hooks.storage import event_files


class TrackerTest(helpers.TestCase):
    def tracked(self, hooks):
        calls = []
        fit(shared_model(), [tf_hooks.TrackerHook(lambda *call: calls.append(call)), *hooks])
        return calls

    def test_one_call_for_each_step_with_what_the_event_files_hold(self):
        config = tf_hooks.RunConfig(self.dir, save_summary_steps=3, log_step_count_steps=3)
        evaluator = tf_hooks.InMemoryEvaluatorHook(helpers.data(1), every_n_iter=4, name="dev")
        calls = self.tracked([*tf_hooks.standard_hooks(config), evaluator])
        expected = tf_hooks.read_eval_metrics(self.dir)
        for step, metrics in tf_hooks.read_eval_metrics(self.dir / "eval_dev").items():
            expected.setdefault(step, {}).update({f"eval_dev/{name}": value for name, value in metrics.items()})
        self.assertEqual(calls, sorted(expected.items()))
        self.assertEqual({type(value) for _, scalars in calls for value in scalars.values()}, {float})

    def test_any_way_of_writing_a_scalar_counts_and_needs_no_folder(self):
        event = event_files.Event(step=3, summary={"value": [{"tag": "raw", "simple_value": 3}]})
        writer = tf.summary.create_file_writer(str(self.dir / "own"))
        hooks = [
            tf_hooks.SummarySaverHook(99, summary_writer=writer, scalars=["learning_rate"], histograms=["out/kernel"]),
            At(2, lambda context: context.session.write_summary("mine", 2)),
            At(3, lambda context: context.session.event_writer(self.dir).write_event(event)),
        ]
        expected = [(1, {"learning_rate": np.float32(0.01)}), (2, {"mine": 2}), (3, {"raw": 3})]
        self.assertEqual(self.tracked(hooks), expected)

    def test_only_the_chief_tracks(self):
        with testing.tf_config("worker"):
            self.assertEqual(self.tracked([tf_hooks.InMemoryEvaluatorHook(helpers.data(1))]), [])

    def test_a_tracker_that_is_down_costs_one_warning(self):
        down = mock.Mock(side_effect=ConnectionError("no route"))
        with self.warnings_about("ConnectionError: no route") as warned:
            fit(shared_model(), [tf_hooks.TrackerHook(down), tf_hooks.SummarySaverHook(2)])
        self.assertEqual((len(warned), down.call_count), (1, 4))
        self.assertRaisesRegex(TypeError, "log_fn", tf_hooks.TrackerHook, "mlflow")


if __name__ == "__main__":
    absltest.main()
