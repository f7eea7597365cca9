"""What a trainer and an evaluator ask of an object store, where each call is a request."""

import collections
import errno
import os
import threading
from unittest import mock

import tensorflow as tf
from absl.testing import absltest

import tf_hooks
from tests import helpers
from tests.failing_store import Outage
from tests.helpers import fit, shared_model


class TrafficTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = f"file://{self.dir}"

    def counted(self, work):
        """Returns the storage calls of `work`, with "upload" for each flush of an event file."""
        store, flush = Outage(), tf.io.TFRecordWriter.flush
        uploads = mock.patch.object(tf.io.TFRecordWriter, "flush", autospec=True, side_effect=flush)
        with store.active(), uploads as uploaded:
            work(store)
        return collections.Counter(store.calls + ["upload"] * uploaded.call_count)

    def test_a_trainer_pays_for_its_saves_and_not_for_its_steps(self):
        def train(steps, name):
            config = tf_hooks.RunConfig(f"{self.folder}/{name}", save_checkpoints_steps=1000, save_summary_steps=10)
            hooks = [hook for hook in tf_hooks.standard_hooks(config) if not isinstance(hook, tf_hooks.StatusHook)]
            return self.counted(lambda _: fit(shared_model(), hooks, helpers.dataset().repeat(), steps_per_epoch=steps))

        first_thousand, both = train(1000, "a"), train(2000, "b")
        one_save = {"SaveV2": 1, "makedirs": 1, "read": 1, "remove": 1, "rename": 5, "rmtree": 1, "write": 2}
        self.assertEqual(dict(both - first_thousand), {**one_save, "upload": 1})

    def test_an_idle_evaluator_reads_one_file_per_poll(self):
        fit(shared_model(), [tf_hooks.CheckpointSaverHook(self.folder, save_steps=2)])
        cluster = {"chief": ["127.0.0.1:1"], "evaluator": ["127.0.0.1:2"]}
        config = tf_hooks.RunConfig(
            self.folder, tf_config={"cluster": cluster, "task": {"type": "evaluator", "index": 0}}
        )
        polls = []

        def follow(store):
            def pause(secs):
                if threading.current_thread() is threading.main_thread():
                    polls.append(store.calls.copy())
                    store.calls.clear()
                    if len(polls) == 20:
                        raise KeyboardInterrupt

            store.sleep.side_effect = pause
            specs = tf_hooks.TrainSpec(helpers.data()), tf_hooks.EvalSpec(helpers.data(1), start_delay_secs=0)
            self.assertRaises(KeyboardInterrupt, tf_hooks.train_and_evaluate, shared_model(), config, *specs)

        self.counted(follow)
        self.assertEqual(list(tf_hooks.read_eval_metrics(f"{self.folder}/eval")), [8])
        self.assertEqual(polls[1:], [["read"]] * 19)
        # That is for the start, the status and one evaluation, with five checkpoints in the folder.
        self.assertEqual(polls[0].count("listdir"), 1)
        self.assertLessEqual(len(polls[0]), 45)

    def test_a_mounted_store_that_cannot_rename_folders_gets_checkpoints_and_exports(self):
        def only_files(rename):
            def refusing(source, *arguments, **options):
                if os.path.isdir(source):
                    raise OSError(errno.EOPNOTSUPP, "a folder")
                rename(source, *arguments, **options)

            return refusing

        exporter = tf_hooks.LatestExporter("latest", exports_to_keep=1, format="keras")
        evaluator = tf_hooks.InMemoryEvaluatorHook(
            helpers.data(1), every_n_iter=4, output_dir=self.dir, exporters=[exporter]
        )
        with (
            mock.patch.object(os, "rename", only_files(os.rename)),
            mock.patch.object(tf.io.gfile, "rename", only_files(tf.io.gfile.rename)),
        ):
            fit(shared_model(), [evaluator, tf_hooks.CheckpointSaverHook(self.dir, save_steps=2, keep_max=1)])
        (export,) = (self.dir / "export/latest").iterdir()
        self.assertCountEqual(os.listdir(export), ["model.keras", "tf_hooks_export.json"])
        self.assertEqual(helpers.kept(self.dir), [8])


if __name__ == "__main__":
    absltest.main()
