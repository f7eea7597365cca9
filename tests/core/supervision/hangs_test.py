"""Faults of one worker, in real processes: the others finish alike, or raise in time and name it."""

import functools
import itertools
import os
import pathlib
import signal
import threading
import time
import warnings

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.helpers import At, calling_at, fit
from tf_hooks import testing

LIMIT_SECS = 30


def own_name():
    config = tf_hooks.RunConfig()
    return f"{config.task_type}-{config.task_id}"


def new_model(**arguments):
    return tf_hooks.prepare_multi_worker(helpers.make_model(tf_hooks.make_strategy(), **arguments))


def error_of(call):
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def with_a_fault(folder, fault, victim, steps_per_execution):
    """The victim's script lives on until all the others have raised."""
    folder, is_victim = pathlib.Path(folder), own_name() == victim
    model, others = new_model(steps_per_execution=steps_per_execution), tf_hooks.RunConfig().num_worker_replicas - 1

    def strike(*_):
        if not is_victim:
            return
        (folder / "victim").write_text(f"{os.getpid()} {time.time()}")
        if fault in ("SIGSTOP", "SIGKILL"):
            os.kill(os.getpid(), getattr(signal, fault))
        elif fault == "metric":
            model.get_metrics_result()
        else:
            raise OSError("a bad record")

    source, hooks, arguments = helpers.dataset(400), [tf_hooks.CheckpointSaverHook(folder, 600)], {}
    if fault == "input":
        source = calling_at(6, strike, source)
    elif fault == "endless input":
        source, arguments = calling_at(6, strike, source.repeat()), {"steps_per_epoch": 400}
    elif fault == "validation":
        source, arguments = source.take(6), {"validation_data": calling_at(2, strike, helpers.dataset())}
    else:
        hooks.append(At(6, strike))
    error = error_of(lambda: fit(model, hooks, source, **arguments))
    pid, struck_at = (folder / "victim").read_text().split()
    took = time.time() - float(struck_at)
    if not is_victim:
        (folder / f"{own_name()}.raised").touch()
    deadline = time.time() + 2 * LIMIT_SECS
    while len(list(folder.glob("*.raised"))) < others and time.time() < deadline:
        time.sleep(0.1)
    if fault == "SIGSTOP" and own_name() == min(path.stem for path in folder.glob("*.raised")):
        os.kill(int(pid), signal.SIGKILL)
    return error, took


def with_an_iterator_that_is_slow_to_drop():
    """Returns the error of `fit`, whether it came before the iterator was gone, and whether that went in the end."""
    model = new_model()
    has_begun, has_raised, is_dropped = threading.Event(), threading.Event(), threading.Event()

    def batches():
        try:
            yield from [helpers.data(1)] * 10_000
        finally:
            if has_begun.is_set():
                has_raised.wait(LIMIT_SECS)
                is_dropped.set()

    def fail_on_the_chief(_):
        has_begun.set()
        if own_name() == "chief-0":
            raise OSError("a bad record")

    source = tf.data.Dataset.from_generator(batches, output_signature=helpers.dataset().element_spec)
    error = error_of(lambda: fit(model, [At(2, fail_on_the_chief)], source))
    came_first = not is_dropped.is_set()
    has_raised.set()
    return error, came_first, is_dropped.wait(LIMIT_SECS)


FAULTS = [
    (fault, victim, workers, steps)
    for fault in ("SIGSTOP", "SIGKILL", "input", "endless input", "validation", "hook", "metric")
    for victim, workers, steps in (("chief-0", 2, 1), ("worker-0", 2, 4), ("chief-0", 3, 4), ("worker-1", 3, 1))
]
CAUSES = {"SIGSTOP": "is gone", "SIGKILL": "is gone", "metric": "is in a collective op of At"}


class FaultTest(helpers.TestCase):
    @parameterized.parameters(helpers.sample(FAULTS, ("endless input", "worker-0", 2, 4), ("SIGSTOP", "chief-0", 2, 1)))
    def test_the_others_raise_in_time_and_name_the_task(self, fault, victim, workers, steps_per_execution):
        arguments = [str(self.dir), fault, victim, steps_per_execution]
        tasks = testing.run_cluster(with_a_fault, arguments, workers=workers, check=False, timeout_secs=200)
        for name, task in tasks.items():
            if name != victim:
                self.assertEqual(task.status, 0, task.traceback or task.output)
                error, took = task.value
                cause = CAUSES.get(fault, r"failed with [^\n]*a bad record")
                self.assertRegex(error, f"(?s)^WorkerError: .*{victim} {cause}")
                self.assertLess(took, LIMIT_SECS)
        if fault not in CAUSES:
            self.assertEqual(tf_hooks.latest_step(self.dir), 6, tasks["chief-0"].output)

    @helpers.long
    def test_the_error_does_not_wait_for_tf_data(self):
        for task in testing.run_cluster(with_an_iterator_that_is_slow_to_drop, workers=2, timeout_secs=200).values():
            error, came_first, was_dropped = task.value
            self.assertIn("a bad record", error)
            self.assertEqual((came_first, was_dropped), (True, True))


def uneven_cases():
    """After none of these is the cluster broken, so one start serves all."""
    strategy, rank = tf_hooks.make_strategy(), tf_hooks.RunConfig().global_id_in_cluster
    workers, model = strategy.num_replicas_in_sync, new_model(steps_per_execution=2)
    whole, is_last, results = helpers.dataset(11), rank == strategy.num_replicas_in_sync - 1, {}
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    own = whole.shard(workers, rank)
    by_function = strategy.distribute_datasets_from_function(lambda _: own)
    for name, source in (("policy off", own.with_options(options)), ("by function", by_function)):
        results[name] = model.evaluate(source, verbose=0, return_dict=True)["mae"], model.predict(source, verbose=0)
    nothing_on_the_last = strategy.distribute_datasets_from_function(lambda _: own.take(0 if is_last else 1))
    results["rows of an empty share"] = len(model.predict(nothing_on_the_last, verbose=0))

    def loop_over(count):
        # Its length cannot be known beforehand.
        left = itertools.count(count, -1)
        state, batches = {"model": model}, (helpers.data(1) for _ in iter(lambda: next(left), 0))
        with tf_hooks.MonitoredSession(lambda batch: tf.reduce_mean(model(batch[0])), batches, state=state) as loop:
            while not loop.should_stop():
                loop.run()

    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        loop_over(2 if is_last else 3)
    results["short loop"] = [str(one.message) for one in warned if "data has ended after 2" in str(one.message)]
    short, emptied = whole.take(3), whole.filter(lambda *_: not is_last)
    mismatches = {
        "longer validation": lambda: fit(model, [], short, validation_data=whole.take(4 + 2 * is_last)),
        "longer predict": lambda: model.predict(whole.take(4 + 2 * is_last), verbose=0),
        "shard": lambda: model.evaluate(own, verbose=0),
        "steps": lambda: model.evaluate(whole, steps=2 + is_last, verbose=0),
        "validation on the chief": lambda: fit(model, [], short, validation_data=None if rank else short),
        "epochs": lambda: fit(model, [], short, epochs=1 + is_last),
        "empty": lambda: fit(model, [], whole.take(0 if is_last else 3)),
        "empty and filtered": lambda: fit(model, [], emptied),
        "empty and endless": lambda: fit(model, [], whole.take(0 if is_last else 3).repeat(), steps_per_epoch=3),
        "empty share": lambda: fit(model, [], nothing_on_the_last),
        "empty loop": lambda: loop_over(0 if is_last else 3),
    }
    for name, call in mismatches.items() if helpers.LONG else ():
        results[name] = error_of(call)
    before = tf_hooks.global_step(model)
    fit(model, [], by_function)
    results["training"] = tf_hooks.global_step(model) - before, model.get_weights()
    return results


@functools.cache
def uneven(workers):
    return [task.value for task in testing.run_cluster(uneven_cases, workers=workers, timeout_secs=300).values()]


def for_each_size(*cases):
    return parameterized.parameters(
        (workers, *case) for workers in helpers.sample([2, 3], 3 if helpers.LONG else 2) for case in cases
    )


class UnevenDataTest(helpers.TestCase):
    @for_each_size(["policy off"], ["by function"])
    def test_every_row_counts_once(self, workers, case):
        x, y = helpers.data(11)
        expected = helpers.make_model()(x).numpy()
        for task in uneven(workers):
            mae, predictions = task[case]
            np.testing.assert_allclose(np.sort(predictions, axis=0), np.sort(expected, axis=0), atol=1e-5)
            self.assertAlmostEqual(mae, np.abs(expected - y).mean(), places=5)

    @for_each_size([])
    @helpers.long
    def test_an_empty_share_adds_no_row(self, workers):
        self.assertEqual({task["rows of an empty share"] for task in uneven(workers)}, {(workers - 1) * helpers.BATCH})

    @for_each_size([])
    @helpers.long
    def test_a_loop_that_another_workers_data_ends_says_so(self, workers):
        self.assertEqual([len(task["short loop"]) for task in uneven(workers)], [1] * (workers - 1) + [0])

    @for_each_size([])
    def test_training_ends_alike(self, workers):
        (steps, weights), *others = [task["training"] for task in uneven(workers)]
        self.assertGreaterEqual(steps, 11 // workers)
        for other in others:
            self.assertEqual(other[0], steps)
            self.assert_same_weights(other[1], weights)

    @for_each_size(
        ["longer validation", "evaluate would pass over some rows.* 4 on chief-0 and 6 on LAST"],
        ["longer predict", "predict would pass over some rows.* 4 on chief-0 and 6 on LAST"],
        ["shard", r"is shard \[0\] on chief-0 and \[1\] on worker-0.*AutoShardPolicy.OFF"],
        ["steps", "steps of evaluate are 2 on chief-0 and 3 on LAST"],
        ["validation on the chief", "chief-0 is at the start of evaluate, and worker-0 is between two steps of fit"],
        ["epochs", "different ways: chief-0 is .*, and LAST is at the start of an epoch"],
        ["empty", "data of LAST is selected otherwise"],
        ["empty and filtered", "data of LAST is selected otherwise"],
        ["empty share", "empty on LAST"],
        ["empty and endless", "data of LAST is selected otherwise"],
        ["empty loop", "empty on LAST"],
    )
    @helpers.long
    def test_all_raise(self, workers, case, message):
        for task in uneven(workers):
            self.assertRegex(task[case] or "", message.replace("LAST", f"worker-{workers - 2}"))


if __name__ == "__main__":
    absltest.main()
