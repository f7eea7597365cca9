"""Runs that are stuck, in processes of their own: the watchdog and signals end them, with the last whole step saved."""

import multiprocessing
import os
import pathlib
import signal
import threading
import time
import weakref
from unittest import mock

import keras
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.helpers import At, fit
from tf_hooks import testing
from tf_hooks.core.data.pass_reader import PassReader
from tf_hooks.core.supervision import supervisor

Saver, Watchdog = tf_hooks.CheckpointSaverHook, tf_hooks.WatchdogHook
GRACE_SECS = 6


def job(folder, hooks=(), source=None, steps_per_execution=1, **arguments):
    model = helpers.make_model(rich=True, steps_per_execution=steps_per_execution)
    saver = Saver(folder, 600, signal_grace_secs=GRACE_SECS)
    fit(model, [saver, tf_hooks.StatusHook(folder), *hooks], source or helpers.dataset(), epochs=2, **arguments)
    return model.get_weights()


def stuck(folder, where, signals):
    """Blocks for good after step 6. Without `signals`, it has a watchdog."""

    def send():
        pathlib.Path(folder, "signalled").write_text(str(time.time()))
        for _ in range(signals):
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.5)

    def block(*_):
        threading.Timer(0.5, send).start()
        threading.Event().wait()

    hooks, arguments = [] if signals else [Watchdog(1)], {}
    if where in ("input", "stretch"):
        arguments = {"source": helpers.calling_at(6, block, helpers.dataset())}
        arguments["steps_per_execution"] = 4 if where == "stretch" else 1
    elif where == "hook":
        hooks.append(At(6, block))
    elif where == "callback":
        hooks.append(keras.callbacks.LambdaCallback(on_train_batch_begin=lambda batch, logs: batch == 6 and block()))
    elif where == "evaluation":
        data = iter([helpers.dataset(), helpers.calling_at(2, block, helpers.dataset())])
        hooks.append(tf_hooks.InMemoryEvaluatorHook(lambda: next(data), every_n_iter=6))
    elif where == "save":
        hooks.append(At(6, lambda context: mock.patch.object(tf.raw_ops, "SaveV2", lambda **_: block()).start()))
        hooks.append(tf_hooks.StopAtStepHook(6))
    job(folder, hooks, **arguments)


def stuck_in_a_step(folder):
    calls = iter(range(99))

    def loss(labels, predictions):
        wait = tf.numpy_function(lambda: next(calls) == 6 and threading.Event().wait(), [], tf.bool)
        with tf.control_dependencies([wait]):
            return tf.reduce_mean((labels - predictions) ** 2)

    fit(helpers.make_model(loss=loss), [Saver(folder, save_steps=4), Watchdog(1)])


def stuck_before_any_batch(configured):
    def batches():
        yield helpers.data(1)
        threading.Event().wait()

    watchdog = Watchdog(start_timeout_secs=1)
    fit(helpers.make_model(), [keras.callbacks.LambdaCallback(on_train_end=lambda _: time.sleep(2))])
    print("no false alarm")
    standard = tf_hooks.standard_hooks(tf_hooks.RunConfig(restart_exit_status=130)) if configured else []
    fit(helpers.make_model(), [*standard, watchdog], batches())


def signalled_before_training():
    tf_hooks.make_strategy()
    time.sleep(1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(5)


def forking(folder):
    def end_a_child(_):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        child.start()
        time.sleep(0.5)
        child.terminate()
        child.join(10)
        exits.append(child.exitcode)

    exits = []
    job(folder, [At(3, end_a_child), Watchdog()])
    return exits


def alone(function, *arguments):
    (task,) = testing.run_cluster(function, arguments, workers=1, check=False).values()
    return task


class StuckTest(helpers.TestCase):
    def assert_resumes_exactly(self, where):
        self.assertEqual(tf_hooks.latest_step(self.dir), 6)
        arguments = {"steps_per_execution": 4 if where == "stretch" else 1}
        self.assert_same_weights(job(self.dir, **arguments), job(self.dir / "undisturbed", **arguments))

    PLACES = {
        "input": "the input",
        "stretch": "the input",
        "hook": r"At \(.*stalls_test.py:\d+\)",
        "callback": r"LambdaCallback.on_train_batch_begin \(.*\)",
        "evaluation": "the input of an evaluation",
    }

    @parameterized.parameters(helpers.sample(PLACES, "stretch"))
    def test_the_watchdog_says_where_saves_and_exits(self, where):
        task = alone(stuck, str(self.dir), where, 0)
        self.assertEqual(task.status, 75, task.output)
        reason = f"stalled: the run is in {self.PLACES[where]}, after step 6"
        self.assertRegex(task.output, f"(?s){reason}.*Thread MainThread.*in block")
        status = tf_hooks.read_status(self.dir)
        self.assertEqual((status["state"], status["checkpoint"]["step"]), ("failed", 6))
        self.assertRegex(status["reason"], reason)
        self.assert_resumes_exactly(where)

    @helpers.long
    def test_half_a_step_is_not_saved(self):
        task = alone(stuck_in_a_step, str(self.dir))
        self.assertEqual((task.status, helpers.kept(self.dir)), (75, [0, 4]), task.output)
        self.assertIn("the run is in the step, after step 6", task.output)

    @parameterized.parameters((False, 75), (True, 130))
    @helpers.long
    def test_an_input_that_blocks_before_keras_tells_any_callback(self, configured, status):
        task = alone(stuck_before_any_batch, configured)
        self.assertEqual(task.status, status, task.output)
        self.assertRegex(task.output, "(?s)no false alarm.*before its first batch.*in batches")

    def seconds_since_the_signal(self):
        return time.time() - float((self.dir / "signalled").read_text())

    @parameterized.parameters(helpers.sample(PLACES, "input"))
    @helpers.long
    def test_sigterm_saves_and_exits_within_the_grace(self, where):
        task = alone(stuck, str(self.dir), where, 1)
        self.assertEqual(task.status, 143, task.output)
        self.assertLess(self.seconds_since_the_signal(), GRACE_SECS + 1)
        self.assert_resumes_exactly(where)

    @helpers.long
    def test_sigterm_ends_a_save_that_hangs(self):
        task = alone(stuck, str(self.dir), "save", 1)
        self.assertEqual((task.status, helpers.kept(self.dir)), (143, [0]), task.output)
        self.assertLess(self.seconds_since_the_signal(), GRACE_SECS + 1)

    @helpers.long
    def test_a_second_sigterm_does_not_wait(self):
        task = alone(stuck, str(self.dir), "hook", 2)
        self.assertEqual((task.status, helpers.kept(self.dir)), (143, [0]), task.output)
        self.assertIn("A second SIGTERM", task.output)
        self.assertEqual(tf_hooks.read_status(self.dir)["state"], "failed")

    @helpers.long
    def test_the_end_of_a_forked_child_is_not_the_runs(self):
        task = alone(forking, str(self.dir))
        self.assertEqual((task.status, task.value), (0, [-signal.SIGTERM]), task.output)

    def test_sigterm_cuts_a_long_stretch_short(self):
        def slowly(index):
            if index == 3:
                os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.02)

        source = helpers.calling_at(None, slowly, helpers.dataset().repeat())
        model = helpers.make_model(steps_per_execution=1000)
        with self.assertRaises(SystemExit):
            fit(model, [Saver(self.dir, 600, signal_grace_secs=None)], source, steps_per_epoch=1000)
        self.assertBetween(tf_hooks.latest_step(self.dir), 3, 500)
        self.assertEqual(tf_hooks.latest_step(self.dir), tf_hooks.global_step(model))

    def test_code_that_holds_the_interpreter_is_ended_from_outside_it(self):
        code = "import ctypes; from tf_hooks.common import exit_timer; exit_timer.arm(1, 1, 75)"
        done = helpers.python("-c", code + 2 * "; ctypes.PyDLL(None).pause()", check=False, timeout=30)
        self.assertEqual((done.returncode, "most recent call first" in done.stderr), (75, True))

    def test_a_clean_up_that_hangs_after_a_signal_ends_in_time_unless_the_exit_is_caught(self):
        code = (
            "import atexit, time; from tf_hooks.common.exit_timer import ExitInTime\n"
            "try: raise ExitInTime(1, time.monotonic())\n"
            "except SystemExit as caught: caught.code\n"
            "time.sleep(1.5); atexit.register(time.sleep, 999); raise ExitInTime(143, time.monotonic())"
        )
        self.assertEqual(helpers.python("-c", code, check=False, timeout=60).returncode, 143)

    def test_the_users_faulthandler_timer_is_left_alone(self):
        code = (
            "import faulthandler, time; from tf_hooks.common import exit_timer\n"
            "faulthandler.dump_traceback_later(1, exit=True)\n"
            "exit_timer.arm(1, 20, 75); exit_timer.disarm(1); time.sleep(25)"
        )
        done = helpers.python("-c", code, check=False, timeout=30)
        self.assertEqual((done.returncode, "Timeout" in done.stderr), (1, True))


class LookingTest(helpers.TestCase):
    def test_a_look_at_the_stacks_survives_any_garbage_collection(self):
        """Early releases of Python 3.11 freeze if one frees a thread-local object while they list the frames."""
        script = (
            "import gc, threading; from tf_hooks.common import stacks\n"
            "gc.callbacks.append(lambda *_: threading.local()); gc.set_threshold(1)\n"
            "for _ in range(20):\n"
            "    threading.Thread(target=threading.Event().wait, daemon=True).start()\n"
            "    assert stacks.frames_of(threading.get_ident()) and stacks.of_all_threads()\n"
            "print(gc.isenabled()); gc.disable(); stacks.of_all_threads(); print(gc.isenabled())"
        )
        self.assertEqual(helpers.python("-c", script, timeout=30).stdout.split(), ["True", "False"])


class NoFalseAlarmTest(helpers.TestCase):
    """Time passes only in `wait`, and the supervisor takes a sample after each quarter of a second of it."""

    def setUp(self):
        super().setUp()
        self.clock = self.fake_clock()
        self.supervisor = self.enter_context(supervisor.shared(""))

    def wait(self, secs):
        for _ in range(int(4 * secs)):
            self.clock.now += 0.25
            self.supervisor.tick()

    def alarms(self, model, hooks, source=None, **arguments):
        with self.logs_about("has stalled") as found:
            fit(model, [Watchdog(1, on_stall="warn"), *hooks], source, **arguments)
        return found

    def slow_data(self):
        return helpers.calling_at(None, lambda _: self.wait(0.5), helpers.dataset())

    def test_a_stall_is_warned_of_once_and_the_run_goes_on(self):
        model = helpers.shared_model()
        (alarm,) = self.alarms(model, [At(3, lambda _: self.wait(3))])
        self.assertRegex(alarm, r"the run is in At .*after step 3, with no progress for 1.0 s \(timeout_secs=1\)")
        self.assertEqual(tf_hooks.global_step(model), 8)

    def test_the_start_has_a_limit_of_its_own(self):
        wait = self.wait

        class SlowStart(tf_hooks.Hook):
            def begin(self):
                wait(1)

        with self.logs_about("start_timeout_secs=0.3") as found:
            fit(helpers.shared_model(), [SlowStart(), Watchdog(start_timeout_secs=0.3, on_stall="warn")])
        self.assertIn("the run is in SlowStart", found[0])

    def test_tracing(self):
        steps, wait = [], self.wait

        class SlowToTrace(keras.Layer):
            def call(self, inputs, training=False):
                wait(0 if training else 2 * bool(steps))
                return inputs

        model, started = helpers.make_model(layers=lambda: [SlowToTrace(), keras.layers.Dense(1)]), self.clock.now
        self.assertEqual(self.alarms(model, [At(1, steps.append)], validation_data=helpers.data(1)), [])
        self.assertGreaterEqual(self.clock.now - started, 2)

    def predicting(self, secs_per_batch):
        slow = keras.callbacks.LambdaCallback(on_predict_batch_end=lambda batch, logs: self.wait(secs_per_batch(batch)))
        other = helpers.shared_model(steps_per_execution=1)
        return keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: other.predict(helpers.dataset(), verbose=0, callbacks=[slow])
        )

    def test_evaluations_that_advance(self):
        hooks = [At(2, lambda context: context.session.evaluate(self.slow_data())), self.predicting(lambda _: 0.5)]
        self.assertEqual(self.alarms(helpers.shared_model(), hooks), [])

    def test_a_callback_that_predicts_batch_by_batch(self):
        wait = self.wait

        class Slow(keras.Model):
            def call(self, inputs):
                wait(0.5)
                return inputs

        (other := Slow()).compile(run_eagerly=True)
        predicting = At(2, lambda _: [other.predict_on_batch(helpers.data(1)[0]) for _ in range(5)])
        self.assertEqual(self.alarms(helpers.shared_model(), [predicting]), [])

    def test_a_callbacks_prediction_that_does_not_advance_is_a_stall(self):
        (alarm,) = self.alarms(helpers.shared_model(), [self.predicting(lambda batch: 2 * (batch == 4))])
        self.assertIn("the run is in LambdaCallback.on_epoch_end", alarm)

    def alarms_with_a_drop_of(self, secs):
        """tf.data's autotuner holds up the freeing of an iterator only now and then. Here a finalizer does."""
        waited, begin_reading = [], PassReader.begin_reading

        def with_a_slow_end(reader):
            begin_reading(reader)
            if not waited:
                waited.append(weakref.finalize(reader.iterator, self.wait, secs))

        with mock.patch.object(PassReader, "begin_reading", with_a_slow_end):
            alarms = self.alarms(helpers.shared_model(), [], helpers.dataset(), epochs=2)
        self.assertFalse(waited[0].alive)
        return alarms

    def test_an_iterator_that_is_slow_to_drop(self):
        self.assertEqual(self.alarms_with_a_drop_of(60), [])

    def test_a_drop_that_takes_longer_than_tf_data_would_is_a_stall(self):
        (alarm,) = self.alarms_with_a_drop_of(70)
        self.assertIn("the run is in the input", alarm)

    def test_a_long_stretch(self):
        self.assertEqual(self.alarms(helpers.shared_model(steps_per_execution=4), [], self.slow_data(), epochs=2), [])

    def test_a_slow_save_which_is_too_slow_for_a_signal(self):
        save = tf.raw_ops.SaveV2
        slow = mock.patch.object(tf.raw_ops, "SaveV2", lambda **given: self.wait(2) or save(**given))
        hooks = [At(1, lambda _: self.enter_context(slow)), Saver(self.dir, 600, signal_grace_secs=1)]
        with self.warnings_about("signal_grace_secs=1,") as warned:
            self.assertEqual(self.alarms(helpers.shared_model(), hooks), [])
        self.assertLen(warned, 1)

    def test_work_that_says_that_it_is_getting_further(self):
        def work(_):
            for _ in range(8):
                self.wait(0.75)
                tf_hooks.current_monitor().note_progress()

        self.assertEqual(self.alarms(helpers.shared_model(), [At(2, work)]), [])

    def test_any_run_says_what_it_waits_for_once_a_minute(self):
        with self.logs_about("Waiting for") as found:
            source = helpers.calling_at(4, lambda: self.wait(130), helpers.dataset())
            fit(helpers.shared_model(), [tf_hooks.Hook()], source)
        self.assertEqual(found, [f"Waiting for the input, for {time} now, after step 4." for time in ("60 s", "2 min")])

    @parameterized.parameters({"timeout_secs": 0}, {"start_timeout_secs": "1"}, {"on_stall": "raise"})
    def test_bad_arguments(self, **arguments):
        self.assertRaisesRegex(ValueError, f"Received: {next(iter(arguments))}=", Watchdog, **arguments)


def stuck_on_a_worker(folder, where, ends_by, victim):
    model = tf_hooks.prepare_multi_worker(helpers.make_model(tf_hooks.make_strategy(), rich=True))
    config = tf_hooks.RunConfig()

    def block(*_):
        if f"{config.task_type}-{config.task_id}" == victim:
            if ends_by == "signal":
                threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGTERM)).start()
            threading.Event().wait()

    def evaluate_for_long(context):
        context.session.evaluate(helpers.calling_at(None, lambda _: time.sleep(1), helpers.dataset()))

    hooks, source = [Saver(folder, 600, signal_grace_secs=12)], helpers.dataset().repeat()
    if ends_by == "watchdog":
        hooks.append(At(2, evaluate_for_long) if config.is_chief else Watchdog(5))
    if where == "input":
        source = helpers.calling_at(6, block, source)
    else:
        hooks.append(At(6, block))
    fit(model, hooks, source, steps_per_epoch=10)
    return model.get_weights()


class ClusterTest(helpers.TestCase):
    @helpers.long
    def test_joining_a_cluster_leaves_sigterm_as_it_was(self):
        tasks = testing.run_cluster(signalled_before_training, check=False)
        self.assertEqual([task.status for task in tasks.values()], [143, 143])

    @helpers.long
    @parameterized.parameters(
        ("input", "signal", "worker-0", 2), ("hook", "signal", "worker-1", 3), ("input", "watchdog", "chief-0", 3)
    )
    def test_all_exit_and_the_last_step_is_saved(self, where, ends_by, victim, workers):
        def run(name, victim):
            arguments = [str(self.dir / name), where, victim and ends_by, victim]
            return testing.run_cluster(
                stuck_on_a_worker, arguments, workers=workers, check=not victim, timeout_secs=200
            )

        for task in run("a", victim).values():
            self.assertEqual(task.status, {"signal": 143, "watchdog": 75}[ends_by], task.output)
            self.assertRegex(task.output, f"{victim} is in .*, after step 6")
        self.assertEqual(tf_hooks.latest_step(self.dir / "a"), 6)
        self.assert_same_weights(run("a", None)["chief-0"].value, run("b", None)["chief-0"].value)


if __name__ == "__main__":
    absltest.main()
