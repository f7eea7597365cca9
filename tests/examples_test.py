import concurrent.futures
import contextlib
import os
import re
import sys
import tempfile
import threading

import numpy as np
from absl.testing import absltest

import tf_hooks
from tests import helpers, s3_server
from tf_hooks import testing
from tf_hooks.checkpoints import checkpoint_format
from tf_hooks.cluster.launcher import LocalCluster

EXAMPLES = helpers.ROOT / "examples"
sys.path.append(str(EXAMPLES))


class ExamplesTest(helpers.TestCase):
    @helpers.long
    def test_demo(self):
        out = helpers.python(EXAMPLES / "demo.py").stdout
        self.assertRegex(out, r"(?s)'input'.*index 7 in.*'spike'.*index 31 in.*ckpt-200.*in the input.*job: finished")
        troubled, calm = re.findall(r"Accuracy on held-out digits: 9.*", out)
        self.assertEqual(troubled, calm)
        self.assertLess(out.count("\n"), 40)

    @helpers.long
    def test_a_cluster_on_s3_is_killed_in_an_upload_and_ends_with_the_same_bits(self):
        s3, is_uploading, lines = s3_server.started(), threading.Event(), []
        bucket = s3.new_bucket()

        def launch(name, until=lambda: False):
            """Each task has a new, empty working and scratch folder."""
            own_disk = 'cd "$(mktemp -d)" && TMPDIR="$PWD" exec "$@"'
            command = ["sh", "-c", own_disk, "sh", sys.executable, EXAMPLES / "cluster_on_s3.py", f"{bucket}/{name}"]
            with tempfile.TemporaryDirectory() as disks:
                environment = {"TMPDIR": disks, "PYTHONPATH": os.pathsep.join([str(helpers.ROOT), *sys.path])}
                with LocalCluster(
                    command, 2, evaluator=True, on_line=lambda *line: lines.append(line), environment=environment
                ) as cluster:
                    cluster.wait(280, until)
                    return set(cluster.statuses().values())

        def stuck(request):
            if request.method == "PUT" and request.path.endswith("ckpt-150.index"):
                is_uploading.set()
            return "cut" if is_uploading.is_set() and request.method == "PUT" else None

        with s3.with_rule(stuck):
            self.assertEqual(launch("killed", is_uploading.is_set), {None}, lines)
        self.assertEqual(tf_hooks.latest_step(f"{bucket}/killed"), 100)
        self.assertEqual([launch("killed"), launch("calm")], [{0}, {0}], lines)
        killed, calm = (checkpoint_format.read(f"{bucket}/{name}/model.ckpt-300").values for name in ("killed", "calm"))
        np.testing.assert_equal(killed, calm)
        served = helpers.python(EXAMPLES / "cluster_on_s3.py", f"{bucket}/killed", "--serve").stdout
        best = min(tf_hooks.read_eval_metrics(f"{bucket}/killed/eval").values(), key=lambda result: result["loss"])
        self.assertAlmostEqual(float(served.split()[-1]), best["accuracy"], 2)

    @helpers.long
    def test_wide_and_deep_loses_a_worker_and_a_server_and_reaches_the_loss_of_one_machine(self):
        import wide_and_deep

        options = ["--workers", 2, "--ps", 2, "--evaluator", "--restarts", 1]
        command = [sys.executable, EXAMPLES / "wide_and_deep.py", self.dir / "cluster", "--trouble"]
        done = helpers.python("-m", "tf_hooks", "launch", *options, "--", *command, timeout=500)
        self.assertRegex(done.stdout, r"(?s)worker-1 is gone.*ps-0 is gone.*Resumed from \S*ckpt-500.*Held-out loss")
        losses = {step: one["loss"] for step, one in tf_hooks.read_eval_metrics(self.dir / "cluster/eval").items()}
        self.assertAlmostEqual(losses[1500], wide_and_deep.run(self.dir / "alone"), delta=0.001)
        self.assertLess(losses[1500], 0.56)

    @helpers.long
    def test_a_stateful_job_ends_with_the_same_history(self):
        import stateful_job

        straight, resumed = stateful_job.main(self.dir)
        self.assertEqual(resumed, straight)
        self.assertLess(straight[-1], straight[0] / 2)

    @helpers.long
    def test_the_ported_job_fires_on_the_same_steps_everywhere(self):
        import digits
        import ported_estimator

        outcomes = set()
        runs = [("default", 1, False), ("default", 32, True), ("one_device", 4, False), ("mirrored", 32, False)]
        for strategy, steps, restart in helpers.sample(runs, *runs[:2]):
            folder = self.dir / f"{strategy}-{steps}"
            with testing.get_strategy(strategy).scope():
                model = digits.build_model(steps)
            if restart:
                self.assertRaises(
                    ZeroDivisionError,
                    ported_estimator.run,
                    folder,
                    digits.build_model(steps),
                    [helpers.At(133, lambda _: 1 / 0)],
                )
            _, (best,) = ported_estimator.run(folder, model)
            self.assertTrue(best)
            self.assertIn("no decrease in loss", tf_hooks.stop_reason(model).reason)
            evaluated = list(tf_hooks.read_eval_metrics(folder / "eval"))
            if restart:
                evaluated.remove(133)  # The error left a checkpoint there.
            outcomes.add((tf_hooks.global_step(model), *evaluated))
        self.assertLen(outcomes, 1)

    @helpers.long
    def test_the_guarded_transformer_names_each_row_and_reaches_the_clean_accuracy(self):
        import guarded_transformer

        rows, clean, guarded = guarded_transformer.main(self.dir)
        self.assertEqual(rows, guarded_transformer.CORRUPT)
        self.assertGreater(guarded, max(0.85, clean - 0.02))

    @helpers.long
    def test_the_guard_names_each_wrong_label_and_reaches_the_clean_loss(self):
        import wrong_labels

        rows, clean, bare, guarded = wrong_labels.main()
        self.assertEqual(rows, wrong_labels.WRONG)
        self.assertLess(guarded, 1.1 * clean)
        self.assertGreater(bare, 3 * clean)

    @helpers.long
    def test_the_steered_job_names_each_bad_record_and_gains_by_going_back(self):
        import steered_job

        (image, shard, label), best, last, averaged = steered_job.main(self.dir)
        self.assertIn("decode_png", image.source)
        self.assertEndsWith(shard.record.file, "train-1.tfrecord")
        self.assertIn("the label 9", label.detail)
        self.assertEqual(tf_hooks.latest_step(self.dir / "first/set_aside-1"), last.step)
        self.assertLess(averaged, 1.02 * best.metrics["val_loss"])
        self.assertLess(averaged, 0.9 * last.metrics["val_loss"])

    def test_fine_tuning_goes_on_from_the_estimators_score(self):
        import fine_tune_estimator

        results = fine_tune_estimator.main(helpers.DATA / "checkpoints/estimator_digits")
        self.assertEqual((list(results), round(results[1500]["accuracy"] * 297)), ([1500, 1750, 2000], 268))

    @helpers.long
    def test_a_killed_gan_ends_with_the_bits_of_an_undisturbed_one(self):
        import gan_loop

        killed = helpers.python(EXAMPLES / "gan_loop.py", self.dir / "a", "--kill-at", 170, check=False)
        self.assertEqual((killed.returncode, tf_hooks.latest_step(self.dir / "a")), (-9, 100))
        with self.logs_about("Skipping the batch") as skips:
            self.assertEqual(gan_loop.main(self.dir / "a", 220), gan_loop.main(self.dir / "b", 220))
        self.assertNotEmpty(skips)

    @helpers.long
    def test_a_recommender_that_is_killed_on_its_second_day_ends_with_the_bits_of_an_undisturbed_one(self):
        import daily_recommender

        killed = helpers.python(EXAMPLES / "daily_recommender.py", self.dir / "a", "--kill-at", 150, check=False)
        self.assertEqual(killed.returncode, -9)
        self.assertIn(tf_hooks.latest_step(self.dir / "a/model"), (120, 140))
        (resumed, _), (calm, losses) = (daily_recommender.main(self.dir / name) for name in "ab")
        self.assert_same_weights(resumed, calm)
        self.assertEqual((tf_hooks.global_step(resumed), resumed.get_layer("users").vocabulary_size()), (300, 51))
        self.assertLess(losses[2], losses[0] / 2)

    @helpers.long
    def test_a_killed_retrieval_model_ends_with_the_bits_of_an_undisturbed_one(self):
        helpers.tf_keras()
        script = EXAMPLES / "retrieval.py"
        killed = helpers.python(script, self.dir / "a", "--kill-at", 130, check=False)
        self.assertEqual(killed.returncode, -9)
        # The write of step 120 runs in the background, and may not have ended ten steps later.
        self.assertIn(tf_hooks.latest_step(self.dir / "a"), (80, 120))
        for name in "ab":
            self.assertRegex(helpers.python(script, self.dir / name).stdout, "films: (9.|100)%")
        difference = helpers.python("-m", "tf_hooks", "diff", self.dir / "a", self.dir / "b").stdout
        self.assertRegex(difference, "^0 changed, .* step 196 to 196")

    @helpers.long
    def test_a_killed_cluster_ends_with_the_weights_of_an_undisturbed_one(self):
        import digits

        def launch(name, *options):
            command = [sys.executable, EXAMPLES / "surviving_cluster.py", self.dir / name, *options]
            return helpers.python(
                "-m",
                "tf_hooks",
                "launch",
                "--workers",
                2,
                "--evaluator",
                "--restarts",
                1,
                "--grace-secs",
                1,
                "--",
                *command,
                timeout=400,
            )

        self.assertIn("restart 1 of 1", launch("a", "--kill-at", 130).stderr)
        launch("b")
        models = [digits.build_model() for _ in "ab"]
        for model, name in zip(models, "ab", strict=True):
            tf_hooks.warm_start(model, self.dir / name)
            self.assertEqual(max(tf_hooks.read_eval_metrics(self.dir / name / "eval")), 200)
        self.assert_same_weights(*models)

    @helpers.long
    def test_a_stalled_cluster_is_seen_ended_and_finished_with_the_same_weights(self):
        import digits

        def launch(name, *options):
            command = [sys.executable, EXAMPLES / "stalled_cluster.py", self.dir / name, "--timeout-secs", 8, *options]
            return ["-m", "tf_hooks", "launch", "--workers", 2, "--restarts", 1, "--", *command]

        stalls = []
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            job = pool.submit(helpers.python, *launch("a", "--block-at", 70), timeout=300)
            while not concurrent.futures.wait([job], 0.3).done:
                with contextlib.suppress(FileNotFoundError):
                    status = tf_hooks.read_status(self.dir / "a")
                    stalls += [status] * (status["state"] == "stalled")
        self.assertIn("ended with status 75", job.result().stderr)
        self.assertIn("worker-0 is in the input, after step 70", stalls[-1]["reason"])
        self.assertEqual(stalls[-1]["slowest"], "worker-0")
        status = tf_hooks.read_status(self.dir / "a")
        self.assertEqual((status["state"], status["step"], status["restarts"]), ("finished", 150, 1))
        self.assertEqual([run["first_step"] for run in status["runs"]], [0, 70])
        helpers.python(*launch("b"))
        models = [digits.build_model() for _ in "ab"]
        for model, name in zip(models, "ab", strict=True):
            tf_hooks.warm_start(model, self.dir / name)
        self.assert_same_weights(*models)


if __name__ == "__main__":
    absltest.main()
