"""A real cluster with parameter servers, whose tasks are killed, frozen and started again."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

from absl.testing import absltest

import tf_hooks
from tests import helpers
from tests.servers import job
from tests.servers.recommender import BATCH
from tf_hooks import testing
from tf_hooks.cluster import launcher

PATIENCE_SECS = 240


@helpers.long
class FailuresTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.job, self.output = self.dir / "job", self.enter_context((self.dir / "output").open("a"))
        self.command = [sys.executable, "-m", "tests.servers.job", str(self.dir)]

    def start(self, command, **variables):
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(helpers.ROOT), *sys.path]), **variables}
        process = subprocess.Popen(command, env=environment, stdout=self.output, stderr=subprocess.STDOUT)
        self.addCleanup(process.wait, 60)
        self.addCleanup(process.kill)
        return process

    def start_tasks(self, configs, *names):
        return {name: self.start(self.command, TF_CONFIG=json.dumps(configs[name])) for name in names or configs}

    def launch(self, *options):
        return self.start([sys.executable, "-m", "tf_hooks", "launch", *options, "--", *self.command])

    def log(self):
        return (self.dir / "output").read_text()[-20000:]

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE_SECS
        while time.monotonic() < deadline:
            with contextlib.suppress(FileNotFoundError, KeyError):
                status = tf_hooks.read_status(self.job)
                if condition({**status, **{task["name"]: task for task in status["tasks"]}}):
                    return status
            time.sleep(0.1)
        raise AssertionError(self.log())

    def trains_on(self, steps=120):
        step = self.wait_until(lambda status: status["state"] == "running")["step"]
        return self.wait_until(lambda status: status["step"] > step + steps)

    def statuses(self, tasks):
        return {name: task.wait(PATIENCE_SECS) for name, task in tasks.items()}

    def pid(self, name):
        return int((self.dir / f"{name}.pid").read_text())

    def noted(self, name):
        return json.loads((self.dir / f"{name}.json").read_text())

    def test_workers_die_come_back_and_freeze_and_a_signal_saves(self):
        configs = launcher.task_configs(2, ps=1)
        tasks = self.start_tasks(configs)
        self.trains_on()
        tasks["worker-1"].kill()
        steps_before = self.wait_until(lambda status: status["worker-1"]["state"] == "gone")["tasks"][2]["step"]
        self.assertEqual(self.trains_on()["state"], "running")

        tasks.update(self.start_tasks(configs, "worker-1"))
        status = self.wait_until(lambda status: status["worker-1"]["step"] > steps_before + 20)
        self.assertIn("is back", status["tasks"][2]["reason"])

        tasks["worker-0"].send_signal(signal.SIGSTOP)
        status = self.wait_until(lambda status: status["worker-0"]["state"] == "gone")
        self.assertEqual(status["slowest"], "worker-0")
        self.trains_on()
        tasks["worker-0"].send_signal(signal.SIGCONT)
        self.wait_until(lambda now: now["worker-0"]["step"] > status["tasks"][1]["step"] + 20)

        # A server that is preempted has the chief save first.
        tasks["ps-0"].terminate()
        self.assertEqual(
            self.statuses(tasks), {"chief-0": 143, "worker-0": 75, "worker-1": 75, "ps-0": 143}, self.log()
        )
        status = tf_hooks.read_status(self.job)
        self.assertEqual((status["state"], status["restarts"]), ("interrupted", 0))
        self.assertEqual(tf_hooks.latest_step(self.job), status["step"])

    def test_a_dead_server_or_chief_ends_the_job_and_it_resumes_on_other_servers(self):
        launched = self.launch("--workers", "1", "--ps", "2")
        self.trains_on()
        os.kill(self.pid("ps-1"), signal.SIGKILL)
        self.assertEqual(launched.wait(PATIENCE_SECS), 75, self.log())
        self.assertIn("ps-1 is gone", tf_hooks.read_status(self.job)["reason"])
        saved = tf_hooks.latest_step(self.job)

        tasks = self.start_tasks(launcher.task_configs(1, ps=1))
        self.trains_on()
        self.assertEqual(self.noted("start"), [saved + 1, saved % 2500 * BATCH, True])
        tasks["chief-0"].kill()
        self.assertEqual(self.statuses(tasks), {"chief-0": -signal.SIGKILL, "worker-0": 75, "ps-0": 75}, self.log())

    def test_the_watchdog_saves_the_steps_before_an_input_that_hangs(self):
        tasks = testing.run_cluster(
            job.hang_in_the_input, [str(self.job)], workers=1, ps=1, timeout_secs=PATIENCE_SECS, check=False
        )
        self.assertEqual({task.status for task in tasks.values()}, {75}, tasks["chief-0"].output)
        self.assertIn("is in the input", tasks["chief-0"].output)
        self.assertEqual(tf_hooks.latest_step(self.job), 30)

    def test_launch_outlasts_a_worker_and_leaves_no_task_behind(self):
        launched = self.launch("--workers", "2", "--ps", "1")
        self.trains_on()
        os.kill(self.pid("worker-0"), signal.SIGKILL)
        self.trains_on()
        tf_hooks.request_stop(self.job)
        self.assertEqual(launched.wait(PATIENCE_SECS), 0, self.log())
        step, iterations, rows = self.noted("end")
        self.assertEqual([iterations, tf_hooks.latest_step(self.job)], [step, step])
        self.assertIn(rows, [step * BATCH, (step + 1) * BATCH])
        states = {task["name"]: task["state"] for task in tf_hooks.read_status(self.job)["tasks"]}
        self.assertEqual(states, {"chief-0": "finished", "worker-0": "gone", "worker-1": "finished"})
        for name in ("chief-0", "worker-1", "ps-0"):
            self.assertRaises(ProcessLookupError, os.kill, self.pid(name), 0)


if __name__ == "__main__":
    absltest.main()
