"""Real clusters on 127.0.0.1. One start of a cluster serves many cases."""

import os
import pathlib
import signal
import tempfile
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from tensorflow.python.distribute.collective_all_reduce_strategy import CollectiveAllReduceExtended

import tf_hooks
from tests import helpers
from tests.checkpoints import parts
from tests.helpers import At, Fetch, fit
from tf_hooks import testing
from tf_hooks.core.run import stretch_length
from tf_hooks.core.workers.rounds import Rounds

Stop, Saver, callbacks = tf_hooks.StopAtStepHook, tf_hooks.CheckpointSaverHook, keras.callbacks
HELD_OUT = tuple(part[:-1] for part in helpers.data(2, seed=4))


def layers():
    return [
        keras.layers.Dense(5, "tanh", name="hidden"),
        keras.layers.BatchNormalization(synchronized=True),
        keras.layers.Dense(1),
    ]


def sgd():
    return keras.optimizers.SGD(0.05, 0.5, global_clipnorm=1.0)


def uneven_run(model):
    """Ends one epoch on a short batch, and one on a batch that leaves a worker empty."""
    x, y = helpers.data()
    history = [fit(model, source=(x[:rows], y[:rows]), validation_data=HELD_OUT).history for rows in (45, 43)]
    return (
        model.get_weights(),
        history,
        model.evaluate(*HELD_OUT, 6, verbose=0),
        model.predict(HELD_OUT[0], 6, verbose=0),
    )


def many_cases(folder):
    folder, chief, results = pathlib.Path(folder), tf_hooks.is_chief(), {}
    strategy = tf_hooks.make_strategy()
    model = tf_hooks.prepare_multi_worker(helpers.make_model(strategy, sgd, layers=layers, steps_per_execution=4))
    results["uneven"] = uneven_run(model)

    def run(name, everywhere=(), on_chief=(), on_worker=(), **arguments):
        before = tf_hooks.global_step(model)
        try:
            fit(model, [*everywhere, *(on_chief if chief else on_worker)], **arguments)
            error = None
        except Exception as raised:
            error = f"{type(raised).__name__}: {raised}"
        results[name] = {"steps": tf_hooks.global_step(model) - before, "weights": model.get_weights(), "error": error}
        return results[name]

    run("stop", on_worker=[Stop(3)])
    outputs = Fetch("outputs/*", every_n_steps=3)
    run("previews", on_chief=[outputs], on_worker=[tf_hooks.DumpingDebugHook(folder / "dumps", every_n_steps=5)])
    results["previews"]["rows"] = [len(value) for step in outputs.seen.values() for value in step.values()]
    fetch, evaluator = (
        Fetch(["loss", "predictions", "labels", "mae", "gradient_norm"], every_n_steps=3),
        tf_hooks.InMemoryEvaluatorHook(
            HELD_OUT, every_n_iter=5, output_dir=folder, exporters=[tf_hooks.FinalExporter("final")]
        ),
    )
    final, saver = tf_hooks.FinalOpsHook(["mae", "hidden"]), Saver(folder / "timed", save_secs=0.01)
    run("chief_hooks", on_chief=[fetch, evaluator, final, saver]).update(
        seen=fetch.seen,
        evaluated=evaluator.results,
        check=np.mean((model.predict(HELD_OUT[0], 6, verbose=0) - HELD_OUT[1]) ** 2),
    )
    keras_callbacks = [
        callbacks.ModelCheckpoint(folder / "best.keras"),
        callbacks.EarlyStopping(min_delta=9.0, patience=2, restore_best_weights=True),
        callbacks.ReduceLROnPlateau(patience=1, min_delta=9.0),
        callbacks.TensorBoard(folder / "board", histogram_freq=1, update_freq=2),
        callbacks.CSVLogger(folder / "log.csv"),
    ]
    run("keras", map(tf_hooks.chief_only, keras_callbacks), epochs=9, validation_data=HELD_OUT)
    results["keras"]["rate"] = model.optimizer.learning_rate.numpy()
    x, y = helpers.data()
    x[2 * 6 + 4] = np.nan
    guard = tf_hooks.NumericsGuard("skip", report_dir=folder / "faults")
    run("skip", [guard], source=(x, y))
    results["skip"]["rows"] = [report.rows for report in guard.reports]
    run("rollback", on_chief=[tf_hooks.NumericsGuard("rollback")], source=helpers.overflowing(helpers.data(), 16))
    x, y = helpers.data(16)
    y[12 * 6 + 4] = 1e4
    guard = tf_hooks.NumericsGuard("skip", spike_sigmas=6)
    run("spike", on_chief=[guard], source=(x, y))
    results["spike"]["rows"] = [report.rows for report in guard.reports]
    run("error", on_worker=[At(tf_hooks.global_step(model) + 2, lambda _: 1 / 0)])
    for name, where in (("worker_fails", "on_worker"), ("chief_fails", "on_chief")):
        failing = At(tf_hooks.global_step(model) + 3, lambda _: 1 / 0)
        run(name, [Saver(folder / name, 600)], **{where: [failing]})["saved"] = tf_hooks.global_step(model)
    run("short_data", [Saver(folder / "short", save_steps=99)], source=helpers.dataset(5 if chief else 8))
    config = tf_hooks.RunConfig(folder / "wait")
    last = tf_hooks.global_step(model) + 3
    run("wait", [tf_hooks.make_stop_at_checkpoint_step_hook(config, last, 0.1)], [Saver(config.model_dir, 600)])
    results["wait"]["found"] = tf_hooks.latest_step(config.model_dir) == last
    run("warm", [Stop(0)], [tf_hooks.WarmStartHook(folder / "timed")])
    run("two_chiefs", tf_hooks.select_hooks([Stop(1)], [], tf_hooks.RunConfig(tf_config={})))

    on_records = {"steps_per_epoch": 25, "epochs": 9}
    for name, steps in (("straight", [40]), ("restarted", [30, 10])):
        for count in steps:
            # Set back to step 0, the model stands for that of a new process.
            model.optimizer.iterations.assign(0)
            saver, fetch = Saver(folder / name, 600, replay_secs=0), Fetch("labels", every_n_steps=10)
            run(name, [Stop(count), fetch], [saver], source=parts.records(folder), **on_records)
        results[name]["labels"] = fetch.seen[40]

    quiet_cases(run, folder, model)
    run("disagree", [Saver(folder / ("empty" if chief else "worker_fails"), 600)])

    def scaled():
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.05, gradient_accumulation_steps=2))

    model = tf_hooks.prepare_multi_worker(helpers.make_model(strategy, scaled, built=False, seed=0 if chief else 1))
    run("scaled")
    return results


def quiet_cases(run, folder, model):
    """Notes the length of each message that a round sends through the coordination service."""
    endless, swap = helpers.dataset().repeat(), Rounds._swap

    def counted(name, *hooks, **arguments):
        with mock.patch.object(Rounds, "_swap", autospec=True, side_effect=swap) as swapped:
            result = run(name, *hooks, **arguments)
        result["messages"] = [len(call.args[1]) for call in swapped.call_args_list]

    with helpers.early_stretches(), mock.patch.object(stretch_length, "_LONGEST", 5):
        for steps in (20, 120):
            saver = Saver(folder / f"quiet {steps}", 600)
            counted(f"quiet {steps}", [tf_hooks.NumericsGuard()], [saver], source=endless, steps_per_epoch=steps)
        asks = AsksAt(tf_hooks.global_step(model) + 32)
        run("news", on_worker=[asks], source=endless, steps_per_epoch=200)
    rows = tf.data.Dataset.from_tensors(helpers.data(1, batch=60_000))
    counted("large", [], [fetch := Fetch("features")], source=rows.map(lambda x, y: (x, y / 100)))
    for features in fetch.seen.values():
        np.testing.assert_array_equal(features, helpers.data(1, batch=60_000)[0])


class AsksAt(tf_hooks.Hook):
    """Like a hook that goes by the clock, it tells nobody beforehand that it will stop the run."""

    can_wait = True

    def __init__(self, step):
        self._step = step

    def next_step(self, step):
        return step + 1 if step >= self._step else None

    def after_run(self, run_context, run_values):
        run_context.request_stop()


def mortal(folder, step, number, victim):
    model = tf_hooks.prepare_multi_worker(helpers.make_model(tf_hooks.make_strategy(), rich=True))
    hooks = tf_hooks.select_hooks([], [Saver(folder, save_steps=4)])
    if tf_hooks.RunConfig().task_type == victim:
        hooks.append(At(step, lambda _: os.kill(os.getpid(), number)))
    history = fit(model, hooks, helpers.dataset().shuffle(8, seed=1), epochs=3).history
    return model.get_weights(), history["mae"][-1]


def on_two_devices_each(folder):
    """Two CPU devices stand in for a worker's GPUs."""

    def devices(self, resolver, worker):
        return (f"{worker}/device:CPU:0", f"{worker}/device:CPU:1"), "CPU"

    with mock.patch.object(CollectiveAllReduceExtended, "_initialize_local_devices", devices):
        strategy = tf_hooks.make_strategy(communication_options=tf.distribute.experimental.CommunicationOptions(1024))
    return strategy.num_replicas_in_sync, restarted_with_a_bad_row(strategy, folder)


def restarted_with_a_bad_row(strategy, folder):
    x, y = helpers.data(8, batch=8)
    x[5 * 8 + 6] = np.nan
    source, fetch = tf.data.Dataset.from_tensor_slices((x, y)).batch(8), Fetch("labels", every_n_steps=4)
    # The second start has other statistics, and takes the checkpoint's from the chief.
    for last_step, sample in ((3, x[:32]), (99, x[:4])):
        model = helpers.make_model(
            strategy, sgd, layers=lambda: [keras.layers.Normalization(), *layers()], steps_per_execution=2
        )
        model.layers[0].adapt(sample)
        guard = tf_hooks.NumericsGuard("skip")
        hooks = tf_hooks.select_hooks([guard, fetch, Stop(last_step=last_step)], [Saver(folder, 600)])
        fit(tf_hooks.prepare_multi_worker(model), hooks, source)
    return model.get_weights(), fetch.seen[4], guard.reports[0].rows


def failing_input(folder, steps_per_execution):
    def check(index, batch):
        with tf.control_dependencies([tf.debugging.Assert(index != 6, ["a bad record"])]):
            return tf.nest.map_structure(tf.identity, batch)

    model = helpers.make_model(tf_hooks.make_strategy(), steps_per_execution=steps_per_execution)
    fit(tf_hooks.prepare_multi_worker(model), [Saver(folder, 600)], helpers.dataset().enumerate().map(check))


def cases():
    with tempfile.TemporaryDirectory(dir=os.environ.get("TEST_TMPDIR")) as folder:
        parts.write_shards(folder)
        tasks = testing.run_cluster(many_cases, [folder], timeout_secs=200)
        written = {str(path.relative_to(folder)) for path in pathlib.Path(folder).rglob("*")}
    return tasks["chief-0"].value, tasks["worker-0"].value, written


class ClusterTest(helpers.TestCase):
    @helpers.long
    def test_many_cases(self):
        chief, worker, written = cases()
        with self.subTest("two workers equal one process"):
            expected = uneven_run(helpers.make_model("default", sgd, layers=layers))
            for task in (chief, worker):
                for part in range(4):
                    pairs = zip(tf.nest.flatten(task["uneven"][part]), tf.nest.flatten(expected[part]), strict=True)
                    for found, wanted in pairs:
                        np.testing.assert_allclose(found, wanted, atol=1e-5)
        with self.subTest("no message is sent for a step where nothing is due"):
            self.assertEqual(len(chief["quiet 120"]["messages"]), len(chief["quiet 20"]["messages"]))
            self.assertBetween(chief["news"]["steps"], 33, 40)
            self.assertEqual(chief["news"]["steps"], worker["news"]["steps"])
        with self.subTest("a spike in the other worker's share is named"):
            self.assertEqual(chief["spike"]["rows"], [[4]])
        with self.subTest("no large tensor goes through the coordination service"):
            self.assertLess(max(worker["large"]["messages"]), 10_000)
        steps = {
            "quiet 120": 120,
            "large": 1,
            "stop": 3,
            "previews": 8,
            "chief_hooks": 8,
            "keras": 24,
            "skip": 7,
            "rollback": 5,
            "spike": 15,
            "wait": 3,
            "warm": 0,
            "scaled": 4,
            "restarted": 40,
        }
        for name, count in steps.items():
            with self.subTest(name):
                self.assertEqual(
                    [(task[name]["steps"], task[name]["error"]) for task in (chief, worker)], [(count, None)] * 2
                )
                self.assert_same_weights(chief[name]["weights"], worker[name]["weights"])
        with self.subTest("fetches cover all workers"):
            for loss, predictions, labels, _, _ in chief["chief_hooks"]["seen"].values():
                self.assertEqual(predictions.shape, (6, 1))
                self.assertAlmostEqual(loss, np.mean((predictions - labels) ** 2), places=5)
            self.assertAlmostEqual(
                chief["chief_hooks"]["evaluated"][35]["loss"], chief["chief_hooks"]["check"], places=5
            )
            self.assertEqual(set(chief["previews"]["rows"]), {6})
            self.assertIn("dumps/worker-0", written)
        with self.subTest("the chief's decisions reach the worker"):
            self.assertAlmostEqual(worker["keras"]["rate"], 0.0005)
            self.assert_same_weights(worker["warm"]["weights"], chief["chief_hooks"]["weights"])
            self.assertTrue(worker["wait"]["found"])
        with self.subTest("each worker's iterator is saved"):
            np.testing.assert_array_equal(chief["restarted"]["labels"], chief["straight"]["labels"])
        with self.subTest("faults"):
            self.assertEqual((chief["skip"]["rows"], worker["skip"]["rows"]), ([[4]], [[4]]))
            self.assertContainsSubset({"faults/chief-0", "faults/worker-0", "best.keras", "export/final"}, written)
        with self.subTest("errors reach everyone"):
            self.assertRegex(chief["error"]["error"], "worker.*failed with ZeroDivisionError")
            for name in ("worker_fails", "chief_fails"):
                self.assertIn("ZeroDivisionError", chief[name]["error"])
                self.assertIn(f"{name}/model.ckpt-{chief[name]['saved']}.index", written)
            for task in (chief, worker):
                self.assertIn("has 48 rows, and the chief's has 30", task["short_data"]["error"])
                self.assertIn("the chief found none", task["disagree"]["error"])
                self.assertIn("2 of 2 workers take themselves for the chief", task["two_chiefs"]["error"])

    @helpers.long
    def test_sigterm_and_a_kill_and_then_the_same_weights(self):
        def run(name, step=0, number=0, victim="worker"):
            return testing.run_cluster(
                mortal, [str(self.dir / name), step, int(number), victim], check=not step, timeout_secs=200
            )

        self.assertEqual([task.status for task in run("a", 6, signal.SIGTERM).values()], [143, 143])
        self.assertEqual(tf_hooks.latest_step(self.dir / "a"), 6)
        tasks = run("a", 13, signal.SIGKILL, "chief")
        self.assertEqual((tasks["chief-0"].status, tasks["worker-0"].status != 0), (137, True))
        if helpers.EVERYTHING:
            tasks = run("a", 19, signal.SIGKILL)
            self.assertEqual((tasks["chief-0"].status != 0, tasks["worker-0"].status), (True, 137))
        resumed, straight = run("a"), run("b")
        for name, task in resumed.items():
            self.assert_same_weights(task.value[0], straight[name].value[0])
            self.assertEqual(task.value[1], straight[name].value[1])

    @helpers.long
    def test_workers_with_several_devices_equal_one_process(self):
        tasks = testing.run_cluster(on_two_devices_each, [str(self.dir / "cluster")], timeout_secs=200)
        with mock.patch.object(tf_hooks, "prepare_multi_worker", lambda model: model):
            weights, labels, rows = restarted_with_a_bad_row("default", self.dir / "alone")
        for task in tasks.values():
            replicas, found = task.value
            self.assertEqual((replicas, found[2], rows), (4, [6], [6]))
            self.assert_same_weights(found[0], weights, atol=1e-5)
            np.testing.assert_array_equal(found[1], labels)

    @parameterized.parameters(helpers.sample([1, 4], 4))
    @helpers.long
    def test_an_input_that_fails_on_all_workers_saves_the_last_step(self, steps_per_execution):
        tasks = testing.run_cluster(failing_input, [str(self.dir), steps_per_execution], check=False, timeout_secs=200)
        self.assertIn("a bad record", tasks["chief-0"].traceback)
        self.assertEqual(tf_hooks.latest_step(self.dir), 6, tasks["chief-0"].output)

    def test_a_worker_that_never_starts_is_named(self):
        from tf_hooks.cluster import launcher

        config = tf_hooks.RunConfig(tf_config=launcher.task_configs(2)["chief-0"], cluster_timeout_secs=1)
        with (
            self.assertLogs("tf_hooks") as logs,
            self.assertRaisesRegex(TimeoutError, "Waited 1 s for worker 0 at 127.0.0.1"),
        ):
            tf_hooks.make_strategy(config)
        self.assertIn("Waiting for worker 0", logs.output[0])


if __name__ == "__main__":
    absltest.main()
