from unittest import mock

import keras
from absl.testing import absltest

import tf_hooks
from tests import helpers
from tests.helpers import make_model, shared_model
from tf_hooks import testing
from tf_hooks.checkpoints import checkpoint_format

HELD_OUT = helpers.data(2, seed=9)


class TrainAndEvaluateTest(helpers.TestCase):
    def run_job(self, role, max_steps, model=None, hooks=(), source=None, **eval_options):
        with testing.tf_config(role):
            config = tf_hooks.RunConfig(self.dir, save_checkpoints_steps=5, keep_checkpoint_max=1)
        train = tf_hooks.TrainSpec(source or helpers.dataset, max_steps, hooks)
        return tf_hooks.train_and_evaluate(
            model or shared_model(), config, train, tf_hooks.EvalSpec(HELD_OUT, **eval_options)
        )

    def evaluated(self):
        return list(tf_hooks.read_eval_metrics(self.dir / "eval"))

    def test_alone_it_evaluates_each_checkpoint(self):
        metrics, (export,) = self.run_job(None, 17, exporters=[tf_hooks.FinalExporter("final", format="keras")])
        self.assertEqual((self.evaluated(), metrics["global_step"]), ([5, 10, 15, 17], 17))
        self.assertAlmostEqual(
            keras.saving.load_model(f"{export}/model.keras").evaluate(*HELD_OUT, verbose=0)[0], metrics["loss"], 5
        )
        self.run_job(None, 30, throttle_secs=600)
        self.assertEqual(self.evaluated()[4:], [22, 30])

    def test_data_that_ends_ends_the_job(self):
        with self.warnings_about(""):
            self.assertEqual(
                self.run_job(None, 99, source=lambda: helpers.dataset().filter(lambda *_: False))[0]["global_step"], 0
            )
            metrics, _ = self.run_job(None, 99, source=(batch for batch in helpers.dataset(3)))
        self.assertEqual(metrics["global_step"], 3)

    def test_the_evaluator_follows_survives_a_deletion_and_ends(self):
        def averaging(**options):
            return make_model(optimizer=lambda: keras.optimizers.Adam(0.05, use_ema=True), **options)

        trainer, clock, targets, read = averaging(), self.fake_clock(), iter([3, 6, 9]), checkpoint_format.read

        def train_on():
            hooks = [
                tf_hooks.CheckpointSaverHook(self.dir, save_steps=99, keep_max=1),
                tf_hooks.StopAtStepHook(last_step=next(targets)),
            ]
            with mock.patch.object(checkpoint_format, "read", read):
                helpers.fit(trainer, hooks, epochs=9)

        def overtaken(prefix):
            if prefix.endswith("-6"):
                train_on()
                clock.on_sleep = lambda: None
            return read(prefix)

        clock.on_sleep = train_on
        with mock.patch.object(checkpoint_format, "read", overtaken):
            metrics, _ = self.run_job("evaluator", 9, averaging(built=False, seed=1), throttle_secs=0)
        self.assertEqual(self.evaluated(), [3, 9])
        self.assertAlmostEqual(metrics["loss"], trainer.evaluate(*HELD_OUT, verbose=0)[0], 5)

    def test_the_evaluator_ends_after_an_early_stop_or_a_timeout(self):
        clock = self.fake_clock()
        self.assertEqual(self.run_job("evaluator", 99, timeout_secs=3), (None, []))
        self.assertBetween(sum(clock.sleeps), 3, 4)
        self.assertIsNone(self.run_job("chief", 99, hooks=[tf_hooks.StopAtStepHook(7)])[0])
        _, (export,) = self.run_job("evaluator", 99, exporters=[tf_hooks.FinalExporter("final", format="keras")])
        self.assertEqual((self.evaluated(), bool(export)), ([7], True))

    def test_the_evaluator_refuses_the_mark_of_a_later_release(self):
        (self.dir / ".tf_hooks-finished").write_text('{"version": 2}')
        self.fake_clock()
        self.assertRaisesRegex(tf_hooks.FormatVersionError, "Upgrade", self.run_job, "evaluator", 99, timeout_secs=3)

    def test_standard_hooks_by_role(self):
        names = {}
        for role in ("chief", "worker"):
            with testing.tf_config(role):
                names[role] = [type(hook).__name__ for hook in tf_hooks.standard_hooks(tf_hooks.RunConfig(self.dir))]
        self.assertEqual(
            names["worker"],
            ["NanTensorHook", "FiniteWeightsHook", "LoggingTensorHook", "StatusHook", "CheckpointSaverHook"],
        )
        self.assertEqual(names["chief"], [*names["worker"], "StepCounterHook", "SummarySaverHook", "EpochSummaryHook"])


if __name__ == "__main__":
    absltest.main()
