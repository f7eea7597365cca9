"""Checkpoints as things to use: going back, branching, keeping the best, averaging, and asking for one."""

import concurrent.futures
import contextlib
import io
import json
import pathlib
import re
import threading
import time
from unittest import mock

import keras
import numpy as np
import safetensors.numpy
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.helpers import fit, kept, make_model
from tf_hooks import testing
from tf_hooks.checkpoints import failure_note, results, starting_point
from tf_hooks.cli import main
from tf_hooks.numerics import journal
from tf_hooks.status import job_requests
from tf_hooks.storage import event_files

Saver = tf_hooks.CheckpointSaverHook


def cli(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        return main.main(list(map(str, arguments))), out.getvalue(), err.getvalue()


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".tf_hooks-owner"}


class StartFromTest(helpers.TestCase):
    def train(self, folder, *more, rate=0.01, **options):
        """Returns the model, and the step that it started at."""
        model, first = make_model(optimizer=lambda: keras.optimizers.Adam(rate), rich=True), helpers.Fetch()
        data = helpers.dataset().unbatch().shuffle(48, seed=1).batch(helpers.BATCH)
        fit(model, [Saver(self.dir / folder, save_steps=5, keep_max=None, **options), first, *more], data, epochs=2)
        return model, min(first.seen, default=17) - 1

    def test_going_back_is_exact_loses_nothing_and_happens_once(self):
        def summaries(every):
            return tf_hooks.SummarySaverHook(every, output_dir=self.dir / "a", scalars=["global_step"])

        whole, _ = self.train("a", summaries(1))
        self.assertEqual(self.train("a", summaries(2), helpers.Pause(12), start_from=5)[1], 5)
        self.assertEqual((kept(self.dir / "a"), kept(self.dir / "a/set_aside-1")), ([0, 5, 10, 12], [10, 15, 16]))
        self.assertEqual(list(event_files.read_scalars(str(self.dir / "a"))), [1, 2, 3, 4, 5, 6, 8, 10, 12])
        again, first_step = self.train("a", start_from=5)
        self.assertEqual(first_step, 12)
        self.assert_same_weights(again, whole)

    def test_a_branch_leaves_its_source_alone_and_takes_the_scripts_rate(self):
        whole, _ = self.train("a")
        before, source = files_in(self.dir / "a"), self.dir / "a/model.ckpt-10"
        self.assertEqual(self.train("b", helpers.Pause(13), start_from=source)[1], 10)
        same, first_step = self.train("b", start_from=source)
        self.assertEqual((first_step, kept(self.dir / "b")[0]), (13, 10))
        self.assert_same_weights(same, whole)
        slower, _ = self.train("c", rate=0.001, start_from=tf_hooks.list_checkpoints(self.dir / "a")[1])
        self.assertAlmostEqual(float(slower.optimizer.learning_rate), 0.001)
        self.assertEqual(files_in(self.dir / "a"), before)
        self.assertRaisesRegex(
            ValueError, "holds a run already", self.train, "b", start_from=self.dir / "a/model.ckpt-5"
        )

    @helpers.long
    def test_a_branch_tells_two_source_folders_of_one_name_apart(self):
        for folder in ("first/run", "second/run"):
            self.train(folder, helpers.Pause(5))
        self.train("b", helpers.Pause(7), start_from=self.dir / "first/run")
        self.assertRaisesRegex(ValueError, "holds a run already", self.train, "b", start_from=self.dir / "second/run")
        (self.dir / "first").rename(self.dir / "moved")
        self.assertEqual(self.train("b", start_from=self.dir / "moved/run")[1], 7)

    def test_damaged_files_do_not_count_in_the_size_of_a_checkpoint(self):
        fit(helpers.shared_model(), [Saver(self.dir, save_steps=4)])
        before = tf_hooks.list_checkpoints(self.dir)
        (self.dir / "model.ckpt-4.index.damaged").write_bytes(b"old")
        self.assertEqual(tf_hooks.list_checkpoints(self.dir), before)

    def test_a_restart_removes_the_half_written_notes_of_a_killed_run(self):
        for name in ("tf_hooks_results.json", "tf_hooks_start.json", ".tf_hooks-failure", "mine.json"):
            (self.dir / f"{name}.tmp-0123abcd").write_text("{")
        fit(helpers.shared_model(), [Saver(self.dir, save_steps=4)])
        self.assertEqual([path.name for path in self.dir.glob("*.tmp-*")], ["mine.json.tmp-0123abcd"])

    def test_a_slip_in_the_checkpoint_file_is_not_passed_over(self):
        fit(helpers.shared_model(), [Saver(self.dir, save_steps=4)])
        pointer = self.dir / "checkpoint"
        pointer.write_text(pointer.read_text().replace('"model.ckpt-8"', "model.ckpt-4", 1))
        with self.assertRaisesRegex(ValueError, "`checkpoint`, with 'model_checkpoint_path: model.ckpt-4'"):
            fit(make_model(), [Saver(self.dir, save_steps=4)])

    def test_an_edited_checkpoint_file_goes_back_and_bad_input_changes_nothing(self):
        whole, _ = self.train("a")
        pointer, before = self.dir / "a/checkpoint", files_in(self.dir / "a")
        self.assertRaisesRegex(ValueError, "start_from=7 .* steps are 0, 5, 10, 15, 16", self.train, "a", start_from=7)
        with self.assertRaisesRegex(ValueError, "another model"):
            fit(make_model(), [Saver(self.dir / "a", 600, start_from=5)])
        self.assertEqual(files_in(self.dir / "a"), before)
        self.assertRaisesRegex(TypeError, "start_from", Saver, self.dir, 600, resume="a/model.ckpt-5")
        pointer.write_bytes(before["checkpoint"].replace(b"ckpt-16", b"ckpt-4", 1))
        self.assertRaisesRegex(ValueError, "`checkpoint`.*ckpt-4.*steps are 0, 5", self.train, "a")
        pointer.write_bytes(
            b"\xef\xbb\xbf" + before["checkpoint"].replace(b"ckpt-16", b"ckpt-5", 1).replace(b"\n", b"\r\n")
        )
        self.assertEqual(tf_hooks.latest_step(self.dir / "a"), 5)
        self.assertEqual(self.train("a", helpers.Pause(7))[1], 5)
        again, first_step = self.train("a")
        self.assertEqual(first_step, 7)
        self.assert_same_weights(again, whole)


class Scores(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs):
        logs["val_score"] = [5, 9, np.nan, 1, 7, 2, 3][epoch]


class KeepBestTest(helpers.TestCase):
    def test_the_best_epochs_are_saved_and_outlast_a_restart(self):
        def train(*more, **options):
            saver = Saver(self.dir, save_steps=7, keep_max=1, keep_best=2, monitor="val_score", **options)
            fit(model := make_model(), [saver, Scores(), *more], helpers.data(2), epochs=7)
            return model

        train(helpers.Pause(7))
        whole = train()
        found = [(one.step, one.metrics["val_score"]) for one in tf_hooks.list_checkpoints(self.dir)]
        self.assertEqual(found, [(4, 9), (10, 7), (14, 3)])
        self.assertRegex(
            cli("checkpoints", self.dir)[1], r"step +written +bytes .*val_score +path\n4 +20.* 9 +.*ckpt-4\n"
        )
        self.assert_same_weights(train(start_from=4), whole)

    def test_an_evaluator_in_memory_gets_a_checkpoint_only_where_it_is_best(self):
        losses = {0: 9.0, 2: 3.0, 4: 1.0, 6: 2.0, 8: 4.0}
        model = helpers.shared_model()
        evaluator = tf_hooks.InMemoryEvaluatorHook(helpers.data(1), every_n_iter=2)
        with mock.patch(
            "tf_hooks.core.run.live_session.LiveSession.evaluate",
            lambda self, *_, **__: {"loss": losses[self.global_step]},
        ):
            fit(model, [evaluator, Saver(self.dir, 600, keep_max=None, keep_best=1, monitor="loss")])
        found = {one.step: one.metrics["eval/loss"] for one in tf_hooks.list_checkpoints(self.dir)}
        self.assertEqual(found, {0: 9, 2: 3, 4: 1, 8: 4})

    def test_a_slip_in_the_monitor_of_a_restart_costs_no_checkpoint(self):
        def train(monitor, epochs):
            saver = Saver(self.dir, save_steps=1, keep_max=1, keep_best=2, monitor=monitor)
            fit(make_model(), [saver, Scores()], helpers.data(2), epochs=epochs)

        train("val_score", 6)
        self.assertRaisesRegex(ValueError, "names no one result", train, "val_scores", 7)
        self.assertContainsSubset([4, 10], kept(self.dir))

    def test_an_unknown_monitor_lists_what_there_is(self):
        with self.assertRaisesRegex(ValueError, "'val_accuracy' names no .* loss, mae, val_loss, val_mae"):
            saver = Saver(self.dir, 600, keep_best=1, monitor="val_accuracy")
            fit(helpers.shared_model(), [saver], validation_split=0.25, epochs=3)
        self.assertRaisesRegex(ValueError, "Pass 'min' or 'max'", Saver, self.dir, 600, keep_best=1, monitor="val_x")


class OwnSaverTest(helpers.TestCase):
    @parameterized.parameters((None, {}, 9), (7, {}, 7), (2, {}, 5), (None, {"keep_max": 5}, 5))
    def test_it_keeps_what_the_config_asks_for_unless_it_says_otherwise(self, configured, options, count):
        hooks = tf_hooks.standard_hooks(tf_hooks.RunConfig(self.dir, keep_checkpoint_max=configured))
        fit(helpers.shared_model(), [*hooks, Saver(self.dir, save_steps=1, **options)])
        self.assertEqual(kept(self.dir), list(range(9))[-count:])

    def test_it_keeps_the_configs_checkpoint_of_each_hour(self):
        hooks = tf_hooks.standard_hooks(tf_hooks.RunConfig(self.dir, keep_checkpoint_every_n_hours=1))
        saver = Saver(self.dir, save_steps=1, keep_max=1, async_save=False)
        fit(helpers.shared_model(), [*hooks, saver, self.fake_clock().per_batch(1300)])
        self.assertLen(kept(self.dir), 3)


class EvaluatorTaskTest(helpers.TestCase):
    def job(self, role, max_steps, specs, *hooks):
        cluster = {"chief": ["127.0.0.1:1"]}
        with tf_hooks.testing.tf_config(role and {"cluster": cluster, "task": {"type": role, "index": 0}}):
            config = tf_hooks.RunConfig(self.dir, save_checkpoints_steps=2, keep_checkpoint_max=1)
            train = tf_hooks.TrainSpec(helpers.dataset(), max_steps, hooks)
            return tf_hooks.train_and_evaluate(
                make_model(optimizer=lambda: keras.optimizers.SGD(0.05)), config, train, specs
            )

    def test_it_misses_no_checkpoint_for_one_spec_and_takes_the_latest_for_another(self):
        specs = [
            tf_hooks.EvalSpec(
                helpers.data(1), name="latest", exporters=[tf_hooks.FinalExporter("final", format="keras")]
            ),
            tf_hooks.EvalSpec(helpers.data(1, seed=1), name="all", every_checkpoint=True),
        ]
        self.job("chief", 6, specs)
        self.assertEqual(kept(self.dir), [0, 2, 4, 6])
        results, exports = self.job("evaluator", 6, specs)
        self.assertEqual({name: its["global_step"] for name, its in results.items()}, {"latest": 6, "all": 6})
        self.assertEqual(
            [list(tf_hooks.read_eval_metrics(self.dir / f"eval_{name}")) for name in results], [[6], [0, 2, 4, 6]]
        )
        self.assertLen(exports, 1)
        # The loss falls, so the first checkpoint has the highest.
        best = Saver(self.dir, save_steps=2, keep_max=1, keep_best=1, monitor="eval_all/loss", mode="max")
        self.job("chief", 10, specs, best)
        self.assertEqual(kept(self.dir), [0, 8, 10])

    def test_a_job_that_is_alone_evaluates_each_spec(self):
        specs = [tf_hooks.EvalSpec(helpers.data(1, seed=seed), name=name) for seed, name in enumerate("ab")]
        results, _ = self.job(None, 2, specs)
        self.assertNotEqual(results["a"]["loss"], results["b"]["loss"])
        self.assertRaisesRegex(ValueError, "different names", self.job, None, 2, [specs[0]] * 2)


class AverageTest(helpers.TestCase):
    @parameterized.parameters("mean.safetensors", "mean.npz")
    def test_it_is_the_mean_of_the_weights(self, name):
        seen = helpers.Fetch("variables/*")
        fit(make_model(rich=True), [Saver(self.dir / "a", save_steps=1), seen])
        last = tf_hooks.list_checkpoints(self.dir / "a")[-3:]
        self.assertEqual(cli("average", *(one.path for one in last), "-o", self.dir / name)[0], 0)
        tf_hooks.warm_start(model := make_model(rich=True, seed=1), self.dir / name)
        expected = [np.mean([seen.seen[step][weight] for step in (6, 7, 8)], 0) for weight in seen.seen[8]]
        self.assert_same_weights(model, expected, atol=1e-7)
        read = np.load if name.endswith("npz") else safetensors.numpy.load_file
        np.testing.assert_array_equal(read(self.dir / name)["out/bias"], model.get_weights()[-1])

    @helpers.long
    def test_automatic_names_pair_by_their_order_unless_that_is_in_doubt(self):
        def trained(folder, swapped=False):
            layers = [keras.layers.Dense(4) for _ in range(2)]
            model = make_model(layers=lambda: layers[::-1] if swapped else layers)
            fit(model, [Saver(self.dir / folder, save_steps=100)], helpers.data(2))
            return model

        a, b = trained("a").get_weights(), trained("b").get_weights()
        tf_hooks.average_checkpoints([self.dir / "a", self.dir / "b"], self.dir / "mean")
        mean = trained("c")
        tf_hooks.warm_start(mean, self.dir / "mean")
        self.assert_same_weights(mean, [(x + y) / 2 for x, y in zip(a, b, strict=True)], 1e-7)
        trained("d", swapped=True)
        with self.assertRaisesRegex(tf_hooks.WarmStartError, "different models"):
            tf_hooks.average_checkpoints([self.dir / "a", self.dir / "d"], self.dir / "mean")

    def test_files_of_keras_and_bad_input(self):
        paths = [self.dir / f"{seed}.weights.h5" for seed in range(3)]
        models = [
            make_model(seed=0),
            make_model(seed=1),
            make_model(layers=lambda: [keras.layers.Dense(2, name="hidden")]),
        ]
        for model, path in zip(models, paths, strict=True):
            model.save_weights(path)
        tf_hooks.warm_start(mean := make_model(seed=2), tf_hooks.average_checkpoints(paths[:2], self.dir / "mean"))
        self.assert_same_weights(
            mean, [(a + b) / 2 for a, b in zip(*(one.get_weights() for one in models[:2]), strict=True)], 1e-7
        )
        before = files_in(self.dir)
        status, _, error = cli("average", *paths, "-o", self.dir / "mean")
        self.assertEqual((status, error.count("\n")), (2, 1))
        self.assertRegex(error, r"float32\[4, 5\] in .*0.weights.h5, and float32\[4, 2\]")
        self.assertRaisesRegex(ValueError, "is no average", tf_hooks.average_checkpoints, paths[:2], paths[2])
        self.assertEqual(files_in(self.dir), before)


def two_fits(folder):
    model = tf_hooks.prepare_multi_worker(make_model(tf_hooks.make_strategy()))
    ask = helpers.At(2, lambda _: threading.Thread(target=tf_hooks.request_stop, args=[folder], daemon=True).start())
    hooks = [tf_hooks.StatusHook(folder, every_n_secs=0.05), Saver(folder, 600), tf_hooks.chief_only(ask)]
    for steps in (10**9, 1):
        fit(model, hooks, helpers.dataset().repeat(), steps_per_epoch=steps)
    pathlib.Path(folder, "past the second fit").touch()


class RequestTest(helpers.TestCase):
    @contextlib.contextmanager
    def running(self, *hooks):
        """Yields the future of a job that trains until it is asked to stop, or the block is left."""
        started, is_over = threading.Event(), threading.Event()

        class Leash(tf_hooks.Hook):
            def after_run(self, run_context, run_values):
                started.set()
                time.sleep(0.001)
                if is_over.is_set():
                    run_context.request_stop()

        hooks = [tf_hooks.StatusHook(self.dir, every_n_secs=0.05), Leash(), *hooks]
        with concurrent.futures.ThreadPoolExecutor() as pool, mock.patch.object(job_requests, "_SLACK_SECS", 120):
            job = pool.submit(fit, make_model(), hooks, helpers.dataset().repeat(), steps_per_epoch=10**9)
            try:
                self.assertTrue(started.wait(120))
                yield job
            finally:
                is_over.set()

    def test_a_job_saves_and_stops_when_it_is_asked_to(self):
        with self.running(Saver(self.dir, 600, signals=())) as job:
            step = tf_hooks.request_save(self.dir)
            self.assertEqual(kept(self.dir), [0, step])
            stopped_at = json.loads(cli("stop", self.dir, "--json")[1])["step"]
            job.result(120)
        self.assertEqual(kept(self.dir), [0, step, stopped_at])
        status, _, error = cli("save", self.dir)
        self.assertEqual((status, bool(re.search("No job is running .* 'finished'", error))), (2, True))

    def test_a_stop_ends_the_script_before_its_next_fit(self):
        with self.running(Saver(self.dir, 600, signals=())) as job:
            step = tf_hooks.request_stop(self.dir)
            model = job.result(120).model
        hooks = tf_hooks.standard_hooks(tf_hooks.RunConfig(self.dir))
        with self.assertRaises(SystemExit) as leaving:
            fit(model, hooks)
        self.assertEqual((leaving.exception.code, tf_hooks.global_step(model), kept(self.dir)), (0, step, [0, step]))
        self.assertEqual(tf_hooks.read_status(self.dir)["state"], "finished")
        # As in a notebook, where the process lives on.
        fit(model, hooks)
        self.assertGreater(tf_hooks.global_step(model), step)

    @parameterized.parameters(0, 1)
    @helpers.long
    def test_a_stop_ends_all_tasks_before_the_next_fit(self, servers):
        tasks = testing.run_cluster(two_fits, [str(self.dir)], ps=servers, check=False, timeout_secs=200)
        self.assertEqual({task.status for task in tasks.values()}, {0}, tasks["chief-0"].output)
        self.assertFalse((self.dir / "past the second fit").exists())
        self.assertGreater(tf_hooks.latest_step(self.dir), 0)

    def test_the_command_waits_for_a_slow_save(self):
        has_waited_long = threading.Event()

        class Slow(tf_hooks.CheckpointSaverListener):
            def before_save(self, session, global_step_value):
                if global_step_value:
                    has_waited_long.wait(120)

        def ever_shorter(directory, run, secs, condition, wait=job_requests._wait):
            if waits.call_count == 3:
                has_waited_long.set()
            return wait(directory, run, 0 if waits.call_count == 2 else secs, condition)

        with (
            self.running(Saver(self.dir, 600, listeners=[Slow()], signals=())),
            mock.patch.object(job_requests, "_wait", side_effect=ever_shorter) as waits,
        ):
            try:
                step = tf_hooks.request_save(self.dir)
            finally:
                has_waited_long.set()
            self.assertEqual(kept(self.dir), [0, step])

    def test_a_job_that_fails_before_it_has_stopped_is_an_error(self):
        class Fails(tf_hooks.Hook):
            def before_stop(self, session):
                raise KeyError("at the end")

        with self.running(Fails()):
            status, _, error = cli("stop", self.dir)
        self.assertEqual(status, 2)
        self.assertRegex(error, "has taken the request to stop, and is now 'failed'.*at the end")

    def test_a_request_that_is_not_taken_says_so_and_reaches_no_later_run(self):
        with self.running():
            self.assertRaisesRegex(ValueError, "has no CheckpointSaverHook", tf_hooks.request_save, self.dir)
            with (
                mock.patch.object(job_requests, "read", return_value=None),
                mock.patch.object(job_requests, "_SLACK_SECS", 0.1),
            ):
                self.assertRaisesRegex(TimeoutError, "Nobody has taken", tf_hooks.request_stop, self.dir)
        self.assertTrue((self.dir / ".tf_hooks-request").exists())
        with self.running(Saver(self.dir / "later", 600, signals=())) as job:
            first = tf_hooks.read_status(self.dir)["step"]
            with mock.patch.object(job_requests, "read", side_effect=job_requests.read) as looks:
                while looks.call_count < 3 and not job.done():
                    time.sleep(0.01)
            self.assertFalse(job.done())
            self.assertGreaterEqual(tf_hooks.read_status(self.dir)["step"], first)


class CurvesTest(helpers.TestCase):
    def test_validation_metrics_and_the_rate_reach_every_reader(self):
        tracked = {}
        hooks = [
            *tf_hooks.standard_hooks(tf_hooks.RunConfig(self.dir)),
            tf_hooks.TrackerHook(lambda step, scalars: tracked.setdefault(step, {}).update(scalars)),
            keras.callbacks.TensorBoard(str(self.dir / "keras")),
        ]
        history = fit(helpers.shared_model(), hooks, validation_split=0.25, epochs=2).history
        for scalars in (tracked, event_files.read_scalars(str(self.dir))):
            for name in ("val_loss", "val_mae", "mae"):
                np.testing.assert_allclose([scalars[6][name], scalars[12][name]], history[name], rtol=1e-6)
        self.assertEqual(set(tf_hooks.read_status(self.dir)["metrics"]), {"mae", "learning_rate"})
        cli("report", self.dir, "-o", self.dir / "page.html")
        titles = re.findall(r">([^<>]*) by step", (self.dir / "page.html").read_text())
        self.assertContainsSubset(["val_loss", "val_mae", "mae", "Learning rate"], titles)
        self.assertEmpty([title for title in titles if title.startswith("epoch_")])

    @helpers.long
    def test_the_report_marks_only_the_new_history_and_names_a_record_once(self):
        x, y = helpers.data()
        x[20, 0] = np.nan
        for epochs, start_from in ((3, None), (1, 0)):
            hooks = [Saver(self.dir, 600, start_from=start_from), tf_hooks.NumericsGuard("skip", report_dir=self.dir)]
            fit(make_model(), hooks, (x, y), epochs=epochs)
        self.assertEqual(journal.read(str(next(self.dir.rglob(journal.NAME)))).faults, [(4, "skip")])
        cli("report", self.dir, "-o", self.dir / "page.html")
        page = (self.dir / "page.html").read_text()
        self.assertEqual((page.count("index 20 in your data"), page.count("at steps 11, 18")), (1, 1))

    def test_steps_after_a_rollback_are_written_anew(self):
        class GoBack(tf_hooks.Hook):
            def after_create_session(self, session, coord):
                session.check_numerics(refuse=True)
                session.progress.hold("start")

            def after_fault(self, run_context, fault):
                run_context.session.progress.return_to("start")

        seen, summaries = helpers.Fetch("loss"), tf_hooks.SummarySaverHook(2, output_dir=self.dir, scalars=["loss"])
        fit(helpers.shared_model(), [GoBack(), seen, summaries], helpers.overflowing(helpers.data(9), 31))
        written = {step: its["loss"] for step, its in event_files.read_scalars(str(self.dir)).items()}
        self.assertEqual(written, {step: float(seen.seen[step]) for step in (1, 3)})


class FormatsTest(helpers.TestCase):
    def test_version_1_of_each_opens(self):
        folder = str(helpers.DATA / "formats/steering_v1")
        self.assertAlmostEqual(results.read(folder)[132]["val_loss"], 0.503, places=3)
        self.assertEqual(failure_note.read(folder), (4, "DataLossError"))
        self.assertEqual(job_requests.read(folder).kind, "save")
        self.assertIsNone(starting_point.find(folder, [starting_point.MARK], [], 132))


if __name__ == "__main__":
    absltest.main()
