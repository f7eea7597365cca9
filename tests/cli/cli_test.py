import contextlib
import html.parser
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import keras
import numpy as np
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tf_hooks import testing
from tf_hooks.cli import charts
from tf_hooks.cli.main import main
from tf_hooks.cluster.launcher import LocalCluster

DIGITS, FAULTS = helpers.DATA / "checkpoints/estimator_digits", helpers.DATA / "formats/faults_v1"


def cli(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as exit:
            status = exit.code
    return status, out.getvalue(), err.getvalue()


def marks_on(page, what):
    styles = [attributes.get("style", "") for tag, attributes in page.tags if tag == "path"]
    return sum("dasharray" in style and charts.color_of(what) in style for style in styles)


class Tags(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


class CommandsTest(helpers.TestCase):
    def test_role(self):
        with testing.tf_config("worker", 1):
            self.assertEqual(json.loads(cli("role", "--json")[1])["global_id_in_cluster"], 2)
            self.assertRegex(cli("role")[1], r"is_chief +False")
            done = helpers.python("-X", "importtime", "-m", "tf_hooks", "role", "--is-chief", check=False)
        self.assertEqual((done.returncode, done.stdout, " tensorflow" in done.stderr), (1, "", False))
        self.assertEqual(cli("role", "--is-chief")[0], 0)
        with testing.tf_config("{'task': 1}"):
            self.assertEqual(cli("role", "--is-chief")[0], 2)

    @parameterized.parameters(
        "inspect absent",
        "diff absent absent",
        "dumps absent",
        "dumps .",
        "report .",
        "replay absent --model a:b",
        "inspect",
        "nothing",
        "launch --workers 0 -- true",
        "launch --workers 1",
        "launch --workers 1 -- no-such-program",
    )
    def test_bad_input_gets_one_line(self, line):
        status, out, err = cli(*(self.dir if word == "." else word for word in line.split()))
        self.assertEqual((status, out, err.count("\n")), (2, "", 1))

    @helpers.long
    def test_tensorflow_adds_no_line_of_its_own(self):
        environment = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}
        (self.dir / "bad.index").write_text("damaged")
        with absltest.mock.patch.dict(os.environ, environment, clear=True):
            self.assertEqual(
                helpers.python("-m", "tf_hooks", "inspect", self.dir / "bad", check=False).stderr.count("\n"), 1
            )

    def test_inspect_and_diff(self):
        self.assertRegex(cli("inspect", DIGITS, "--health")[1], r"(?s)dnn/logits/bias +\(10,\) +float32 +0 .*step 1500")
        np.savez(self.dir / "a.npz", same=[np.nan], moved=[1.0, 2.0], gone=1, grown=[1])
        np.savez(self.dir / "b.npz", same=[np.nan], moved=[1.0, 4.5], grown=[1, 2])
        status, out, _ = cli("inspect", self.dir / "a.npz", "--health", "--json")
        self.assertEqual((status, json.loads(out)["tensors"][0]["health"]["mean"]), (1, "nan"))
        changed = json.loads(cli("diff", self.dir / "a.npz", self.dir / "b.npz", "--json")[1])["changed"]
        self.assertEqual(
            [(c["name"], c["change"], c.get("max_abs_change")) for c in changed],
            [("moved", "values", 2.5), ("gone", "removed", None), ("grown", "shape", None)],
        )
        self.assertIn("0 changed, 23 the same", cli("diff", DIGITS, DIGITS)[1])

    def test_dumps(self):
        folder = helpers.DATA / "formats/dump_v1"
        self.assertRegex(
            cli("dumps", folder)[1], r"8 bytes of the budget used\nfirst bad tensor: log:0 \(Log\) at step 2"
        )
        self.assertEqual(
            json.loads(cli("dumps", folder, "--tensor", "log", "--step", 2, "--json")[1])[0]["values"], "-inf"
        )
        self.assertIn("Did you mean 'log'", cli("dumps", folder, "--tensor", "lag")[2])

    def test_replay(self):
        status, out, _ = cli("replay", next(FAULTS.glob("fault-*")), "--model", "tests.helpers:make_model", "--json")
        self.assertEqual((status, json.loads(out)["rows"]), (0, [4]))

    def test_the_report_marks_faults_fetches_nothing_and_keeps_names_as_text(self):
        name, (x, y) = '<img src=x onerror="alert(1)">', helpers.data()
        x[20] = np.nan
        model = helpers.make_model(layers=lambda: [keras.layers.Dense(1)])
        for action in ("skip", "rollback"):
            hooks = [
                tf_hooks.NumericsGuard(action, report_dir=self.dir),
                tf_hooks.HealthPillHook(self.dir, {name: "predictions"}, every_n_steps=2),
            ]
            helpers.fit(model, hooks, (x, y) if action == "skip" else helpers.overflowing(helpers.data(), 20))
        self.assertIn("2 faults", cli("report", self.dir, "-o", self.dir / "r.html")[1])
        page = Tags((self.dir / "r.html").read_text())
        self.assertIn(name, page.text)
        self.assertIn("Step 4: input (skip)", page.text)
        self.assertEqual(
            [tag for tag, attributes in page.tags if tag == "script" or {"src", "href"} & set(attributes)], []
        )
        self.assertEqual([attributes.get("id") for _, attributes in page.tags].count("curve"), 2)
        self.assertEqual([marks_on(page, what) for what in ("skip", "rollback")], [2, 2])
        self.assertEqual([attributes.get("class") for _, attributes in page.tags].count("bad"), 1)

    def report(self, folder):
        status, _, err = cli("report", folder, "-o", self.dir / "r.html")
        self.assertEqual(status, 0, err)
        return Tags((self.dir / "r.html").read_text()), err

    def test_the_report_of_any_job_with_the_standard_hooks(self):
        def run(*hooks):
            config = tf_hooks.RunConfig(self.dir, save_summary_steps=2, log_step_count_steps=2)
            evaluator = tf_hooks.InMemoryEvaluatorHook(helpers.data(1), every_n_iter=4)
            helpers.fit(helpers.shared_model(), [*tf_hooks.standard_hooks(config), evaluator, *hooks])

        self.assertRaises(ValueError, run, helpers.At(5, lambda _: int("<b>")))
        run()
        page, _ = self.report(self.dir)
        for text in ("finished, 8 steps", "useful steps", "Loss by", "Steps per second", "eval: mae", "model.ckpt-8"):
            self.assertIn(text, page.text)
        self.assertRegex(page.text, "(?s)0 to 5.*failed: ValueError.*<b>.*5 to 8")
        self.assertGreater(marks_on(page, "restart"), 0)

    def test_damage_costs_the_report_a_warning_and_its_advice_fits_the_action(self):
        shutil.copytree(FAULTS, self.dir / "a")
        (bundle,) = (self.dir / "a").glob("fault-*")
        shutil.copytree(bundle, self.dir / "a/fault-cut")
        (self.dir / "a/fault-cut/report.json").write_text('{"version": 1, "st')
        history = self.dir / "a/history.jsonl"
        history.write_text(history.read_text().replace("gradient_norm", "gradient_norl", 1))
        page, err = self.report(self.dir / "a")
        self.assertRegex(page.text, r"(?s)Step 3: input \(skip\).*Mend or filter.*A damaged bundle.*fault-cut")
        self.assertNotIn("on_fault='skip'", page.text)
        self.assertRegex(err, "(?s)fault-cut is a damaged bundle.*1 damaged lines")

    @parameterized.parameters(30.0, 5.93e34)
    def test_a_spike_does_not_flatten_a_curve(self, spike):
        points = [(step, spike if step == 50 else 2 - step / 100) for step in range(101)]
        chart = charts.draw(points, [])
        heights = re.search(r'(?s)id="curve">\s*<path d="(.*?)"', chart.svg)[1].split()[2::3]
        self.assertGreater(float(heights[-1]) - float(heights[0]), 100)
        self.assertEqual(chart.spike, (50, spike))

    def test_format_version_1_of_the_history(self):
        self.assertIn("7 steps, 1 fault", cli("report", FAULTS, "-o", self.dir / "r.html")[1])


TASK = """
import json, os, pathlib, signal, subprocess, sys, time
folder, mode, task = pathlib.Path(sys.argv[1]), sys.argv[2], json.loads(os.environ["TF_CONFIG"])["task"]
if mode == "retry":
    if task["type"] == "worker" and not (folder / "failed").exists():
        (folder / "failed").touch()
        sys.exit(3)
    sys.exit(print("done " + task["type"]))
signal.signal(signal.SIGTERM, (lambda *_: sys.exit(print("saved") or 143)) if mode == "wait" else signal.SIG_IGN)
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"])
(folder / f"{child.pid}.pid").touch()
while mode != "fail" or task["type"] == "chief" or len(list(folder.glob("*.pid"))) < 2:
    time.sleep(0.02)
sys.exit(7)
"""


class LaunchTest(helpers.TestCase):
    def launch(self, mode, *options):
        command = [
            sys.executable,
            "-m",
            "tf_hooks",
            "launch",
            "--workers",
            "2",
            *options,
            "--",
            sys.executable,
            "-c",
            TASK,
            str(self.dir),
            mode,
        ]
        launcher = subprocess.Popen(
            command, cwd=helpers.ROOT, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        )
        self.addCleanup(launcher.kill)
        return launcher

    def eventually(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.02)

    def assert_no_process_is_left(self):
        def running(pid):
            state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True, timeout=30).stdout
            return state.strip()[:1] not in ("", "Z")

        pids = [path.stem for path in self.dir.glob("*.pid")]
        self.assertLen(pids, 2)
        self.eventually(lambda: not any(map(running, pids)))

    def test_restarts_and_labels(self):
        launcher = self.launch("retry", "--evaluator", "--restarts", "1")
        lines = launcher.communicate(timeout=60)[0].splitlines()
        self.assertEqual(
            (launcher.returncode, set(lines)),
            (0, {f"[{role}-0] done {role}" for role in ("chief", "worker", "evaluator")}),
        )

    def test_one_failure_ends_all(self):
        self.assertEqual(self.launch("fail", "--grace-secs", "0.2").wait(60), 7)
        self.assert_no_process_is_left()

    def test_a_job_that_ends_on_a_signal_passed_on_is_not_restarted(self):
        launcher = self.launch("wait", "--restarts", "5")
        self.eventually(lambda: len(list(self.dir.glob("*.pid"))) == 2)
        launcher.send_signal(signal.SIGUSR1)
        self.assertEqual(launcher.wait(60), 128 + signal.SIGUSR1)
        self.assert_no_process_is_left()

    def test_a_group_is_still_ours_when_its_task_has_ended(self):
        lines = []
        with LocalCluster(
            [sys.executable, "-c", "import os; print(os.getpgrp())"], 1, on_line=lambda _, line: lines.append(line)
        ) as cluster:
            self.assertTrue(cluster.wait(60))
            self.eventually(lambda: lines)
            # A process of ours has the group's id, so no other group can be given it.
            self.assertEqual(os.getpgid(int(lines[0])), int(lines[0]))
        self.assertRaises(ProcessLookupError, os.getpgid, int(lines[0]))

    @parameterized.parameters((signal.SIGTERM, 143, 2), (signal.SIGKILL, -9, 0))
    def test_signals(self, number, status, saves):
        launcher = self.launch("wait", "--restarts", "5")
        self.eventually(lambda: len(list(self.dir.glob("*.pid"))) == 2)
        launcher.send_signal(number)
        self.assertEqual((launcher.communicate(timeout=60)[0].count("saved"), launcher.returncode), (saves, status))
        self.assert_no_process_is_left()


if __name__ == "__main__":
    absltest.main()
