"""What is saved, and what is not, when a run goes wrong."""

import concurrent.futures
import os
import signal
import sys

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.helpers import At, fit, kept, make_model, shared_model

Saver, Stop = tf_hooks.CheckpointSaverHook, tf_hooks.StopAtStepHook


def with_nan(row=14):
    x, y = helpers.data()
    x[row, 0] = np.nan
    return x, y


class NotFiniteTest(helpers.TestCase):
    @parameterized.named_parameters(
        ("nobody_notices", list),
        ("keras_notices", lambda: [keras.callbacks.TerminateOnNaN()]),
        ("a_hook_notices", lambda: [tf_hooks.NanTensorHook(fail_on_nan_loss=False)]),
    )
    def test_the_last_good_checkpoint_and_export_stay(self, others):
        exporter = tf_hooks.LatestExporter("latest", exports_to_keep=1, format="keras")
        evaluator = tf_hooks.InMemoryEvaluatorHook(
            helpers.data(1), every_n_iter=2, output_dir=self.dir, exporters=[exporter]
        )
        with self.logs_about("not finite") as lines, self.assertRaises(tf_hooks.NotFiniteError):
            fit(shared_model(), [*others(), evaluator, Saver(self.dir, save_steps=2, keep_max=1)], with_nan())
        self.assertEqual(kept(self.dir), [2])
        (export,) = (self.dir / "export/latest").iterdir()
        exported = keras.saving.load_model(export / "model.keras").get_weights()[0]
        self.assert_same_weights([exported], [tf.train.load_variable(str(self.dir), "hidden/kernel")])
        if not others():
            self.assertRegex("\n".join(lines), "not exporting, since hidden/kernel")
        self.assertRegex("\n".join(lines), "not saving a checkpoint, since hidden/kernel.*goes on from step 2")

    @parameterized.parameters(
        ("hidden/kernel", -np.inf), ("norm/moving_mean", -np.inf), ("optimizer/out/bias/velocity", np.inf)
    )
    @helpers.one_case_if_quick
    def test_one_bad_value_anywhere_withholds_the_save(self, name, value):
        def spoil(context):
            copy = context.session.state.entries[name].copies[-1 if "norm" in name else 0]
            copy.assign(tf.fill(copy.shape, value))

        hooks = [At(3, spoil), Stop(3), Saver(self.dir, save_steps=2)]
        with self.assertRaisesRegex(tf_hooks.NotFiniteError, f"At step 3, {name} is not finite"):
            fit(make_model("mirrored", rich=True), hooks)
        self.assertEqual(kept(self.dir), [0, 2])

    def test_a_watched_nan_and_masks_do_not_stop_saving(self):
        class Masked(keras.Layer):
            def build(self, shape):
                mask = keras.initializers.Constant([0, 0, 0, -np.inf])
                self.bias, self.mask = self.add_weight((4,), mask), self.add_weight((4,), "zeros", trainable=False)

            def call(self, x):
                tf_hooks.tap("ratio", x[:, 0] / x[:, 0])
                return tf.nn.softmax(x + self.bias + self.mask)

        class Watch(tf_hooks.Hook):
            faults = 0

            def after_create_session(self, session, coord):
                session.watch_for_nan("ratio")

            def after_fault(self, run_context, fault):
                self.faults += 1
                self.model.layers[0].mask.assign([-np.inf, 0, 0, 0])

        (x, y), watch = helpers.data(), Watch()
        x[14, 0] = 0
        exporters = [tf_hooks.FinalExporter("final")]
        evaluator = tf_hooks.InMemoryEvaluatorHook((x, y), output_dir=self.dir, exporters=exporters)
        model = make_model(layers=lambda: [Masked(), keras.layers.Dense(1)])
        fit(model, [watch, evaluator, Saver(self.dir, save_steps=2)], (x, y))
        self.assertEqual((watch.faults, kept(self.dir)), (1, [0, 2, 4, 6, 8]))
        self.assertLen(os.listdir(self.dir / "export/final"), 1)

    def test_a_worker_does_not_wait_for_a_checkpoint_that_is_withheld(self):
        with helpers.testing.tf_config("worker"), self.logs_about("Not waiting") as lines:
            fit(shared_model(), [tf_hooks.StopAtCheckpointStepHook(self.dir, 4, 0.01, timeout_secs=1)], with_nan())
        self.assertLen(lines, 1)


def failing_at(batch):
    def check(index, data):
        with tf.control_dependencies([tf.debugging.Assert(index != batch, ["a bad record"])]):
            return tf.nest.map_structure(tf.identity, data)

    return helpers.dataset(24).enumerate().map(check)


class ErrorTest(helpers.TestCase):
    @parameterized.parameters(("default", 1), ("default", 4), *helpers.sample([("mirrored", 1), ("mirrored", 4)]))
    def test_an_error_of_the_input_saves_the_last_step(self, *kind):
        fit(model := shared_model(*kind), [tf_hooks.NanTensorHook()], failing_at(-1))
        expected = model.get_weights()
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "a bad record"):
            fit(shared_model(*kind), [Saver(self.dir, save_steps=99), tf_hooks.NanTensorHook()], failing_at(18))
        self.assertEqual(kept(self.dir), [0, 18])
        with self.warnings_about("cannot be restored") as found:
            fit(
                model := shared_model(*kind), [Saver(self.dir, save_steps=99), tf_hooks.NanTensorHook()], failing_at(-1)
            )
        self.assert_same_weights(model, expected)
        self.assertEqual(found, [])

    @parameterized.parameters(1, 4)
    def test_a_step_that_was_cut_short_is_not_saved(self, steps_per_execution):
        x, labels = helpers.data()[0], np.zeros(48, "int32")
        labels[33] = 7
        model = make_model(
            rich=True, loss="sparse_categorical_crossentropy", metrics=None, steps_per_execution=steps_per_execution
        )
        with self.logs_about("inside a step") as lines, self.assertRaises(tf.errors.InvalidArgumentError):
            fit(model, [Saver(self.dir, save_steps=3)], (x, labels))
        self.assertEqual((kept(self.dir), len(lines)), ([0, 3], 1))

    @parameterized.parameters(
        ("before_run", 11, 10),
        ("after_run", 11, 11),
        ("on_train_batch_begin", 11, 10),
        ("on_train_batch_end", 11, 11),
        ("on_test_batch_end", 2, 16),
        ("on_epoch_end", 2, 16),
        ("on_epoch_begin", 3, 16),
    )
    def test_an_error_of_a_hook_saves_and_resumes_exactly(self, method, fatal_call, saved):
        def run(folder, failing=()):
            hooks = [
                keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
                *failing,
                keras.callbacks.ReduceLROnPlateau("val_loss", 0.5, patience=1, min_delta=9.0),
                Saver(self.dir / folder, save_steps=6, keep_max=None),
            ]
            source = helpers.dataset().shuffle(8, seed=1)
            history = fit(model := shared_model(), hooks, source, epochs=3, validation_data=helpers.data(1))
            return model.get_weights(), history.history["mae"][-1]

        calls = iter(range(fatal_call - 1, -1, -1))
        failing = type("Failing", (tf_hooks.Hook,), {method: lambda *_, **__: [1 / next(calls), None][1]})()
        self.assertRaises(ZeroDivisionError, run, "cut", [failing])
        self.assertEqual(kept(self.dir / "cut")[-1], saved)
        np.testing.assert_equal(run("cut"), run("straight"))
        self.assertEqual(kept(self.dir / "cut"), sorted([*kept(self.dir / "straight"), saved]))


class SignalTest(helpers.TestCase):
    def send(self, step, number):
        return At(step, lambda _: os.kill(os.getpid(), number))

    def test_a_signal_of_ones_choice_saves_and_exits(self):
        with self.assertRaises(SystemExit) as raised:
            fit(shared_model(), [Saver(self.dir, 600, signals=("SIGTERM", "SIGUSR1")), self.send(3, signal.SIGUSR1)])
        self.assertEqual((raised.exception.code, kept(self.dir)), (128 + signal.SIGUSR1, [0, 3]))
        self.assertEqual(signal.getsignal(signal.SIGUSR1), signal.SIG_DFL)

    def test_a_handler_that_exits_in_the_middle_of_a_step_saves(self):
        class Signalling(keras.Layer):
            def call(self, x):
                if tf.executing_eagerly() and tf_hooks.global_step(model) == 2:
                    os.kill(os.getpid(), signal.SIGUSR2)
                return x

        self.addCleanup(signal.signal, signal.SIGUSR2, signal.signal(signal.SIGUSR2, mine := lambda *_: sys.exit(7)))
        model = make_model(layers=lambda: [Signalling(), keras.layers.Dense(1)], run_eagerly=True)
        with self.assertRaises(SystemExit) as raised:
            fit(model, [Saver(self.dir, 600)])
        self.assertEqual((raised.exception.code, kept(self.dir), signal.getsignal(signal.SIGUSR2)), (7, [0, 3], mine))

    def test_a_handler_that_returns_runs_at_once_and_training_goes_on(self):
        heard, model = [], shared_model()
        previous = signal.signal(signal.SIGUSR2, lambda *_: heard.append(tf_hooks.global_step(model)))
        self.addCleanup(signal.signal, signal.SIGUSR2, previous)
        fit(model, [Saver(self.dir, 600), self.send(3, signal.SIGUSR2)])
        self.assertEqual((heard, kept(self.dir)), ([3], [0, 8]))

    @parameterized.parameters(({}, 1), ({"signals": ()}, 0))
    def test_outside_the_main_thread_it_warns(self, arguments, count):
        with self.logs_about("main thread") as lines, concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(fit, shared_model(), [Saver(self.dir, 600, **arguments)]).result(120)
        self.assertEqual((len(lines), kept(self.dir)), (count, [0, 8]))

    @parameterized.parameters([(["SIGKILL"],), (["TERM"],), ([0],), (None,), ([True],)])
    def test_bad_signals(self, signals):
        self.assertRaisesRegex(ValueError, "signals must list", Saver, self.dir, 600, signals=signals)


if __name__ == "__main__":
    absltest.main()
