"""A store that fails destroys nothing, and damage of any kind falls back."""

import itertools
import uuid
from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers, stores
from tests.failing_store import ERRORS, FailingCall
from tests.helpers import fit, shared_model
from tf_hooks.checkpoints import checkpoint_format, store
from tf_hooks.core.api.state import Snapshot
from tf_hooks.evaluation.export_folder import ExportFolder
from tf_hooks.storage import files
from tf_hooks.storage.local import LocalStorage

PASSING, LASTING = ("once", "once it is done"), ("for good", "all that follow")
ON_ANY_STORAGE = [(kind, "EIO") for kind in ("disk", "mount", "memory", "file server")]
QUICK = [("disk", "EIO"), ("memory", "EIO"), ("ram", "NotFound"), ("ram", "DataLoss"), ("ram", "FailedPrecondition")]
CASES = helpers.sample([*ON_ANY_STORAGE, *QUICK[2:]], *QUICK)


def snapshot(step):
    return Snapshot(step, {"w": [np.float32(step)]}, {"w": "weight"}, {})


def files_under(folder):
    return list(files.sizes_under(folder))


class EachCallTest(helpers.TestCase):
    def outages(self, kind, error, prepare, work):
        """Yields a prepared folder after `work` has met each outage, with its result or its error."""
        root = stores.folder_on(kind, self)

        def attempt(outage):
            folder = f"{root}/{uuid.uuid4().hex}"
            prepared = prepare(folder)
            try:
                with outage.active():
                    return folder, work(prepared)
            except (OSError, ValueError) as raised:
                return folder, raised

        attempt(healthy := FailingCall())
        self.assertGreater(len(healthy.calls), 5)
        for at, how in itertools.product(range(len(healthy.calls)), PASSING + LASTING):
            folder, outcome = attempt(FailingCall(at, how, error))
            with self.subTest(call=healthy.calls[at], at=at, how=how):
                if how in PASSING:
                    self.assertNotIsInstance(outcome, Exception)
                # A store that says, time after time, that data is lost cannot be told from one that has lost it.
                elif error not in ("DataLoss", "OutOfRange"):
                    self.assertNotIsInstance(outcome, ValueError)
            yield folder, outcome
            files.remove_folder(folder)

    def with_two_checkpoints(self, folder):
        first = store.CheckpointStore(folder, 2, None)
        for step in (1, 2):
            first.save(snapshot(step))
        return first

    def restart(self, folder):
        again = store.CheckpointStore(folder, 2, None)
        try:
            (_, loaded), damaged = store.load_latest(folder, again.checkpoints())
            for checkpoint in damaged:
                again.set_aside(checkpoint)
            return loaded.step
        finally:
            again.close()

    @parameterized.parameters(CASES)
    def test_a_restart(self, kind, error):
        def prepare(folder):
            self.with_two_checkpoints(folder).close()
            return folder

        for folder, outcome in self.outages(kind, error, prepare, self.restart):
            if not isinstance(outcome, Exception):
                self.assertEqual(outcome, 2)
            kept = [name for name in files_under(folder) if name.startswith("model")]
            self.assertEqual(
                kept, [f"model.ckpt-{step}{end}" for step in (1, 2) for end in (checkpoint_format.DATA, ".index")]
            )

    @parameterized.product(case=CASES, step=(2, 3))
    def test_a_save(self, case, step):
        def save(writer):
            try:
                return writer.save(snapshot(step))
            finally:
                writer.close()

        for folder, outcome in self.outages(*case, self.with_two_checkpoints, save):
            self.assertIn(self.restart(folder), (2, step) if isinstance(outcome, Exception) else (step,))
            self.assertEqual(checkpoint_format.read(f"{folder}/model.ckpt-2").step, 2)
            self.assertEmpty([name for name in files_under(folder) if "damaged" in name or "commit" in name])

    @parameterized.parameters(CASES)
    def test_an_export(self, kind, error):
        parts = ["saved_model.pb", "tf_hooks_export.json", "variables/data"]

        def write(folder):
            stores.restore(folder, dict.fromkeys((parts[0], parts[2]), b"content"))

        def export(folder, loss=1.0):
            exporter = tf_hooks.BestExporter("best", exports_to_keep=1)
            with mock.patch.object(exporter, "_write", lambda state, path: write(path)):
                return exporter.export(None, folder, 1, {"loss": loss}, final=False)

        def prepare(folder):
            export(folder, loss=2.0)
            return folder

        for folder, outcome in self.outages(kind, error, prepare, export):
            ExportFolder(f"{folder}/best").clear_leftovers()
            records = ExportFolder(f"{folder}/best").records()
            self.assertNotEmpty(records)
            for number in records:
                self.assertEqual(files_under(f"{folder}/best/{number}"), parts)
            if not isinstance(outcome, Exception):
                self.assertEqual([record["metrics"] for record in records.values()], [{"loss": 1.0}])
            # A worse result is still known to be worse, and that call clears up.
            self.assertIsNone(export(folder, loss=3.0))
            self.assertEqual(files_under(f"{folder}/best"), [f"{n}/{part}" for n in sorted(records) for part in parts])


class ThroughFitTest(helpers.TestCase):
    def train(self, last_step):
        hooks = [
            tf_hooks.CheckpointSaverHook(self.dir, save_steps=2, keep_max=2),
            tf_hooks.StopAtStepHook(last_step=last_step),
        ]
        fit(model := shared_model(), hooks)
        return model

    def contents(self):
        return {path.name: path.read_bytes() for path in self.dir.glob("model.*")}

    @parameterized.parameters((LocalStorage, "entries"), (tf.raw_ops, "RestoreV2"))
    def test_a_store_that_is_down_at_a_restart_is_an_error_after_a_few_tries(self, owner, call):
        self.train(6)
        before, clock = self.contents(), self.fake_clock()
        with mock.patch.object(owner, call, side_effect=ERRORS["FailedPrecondition"]()):
            self.assertRaisesRegex(OSError, "Could not .*planted", self.train, 8)
            self.assertEqual(clock.sleeps, [0.1, 0.4, 1.5])
            self.assertRaises(OSError, tf_hooks.latest_step, self.dir)
            self.assertRaises(OSError, tf_hooks.warm_start, shared_model(), self.dir)
        self.assertEqual(self.contents(), before)

    def test_an_empty_listing_is_not_believed(self):
        self.train(6)
        before, _ = self.contents(), self.fake_clock()
        with mock.patch.object(LocalStorage, "entries", return_value=[]):
            self.assertRaisesRegex(OSError, "listing lacks", self.train, 8)
        self.assertEqual(self.contents(), before)

    def test_a_footer_that_asks_for_endless_memory_falls_back(self):
        expected = self.train(8).get_weights()
        path = self.dir / "model.ckpt-8.index"
        index = path.read_bytes()
        handles = b"\0\0\0" + b"\xff" * 8 + b"\x3f"
        path.write_bytes(index[:-48] + handles.ljust(40, b"\0") + index[-8:])
        self.assertEqual(tf_hooks.latest_step(self.dir), 6)
        with self.assertWarnsRegex(UserWarning, "footer.*Resuming from model.ckpt-6"):
            self.assert_same_weights(self.train(8), expected)

    def test_any_damage_falls_back(self):
        self.train(4)
        whole = checkpoint_format.read(str(self.dir / "model.ckpt-4"))
        for path in self.dir.glob("model.ckpt-4.*"):
            raw = path.read_bytes()
            places = [*range(0, len(raw), 1 if helpers.EVERYTHING else 97), *range(len(raw) - 48, len(raw) - 36)]
            flips = [raw[:at] + bytes([raw[at] ^ 0x81]) + raw[at + 1 :] for at in places]
            other = (self.dir / path.name.replace("-4.", "-2.")).read_bytes()
            for damaged in (b"", bytes(len(raw)), raw[:-1], raw[:60], raw[1:], other, *flips):
                path.write_bytes(damaged)
                with self.warnings_about(""), self.logs_about(""):
                    (_, found), _ = store.load_latest(str(self.dir))
                # Some bytes of an index are padding.
                if found.step != 2:
                    self.assertEqual(path.suffix, ".index")
                    np.testing.assert_equal(found.values, whole.values)
            path.write_bytes(raw)

    def test_what_a_killed_writer_of_release_0_2_has_staged_is_finished(self):
        expected = self.train(4).get_weights()
        (staging := self.dir / ".tf_hooks-staging-0123abcd").mkdir()
        (self.dir / "model.ckpt-4.index").rename(staging / "model.ckpt-4.index")
        with self.logs_about("Resumed from") as lines:
            self.assert_same_weights(self.train(4), expected)
        self.assertEqual(("model.ckpt-4" in lines[0], staging.exists()), (True, False))


if __name__ == "__main__":
    absltest.main()
