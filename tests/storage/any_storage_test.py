"""One body of tests for a disk, a mount that cannot rename, `memory://`, S3 and TensorFlow's own file systems."""

import contextlib
import functools
import http.server
import io
import json
import os
import tempfile
import threading
import uuid
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import failing_store, helpers, stores
from tests.helpers import At, fit, shared_model
from tf_hooks.checkpoints import checkpoint_format, store
from tf_hooks.cli.main import main
from tf_hooks.core.api.state import Snapshot
from tf_hooks.evaluation.export_folder import ExportFolder
from tf_hooks.storage import files

Saver, Stop = tf_hooks.CheckpointSaverHook, tf_hooks.StopAtStepHook
TABLE = np.arange(2**18, dtype="float32")
on_each = parameterized.named_parameters((f"_{kind}", kind) for kind in stores.KINDS)
on_some = parameterized.named_parameters((f"_{kind}", kind) for kind in helpers.sample(stores.KINDS, "s3", "mount"))


def snapshot(step, value=None, *, frozen=False):
    values = {"w": [np.float32(step if value is None else value)], **({"table": [TABLE]} if frozen else {})}
    return Snapshot(step, values, dict.fromkeys(values, "weight"), {}, frozenset({"table"} if frozen else ()))


def saved(folder, *snapshots, keep_max=None):
    with contextlib.closing(store.CheckpointStore(folder, keep_max, None)) as writer:
        for one in snapshots:
            writer.save(one)


def kept(folder):
    return sorted(int(name[11:-6]) for name in files.names_in(folder) if name.endswith(".index"))


def cli(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(arguments) == 0, arguments
    return out.getvalue()


class FilesTest(helpers.TestCase):
    @on_each
    def test_files(self, kind):
        folder = stores.folder_on(kind, self)
        self.assertEqual((files.names_in(folder), files.sizes_under(folder), files.exists(folder)), ([], {}, False))
        odd = "a b[1]*é"
        stores.restore(folder, {"x": b"a longer one", f"{odd}/y": b"12345", "empty": b"", "a b1é/y": b""})
        files.write_atomically(f"{folder}/x", b"new")
        files.append(f"{folder}/x", b"er")
        self.assertEqual(files.names_in(folder), ["a b1é", odd, "empty", "x"])
        self.assertEqual([files.read(f"{folder}/{odd}/y", 2, start=start) for start in (1, 4, 9)], [b"23", b"5", b""])
        self.assertEqual([files.is_folder(f"{folder}/{name}") for name in (odd, "x", "none")], [True, False, False])
        self.assertIsNone(files.read_if_there(f"{folder}/none"))
        files.remove_folder(f"{folder}/{odd}")
        self.assertEqual(stores.contents(folder), {"a b1é/y": b"", "empty": b"", "x": b"newer"})


class CheckpointsTest(helpers.TestCase):
    def states_during(self, folder, work):
        """Yields a copy of the folder from before each storage call. A kill runs no clean-up, and leaves just that."""
        states = []

        def after_a_copy(name, call):
            state = stores.contents(folder)
            states.extend([] if state in states else [state])
            return call()

        with failing_store.around_each_call(after_a_copy):
            work()
        for state in [*states, stores.contents(folder)]:
            stores.restore(copy := f"{folder}-{uuid.uuid4().hex[:8]}", state)
            yield copy

    @parameterized.product(kind=["disk", "mount", "memory"], step=[1, 2], frozen=[False, True])
    def test_a_writer_that_dies_at_any_call_leaves_a_checkpoint(self, kind, step, frozen):
        folder, found = stores.folder_on(kind, self), []
        with contextlib.closing(store.CheckpointStore(folder, 1, None)) as writer:
            writer.save(snapshot(1, 10, frozen=frozen))
            for copy in self.states_during(folder, lambda: writer.save(snapshot(step, 20, frozen=frozen))):
                saved(copy, keep_max=1)
                (_, loaded), damaged = store.load_latest(copy)
                found.append((loaded.step, float(loaded.values["w"][0])))
                np.testing.assert_equal(loaded.values.get("table", [TABLE]), [TABLE])
                of_checkpoints = [name for name in files.names_in(copy) if "ckpt" in name or "commit" in name]
                self.assertEqual((damaged, len(of_checkpoints)), ([], len(kept(copy)) * (2 + frozen)))
        self.assertGreater(len(found), 4)
        self.assertEqual((set(found), found), ({(1, 10), (step, 20)}, sorted(found)))

    @parameterized.parameters("disk", "mount", "memory")
    def test_an_export_is_whole_or_absent_at_any_call(self, kind):
        parts, folder = ["saved_model.pb", "tf_hooks_export.json", "variables/data"], stores.folder_on(kind, self)

        def add():
            ExportFolder(folder).add(lambda path: stores.restore(path, {parts[0]: b".", parts[2]: b"."}), 1, {}, "")

        add()
        (first,) = ExportFolder(folder).records()
        for copy in self.states_during(folder, lambda: (add(), ExportFolder(folder).delete(first))):
            for name in files.sizes_under(copy):
                if name.endswith("saved_model.pb") and name[0].isdecimal():
                    self.assertTrue(files.exists(f"{copy}/{name.partition('/')[0]}/{parts[2]}"))
            ExportFolder(copy).clear_leftovers()
            numbers = sorted(ExportFolder(copy).records())
            self.assertNotEmpty(numbers)
            self.assertEqual(list(files.sizes_under(copy)), [f"{n}/{part}" for n in numbers for part in parts])

    @on_each
    def test_damage_falls_back_and_is_set_aside(self, kind):
        folder = stores.folder_on(kind, self)
        saved(folder, *(snapshot(step, frozen=True) for step in (1, 2, 3, 4)))
        files.remove(f"{folder}/model.ckpt-4{checkpoint_format.TWO_FILES[1]}")
        path = f"{folder}/model.ckpt-3{checkpoint_format.TWO_FILES[0]}"
        files.write(path, files.read(path)[:-9])
        with contextlib.closing(store.CheckpointStore(folder, None, None)) as writer, self.assertWarns(UserWarning):
            (_, loaded), damaged = store.load_latest(folder, writer.checkpoints())
            for checkpoint in damaged:
                writer.set_aside(checkpoint)
        np.testing.assert_equal(loaded.values, snapshot(2, frozen=True).values)
        self.assertEqual((kept(folder), sum("damaged" in name for name in files.names_in(folder))), ([1, 2], 5))

    @on_each
    def test_a_frozen_file_that_has_been_damaged_is_not_passed_on(self, kind):
        folder = stores.folder_on(kind, self)
        with contextlib.closing(store.CheckpointStore(folder, 1, None)) as writer:
            for step in (1, 2, 3):
                writer.save(snapshot(step, frozen=True))
                np.testing.assert_equal(store.load_latest(folder)[0][1].values, snapshot(step, frozen=True).values)
                files.write(f"{folder}/model.ckpt-{step}{checkpoint_format.TWO_FILES[1]}", b"damaged")

    @on_each
    def test_of_two_jobs_one_is_refused_and_harms_nothing(self, kind):
        folder = stores.folder_on(kind, self)
        with self.assertRaisesRegex(RuntimeError, "Another job"), contextlib.ExitStack() as stack:
            first = stack.enter_context(contextlib.closing(store.CheckpointStore(folder, 1, None)))
            first.save(snapshot(1))
            saved(folder, snapshot(2), keep_max=1)
            first.save(snapshot(2 if kind in ("s3", "memory") else 3, 99))
        saved(folder)
        loaded, step = store.load_latest(folder)[0][1], 1 if kind == "disk" else 2
        self.assertEqual((loaded.step, loaded.values["w"][0], kept(folder)), (step, step, [step]))

    @on_each
    def test_a_folder_that_is_deleted_gets_the_next_checkpoint(self, kind):
        folder = stores.folder_on(kind, self)
        with contextlib.closing(store.CheckpointStore(folder, 2, None)) as writer:
            writer.save(snapshot(1, frozen=True))
            files.remove_folder(folder)
            with self.assertWarnsRegex(UserWarning, "was deleted"):
                writer.save(snapshot(2, frozen=True))
        np.testing.assert_equal(store.load_latest(folder)[0][1].values, snapshot(2, frozen=True).values)

    @parameterized.parameters("../victim", "{}/victim")
    def test_a_journal_cannot_have_other_files_removed(self, path):
        (self.dir / "victim").touch()
        journal = {"version": 1, "groups": [[path.format(self.dir), "mark"]], "staging": None}
        stores.restore(str(self.dir / "run"), {".tf_hooks-commit-0123abcd.json": json.dumps(journal).encode()})
        saved(str(self.dir / "run"))
        self.assertTrue((self.dir / "victim").exists())

    def test_format_version_1_of_the_journal(self):
        left = {".tf_hooks-commit-0123abcd.json": (helpers.DATA / "formats/commit_journal_v1.json").read_bytes()}
        stores.restore(str(self.dir), {**left, "model.ckpt-7.data-00000-of-00001": b"half", "notes": b""})
        saved(str(self.dir))
        self.assertEqual(
            [name for name in os.listdir(self.dir) if "lock" not in name and "owner" not in name], ["notes"]
        )


class JobsTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.scratch = self.enter_context(tempfile.TemporaryDirectory())
        self.enter_context(mock.patch.object(tempfile, "tempdir", self.scratch))

    @on_some
    def test_a_job_resumes_exports_and_reports(self, kind):
        folder = stores.folder_on(kind, self)

        def job(*hooks):
            config = tf_hooks.RunConfig(folder, save_checkpoints_steps=4, save_summary_steps=2, keep_checkpoint_max=2)
            exporters = [tf_hooks.BestExporter(exports_to_keep=1, format="keras")]
            hooks += (
                tf_hooks.InMemoryEvaluatorHook(helpers.data(1), every_n_iter=8, exporters=exporters),
                tf_hooks.stop_if_lower_hook(config, "loss", 0, run_every_steps=8),
                tf_hooks.ProfilerHook(save_steps=14),
            )
            model, source = shared_model(), helpers.dataset().shuffle(8, seed=1)
            fit(model, [*tf_hooks.standard_hooks(config), *hooks], source, epochs=2)
            return model.get_weights()

        fit(model := shared_model(), [tf_hooks.Hook()], helpers.dataset().shuffle(8, seed=1), epochs=2)
        expected = model.get_weights()
        self.assertRaises(ZeroDivisionError, job, At(5, lambda _: 1 / 0))
        self.assert_same_weights(job(), expected)
        self.assertEqual((kept(folder), tf_hooks.latest_step(folder)), ([12, 16], 16))
        self.assertContainsSubset([8, 16], tf_hooks.read_eval_metrics(f"{folder}/eval"))
        self.assertEqual(
            (tf_hooks.read_status(folder)["state"], tf_hooks.read_status(folder)["restarts"]), ("finished", 1)
        )
        names = list(files.sizes_under(folder))
        self.assertEmpty([name for name in names if "commit" in name or "iterator" in name or ".tmp" in name])
        self.assertLen([name for name in names if name.endswith(".xplane.pb")], 1)
        (export,) = [name for name in names if name.endswith("model.keras")]
        for path in (folder, f"{folder}/{export}"):
            tf_hooks.warm_start(model := shared_model(), path)
            self.assert_same_weights(model, expected)
        self.assertIn("hidden/kernel", cli("inspect", folder))
        self.assertIn("finished", cli("status", folder))
        cli("diff", folder, f"{folder}/model.ckpt-16")
        cli("report", folder, "-o", f"{folder}/report.html")
        self.assertRegex(files.read(f"{folder}/report.html").decode(), "(?s)Loss by step.*eval: mae")
        self.assertEqual([name for name in os.listdir(self.scratch) if "tf_hooks" in name], [])

    @on_some
    def test_dumps_and_bundles_share_a_budget(self, kind):
        folder, (x, y) = stores.folder_on(kind, self), helpers.data()
        x[20] = np.nan
        watch = lambda *_: ("DebugIdentity", None, "Tanh$")  # noqa: E731
        guard = tf_hooks.NumericsGuard("skip", report_dir=folder)
        fit(shared_model(), [guard], (x, y))
        report = tf_hooks.NumericsGuard.replay(guard.reports[0].bundle, helpers.make_model())
        self.assertEqual((report.phase, report.rows), ("input", [2]))
        limit = tf_hooks.DebugDumpDir(folder).bytes_used + 3 * 120 + 1
        fit(shared_model(), [tf_hooks.DumpingDebugHook(folder, watch, max_bytes=limit, on_limit="keep_latest")])
        dumps = tf_hooks.DebugDumpDir(folder)
        self.assertEqual((dumps.steps, dumps.bytes_used, dumps.tensors[0].read().shape), ([6, 7, 8], limit - 1, (6, 5)))
        with self.assertRaises(tf_hooks.DumpLimitError):
            fit(shared_model(), [tf_hooks.DumpingDebugHook(folder, watch, max_bytes=limit)])
        self.assertIn("3 steps", cli("dumps", folder))
        self.assertIn("1 fault", cli("report", folder, "-o", str(self.dir / "report.html")))

    @on_some
    def test_other_programs_files_and_vocabularies(self, kind):
        local, folder = self.enter_context(tempfile.TemporaryDirectory()), stores.folder_on(kind, self)
        table = np.arange(8, dtype="float32").reshape(4, 2)
        parts = {"shape_and_slices": ["4 2 0,2:0,2", "4 2 2,2:0,2"], "tensor_names": ["words/embeddings"] * 2}
        tf.raw_ops.SaveV2(prefix=f"{local}/parts/model.ckpt-1", tensors=np.split(table, 2), **parts)
        tf.raw_ops.SaveSlices(
            filename=f"{local}/first.ckpt", tensor_names=["words/embeddings"], shapes_and_slices=[""], data=[table]
        )
        np.savez(f"{local}/arrays.npz", **{"words/embeddings": table})
        stores.restore(folder, {**stores.contents(local), "old.txt": b"a\nb\nc\nd\n"})
        vocab = {"words/embeddings": tf_hooks.VocabInfo(["d", "a"], 2, 0, f"{folder}/old.txt")}
        for name in ("parts", "first.ckpt", "arrays.npz"):
            model = keras.Sequential([keras.Input((1,)), keras.layers.Embedding(2, 2, name="words")])
            tf_hooks.warm_start(model, f"{folder}/{name}", var_name_to_vocab_info=vocab)
            self.assert_same_weights(model, [table[[3, 0]]])

    def test_weights_and_a_vocabulary_behind_a_signed_web_address(self):
        class Signed(http.server.SimpleHTTPRequestHandler):
            def send_head(self):
                return super().send_head() if self.path.endswith("?signature=0123secret") else self.send_error(403)

        np.savez(self.dir / "m.npz", **{"words/embeddings": np.float32([[1], [2]])})
        (self.dir / "old.txt").write_text("a\nb\n")
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Signed, directory=self.dir))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.addCleanup(server.shutdown)
        url = f"http://127.0.0.1:{server.server_port}/{{}}?signature=0123secret"
        model = keras.Sequential([keras.Input((1,)), keras.layers.Embedding(2, 1, name="words")])
        vocab = {"words/embeddings": tf_hooks.VocabInfo(["b", "a"], 2, 0, url.format("old.txt"))}
        report = tf_hooks.warm_start(model, url.format("m.npz"), var_name_to_vocab_info=vocab)
        self.assert_same_weights(model, [[[2], [1]]])
        with self.assertRaisesRegex(tf_hooks.WarmStartError, "cannot be reached") as raised:
            tf_hooks.warm_start(model, url.format("none.npz"))
        self.assertNotIn("secret", f"{report}{raised.exception}")


if __name__ == "__main__":
    absltest.main()
