"""Each row once, and the same bits, on one worker."""

import contextlib
import stat
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.core.resume import parts
from tests.core.resume.parts import FRONT_ENDS, arrays, shuffled, write_shards
from tf_hooks.core.data import batch_replay


class Counted(keras.utils.PyDataset):
    """Shuffles its rows after each epoch."""

    def __init__(self, asked, batches=40):
        super().__init__()
        self.note, self.order = asked.append, np.arange(6 * batches)

    def __len__(self):
        return len(self.order) // 6

    def __getitem__(self, index):
        self.note(index)
        return arrays(self.order[6 * index : 6 * index + 6])

    def on_epoch_end(self):
        np.random.shuffle(self.order)


class PositionTest(parts.TestCase):
    def setUp(self):
        super().setUp()
        self.paths = write_shards(self.dir)

    @parameterized.product(front=FRONT_ENDS, has_iterators=helpers.sample([True, False], False))
    @helpers.one_case_if_quick
    def test_two_shuffles_in_this_epoch_at_its_edge_and_in_later_ones(self, front, has_iterators):
        def data():
            return shuffled(self.dir).repeat(3 if front == "loop" else 1)

        between = None if has_iterators else self.delete_the_iterators
        self.assert_resumes_exactly(data, [3, 8, 13], front=front, epochs=3, between=between)

    @parameterized.parameters(helpers.sample(["default", "mirrored"], "mirrored"))
    def test_a_saved_iterator_is_not_replayed(self, strategy):
        arguments = {"saver": {"replay_secs": 0}, "strategy": strategy, "epochs": 3, "steps_per_epoch": 11}
        self.assert_resumes_exactly(lambda: shuffled(self.dir).repeat(), [13, 22], **arguments)

    def test_a_passing_error_in_the_input_repeats_no_row(self):
        failures = [OSError("The store is busy.")]

        def fail_once():
            if failures:
                raise failures.pop()

        def data():
            return helpers.calling_at(5, fail_once, shuffled(self.dir))

        with self.assertRaises(tf.errors.OpError):
            self.start(data, hooks=[before := parts.Rows()], epochs=2, saver={"save_steps": 2})
        last, expected = self.start(data, epochs=2), parts.start("fit", [], data, epochs=2)
        self.assertEqual(before.rows + last.rows, expected.rows)
        self.assert_same_weights(last.weights, expected.weights)

    def test_a_long_replay_says_how_far_it_is_and_is_progress_to_the_watchdog(self):
        def data():
            return helpers.calling_at(None, lambda _: on_batch(), parts.in_order(self.paths).repeat(9))

        on_batch = lambda: None  # noqa: E731
        self.start(data, steps=60, saver={"data_position": "replay"})
        with (
            mock.patch.object(batch_replay, "_FIRST_LINE_SECS", 0),
            mock.patch("tf_hooks.core.api.activity.Activity.note_progress", autospec=True) as noted,
            self.logs_about("Replaying the data") as lines,
        ):
            self.assertEqual(self.start(data).rows, [*range(24, 48), *range(48)])
        self.assertRegex(lines[0], r"\d+ of 60 batches are done")
        self.assertGreater(noted.call_count, 10)

    @parameterized.parameters(helpers.sample(["default", "mirrored"], "default"))
    def test_a_py_dataset_jumps_to_its_index(self, strategy):
        asked = []
        arguments = {"epochs": 2, "strategy": strategy, "shuffle": True}
        self.assert_resumes_exactly(lambda: Counted(asked), [76], between=asked.clear, **arguments)
        self.assertLess(len(asked), 20)

    @parameterized.parameters(("fit", "mirrored"), ("tf_keras", "default"))
    @helpers.one_case_if_quick
    def test_arrays_jump_to_their_row(self, front, strategy):
        with mock.patch.object(batch_replay.BatchReplay, "_skip") as skip:
            arguments = {"front": front, "strategy": strategy, "epochs": 2, "shuffle": True}
            self.assert_resumes_exactly(lambda: arrays(range(47)), [5, 14], **arguments)
        skip.assert_not_called()

    @parameterized.parameters(True, False)
    @helpers.one_case_if_quick
    def test_an_augmentation_layer_in_a_map_needs_no_state(self, has_iterators):
        def data():
            flip = keras.layers.RandomFlip("horizontal", seed=3)
            rows = shuffled(self.dir).map(lambda x, y: (flip(x[:, None, :, None]), y))
            return rows.map(lambda x, y: (x[:, 0, :, 0], y)).prefetch(2)

        between = None if has_iterators else self.delete_the_iterators
        self.assert_resumes_exactly(data, [3, 13], epochs=2, between=between)

    @parameterized.parameters("own generator", "in place", "in a map")
    @helpers.one_case_if_quick
    def test_python_code_in_a_pipeline_keeps_its_state_from_one_epoch_to_the_next(self, how):
        def data():
            generator, order = np.random.default_rng(0), list(range(48))

            def numbers():
                if how == "in place":
                    np.random.shuffle(order)
                yield from generator.permutation(48) if how == "own generator" else order

            def add_noise(number):
                return tf.numpy_function(lambda one: one + generator.integers(9), [number], tf.int64)

            rows = tf.data.Dataset.from_generator(numbers, output_signature=tf.TensorSpec((), tf.int64))
            return (rows.map(add_noise) if how == "in a map" else rows).map(parts.example).batch(6)

        self.assert_resumes_exactly(data, [8, 19], epochs=3)

    def test_a_parallel_map_that_draws_is_named_once(self):
        def data():
            noise = keras.layers.GaussianNoise(0.1, name="jitter")
            return shuffled(self.dir).map(lambda x, y: (noise(x, training=True), y), num_parallel_calls=2)

        with self.warnings_about("parallel map") as said:
            first = self.start(data, steps=5, saver={"save_steps": 1})
        self.assertRegex("".join(said), "^A parallel map draws for the layer jitter in any order[^A]*$")
        with self.warnings_about(""):
            self.assertCountEqual(first.rows + self.start(data).rows, range(48))


class RecordsTest(parts.TestCase):
    SECRET = b"1 Secret Lane"

    def data(self):
        lines = tf.data.Dataset.from_tensor_slices([b"%d,%s" % (number, self.SECRET) for number in range(48)])
        data = parts.parsed(lines.shuffle(40, seed=1).map(lambda line: tf.strings.split(line, ",")[0]))
        return helpers.on_demand(data)

    def files_with_records(self):
        return [path for path in self.folder.rglob("*") if path.is_file() and self.SECRET in path.read_bytes()]

    def test_they_lie_only_in_private_files_of_the_newest_checkpoints_until_the_job_has_finished(self):
        self.start(self.data, steps=6, saver={"save_steps": 1, "keep_max": None})
        found = self.files_with_records()
        self.assertBetween(len(found), 1, 2)
        for path in found:
            self.assertStartsWith(path.name, ".tf_hooks-iterator-")
            self.assertEqual(stat.S_IMODE(path.stat().st_mode), 0o600)
        self.start(self.data)
        self.assertEqual(self.files_with_records(), [])

    def test_data_position_iterator_keeps_the_last(self):
        self.start(self.data, last_step=3, saver={"data_position": "iterator"})
        self.assertLen(self.files_with_records(), 1)

    def test_a_damaged_iterator_is_replayed(self):
        def damage():
            (path,) = self.files_with_records()
            path.write_bytes(path.read_bytes().replace(b"1", b"2"))

        self.assert_resumes_exactly(self.data, [3], between=damage)


class Decay(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.steps, self.notes, self.mean, self.open_file = 0, {"losses": []}, np.zeros(2), contextlib.ExitStack()

    def on_train_batch_end(self, batch, logs=None):
        self.steps += 1
        self.notes["losses"].append(float(logs["loss"]))
        self.mean = 0.5 * self.mean + self.steps
        self.model.optimizer.learning_rate = 0.1 * 0.8**self.steps


class AttributesTest(parts.TestCase):
    @parameterized.parameters("fit", "tf_keras")
    def test_those_of_a_callback_carry_on_without_get_state(self, front):
        base = keras if front == "fit" else helpers.tf_keras()
        kind = type("Decay", (base.callbacks.Callback,), {})
        kind.on_train_batch_end = Decay.on_train_batch_end

        def callback():
            made = kind()
            vars(made).update({name: vars(Decay())[name] for name in ("steps", "notes", "mean", "open_file")})
            return made

        expected = parts.start(front, [whole := callback()], helpers.data)
        self.start(helpers.data, front=front, hooks=[callback()], steps=5)
        last = self.start(helpers.data, front=front, hooks=[resumed := callback()])
        self.assert_same_weights(last.weights, expected.weights)
        self.assertEqual((resumed.steps, resumed.notes, resumed.mean.tolist()), (8, whole.notes, whole.mean.tolist()))

    def test_one_that_the_script_starts_from_another_value_is_the_scripts(self):
        self.start(helpers.data, hooks=[Decay()], steps=5)
        callback = Decay()
        callback.steps = 100
        self.start(helpers.data, hooks=[callback])
        self.assertEqual((callback.steps, len(callback.notes["losses"])), (103, 8))

    def test_those_of_a_plain_object_in_a_callback_carry_on(self):
        class Schedule:
            def __init__(self):
                self.epochs = 0

            def __call__(self, epoch, rate):
                self.epochs += 1
                return 0.1 / self.epochs

        expected = parts.start("fit", [keras.callbacks.LearningRateScheduler(Schedule())], helpers.data, epochs=3)
        for steps in (11, None):
            hooks = [keras.callbacks.LearningRateScheduler(Schedule())]
            last = self.start(helpers.data, hooks=hooks, steps=steps, epochs=3)
        self.assert_same_weights(last.weights, expected.weights)

    def test_a_hook_keeps_its_numbers(self):
        class Count(tf_hooks.Hook):
            def begin(self):
                self.steps = 0

            def after_run(self, run_context, run_values):
                self.steps += 1

        self.start(helpers.data, hooks=[Count()], steps=5)
        self.start(helpers.data, hooks=[resumed := Count()])
        self.assertEqual(resumed.steps, 8)


if __name__ == "__main__":
    absltest.main()
