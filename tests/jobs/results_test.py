"""Roles, results, exports and what the process is left with."""

import json
import logging
import os
import pathlib
import sys
import threading
import warnings
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.helpers import At, fit, make_model, shared_model
from tf_hooks import testing
from tf_hooks.cluster.launcher import LocalCluster
from tf_hooks.common import log


def role(kind, index=0, **cluster):
    return {"cluster": cluster, "task": {"type": kind, "index": index}}


class RolesTest(helpers.TestCase):
    def test_a_worker_whose_strategy_was_made_before_tf_config_was_set(self):
        model = tf_hooks.prepare_multi_worker(make_model())
        with (
            testing.tf_config(role("worker", 1, worker=["127.0.0.1:1", "127.0.0.1:2"])),
            self.assertRaisesRegex(tf_hooks.TFConfigError, "lists 2 workers.*Set TF_CONFIG before"),
        ):
            fit(model, tf_hooks.standard_hooks(tf_hooks.RunConfig(self.dir)))
        self.assertEqual(tf_hooks.global_step(model), 0)

    def test_one_that_has_not_prepared_for_others_says_that_it_is_alone(self):
        config = tf_hooks.RunConfig(tf_config=role("worker", 1, worker=["127.0.0.1:1", "127.0.0.1:2"]))
        with self.logs_about("so it trains alone") as lines:
            fit(shared_model(), tf_hooks.standard_hooks(config))
        self.assertLen(lines, 1)

    def test_an_evaluator_that_calls_fit_says_that_nothing_is_saved(self):
        config = tf_hooks.RunConfig(self.dir, tf_config=role("evaluator", chief=["127.0.0.1:1"]))
        with self.logs_about("none of that is saved") as lines:
            fit(shared_model(), tf_hooks.standard_hooks(config))
        self.assertEqual((len(lines), helpers.kept(self.dir)), (1, []))

    def test_a_role_that_nobody_knows(self):
        config = tf_hooks.RunConfig(self.dir, tf_config=role("workerpool0", workerpool0=["127.0.0.1:1"]))
        self.assertRaisesRegex(tf_hooks.TFConfigError, "'workerpool0'", tf_hooks.make_strategy, config)
        self.assertRaisesRegex(ValueError, "'workerpool0'", fit, shared_model(), tf_hooks.standard_hooks(config))

    def test_kubeflows_dynamic_workers_have_one_chief(self):
        tasks = [
            role("chief", worker={}, ps=[]),
            *(role("worker", index, worker={str(index): "w:1"}, ps=None) for index in range(2)),
        ]
        with self.warnings_about(""):
            self.assertEqual([tf_hooks.RunConfig(tf_config=task).is_chief for task in tasks], [True, False, False])


STALLS = """
import threading, tf_hooks
from tests import helpers
hooks = [tf_hooks.WatchdogHook(1), helpers.At(2, lambda _: threading.Event().wait())]
helpers.fit(helpers.make_model(), tf_hooks.select_hooks(hooks, [], tf_hooks.RunConfig(restart_exit_status=130)))
"""
LOSES_A_PEER = """
import os, tf_hooks
strategy = tf_hooks.make_strategy(config := tf_hooks.RunConfig(restart_exit_status=130))
import keras, numpy as np
with strategy.scope():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
die = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: config.is_chief or os.kill(os.getpid(), 9))
hooks = [die, tf_hooks.Hook()]
tf_hooks.prepare_multi_worker(model).fit(np.ones((8, 1)), np.ones(8), epochs=9, verbose=0, callbacks=hooks)
"""


class ExitStatusTest(helpers.TestCase):
    @parameterized.parameters(0, 256, "75")
    def test_one_out_of_range(self, status):
        self.assertRaisesRegex(ValueError, "restart_exit_status", tf_hooks.RunConfig, restart_exit_status=status)

    @helpers.long
    def test_a_stall(self):
        self.assertEqual(helpers.python("-c", STALLS, check=False).returncode, 130)

    @helpers.long
    def test_a_lost_peer(self):
        lines, environment = [], {"PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-c", LOSES_A_PEER]
        with LocalCluster(command, 2, on_line=lambda *line: lines.append(line), environment=environment) as cluster:
            self.assertTrue(cluster.wait(200))
            self.assertEqual(cluster.statuses(), {"chief-0": 130, "worker-0": 137}, lines)


class ResultsTest(helpers.TestCase):
    @parameterized.parameters("default", "mirrored")
    def test_integers_add_up_over_replicas_and_a_boolean_is_true_if_it_is_on_any(self, name):
        strategy = testing.get_strategy(name)
        with strategy.scope():
            weight = tf.Variable(0.0)

        def step(batch):
            tf_hooks.tap("count", tf.size(batch))
            return {"loss": tf.reduce_mean(batch) + weight, "rows": tf.size(batch), "any": tf.reduce_any(batch > 5)}

        data, fetch = tf.data.Dataset.range(8, output_type=tf.float32).batch(8), helpers.Fetch(["rows", "any", "count"])
        with tf_hooks.MonitoredSession(step, data, state={"w": weight}, strategy=strategy, hooks=[fetch]) as loop:
            results = {key: value.item() for key, value in loop.run().items()}
        self.assertEqual(repr(sorted(results.items())), repr([("any", True), ("loss", 3.5), ("rows", 8)]))
        self.assertEqual(repr([np.asarray(value).item() for value in fetch.seen[1]]), "[8, True, 8]")

    def test_results_lie_in_one_file_that_is_closed_once_they_are_written(self):
        held = []

        def look(_):
            opened = map(os.path.realpath, pathlib.Path("/proc/self/fd").glob("*"))
            held.extend(path for path in opened if path.startswith(str(self.dir)))

        evaluator = tf_hooks.InMemoryEvaluatorHook(helpers.data(1), every_n_iter=2, output_dir=self.dir)
        fit(shared_model(), [evaluator, At(5, look)])
        self.assertEqual((held, len(os.listdir(self.dir))), ([], 1))
        self.assertEqual(list(tf_hooks.read_eval_metrics(self.dir)), [0, 2, 4, 6, 8])

    def test_an_export_that_was_cut_short_is_made_by_the_restart(self):
        def start():
            exporter = tf_hooks.BestExporter(format="keras", compare_fn=lambda _, now: now["global_step"] == 4)
            specs = tf_hooks.TrainSpec(helpers.dataset(), 6), tf_hooks.EvalSpec(helpers.data(1), exporters=[exporter])
            config = tf_hooks.RunConfig(self.dir, save_checkpoints_steps=2)
            tf_hooks.train_and_evaluate(shared_model(), config, *specs)

        def save_or_fail(model, path, save=keras.Model.save):
            if tf_hooks.global_step(model) == 4:
                raise ZeroDivisionError
            save(model, path)

        with mock.patch.object(keras.Model, "save", save_or_fail):
            self.assertRaises(ZeroDivisionError, start)
        start()
        records = sorted(self.dir.glob("export/*/*/tf_hooks_export.json"))
        self.assertEqual([json.loads(path.read_text())["step"] for path in records], [2, 4])


class ProcessTest(helpers.TestCase):
    def test_an_export_leaves_the_streams_and_the_format_of_the_log_alone(self):
        streams, export = [], keras.Model.export

        def noting(model, *arguments):
            streams.append(sys.stdout)
            export(model, *arguments)

        exporters = [tf_hooks.FinalExporter("final")]
        evaluator = tf_hooks.InMemoryEvaluatorHook(helpers.data(1), output_dir=self.dir, exporters=exporters)
        with mock.patch.object(logging.root, "handlers", []), mock.patch.object(keras.Model, "export", noting):
            fit(shared_model(), [evaluator])
            self.assertEqual((logging.root.handlers, streams), ([], [sys.stdout]))

    def test_a_warning_takes_no_line_of_another_thread(self):
        streams = []

        def show(*_):
            thread = threading.Thread(target=lambda: streams.append(sys.stderr))
            thread.start()
            thread.join(60)

        with warnings.catch_warnings():
            warnings.simplefilter("always")
            warnings.showwarning = show
            log.warn("planted")
        self.assertEqual(streams, [sys.stderr])


if __name__ == "__main__":
    absltest.main()
