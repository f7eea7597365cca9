"""State outside Keras' own lists, under each thing that has to keep it."""

import csv
import gc
import pathlib
import shutil
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tf_hooks
from tests import helpers
from tests.checkpoints import parts
from tests.checkpoints.parts import Job
from tests.helpers import At, fit, make_model, shared_model

Saver, Stop = tf_hooks.CheckpointSaverHook, tf_hooks.StopAtStepHook
ODD = ("stateful_rnn", "table", "table_in_a_closure", "module", "closures", "generator")


def crash(_):
    raise ZeroDivisionError


class Outside(keras.Model):
    """Trains a module that Keras does not list, with an optimizer that the model does not hold."""

    def __init__(self, start=0.0, rate=0.1):
        super().__init__()
        self.net = tf.Module()
        self.net.kernel = tf.Variable(tf.fill((4, 1), start), name="kernel")
        optimizer = keras.optimizers.Adam(rate)
        self.get_optimizer = lambda: optimizer
        self.compile()

    def call(self, rows):
        return rows @ self.net.kernel

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
        self.get_optimizer().apply(tape.gradient(loss, [self.net.kernel]), [self.net.kernel])
        return {"loss": loss}


class OneDefinitionTest(helpers.TestCase):
    def train(self, hooks, x, y):
        model = Job(ODD).model()
        fit(model, hooks, (x, y), batch_size=parts.BATCH)
        return model

    @helpers.long
    def test_a_skip_a_rollback_a_preview_and_an_evaluation_leave_no_trace(self):
        x, y = helpers.data(8, parts.BATCH)
        bad = x.copy()
        bad[2 * parts.BATCH + 1] = np.nan
        rest = np.r_[0 : 2 * parts.BATCH, 3 * parts.BATCH : len(x)]
        evaluator = tf_hooks.InMemoryEvaluatorHook(parts.batched(), 1, every_n_iter=4)
        observed = self.train([tf_hooks.NumericsGuard("skip"), evaluator, helpers.Fetch("outputs/*")], bad, y)
        self.assert_same_weights(observed, self.train([], x[rest], y[rest]))
        rolled_back = self.train([tf_hooks.NumericsGuard("rollback")], *helpers.overflowing((x, y), 2 * parts.BATCH))
        self.assert_same_weights(rolled_back, self.train([], x[3 * parts.BATCH :], y[3 * parts.BATCH :]))

    def test_a_module_and_an_optimizer_outside_the_model(self):
        x, y = helpers.data()
        x[14] = np.nan
        guard = tf_hooks.NumericsGuard("skip")
        fit(expected := Outside(), source=tuple(np.delete(part, np.r_[12:18], 0) for part in (x, y)))
        fit(Outside(), [guard, Saver(self.dir, 600), Stop(4)], (x, y))
        fit(resumed := Outside(start=1.0), [guard, Saver(self.dir, 600)], (x, y))
        np.testing.assert_array_equal(resumed.net.kernel, expected.net.kernel)

        with self.logs_about("the script's values are used") as lines:
            fit(lowered := Outside(rate=0.01), [Saver(self.dir, 600)], epochs=2)
        self.assertEqual((len(lines), lowered.get_optimizer().learning_rate.numpy()), (1, np.float32(0.01)))

        fit(started := Outside(start=1.0), [tf_hooks.WarmStartHook(self.dir), Stop(0)])
        np.testing.assert_array_equal(started.net.kernel, lowered.net.kernel)

    def test_a_table_in_a_closure_is_saved_after_gc_freeze(self):
        def job(last_step):
            seen, model = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0), make_model()
            stock = model.train_step

            def train_step(data):
                seen.insert("steps", seen.lookup("steps") + 1)
                return stock(data)

            model.train_step = train_step
            gc.freeze()
            fit(model, [Saver(self.dir, 600), Stop(last_step=last_step)])
            return seen.lookup("steps").numpy()

        self.assertEqual([job(3), job(5)], [3, 5])

    def test_a_save_that_has_nothing_to_look_for_does_not_go_through_all_objects(self):
        fit(model := make_model(), [Saver(self.dir / "first", 600), Stop(1)])
        with mock.patch.object(gc, "get_objects", wraps=gc.get_objects) as walk:
            fit(model, [Saver(self.dir / "second", 600), Stop(1)])
        walk.assert_not_called()

    def test_a_warm_start_says_which_weights_keras_has_not_saved(self):
        def make():
            model = make_model()
            model.layers[0].extra = Outside().net
            return model

        make().save_weights(self.dir / "old.weights.h5")
        with self.assertWarnsRegex(UserWarning, "hidden/extra/kernel keeps its value"):
            self.assertLen(tf_hooks.warm_start(make(), self.dir / "old.weights.h5").loaded, 4)

    @parameterized.parameters(False, True)
    def test_an_iterator_in_the_step_is_named_at_the_first_save_that_can_know(self, eager):
        more, model = iter(tf.data.Dataset.range(99, output_type=tf.float32)), make_model(run_eagerly=eager)
        stock = model.train_step
        model.train_step = lambda data: stock((data[0] + 0 * next(more), data[1]))
        with self.warnings_about("the step has the op IteratorGetNext") as found:
            fit(model, [Saver(self.dir, save_steps=1), Stop(3 if eager else 0)])
        self.assertLen(found, 1)

    def test_a_variable_that_the_input_reads_and_a_callback_sets(self):
        def job(folder, last_step):
            scale = tf.Variable(1.0)
            data = helpers.dataset().map(lambda x, y: (x * scale, y))
            grow = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: scale.assign_add(1.0))
            fit(
                model := shared_model(),
                [Saver(self.dir / folder, 600), grow, Stop(last_step=last_step)],
                data,
                epochs=3,
            )
            return model.get_weights()

        job("parts", 11)
        self.assert_same_weights(job("parts", 24), job("whole", 24))

    def test_adapted_boundaries_come_back_and_statistics_in_a_map_are_warned_of(self):
        for sample in ([0.0, 1.0, 2.0], [5.0, 7.0, 9.0]):
            bins, scale = keras.layers.Discretization(num_bins=2), keras.layers.Normalization(axis=None)
            for layer in (bins, scale):
                layer.adapt(np.array(sample))
            with self.warnings_about("still computes with the script's") as found:
                fit(shared_model(), [Saver(self.dir, 600, state={"bins": bins, "scale": scale}), Stop(1)])
        self.assertLess(bins.bin_boundaries[0], 2)
        self.assertEqual((float(np.ravel(scale.mean)[0]), len(found)), (1.0, 1))

    def test_a_rollback_that_a_restart_has_cut_short_says_so(self):
        x, y = helpers.overflowing(helpers.data(), 6 * 6)
        guard = tf_hooks.NumericsGuard("rollback", snapshot_every_steps=4)
        fit(shared_model(), [Saver(self.dir, 600), guard, Stop(5)], (x, y))
        with self.assertWarnsRegex(UserWarning, "rollback goes to step 5, where the run was resumed"):
            fit(shared_model(), [Saver(self.dir, 600), guard], (x, y))


class VocabularyTest(helpers.TestCase):
    TEXTS = np.array(["red", "green", "blue"] * 4, dtype=object)

    def job(self, sample, *, in_the_model):
        keras.utils.set_random_seed(0)
        words = keras.layers.TextVectorization(5, output_sequence_length=1, name="words")
        words.adapt([sample])
        data = tf.data.Dataset.from_tensor_slices((self.TEXTS, np.float32([1, 2, 3] * 4))).batch(3)
        front = [keras.Input((), dtype="string"), words] if in_the_model else [keras.Input((1,), dtype="int64")]
        model = keras.Sequential([*front, keras.layers.Embedding(5, 1, name="table"), keras.layers.Flatten()])
        model.compile(keras.optimizers.SGD(0.5), "mse", jit_compile=False)
        return model, words, data if in_the_model else data.map(lambda texts, y: (words(texts), y))

    @parameterized.parameters(True, False)
    @helpers.one_case_if_quick
    def test_the_checkpoints_comes_back(self, in_the_model):
        expected, old, data = self.job("red red red green green blue", in_the_model=in_the_model)
        fit(expected, source=data, epochs=2)
        for sample, last_step in (("red red red green green blue", 3), ("blue blue blue green green red", 8)):
            model, words, data = self.job(sample, in_the_model=in_the_model)
            saver = Saver(self.dir, 600)
            with self.logs_about("gets the checkpoint's vocabulary") as lines:
                fit(model, [saver, Stop(last_step=last_step)], data, epochs=2)
        self.assertEqual((words.get_vocabulary(), len(lines)), (old.get_vocabulary(), 1))
        self.assert_same_weights(model, expected)


class CallbacksTest(helpers.TestCase):
    @parameterized.parameters((False, 12), (True, 12), (True, 4))
    def test_the_loggers_carry_on_after_a_kill(self, append, saved_step):
        def callbacks():
            return [
                Saver(self.dir / "run", save_steps=saved_step, async_save=False),
                keras.callbacks.CSVLogger(self.dir / "log.csv", append=append),
            ]

        def keep_aside(_):
            shutil.copytree(self.dir / "run", self.dir / "killed")

        with self.assertRaises(ZeroDivisionError):
            fit(shared_model(), [*callbacks(), At(saved_step + 1, keep_aside), At(saved_step + 6, crash)], epochs=3)
        shutil.rmtree(self.dir / "run")
        (self.dir / "killed").rename(self.dir / "run")
        history = fit(shared_model(), callbacks(), epochs=3)
        rows = list(csv.DictReader((self.dir / "log.csv").read_text().splitlines()))
        self.assertEqual(
            [(int(row["epoch"]), float(row["loss"])) for row in rows], list(enumerate(history.history["loss"]))
        )
        self.assertEqual(history.epoch, [0, 1, 2])

    def test_tensorboard_counts_on(self):
        for last_step in (5, 8):
            board = keras.callbacks.TensorBoard(self.dir / "board", update_freq=2, write_graph=False)
            fit(shared_model(), [Saver(self.dir, 600), board, Stop(last_step=last_step)])
        events = EventAccumulator(str(self.dir / "board/train"), {"tensors": 0}).Reload()
        self.assertEqual([event.step for event in events.Tensors("batch_loss")], [2, 4, 6, 8])

    @parameterized.parameters({"save_steps": 4}, {"save_secs": 600})
    def test_a_finished_job_returns_its_history(self, **cadence):
        first, again = (fit(shared_model(), [Saver(self.dir, **cadence)], epochs=2) for _ in range(2))
        self.assertEqual((again.epoch, again.history), ([0, 1], first.history))

    def test_evaluators_that_change_places_keep_their_own_results(self):
        def evaluators():
            x, y = helpers.data(1)
            return [tf_hooks.InMemoryEvaluatorHook((x, y + more), name=name) for name, more in (("a", 0), ("b", 9))]

        first, second = evaluators(), evaluators()
        fit(shared_model(), [*first, Saver(self.dir, 600), Stop(2)])
        fit(shared_model(), [*second[::-1], Saver(self.dir, 600), Stop(2)])
        self.assertEqual([one.results[0] for one in second], [one.results[0] for one in first])

    def test_a_state_that_cannot_be_saved_is_an_error_before_the_first_step(self):
        callback = keras.callbacks.LambdaCallback(get_state=lambda: pathlib.Path("a"), set_state=print)
        with self.assertRaisesRegex(TypeError, "get_state of LambdaCallback returned"):
            fit(model := shared_model(), [Saver(self.dir, 600), callback])
        self.assertEqual(tf_hooks.global_step(model), 0)


if __name__ == "__main__":
    absltest.main()
