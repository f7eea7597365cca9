"""What a run can do without never ends it."""

import resource
import shutil
import signal
import threading
from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from tensorboard.backend.event_processing import plugin_event_accumulator

import tf_hooks
from tests import helpers
from tests.helpers import At, fit, shared_model
from tf_hooks.storage import files, local, outages

WRITERS = {
    "summaries": lambda folder: tf_hooks.SummarySaverHook(1, output_dir=folder),
    "step_rate": lambda folder: tf_hooks.StepCounterHook(1, output_dir=folder),
    "pills": lambda folder: tf_hooks.HealthPillHook(folder, ["out/bias"], every_n_steps=1),
    "results": lambda folder: tf_hooks.InMemoryEvaluatorHook(helpers.data(1), every_n_iter=3, output_dir=folder),
    "dumps": lambda folder: tf_hooks.DumpingDebugHook(folder, lambda *_: ("DebugIdentity", None, "Tanh$")),
    "profiles": lambda folder: tf_hooks.ProfilerHook(3, output_dir=folder),
    "bundles": lambda folder: tf_hooks.NumericsGuard("skip", report_dir=folder),
}


class FlushEachStep(tf_hooks.Hook):
    def after_run(self, run_context, run_values):
        run_context.session.flush_summaries()


class LostWritesTest(helpers.TestCase):
    @parameterized.named_parameters(WRITERS.items())
    def test_a_folder_that_cannot_be_made(self, make):
        self.enter_context(mock.patch.object(files, "_BACK_OFF_SECS", (0, 0, 0)))
        (self.dir / "file").touch()
        x, y = helpers.data()
        if make is WRITERS["bundles"]:
            x, y = np.concatenate([x, np.nan * x[:12]]), np.concatenate([y, y[:12]])
        with self.logs_about("Cannot write") as lines:
            fit(model := shared_model(), [make(self.dir / "file/folder")], (x, y))
        # The profiler also writes a summary.
        self.assertEqual((tf_hooks.global_step(model), len(lines)), (8, 1 + (make is WRITERS["profiles"])))

    def test_a_disk_that_fails_is_not_waited_for_on_every_step(self):
        (self.dir / "file").touch()
        hook, clock = WRITERS["dumps"](self.dir / "file/folder"), self.fake_clock()
        with self.logs_about("Cannot write"):
            fit(shared_model(), [hook])
        self.assertEqual(clock.sleeps, list(files._BACK_OFF_SECS))

    def test_a_mount_that_hangs_does_not_hold_up_training(self):
        is_over, has_waited_it_out, info = threading.Event(), threading.Event(), local.LocalStorage.info
        self.addCleanup(is_over.set)

        def hanging(storage, path):
            if not is_over.wait(30):
                is_over.set()
                has_waited_it_out.set()
            return info(storage, path)

        hang = At(2, lambda _: self.enter_context(mock.patch.object(local.LocalStorage, "info", hanging)))
        with mock.patch.object(outages, "_ANSWER_SECS", 0.2), self.logs_about("does not answer") as lines:
            fit(model := shared_model(), [WRITERS["dumps"](self.dir), hang])
        self.assertEqual((tf_hooks.global_step(model), has_waited_it_out.is_set(), len(lines)), (8, False, 1))
        is_over.set()
        for thread in threading.enumerate():
            if thread.name == "tf_hooks storage":
                thread.join(60)

    def test_a_disk_that_is_full_for_a_while(self):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        self.addCleanup(signal.signal, signal.SIGXFSZ, signal.signal(signal.SIGXFSZ, signal.SIG_IGN))
        self.addCleanup(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
        own_writer = tf.summary.create_file_writer(str(self.dir / "own"))
        hooks = [
            WRITERS["summaries"](self.dir),
            tf_hooks.SummarySaverHook(1, summary_writer=own_writer),
            FlushEachStep(),
            At(2, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))),
            At(5, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, limits)),
        ]
        with self.logs_about("Cannot write") as lines:
            fit(shared_model(), hooks)
        self.assertEqual(list(tf_hooks.read_eval_metrics(self.dir)), [1, 2, 6, 7, 8])
        # One warning for each writer.
        self.assertEqual((len(lines), len(list(self.dir.glob("events.*")))), (2, 2))

    def test_keep_latest_deletes_nothing_in_vain_and_goes_on(self):
        usage, full, seen = shutil.disk_usage, [], []
        hooks = [
            tf_hooks.DumpingDebugHook(self.dir, lambda *_: ("DebugIdentity", None, "Tanh$"), on_limit="keep_latest"),
            At(3, full.append),
            At(6, lambda _: (seen.extend(tf_hooks.DebugDumpDir(self.dir).steps), full.clear())),
        ]
        with (
            mock.patch("shutil.disk_usage", lambda path: usage(path)._replace(free=0) if full else usage(path)),
            self.logs_about("until there is room") as lines,
        ):
            fit(shared_model(), hooks)
        self.assertEqual((seen, tf_hooks.DebugDumpDir(self.dir).steps, len(lines)), ([1, 2, 3], [1, 2, 3, 7, 8], 1))

    def test_hooks_that_share_a_folder_keep_each_others_events(self):
        own_writer = tf.summary.create_file_writer(str(self.dir))
        hooks = [
            WRITERS["results"](self.dir),
            WRITERS["pills"](f"{self.dir}/"),
            tf_hooks.StepCounterHook(2, output_dir=self.dir),
        ]
        fit(shared_model(), hooks)
        board = plugin_event_accumulator.EventAccumulator(str(self.dir), tensor_size_guidance={"scalars": 0}).Reload()
        self.assertEqual([event.step for event in board.Tensors("mae")], [0, 3, 6, 8])
        fit(
            shared_model(), [tf_hooks.SummarySaverHook(4, summary_writer=own_writer, scalars={"own": "loss"}), hooks[0]]
        )
        results = tf_hooks.read_eval_metrics(self.dir)
        found = [[step for step in results if name in results[step]] for name in ("mae", "own")]
        self.assertEqual(found, [[0, 3, 6, 8], [1, 5]])

    def test_a_training_loss_is_not_taken_for_a_result(self):
        evaluator = WRITERS["results"](self.dir)
        fit(shared_model(), [evaluator, WRITERS["summaries"](self.dir)])
        found = {step: row["loss"] for step, row in tf_hooks.read_eval_metrics(self.dir).items() if "loss" in row}
        self.assertEqual(found, {step: row["loss"] for step, row in evaluator.results.items()})


WARNS = """
import logging, warnings, tf_hooks
{setting}
for _ in range(2):
    tf_hooks.RunConfig(tf_config={{"sparseCluster": {{"worker": ["a:1"]}}, "task": {{"type": "worker", "index": 0}}}})
"""


class WarningsTest(helpers.TestCase):
    @parameterized.parameters(
        "",
        "warnings.simplefilter('ignore')",
        "warnings.simplefilter('always')",
        "logging.basicConfig()",
        "logging.basicConfig(); logging.captureWarnings(True)",
        "logging.getLogger('tf_hooks').setLevel('ERROR')",
    )
    def test_each_is_printed_once(self, setting):
        self.assertEqual(helpers.python("-c", WARNS.format(setting=setting)).stderr.count("cannot see"), 1)

    def test_a_filter_can_make_one_an_error(self):
        done = helpers.python("-c", WARNS.format(setting="warnings.simplefilter('error')"), check=False)
        self.assertRegex(done.stderr, "UserWarning: TF_CONFIG has a sparseCluster")

    def test_a_log_that_cannot_be_written_ends_nothing(self):
        code = WARNS.format(setting="import os, sys; os.dup2(os.open('/dev/null', os.O_RDONLY), 2)")
        self.assertEqual(helpers.python("-c", code + "print('alive', flush=True)", check=False).stdout, "alive\n")


if __name__ == "__main__":
    absltest.main()
