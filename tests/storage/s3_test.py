"""A real S3 server, whose requests fail, are cut, are delayed and are counted."""

import contextlib
import itertools
import os
import signal
import threading
import traceback
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers, s3_server, stores
from tests.helpers import At, fit, shared_model
from tests.storage.any_storage_test import TABLE, kept, saved, snapshot
from tf_hooks.checkpoints import store
from tf_hooks.evaluation.export_folder import ExportFolder
from tf_hooks.storage import files, outages, scratch

Saver, Stop = tf_hooks.CheckpointSaverHook, tf_hooks.StopAtStepHook
FAULTS = helpers.sample(s3_server.S3.FAULTS, "lose the answer", "fail", "cut the answer")


class S3TestCase(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.s3 = s3_server.started()
        self.folder = f"{self.s3.new_bucket()}/run"
        self.enter_context(mock.patch.object(files, "_BACK_OFF_SECS", (0, 0, 0)))
        self.enter_context(mock.patch.multiple(outages, _FIRST_PAUSE_SECS=0.01, _LONGEST_PAUSE_SECS=0.01))


class EachRequestTest(S3TestCase):
    def with_each_fault(self, prepare, work, faults):
        """Yields a prepared folder and the outcome of `work`, for a fault of each request; or of all from there on."""

        def attempt(rule):
            prepared = prepare(folder := f"{self.s3.new_bucket()}/run")
            with self.s3.with_rule(rule) as requests:
                try:
                    return folder, work(prepared), requests
                except OSError as error:
                    return folder, error, requests

        count = len(attempt(lambda request: None)[2])
        self.assertGreater(count, 5)
        for at, fault in itertools.product(range(count), faults):
            numbers = itertools.count()
            if fault == "down for good":
                with mock.patch.object(outages, "LONGEST_SECS", 0):
                    folder, outcome, _ = attempt(
                        lambda _, at=at, numbers=numbers: "fail" if next(numbers) >= at else None
                    )
            else:
                folder, outcome, _ = attempt(lambda _, at=at, n=numbers, fault=fault: fault if next(n) == at else None)
                self.assertNotIsInstance(outcome, Exception, (at, fault))
            yield folder, outcome

    @parameterized.product(step=helpers.sample([2, 1], 2, 1), fault=[*FAULTS, "down for good"])
    @helpers.one_case_if_quick
    def test_a_save(self, step, fault):
        def prepare(folder):
            writer = store.CheckpointStore(folder, 1, None)
            writer.save(snapshot(1, 10, frozen=True))
            return writer

        save = lambda writer: writer.save(snapshot(step, 20, frozen=True))  # noqa: E731
        for folder, outcome in self.with_each_fault(prepare, save, [fault]):
            saved(folder, keep_max=1)
            (_, loaded), damaged = store.load_latest(folder)
            self.assertIn(loaded.values["w"][0], (10, 20) if isinstance(outcome, Exception) else (20,))
            self.assertEqual(damaged, [])
            self.assertLen(files.sizes_under(folder), 3 * len(kept(folder)) + 2)

    @parameterized.parameters(*FAULTS, "down for good")
    @helpers.one_case_if_quick
    def test_a_restart(self, fault):
        def restart(folder):
            with contextlib.closing(store.CheckpointStore(folder, 2, None)) as writer:
                (_, loaded), damaged = store.load_latest(folder, writer.checkpoints())
                return loaded.step, damaged

        prepare = lambda folder: saved(folder, snapshot(1), snapshot(2)) or folder  # noqa: E731
        for folder, outcome in self.with_each_fault(prepare, restart, [fault]):
            self.assertIsInstance(outcome, OSError) if fault == "down for good" else self.assertEqual(outcome, (2, []))
            self.assertEqual(kept(folder), [1, 2])

    @parameterized.parameters(*FAULTS, "down for good")
    @helpers.one_case_if_quick
    @helpers.long
    def test_an_export(self, fault):
        def export(folder, loss=1.0):
            exporter = tf_hooks.BestExporter("best", exports_to_keep=1)
            with mock.patch.object(exporter, "_write", lambda _, path: stores.restore(path, {"saved_model.pb": b"."})):
                return exporter.export(None, folder, 1, {"loss": loss}, final=False)

        for folder, outcome in self.with_each_fault(lambda folder: export(folder, 2.0) and folder, export, [fault]):
            self.assertIsNone(export(folder, 3.0))
            losses = [record["metrics"]["loss"] for record in ExportFolder(f"{folder}/best").records().values()]
            self.assertIn(losses, ([2], [2, 1], [1]) if isinstance(outcome, Exception) else ([1],))
            self.assertLen(files.sizes_under(folder), 2 * len(losses))


class TrafficTest(S3TestCase):
    def test_a_save_makes_ten_requests_at_most_and_a_quiet_step_none(self):
        counts, config = {}, tf_hooks.RunConfig(self.folder)
        hooks = [hook for hook in tf_hooks.standard_hooks(config) if not isinstance(hook, tf_hooks.StatusHook)]
        hooks.append(Saver(self.folder, save_steps=200, keep_max=2, async_save=False, data_position="iterator"))

        def count(context):
            # Summaries go up on a thread of their own, once with each save.
            counts[context.step] = [request for request in requests if "tfevents" not in request.path]

        with self.s3.with_rule() as requests:
            counting = [At(step, count) for step in (401, 599, 601)]
            fit(shared_model(), [*hooks, *counting], helpers.dataset().repeat(), steps_per_epoch=700)
        self.assertEqual(counts[599], counts[401])
        self.assertLen(counts[601][len(counts[599]) :], 7)
        self.assertLessEqual(sum("tfevents" in request.path for request in requests), 7)

    def test_frozen_weights_go_up_once_and_a_reader_gets_only_what_it_needs(self):
        with self.s3.with_rule() as requests:
            saved(self.folder, *(snapshot(step, frozen=True) for step in range(4)), keep_max=2)
        self.assertLess(sum(request.bytes for request in requests), 1.05 * TABLE.nbytes)
        with mock.patch.object(files, "read", side_effect=files.read) as read:
            self.assertEqual(tf_hooks.latest_step(self.folder), 3)
        self.assertLess(sum(call.args[1] for call in read.call_args_list if call.args[0].startswith("s3")), 10_000)
        self.s3.files.get(self.folder, str(self.dir / "copy"), recursive=True)
        np.testing.assert_equal(helpers.tf.train.load_variable(str(self.dir / "copy"), "table"), TABLE)

    def test_an_idle_evaluator_reads_one_file_per_poll(self):
        fit(shared_model(), [Saver(self.folder, save_steps=2)])
        cluster = {"chief": ["127.0.0.1:1"], "evaluator": ["127.0.0.1:2"]}
        config = tf_hooks.RunConfig(
            self.folder, tf_config={"cluster": cluster, "task": {"type": "evaluator", "index": 0}}
        )
        specs, polls = (tf_hooks.TrainSpec(helpers.data()), tf_hooks.EvalSpec(helpers.data(1), start_delay_secs=0)), []

        def pause(secs):
            if threading.current_thread() is threading.main_thread():
                polls.append([one.path.rpartition("/")[2] for one in requests if "status" not in one.path])
                requests.clear()
                if len(polls) == 5:
                    raise KeyboardInterrupt

        with self.s3.with_rule() as requests, mock.patch("time.sleep", pause):
            self.assertRaises(KeyboardInterrupt, tf_hooks.train_and_evaluate, shared_model(), config, *specs)
        self.assertEqual(
            (list(tf_hooks.read_eval_metrics(f"{self.folder}/eval")), polls[1:]), ([8], [["checkpoint"]] * 4)
        )

    def test_the_parts_of_a_killed_upload_are_freed(self):
        bucket = self.folder.split("/")[2]
        writer = store.CheckpointStore(self.folder, 1, None)
        with mock.patch.object(files, "upload", side_effect=KeyboardInterrupt):
            self.assertRaises(KeyboardInterrupt, writer.save, snapshot(1))
        for key in ("run/model.ckpt-1.data-00000-of-00001", "run/of the user"):
            self.s3.files.call_s3("create_multipart_upload", Bucket=bucket, Key=key)
        saved(self.folder)
        self.assertEqual([one["Key"] for one in self.s3.files.list_multipart_uploads(bucket)], ["run/of the user"])


class OutageTest(S3TestCase):
    def test_training_never_waits_for_an_upload_and_the_backlog_is_bounded(self):
        may_upload = threading.Event()
        self.addCleanup(may_upload.set)
        hooks = [Saver(self.folder, save_steps=1, keep_max=2), At(7, lambda _: may_upload.set())]
        with self.s3.with_rule(
            lambda request: ".data-" in request.path and not may_upload.wait(100) and "deny"
        ) as requests:
            fit(shared_model(), hooks)
        uploaded = {
            int(one.path.split("ckpt-")[1][0]) for one in requests if one.method == "PUT" and ".index" in one.path
        }
        self.assertEqual((kept(self.folder), uploaded - {5, 6}), ([7, 8], {0, 7, 8}))

    @parameterized.parameters(True, False)
    @helpers.one_case_if_quick
    def test_ten_minutes_without_the_store_end_nothing(self, async_save):
        clock, failures, seen = self.fake_clock(), threading.Semaphore(0), []

        def fail(request):
            failures.release()
            return "fail"

        def come_back(_):
            # The saver has tried again after the ten minutes.
            clock.now += 600
            while failures.acquire(blocking=False):
                pass
            seen.append(
                (all(failures.acquire(timeout=60) for _ in range(20)), self.s3.files.glob(f"{self.folder}/*8.index"))
            )
            self.s3.rule = lambda request: None

        self.enter_context(mock.patch("time.sleep", lambda secs: threading.Event().wait(0.001)))
        config = tf_hooks.RunConfig(self.folder, save_summary_steps=1)
        hooks = [
            *tf_hooks.standard_hooks(config),
            Saver(self.folder, save_steps=2, async_save=async_save),
            tf_hooks.stop_if_lower_hook(config, "loss", 0, run_every_steps=1),
            tf_hooks.DumpingDebugHook(self.folder, lambda *_: ("DebugIdentity", None, "Tanh$")),
            At(3, lambda _: setattr(self.s3, "rule", fail)),
            At(13, come_back),
        ]
        with self.s3.with_rule(), self.logs_about("The store of") as lines:
            fit(model := shared_model(), hooks, epochs=2)
        self.assertRegex("\n".join(lines), "(?s)is failing.*is back after 10")
        self.assertEqual((seen, tf_hooks.latest_step(self.folder)), ([(True, [])], 16))
        self.assertEqual(list(tf_hooks.read_eval_metrics(self.folder)), list(range(1, 17)))
        self.assert_same_weights(model.get_weights()[:1], store.load_latest(self.folder)[0][1].values["hidden/kernel"])

    def test_hooks_that_can_do_without_a_frozen_store_do_not_wait_for_it(self):
        thawed, (x, y), config = threading.Event(), helpers.data(), tf_hooks.RunConfig(self.folder)
        x[30] = np.nan
        self.addCleanup(thawed.set)
        self.enter_context(mock.patch.object(outages, "_ANSWER_SECS", 0.2))
        hooks = [
            tf_hooks.stop_if_lower_hook(config, "loss", 0, run_every_steps=1),
            tf_hooks.DumpingDebugHook(self.folder, lambda *_: ("DebugIdentity", None, "Tanh$")),
            tf_hooks.NumericsGuard("skip", report_dir=self.folder),
            At(2, lambda _: setattr(self.s3, "rule", lambda _: timed_out.append(not thawed.wait(100)))),
            At(7, lambda _: (seen.extend(timed_out), thawed.set())),
        ]
        timed_out, seen = [], []
        with self.s3.with_rule():
            fit(model := shared_model(), hooks, (x, y))
        self.assertEqual((tf_hooks.global_step(model), seen), (7, []))

    def test_listeners_hear_of_each_checkpoint_at_its_step(self):
        heard, failures = [], itertools.count()

        class Listener(tf_hooks.CheckpointSaverListener):
            def after_save(self, session, step):
                heard.append((step, session.global_step))

        with self.s3.with_rule(lambda request: "fail" if "ckpt-2" in request.path and next(failures) < 20 else None):
            fit(shared_model(), [Saver(self.folder, save_steps=2, listeners=[Listener()])])
        self.assertEqual(heard, [(step, step) for step in (0, 2, 4, 6, 8)])

    def test_after_an_hour_it_is_an_error(self):
        self.fake_clock()
        with self.s3.with_rule(), self.assertRaisesRegex(OSError, "Could not write the checkpoint"):
            self.enter_context(mock.patch.multiple(outages, _FIRST_PAUSE_SECS=600, _LONGEST_PAUSE_SECS=600))
            fit(
                shared_model(), [Saver(self.folder, 10**6), At(3, lambda _: setattr(self.s3, "rule", lambda _: "fail"))]
            )

    def test_a_signal_saves(self):
        with self.assertRaises(SystemExit):
            fit(
                shared_model(),
                [Saver(self.folder, save_steps=1), At(5, lambda _: os.kill(os.getpid(), signal.SIGTERM))],
            )
        self.assertEqual(tf_hooks.latest_step(self.folder), 5)


USERS = {
    "saver": lambda url: fit(shared_model(), [Saver(url, 600), At(1, lambda _: 1 / 0)]),
    "summaries": lambda url: fit(
        shared_model(), [tf_hooks.SummarySaverHook(5, output_dir=url), At(1, lambda _: 1 / 0)]
    ),
    "status": lambda url: fit(shared_model(), [tf_hooks.StatusHook(url), At(1, lambda _: 1 / 0)]),
    "guard": lambda url: fit(shared_model(), [tf_hooks.NumericsGuard(report_dir=url), At(1, lambda _: 1 / 0)]),
    "warm_start": lambda url: tf_hooks.warm_start(shared_model(), url),
    "latest_step": tf_hooks.latest_step,
    "read_status": tf_hooks.read_status,
    "read_eval_metrics": tf_hooks.read_eval_metrics,
}


class RefusalsTest(S3TestCase):
    @parameterized.named_parameters(USERS.items())
    def test_a_missing_bucket_or_a_refused_key_is_an_error_at_once(self, use):
        for url, fault in (("s3://no-such-bucket/run", None), (self.folder, "deny")):
            with self.s3.with_rule(lambda _, fault=fault: fault) as requests:
                self.assertRaisesRegex(OSError, "bucket exists, and that the credentials", use, url)
            self.assertEqual(len(requests), len(set(requests)))

    @parameterized.parameters(None, "deny", "fail")
    def test_no_secret_is_shown_or_stored(self, fault):
        key, secret, signature = "AKIAOFTHEURL00000000", "of/the+url+secret", "0123signature4567"
        url = self.folder.replace("://", f"://{key}:{secret}@") + f"?X-Amz-Signature={signature}"
        shown = [repr(tf_hooks.RunConfig(url)), repr(tf_hooks.WarmStartSettings(url))]
        self.enter_context(mock.patch.object(outages, "LONGEST_SECS", 0))

        def raising(_):
            self.s3.rule = lambda request: fault
            if fault is None:
                raise ValueError(f"{url} {s3_server.SECRET}")

        with self.s3.with_rule(), self.logs_about("") as lines:
            try:
                fit(shared_model(), [*tf_hooks.standard_hooks(tf_hooks.RunConfig(url)), At(3, raising)])
            except OSError:
                shown.append(traceback.format_exc())
            except ValueError:
                shown.append(tf_hooks.read_status(url)["reason"])
        everything = "\n".join([*shown, *lines, *map(str, stores.contents(self.folder).values())])
        self.assertLen(shown, 3)
        self.assertEqual(
            [one for one in (key, secret, signature, s3_server.KEY, s3_server.SECRET) if one in everything], []
        )

    def test_two_slashes_are_one(self):
        saved(self.folder, snapshot(3))
        self.assertEqual(tf_hooks.latest_step(self.folder.replace("/run", "//run/")), 3)

    def test_a_missing_driver_is_named(self):
        code = "import sys; sys.modules['s3fs'] = None; import tf_hooks; tf_hooks.RunConfig('s3://bucket/run')"
        self.assertRegex(helpers.python("-c", code, check=False).stderr, r"needs fsspec and s3fs.*tf_hooks\[s3\]")

    @parameterized.parameters(
        ("s3:/bucket/run", "lost a slash"),
        ("s3://", "no bucket"),
        ("s4://bucket", "spelling"),
        ("simplecache::s3://b", "chained"),
    )
    def test_bad_urls(self, url, message):
        self.assertRaisesRegex(ValueError, message, Saver, url, 600)


class OtherProcessesTest(S3TestCase):
    def test_the_status_imports_no_tensorflow(self):
        fit(shared_model(), [tf_hooks.StatusHook(self.folder)])
        code = "import sys; from tf_hooks.cli.main import main; print(main(sys.argv[1:]), 'tensorflow' in sys.modules)"
        self.assertRegex(helpers.python("-c", code, "status", self.folder).stdout, "(?s)finished.*0 False")

    def test_only_the_scratch_of_a_killed_job_is_cleared(self):
        def use(then):
            code = f"import os; from tf_hooks.storage import scratch\nwith scratch.folder() as path: {then}"
            helpers.python("-c", code, check=False, environment={"TMPDIR": str(self.dir)})

        (self.dir / "tf_hooks-scratch-of-the-user").mkdir()
        with mock.patch("tempfile.tempdir", str(self.dir)), scratch.folder() as alive:
            use("os.kill(os.getpid(), 9)")
            self.assertLen(os.listdir(self.dir), 3)
            use("pass")
            self.assertEqual((len(os.listdir(self.dir)), os.path.isdir(alive)), (2, True))


if __name__ == "__main__":
    absltest.main()
