"""The status of a job: what a real `fit` writes, and what a reader makes of it."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.helpers import At, fit, shared_model
from tf_hooks.cli.main import main
from tf_hooks.status import processes

Saver, Status, Stop = tf_hooks.CheckpointSaverHook, tf_hooks.StatusHook, tf_hooks.StopAtStepHook
NAME = "tf_hooks_status.json"
SAMPLE = helpers.DATA / "formats/status_v1"


def cli(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        return main(["status", *map(str, arguments)]), out.getvalue()


class WritingTest(helpers.TestCase):
    def status(self):
        return tf_hooks.read_status(self.dir)

    def wait_for(self, condition):
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline:
            with contextlib.suppress(FileNotFoundError):
                if condition(status := self.status()):
                    return status
            time.sleep(0.02)
        self.fail(f"Still {self.status()}")

    def test_a_run_from_start_to_end(self):
        (x, y), seen = helpers.data(), []
        x[7] = np.nan
        loss = helpers.Fetch("loss")
        hooks = [
            Status(self.dir, every_n_secs=0.05),
            Saver(self.dir, save_steps=4, async_save=False),
            tf_hooks.NumericsGuard("skip"),
            tf_hooks.InMemoryEvaluatorHook(helpers.data(1), every_n_iter=5),
            At(6, lambda _: seen.append(self.wait_for(lambda status: status["step"] == 6))),
            Stop(last_step=12),
        ]
        fit(shared_model(), [*hooks, loss], (x, y), epochs=3)
        (running,), ended = seen, self.status()
        self.assertEqual((running["state"], running["last_step"], running["faults"]), ("running", 12, 1))
        self.assertEqual((running["checkpoint"]["step"], running["evaluation"]["step"]), (4, 5))
        self.assertAlmostEqual(running["seconds_left"], 6 / running["steps_per_sec"])
        self.assertEqual((ended["state"], ended["step"], ended["loss"]), ("finished", 12, loss.seen[12]))
        self.assertIn("StopAtStepHook", ended["reason"])
        self.assertEqual((ended["faults"], ended["restarts"], ended["slowest"]), (2, 0, None))
        self.assertLess((self.dir / NAME).stat().st_size, 2000)

    def test_a_stall_shows_where_and_passes(self):
        seen = []

        def block():
            seen.append(self.wait_for(lambda status: status["state"] == "stalled"))
            seen.append(cli(self.dir))

        hooks = [Status(self.dir, every_n_secs=0.05), tf_hooks.WatchdogHook(1, on_stall="warn")]
        fit(shared_model(steps_per_execution=4), hooks, helpers.calling_at(6, block, helpers.dataset()))
        self.assertIn("the run is in the input, after step 6", seen[0]["reason"])
        self.assertEqual((seen[1][0], cli(self.dir)[0]), (1, 0))

    def test_the_time_goes_to_its_account_over_a_restart(self):
        def run(*hooks):
            slow_input = helpers.calling_at(2, lambda: time.sleep(0.3), helpers.dataset())
            fit(shared_model(), [Status(self.dir), Saver(self.dir, 600), *hooks], slow_input)

        started = time.time()
        with self.assertRaises(ZeroDivisionError):
            run(At(5, lambda _: 1 / 0))
        self.assertEqual((self.status()["state"], self.status()["reason"][:17]), ("failed", "ZeroDivisionError"))
        for path in self.dir.glob("model.ckpt-5.*"):
            path.unlink()
        time.sleep(0.2)
        slow_evaluation = helpers.calling_at(0, lambda: time.sleep(0.4), helpers.dataset(1))
        run(At(3, lambda _: time.sleep(0.5)), At(4, lambda context: context.session.evaluate(slow_evaluation)))
        status, total = self.status(), time.time() - started
        seconds = status["seconds"]
        self.assertEqual((status["restarts"], [run["step"] for run in status["runs"]]), (1, [5, 8]))
        for part, least in {"input": 0.6, "hooks": 0.5, "evaluation": 0.4, "down": 0.2, "repeated steps": 1e-3}.items():
            self.assertGreaterEqual(seconds[part], least, part)
        self.assertLessEqual(sum(seconds.values()), total)
        self.assertAlmostEqual(status["goodput"], seconds["steps"] / sum(seconds.values()))

    def test_what_counts_as_a_restart(self):
        model, restarts = shared_model(), []
        for is_a_new_process, saves in ((False, True), (False, True), (True, True), (True, False)):
            model = shared_model() if is_a_new_process else model
            fit(model, [Status(self.dir), *[Saver(self.dir, 600)] * saves])
            restarts.append((self.status()["restarts"], len(self.status()["runs"])))
        self.assertEqual(restarts, [(0, 1), (0, 2), (1, 3), (0, 1)])

    def test_a_device_that_is_stuck_does_not_hold_up_a_glance(self):
        released, seen = threading.Event(), []
        self.addCleanup(released.set)
        with mock.patch("tf_hooks.core.execution.step_executor.StepExecutor.losses", lambda _: released.wait(100)):
            fit(shared_model(), [helpers.At(3, lambda context: seen.append(context.session.monitor.glance()))])
        self.assertEqual((seen[0].steps_run, seen[0].losses), (3, {}))

    def test_it_is_among_the_standard_hooks_and_written_off_the_training_thread(self):
        rename, writers = os.replace, set()

        def noting(source, target, **options):
            if target.endswith(NAME):
                writers.add(threading.current_thread())
            rename(source, target, **options)

        hooks = [*tf_hooks.standard_hooks(tf_hooks.RunConfig(self.dir)), Status(every_n_secs=0.01)]
        with mock.patch.object(os, "replace", noting):
            fit(shared_model(), hooks, validation_data=helpers.data(1))
        self.assertNotEmpty(writers)
        self.assertNotIn(threading.current_thread(), writers)
        status = self.status()
        self.assertEqual((status["restarts"], list(status["evaluation"]["metrics"])), (0, ["val_loss", "val_mae"]))

    def test_a_loop_with_several_losses_of_which_one_is_not_finite(self):
        def step(batch):
            return {"d_loss": tf.constant(2.0), "g_loss": weight / 0}

        weight = tf.Variable(1.0)
        with tf_hooks.MonitoredSession(step, helpers.dataset(), state={"w": weight}, hooks=[Status(self.dir)]) as loop:
            while not loop.should_stop():
                loop.run()
        self.assertEqual(json.loads(cli(self.dir, "--json")[1])["losses"], {"d_loss": 2.0, "g_loss": "inf"})
        self.assertIn("d_loss = 2, g_loss = inf", cli(self.dir)[1])

    def test_a_folder_that_cannot_be_written_costs_one_warning(self):
        (self.dir / "file").touch()
        with mock.patch("time.sleep"), self.warnings_about("Cannot write the status") as warned:
            fit(model := shared_model(), [Status(self.dir / "file" / "a")])
        self.assertEqual((len(warned), tf_hooks.global_step(model)), (1, 8))

    def test_bad_arguments(self):
        self.assertRaisesRegex(ValueError, "every_n_secs=0", Status, every_n_secs=0)
        self.assertRaisesRegex(ValueError, "StatusHook without output_dir", fit, shared_model(), [Status()])


class ReadingTest(helpers.TestCase):
    def write(self, name=NAME, age=0, **changes):
        fields = json.loads((SAMPLE / NAME).read_text())
        fields.update(state="running", reason="", started=time.time() - 500, time=time.time() - age, every_secs=10)
        (self.dir / name).write_text(json.dumps({**fields, "machine": "elsewhere", **changes}))

    def write_worker(self, index, **changes):
        self.write(f"tf_hooks_status.worker-{index}.json", task=f"worker-{index}", is_chief=False, **changes)

    def test_format_version_1_without_tensorflow(self):
        code = "import sys; from tf_hooks.cli.main import main; main(sys.argv[1:]); assert 'numpy' not in sys.modules"
        out = helpers.python("-c", code, "status", SAMPLE).stdout
        self.assertRegex(out, r"(?s)finished.*150 of 150.*restarts +1.*worker-0 .*useful steps")
        self.assertLessEqual(out.count("\n"), 24)

    def test_the_sample_of_format_2_opens(self):
        status = tf_hooks.read_status(helpers.DATA / "formats/status_v2")
        self.assertEqual((status["state"], status["step"], status["restarts"]), ("interrupted", 14, 1))

    def test_a_process_that_has_ended_or_gone_silent(self):
        ended = subprocess.Popen([sys.executable, "-c", ""])
        ended.wait(60)
        here = {"machine": processes.this_machine()}
        for changes, state in (
            ({"age": 30}, "running"),
            ({"age": 40}, "gone"),
            ({**here, "pid": ended.pid}, "gone"),
            ({**here, "pid": os.getpid(), "age": 40}, "stalled"),
            ({"age": 10**6, "state": "finished"}, "finished"),
        ):
            self.write(**changes)
            self.assertEqual(tf_hooks.read_status(self.dir)["state"], state, changes)
            self.assertEqual(cli(self.dir)[0], int(state in ("gone", "stalled")))

    def test_a_killed_job_shows_a_checkpoint_that_came_after_its_last_status(self):
        self.write(age=40, step=0, checkpoint=None)
        helpers.fit(helpers.shared_model(), [tf_hooks.CheckpointSaverHook(self.dir, save_steps=4)])
        status = tf_hooks.read_status(self.dir)
        self.assertEqual((status["state"], status["step"]), ("gone", 8))
        self.assertEqual(status["checkpoint"]["path"], str(self.dir / "model.ckpt-8"))

    def test_a_large_cluster_fits_a_screen_and_names_the_slowest(self):
        self.write(own_share=0.1)
        for index in range(200):
            self.write_worker(index, own_share=0.9 if index == 150 else 0.1)
        self.write_worker(200, state="failed", age=600)
        status, out = cli(self.dir)
        self.assertEqual((status, len(tf_hooks.read_status(self.dir)["tasks"])), (0, 201))
        self.assertIn("worker-150 (slowest)", out)
        self.assertLess(out.count("\n"), 32)
        self.write_worker(7, age=100)
        found = tf_hooks.read_status(self.dir)
        self.assertEqual((found["state"], found["slowest"], found["reason"][:8]), ("gone", "worker-7", "worker-7"))

    def test_watch_waits_for_the_job_and_ends_with_it(self):
        changes = iter([self.write, self.write, lambda: self.write(state="failed")])
        self.fake_clock().on_sleep = lambda: next(changes)()
        status, out = cli(self.dir, "--watch", "--json")
        self.assertEqual([json.loads(line)["state"] for line in out.splitlines()], ["running", "running", "failed"])
        self.assertEqual(status, 1)

    def test_text_in_a_file_cannot_steer_the_terminal(self):
        self.write(state="failed", reason="\x1b[2Jboo", place="\x1b[0m")
        self.assertNotIn("\x1b", cli(self.dir)[1])

    @parameterized.parameters("", "[]", '{"version": 1}', '{"version": "1"}')
    def test_a_damaged_file_is_named_and_a_new_run_replaces_it(self, text):
        (self.dir / NAME).write_text(text)
        self.assertRaisesRegex(ValueError, f"{NAME} is damaged", tf_hooks.read_status, self.dir)
        fit(shared_model(), [Status(self.dir)])
        self.assertEqual(tf_hooks.read_status(self.dir)["step"], 8)

    def test_no_status_and_a_later_version(self):
        self.assertRaisesRegex(FileNotFoundError, "holds no status", tf_hooks.read_status, self.dir / "absent")
        self.write(version=3)
        self.assertRaisesRegex(tf_hooks.FormatVersionError, "Upgrade", tf_hooks.read_status, self.dir)
        self.assertEqual(cli(self.dir)[0], 2)


class DeletedFolderTest(helpers.TestCase):
    def test_checkpoints_the_lock_and_summaries_are_made_again(self):
        folder, second_job = self.dir / "run", []

        def delete(_):
            shutil.rmtree(folder)
            time.sleep(1.1)

        def start_another(_):
            second_job.append(self.assertRaisesRegex(RuntimeError, "Another job", fit, other, [Saver(folder, 600)]))

        other = helpers.make_model()
        hooks = [Saver(folder, save_steps=7, async_save=False), tf_hooks.SummarySaverHook(2, output_dir=folder)]
        with self.warnings_about("deleted") as warned:
            fit(shared_model(), [*hooks, At(3, delete), At(5, start_another)])
        self.assertEqual((len(warned), len(second_job), helpers.kept(folder)), (2, 1, [4, 7, 8]))
        self.assertEqual(list(tf_hooks.read_eval_metrics(folder)), [1, 3, 5, 7])


if __name__ == "__main__":
    absltest.main()
