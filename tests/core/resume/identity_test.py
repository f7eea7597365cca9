"""What a restart gets, by what the folder holds and what the script brings."""

import os
import shutil

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.core.resume import parts
from tests.core.resume.parts import FRONT_ENDS, Saver, arrays, in_order, shuffled, write_records, write_shards
from tf_hooks.core.data.data_identity import identify

ANOTHER_RUN = r'holds a finished run, and this is another: .*{}.*new folder.*on_new_data="continue"'
SOME_FRONT_ENDS = helpers.sample(FRONT_ENDS, "fit")


class Batches(keras.utils.PyDataset):
    def __init__(self, numbers):
        super().__init__()
        self.x, self.y = arrays(numbers)

    def __len__(self):
        return len(self.x) // 6

    def __getitem__(self, index):
        return self.x[6 * index : 6 * index + 6], self.y[6 * index : 6 * index + 6]


def generated(numbers):
    def generate(x, y):
        for first in range(0, len(x), 6):
            yield x[first : first + 6], y[first : first + 6]

    return generate(*arrays(numbers))


class UnfinishedRunTest(parts.TestCase):
    @parameterized.parameters(FRONT_ENDS)
    @helpers.one_case_if_quick
    def test_data_that_has_moved_resumes_exactly(self, front):
        places = [self.dir / "here", self.dir / "there"]
        write_shards(places[0])

        def move():
            places[0].rename(places[1])
            places.reverse()

        self.assert_resumes_exactly(lambda: shuffled(places[0]), [3], front=front, between=move)

    @parameterized.parameters(FRONT_ENDS)
    @helpers.one_case_if_quick
    def test_it_goes_on_from_its_place_if_all_that_it_had_read_is_unchanged(self, front):
        paths = write_shards(self.dir)
        first = self.start(lambda: in_order(paths), front=front, steps=3)
        paths[2] = write_records(self.dir / "new.tfrecord", range(100, 112))
        with self.warnings_about("data has changed") as said:
            second = self.start(lambda: in_order(paths), front=front)
        self.assertEqual(first.rows + second.rows, [*range(24), *range(100, 112), *range(36, 48)])
        self.assertRegex("".join(said), "^The data has changed.*other content in its files.*goes on from its place.$")

    @parameterized.parameters(SOME_FRONT_ENDS)
    def test_it_begins_the_epoch_again_if_a_record_that_it_had_read_is_gone(self, front):
        paths = write_shards(self.dir)
        self.start(lambda: in_order(paths), front=front, steps=3)
        write_records(paths[0], range(6, 12))
        with self.warnings_about("data has changed") as said:
            second = self.start(lambda: in_order(paths), front=front)
        self.assertEqual((second.rows, second.step, len(said)), (list(range(6, 48)), 3 + 7, 1))

    def test_a_corrupt_file_that_the_script_no_longer_names_is_not_read(self):
        paths = write_shards(self.dir)
        with open(paths[2], "r+b") as file:
            file.seek(14)
            file.write(b"!")
        self.assertRaises(tf.errors.DataLossError, self.start, lambda: in_order(paths), saver={"save_steps": 1})
        with self.warnings_about(""):
            second = self.start(lambda: in_order([*paths[:2], paths[3]]))
        self.assertEqual((second.rows, second.step), (list(range(36, 48)), 6))

    def test_a_link_to_new_content_is_not_entered_in_its_middle(self):
        def lines():
            return parts.parsed(tf.data.TextLineDataset(str(self.dir / "latest.csv")))

        for day, numbers in enumerate((range(48), range(1000, 1048))):
            (self.dir / f"{day}.csv").write_text("".join(f"{number}\n" for number in numbers))
            (self.dir / "latest.csv").unlink(missing_ok=True)
            (self.dir / "latest.csv").symlink_to(self.dir / f"{day}.csv")
            with self.warnings_about("data has changed") as said:
                rows = self.start(lines, steps=None if day else 3).rows
        self.assertEqual((rows, len(said)), (list(range(1000, 1048)), 1))

    @parameterized.named_parameters(("arrays", arrays), ("py_dataset", Batches))
    def test_other_rows_in_memory_are_all_trained_on(self, make):
        self.start(lambda: make(range(48)), steps=3)
        with self.warnings_about("data has changed") as said:
            second = self.start(lambda: make(range(100, 148)))
        self.assertEqual((sorted(second.rows), len(said)), (list(range(100, 148)), 1))

    def test_a_script_with_no_seed_resumes_and_uses_each_row_once(self):
        def unseeded(kind):
            tf.random.set_seed(None)
            order = np.random.default_rng().permutation(48)
            if kind == "listed":
                return in_order([paths[index] for index in order if index < 4])
            if kind == "files":
                return shuffled(self.dir, seed=None)
            rows = tf.data.Dataset.from_tensor_slices(arrays(order)).shuffle(20).batch(6)
            return rows.map(lambda x, y: (x + tf.random.normal(tf.shape(x)), y))

        paths = write_shards(self.dir)
        for kind in ("files", "listed", "rows"):
            self.folder, rows = self.dir / kind, []
            with self.subTest(kind), self.warnings_about("The data") as said:
                for steps in (3, 11, None):
                    rows += self.start(lambda kind=kind: unseeded(kind), steps=steps, epochs=2).rows
                    self.delete_the_iterators()
            self.assertEqual((sorted(rows[:48]), sorted(rows[48:]), said), (list(range(48)), list(range(48)), []))


class FinishedRunTest(parts.TestCase):
    def assert_refused(self, difference, make_data, **arguments):
        before = self.files_of_the_run()
        with self.assertRaisesRegex(ValueError, ANOTHER_RUN.format(difference)):
            self.start(make_data, **arguments)
        self.assertEqual(self.files_of_the_run(), before)

    @parameterized.parameters(FRONT_ENDS)
    def test_the_same_run_returns_its_result_and_another_is_refused(self, front):
        write_shards(self.dir / "monday")
        first = self.start(lambda: shuffled(self.dir / "monday"), front=front)
        shutil.copytree(self.dir / "monday", self.dir / "copy")
        with self.logs_about("Nothing was trained") as lines:
            again = self.start(lambda: shuffled(self.dir / "copy"), front=front)
        self.assertEqual((again.rows, again.step, again.history, len(lines)), ([], 8, first.history, 1))
        self.assert_same_weights(again.weights, first.weights)
        write_shards(self.dir / "tuesday", first=100)
        self.assert_refused("other content in its files", lambda: shuffled(self.dir / "tuesday"), front=front)

    @parameterized.parameters(SOME_FRONT_ENDS)
    def test_each_part_of_the_identity_counts(self, front):
        x, y = arrays(range(48))
        self.start(lambda: (x, y), front=front)
        self.assert_refused("data has other values", lambda: arrays(range(48, 96)), front=front)
        self.assert_refused("data has other values", lambda: (2 * x, y), front=front)
        self.assert_refused("has 49 rows, and had 48", lambda: arrays(range(49)), front=front)
        self.assert_refused("seed is 1, and was 0", lambda: (x, y), front=front, seed=1)
        if front != "loop":
            self.assert_refused("validation data is new", lambda: (x, y), front=front, validation_data=(x, y))

    @parameterized.named_parameters(("py_dataset", Batches), ("generator", generated))
    def test_python_code_is_known_by_what_it_holds(self, make):
        self.start(lambda: make(range(48)))
        self.assertEqual(self.start(lambda: make(range(48))).rows, [])
        self.assert_refused("data has other values", lambda: make([*range(47), 99]))

    def test_python_code_may_hold_a_models_variables_and_tensors(self):
        held = [[tf.Variable(0).handle] * 4, tf.function(lambda x: x).get_concrete_function(tf.TensorSpec([2])).inputs]

        held.append(helpers.make_model().weights)

        def data():
            def rows():
                yield from range(6 * len(held))

            numbers = tf.data.Dataset.from_generator(rows, output_signature=tf.TensorSpec((), tf.int64))
            return numbers.map(parts.example).batch(6)

        self.assertNotEmpty(self.start(data).rows)
        self.assertEqual(self.start(data).rows, [])

    def test_a_number_that_selects_the_data_of_python_code_counts(self):
        def data(day):
            def rows():
                yield from range(100 * day, 100 * day + 12)

            numbers = tf.data.Dataset.from_generator(rows, output_signature=tf.TensorSpec((), tf.int64))
            return numbers.map(parts.example).batch(6)

        self.start(lambda: data(0))
        self.assertEqual(self.start(lambda: data(0)).rows, [])
        self.assert_refused("is given other numbers or names", lambda: data(1))
        self.assertEqual(self.start(lambda: data(1), saver={"on_new_data": "continue"}).rows, list(range(100, 112)))

    def test_an_order_that_splits_the_data_counts(self):
        def fold(seed=1, shift=0):
            rows = tf.data.Dataset.from_tensor_slices(arrays(np.roll(range(48), shift)))
            return rows.shuffle(48, seed, reshuffle_each_iteration=False).skip(12).batch(6)

        self.start(fold)
        self.assertEqual(self.start(fold).rows, [])
        self.assert_refused("is split otherwise", lambda: fold(seed=2))
        self.assert_refused("is split otherwise", lambda: fold(shift=12))

    def test_a_split_with_no_seed_is_named_before_the_first_step_and_at_a_restart(self):
        def split():
            tf.random.set_seed(None)
            return helpers.dataset().shuffle(8, reshuffle_each_iteration=False).skip(2)

        with self.assertWarnsRegex(UserWarning, "after a shuffle with no seed"):
            self.start(split, steps=2)
        with self.assertWarnsRegex(UserWarning, "data has changed.*is split otherwise"):
            self.start(split)

    @parameterized.parameters(True, False)
    def test_another_warm_start_source_is_another_run(self, by_a_hook):
        def start(name):
            model, path = helpers.shared_model(), self.dir / name
            if not by_a_hook:
                tf_hooks.warm_start(model := parts.fresh_model(keras), path)
            return self.start(helpers.data, model=model, hooks=[tf_hooks.WarmStartHook(path)] * by_a_hook)

        first, second = (parts.fresh_model(keras, seed) for seed in (1, 2))
        for name, source in (("a.keras", first), ("again.keras", first), ("b.keras", second)):
            source.save(self.dir / name)
        self.assertEqual((start("a.keras").step, start("again.keras").rows), (8, []))
        self.assertRaisesRegex(ValueError, ANOTHER_RUN.format("warm-start source is another"), start, "b.keras")
        if by_a_hook:
            self.assertEqual(start("deleted.keras").step, 8)

    def test_the_remedy_after_an_early_stop_works(self):
        x, y = helpers.data()

        def start(shift, epochs, patience):
            early = keras.callbacks.EarlyStopping(patience=patience, min_delta=9)
            hooks = [early, tf_hooks.CheckpointSaverHook(self.dir, 600)]
            helpers.fit(model := helpers.shared_model(), hooks, (x + shift, y), epochs=epochs, validation_data=(x, y))
            return tf_hooks.global_step(model)

        stopped_at = start(0, 5, 1)
        self.assertRaisesRegex(ValueError, "raise both epochs and the patience", start, 1, 6, 1)
        self.assertGreater(start(1, 6, 2), stopped_at)

    def test_an_ensemble_with_no_seed_is_refused(self):
        first, second = (parts.fresh_model(keras, seed) for seed in (1, 2))
        self.start(helpers.data, model=first)
        before = second.get_weights()
        self.assert_refused("starts from other weights", helpers.data, model=second)
        self.assert_same_weights(second, before)

    @parameterized.parameters(FRONT_ENDS)
    @helpers.one_case_if_quick
    def test_with_more_steps_it_trains_on_the_new_files_from_their_start(self, front):
        monday = write_shards(self.dir / "monday")
        self.start(lambda: in_order(monday), front=front, last_step=3)
        shutil.rmtree(self.dir / "monday")
        tuesday = write_shards(self.dir / "tuesday", first=100)
        second = self.start(lambda: in_order(tuesday), front=front, last_step=6)
        self.assertEqual((second.rows, second.step), (list(range(100, 118)), 6))

    def test_with_more_epochs_it_trains_on(self):
        expected = parts.start("fit", [], lambda: arrays(range(48)), epochs=2)
        self.start(lambda: arrays(range(48)))
        self.assert_same_weights(self.start(lambda: arrays(range(48)), epochs=2).weights, expected.weights)
        third = self.start(lambda: arrays(range(100, 112)), epochs=3)
        self.assertEqual((third.rows, third.step), (list(range(100, 112)), 18))

    @parameterized.parameters(FRONT_ENDS)
    @helpers.one_case_if_quick
    def test_continue_trains_on_each_new_day_once(self, front):
        def day(number, **arguments):
            write_shards(self.dir / str(number), first=100 * number)
            saver = {"on_new_data": "continue"}
            return self.start(lambda: shuffled(self.dir / str(number)), front=front, saver=saver, **arguments)

        day(0)
        interrupted, rest = day(1, steps=11), day(1)
        self.assertEqual((sorted(interrupted.rows + rest.rows), rest.step), (list(range(100, 148)), 16))
        self.assertEqual(day(1).rows, [])

    def test_continue_gives_a_new_day_all_its_epochs_though_the_last_was_cut_short(self):
        self.start(lambda: arrays(range(12)), steps=3, epochs=2)
        second = self.start(lambda: arrays(range(100, 112)), epochs=2, saver={"on_new_data": "continue"})
        self.assertEqual((second.rows, second.step), (2 * list(range(100, 112)), 7))

    def test_train_and_evaluate_reads_the_files_of_the_day(self):
        for day in range(2):
            paths, rows = write_shards(self.dir / str(day), first=100 * day), parts.Rows()
            train = tf_hooks.TrainSpec(in_order(paths), 3 * (day + 1), hooks=[rows])
            config = tf_hooks.RunConfig(self.folder)
            tf_hooks.train_and_evaluate(helpers.shared_model(), config, train, tf_hooks.EvalSpec(helpers.data(1)))
        self.assertEqual(rows.rows, list(range(100, 118)))


class OwnSaverTest(parts.TestCase):
    @parameterized.parameters(FRONT_ENDS)
    def test_it_takes_the_place_of_the_standard_one(self, front):
        standard = tf_hooks.standard_hooks(tf_hooks.RunConfig(self.folder, save_checkpoints_steps=1))
        self.start(helpers.data, front=front, hooks=standard, saver={"save_steps": 3, "keep_max": 9})
        self.assertEqual(helpers.kept(self.folder), [0, 3, 6, 8])

    def test_two_of_ones_own_are_refused(self):
        with self.assertRaisesRegex(ValueError, "2 CheckpointSaverHooks"):
            self.start(helpers.data, hooks=[Saver(self.folder, 600)])


class OlderFormatTest(parts.TestCase):
    """The sample was stopped at step 3 of `in_order`, on the four files that `write_shards("days")` makes."""

    def setUp(self):
        super().setUp()
        shutil.copytree(helpers.DATA / "formats/files_v2", self.folder)
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(self.dir)

    def test_it_resumes_in_the_same_files(self):
        paths = write_shards("days")
        self.assertEqual(self.start(lambda: in_order(paths)).rows, list(range(18, 48)))

    def test_it_reads_no_file_that_the_script_does_not_name(self):
        write_shards("days")
        paths = write_shards("other_days", first=100)
        with self.warnings_about(""):
            self.assertEqual(self.start(lambda: in_order(paths)).rows, list(range(100, 148)))


class DigestTest(helpers.TestCase):
    def test_files_are_known_by_their_length_and_a_sample_that_has_both_ends(self):
        def digest(*changes, length=2**28):
            with open(self.dir / "large", "wb") as file:
                file.truncate(length)
                for offset in changes:
                    file.seek(offset)
                    file.write(b"!")
            return identify(tf.data.FixedLengthRecordDataset(str(self.dir / "large"), 8)).digest

        self.assertLen({digest(), digest(0), digest(2**28 - 1), digest(length=2**28 + 1)}, 4)

    def test_seeds_buffers_and_parallelism_are_no_part_of_the_data(self):
        def digest(seed=None, buffer=9, calls=None, scale=2, take=5):
            rows = tf.data.Dataset.from_tensor_slices(np.arange(9)).take(take).shuffle(buffer, seed)
            return identify(rows.map(lambda row: scale * row, calls).batch(2).prefetch(buffer)).digest

        self.assertLen({digest(), digest(seed=3), digest(buffer=4), digest(calls=2)}, 1)
        self.assertLen({digest(), digest(scale=3), digest(take=6)}, 3)

    def test_images_are_known_by_their_files(self):
        def digest(folder, shade):
            for label in "ab":
                (self.dir / folder / label).mkdir(parents=True)
                pixels = tf.fill((2, 2, 3), tf.constant(shade * (label == "b"), tf.uint8))
                tf.io.write_file(str(self.dir / folder / label / "0.png"), tf.io.encode_png(pixels))
            return identify(keras.utils.image_dataset_from_directory(self.dir / folder, verbose=False)).digest

        self.assertEqual(digest("here", 1), moved := digest("there", 1))
        self.assertNotEqual(digest("other", 2), moved)


if __name__ == "__main__":
    absltest.main()
