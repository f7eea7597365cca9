import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.helpers import fit, shared_model
from tf_hooks import testing


class Scripted(tf_hooks.Hook):
    """Writes the result of step n as an evaluator of the user's own would."""

    def __init__(self, directory, values):
        self.writer, self.values = tf.summary.create_file_writer(str(directory / "eval")), values

    def after_run(self, run_context, run_values):
        with self.writer.as_default():
            tf.summary.scalar("score", self.values[run_context.step - 1], step=run_context.step)
        self.writer.flush()


class EarlyStoppingTest(helpers.TestCase):
    def run_with(self, make, arguments, values, others=(), **options):
        hook = make(tf_hooks.RunConfig(self.dir), *arguments, run_every_steps=1, **options)
        fit(model := shared_model(), [hook, Scripted(self.dir, values), *others])
        return tf_hooks.stop_reason(model)

    @parameterized.parameters(
        (tf_hooks.stop_if_higher_hook, 3, {}, [1, 3, np.nan, 4, 0, 0, 0, 0], 4),
        (tf_hooks.stop_if_higher_hook, 3, {"min_steps": 2, "min_delta": 1}, [9, 4, 1, 1, 5, 0, 0, 0], 5),
        (tf_hooks.stop_if_lower_hook, 3, {}, [3, 4, 2, 9, 9, 9, 9, 9], 3),
        (tf_hooks.stop_if_no_increase_hook, 2, {}, [np.nan, 1, 2, 2, 1, 9, 9, 9], 5),
        (tf_hooks.stop_if_no_increase_hook, 2, {}, [np.nan] * 8, 3),
        (tf_hooks.stop_if_no_decrease_hook, 3, {"min_delta": 1}, [9, 7, 6.5, 6.25, 6, 0, 0, 0], 5),
        (tf_hooks.stop_if_no_decrease_hook, 3, {}, [8, 7, 6, 5, 4, 3, 2, 1], None),
    )
    def test_rules(self, make, bound, options, values, step):
        reason = self.run_with(make, ("score", bound), values, **options)
        self.assertEqual(reason and (reason.step, "score" in reason.reason), step and (step, True))

    def test_patience_and_the_stop_outlive_a_restart(self):
        for last_step, expected in ((3, 3), (8, 5), (8, 5)):
            others = [
                tf_hooks.CheckpointSaverHook(self.dir, save_steps=9),
                tf_hooks.StopAtStepHook(last_step=last_step),
            ]
            reason = self.run_with(tf_hooks.stop_if_no_decrease_hook, ("score", 3), [5, 1, 2, 2, 2, 2, 2, 2], others)
            self.assertEqual(reason.step, expected)

    def test_a_misspelt_metric_lists_the_real_ones(self):
        self.assertRaisesRegex(
            ValueError, r"'scor'.*\['score'\]", self.run_with, tf_hooks.stop_if_lower_hook, ("scor", 0), [1] * 8
        )

    @parameterized.parameters(("chief", [1, 4, 7]), ("worker", []))
    def test_only_the_chief_asks(self, role, expected):
        model, asked = shared_model("default", 4), []
        with testing.tf_config(role):
            hook = tf_hooks.make_early_stopping_hook(
                tf_hooks.RunConfig(),
                lambda: asked.append(tf_hooks.global_step(model)),
                run_every_steps=3,
            )
        fit(model, [hook])
        self.assertEqual(asked, expected)
        self.assertRaisesRegex(
            ValueError, "exactly one", tf_hooks.make_early_stopping_hook, tf_hooks.RunConfig(), bool, 60, 3
        )


if __name__ == "__main__":
    absltest.main()
