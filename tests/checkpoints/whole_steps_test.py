"""What a checkpoint holds, and what can and cannot delay it."""

import os
import signal
import threading
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.helpers import At, fit, kept, make_model, shared_model
from tf_hooks.checkpoints import checkpoint_format, store
from tf_hooks.storage import event_files, locks
from tf_hooks.storage.local import LocalStorage

Saver, Stop = tf_hooks.CheckpointSaverHook, tf_hooks.StopAtStepHook


def with_a_nan_feature():
    x, y = helpers.data()
    x[14, 0] = np.nan
    return x, y


def behind_a_relu():
    """Its loss stays finite, whatever the hidden weights are."""

    def finite(hidden):
        return tf.where(tf.math.is_finite(hidden), hidden, 0.0)

    return make_model(layers=lambda: [keras.layers.Dense(5), keras.layers.Lambda(finite), keras.layers.Dense(1)])


class NotFiniteTest(helpers.TestCase):
    @parameterized.parameters((4, 5), (100, 8), (None, 8))
    def test_standard_hooks_raise_at_the_next_log_line_or_at_the_end(self, every_n_steps, step):
        hooks = tf_hooks.standard_hooks(tf_hooks.RunConfig(self.dir, log_step_count_steps=every_n_steps))
        with self.assertRaisesRegex(tf_hooks.NotFiniteError, f"At step {step}, dense.*kernel.*NumericsGuard"):
            fit(behind_a_relu(), hooks, with_a_nan_feature())
        self.assertEqual((tf_hooks.read_status(self.dir)["state"], kept(self.dir)), ("failed", [0]))

    def test_a_lone_saver_raises_at_the_save_that_it_withholds(self):
        with self.assertRaisesRegex(tf_hooks.NotFiniteError, "At step 4"):
            fit(shared_model(), [Saver(self.dir, save_steps=2)], with_a_nan_feature())
        self.assertEqual(kept(self.dir), [0, 2])


SWAPS_AND_HANGS = """
import os, signal, sys, threading, keras, numpy as np, tf_hooks
from tests import helpers

class Blocks(tf_hooks.Hook):
    def on_error(self, error):
        threading.Event().wait()

def swap(batch, logs):
    if batch == 4:
        np.savez(sys.argv[1] + "/own.npz", *model.get_weights())
        model.set_weights([np.full_like(weight, 777) for weight in model.get_weights()])
        os.kill(os.getpid(), signal.SIGTERM)
        threading.Event().wait()

model, saver = helpers.make_model(), tf_hooks.CheckpointSaverHook(sys.argv[1], 600, signal_grace_secs=8)
helpers.fit(model, [Blocks(every_n_steps=99), saver, keras.callbacks.LambdaCallback(on_train_batch_end=swap)])
"""


class StepsOwnWeightsTest(helpers.TestCase):
    def saved_weights(self, model):
        tf_hooks.warm_start(model, self.dir / "run")
        return model.get_weights()

    @parameterized.parameters("on_train_batch_begin", "on_train_batch_end", "before_run", "after_run")
    def test_an_error_while_others_are_swapped_in(self, method):
        model, own = make_model(rich=True), []

        def swap_and_fail(*_, **__):
            if tf_hooks.global_step(model) == 3:
                own.extend(model.get_weights())
                model.set_weights([np.full_like(weight, 777) for weight in own])
                raise ZeroDivisionError

        hook = type("Swapping", (tf_hooks.Hook,), {method: swap_and_fail})()
        self.assertRaises(ZeroDivisionError, fit, model, [hook, Saver(self.dir / "run", 600)])
        self.assertEqual(tf_hooks.latest_step(self.dir / "run"), 3)
        self.assert_same_weights(self.saved_weights(model), own)

    @helpers.long
    def test_a_rescue_saves_them_before_a_hooks_on_error_can_block(self):
        done = helpers.python("-c", SWAPS_AND_HANGS, self.dir / "run", check=False)
        self.assertEqual((done.returncode, tf_hooks.latest_step(self.dir / "run")), (143, 5), done.stderr)
        with np.load(self.dir / "run/own.npz") as own:
            self.assert_same_weights(self.saved_weights(shared_model()), list(own.values()))

    def test_the_saver_hears_of_an_error_first(self):
        seen, folder = [], self.dir

        class Looking(tf_hooks.Hook):
            def on_error(self, error):
                seen.append(tf_hooks.latest_step(folder))

        self.assertRaises(
            ZeroDivisionError, fit, shared_model(), [Looking(), At(3, lambda _: 1 / 0), Saver(folder, 600)]
        )
        self.assertEqual(seen, [3])


class DelaysTest(helpers.TestCase):
    def test_summaries_that_hang_delay_neither_checkpoints_nor_training(self):
        released, write = threading.Event(), event_files.EventWriter._write
        self.addCleanup(released.set)

        def hang(writer, records):
            if records:
                released.wait(100)
            else:
                write(writer, records)

        hooks = [
            tf_hooks.SummarySaverHook(1, output_dir=self.dir / "board"),
            tf_hooks.InMemoryEvaluatorHook(helpers.data(1), every_n_iter=4, output_dir=self.dir / "board"),
            Saver(self.dir / "run", save_steps=2),
        ]
        with (
            mock.patch.object(event_files.EventWriter, "_write", hang),
            mock.patch.object(event_files, "_LONGEST_WAIT_SECS", 0.5),
            self.logs_about("has hung") as lines,
        ):
            fit(shared_model(), hooks)
        self.assertEqual((kept(self.dir / "run"), len(lines), released.is_set()), ([0, 2, 4, 6, 8], 1, False))

    def test_a_save_has_the_priority_of_the_process(self):
        priorities, write = set(), checkpoint_format.write

        def noting(*arguments):
            priorities.add(os.nice(0))
            write(*arguments)

        with mock.patch.object(checkpoint_format, "write", noting):
            fit(shared_model(), [Saver(self.dir, 600)])
        self.assertEqual(priorities, {os.nice(0)})

    @parameterized.parameters((30, True), (999, False))
    def test_the_lock_of_another_machine_is_waited_for(self, lease_secs, is_taken):
        clock = self.fake_clock()
        (self.dir / ".tf_hooks-owner").write_text("0123 another machine")
        lease = self.enter_context(mock.patch.object(locks, "locked", side_effect=BlockingIOError))
        clock.on_sleep = lambda: len(clock.sleeps) == lease_secs and lease.configure_mock(side_effect=None)
        if is_taken:
            store.CheckpointStore(str(self.dir), 1, None).close()
        else:
            self.assertRaisesRegex(RuntimeError, "Another job", store.CheckpointStore, str(self.dir), 1, None)
        self.assertEqual(sum(clock.sleeps), min(lease_secs, 120))


class ClockTest(helpers.TestCase):
    @parameterized.parameters(-3600, 3600)
    def test_setting_the_date_changes_no_duration(self, jump):
        clock = self.fake_clock()
        hooks = [
            Saver(self.dir, 20, async_save=False, keep_max=None),
            tf_hooks.StopAtSecsHook(1800),
            clock.per_batch(10),
        ]
        with mock.patch("time.time", lambda: clock.now + jump * len(list(self.dir.glob("*.index")))):
            fit(shared_model(), hooks)
        self.assertEqual(kept(self.dir), [0, 3, 6, 8])


class DamageTest(helpers.TestCase):
    def test_one_flipped_bit_in_a_fine_tune_costs_one_checkpoint(self):
        def start(epochs):
            def layers():
                return [keras.layers.Dense(400), keras.layers.Dense(400, trainable=False), keras.layers.Dense(1)]

            with self.logs_about("Resumed from") as lines:
                fit(make_model(layers=layers), [Saver(self.dir, save_steps=2)], epochs=epochs)
            return lines

        start(1)
        with open(self.dir / "model.ckpt-8.data-00001-of-00002", "r+b") as file:
            file.seek(5000)
            file.write(b"!!!!")
        with self.assertWarnsRegex(UserWarning, "model.ckpt-8 is damaged"):
            self.assertEndsWith(start(2)[0], "model.ckpt-6.")

    def test_files_that_have_grown_to_gigabytes_are_not_read_whole(self):
        hooks = tf_hooks.standard_hooks(tf_hooks.RunConfig(self.dir, save_checkpoints_steps=4))
        fit(shared_model(), hooks)
        for name in ("model.ckpt-8.index", "tf_hooks_status.json"):
            os.truncate(self.dir / name, 8 * 2**30)
        asked, read = [], LocalStorage.read

        def noting(storage, path, start, length):
            asked.append(os.path.getsize(path) if length is None else length)
            self.assertLess(asked[-1], 2**29)
            return read(storage, path, start, length)

        with mock.patch.object(LocalStorage, "read", noting), self.warnings_about("8.index is over the") as said:
            fit(shared_model(), hooks, epochs=2)
        self.assertEqual((len(said), max(asked) < 2**29, tf_hooks.read_status(self.dir)["step"]), (1, True, 16))


class SignalTest(helpers.TestCase):
    def test_a_preemption_is_named_and_is_no_failure(self):
        hooks = [*tf_hooks.standard_hooks(tf_hooks.RunConfig(self.dir)), At(3, lambda _: signal.raise_signal(15))]
        with self.logs_about("SIGTERM has ended the run") as lines, self.assertRaises(SystemExit):
            fit(shared_model(), hooks)
        self.assertEqual((len(lines), tf_hooks.read_status(self.dir)["state"]), (1, "interrupted"))

    @helpers.long
    def test_a_signal_to_a_child_that_has_only_just_been_forked_is_not_the_jobs(self):
        code = """
import os, signal, sys, time
os.register_at_fork(after_in_child=lambda: os.kill(os.getpid(), signal.SIGTERM))
import tf_hooks
from tests import helpers

def fork(_):
    child = os.fork()
    if not child:
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    time.sleep(0.5)

helpers.fit(helpers.make_model(), [tf_hooks.CheckpointSaverHook(sys.argv[1], 600), helpers.At(3, fork)])
"""
        self.assertEqual((helpers.python("-c", code, self.dir).stdout, tf_hooks.latest_step(self.dir)), ("-15\n", 8))


if __name__ == "__main__":
    absltest.main()
