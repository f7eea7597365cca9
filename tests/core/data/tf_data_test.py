"""Every source and transformation of `tf.data`, alone and composed, resumes with the rows of an undisturbed run."""

import contextlib
import inspect
import sqlite3
import tempfile
import warnings

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from hypothesis import Phase, given, settings, strategies as st

from tests import helpers
from tests.core.resume import parts

Dataset, experimental = tf.data.Dataset, tf.data.experimental
ROWS = 30
NUMBER = tf.TensorSpec((), tf.int64)


def number_in(text):
    return tf.strings.to_number(text, tf.int64)


def rows(first=0, seed=1):
    return Dataset.range(first, first + ROWS).shuffle(ROWS, seed=seed)


def write_files(folder):
    parts.write_shards(folder, shards=3, rows=10)
    (folder / "lines.csv").write_text("".join(f"{number:03d}\n" for number in range(ROWS)))
    with tf.io.TFRecordWriter(str(folder / "examples")) as writer:
        for number in range(ROWS):
            writer.write(as_example(number))
    with contextlib.closing(sqlite3.connect(folder / "rows.db")) as database, database:
        database.execute("CREATE TABLE rows (number INTEGER)")
        database.executemany("INSERT INTO rows VALUES (?)", [(number,) for number in range(ROWS)])
    Dataset.range(ROWS).save(str(folder / "saved"))


def as_example(number):
    feature = {"number": tf.train.Feature(int64_list=tf.train.Int64List(value=[number]))}
    return tf.train.Example(features=tf.train.Features(feature=feature)).SerializeToString()


def first_of(batches):
    return batches.map(lambda row: tf.nest.flatten(row)[0]).unbatch()


FEATURES = {"number": tf.io.FixedLenFeature((), tf.int64)}
#: Each takes the folder of `write_files`, and gives numbers.
SOURCES = {
    "range": lambda _: Dataset.range(ROWS),
    "counter": lambda _: Dataset.counter().take(ROWS),
    "Counter": lambda _: experimental.Counter().take(ROWS),
    "random": lambda _: Dataset.random(3, rerandomize_each_iteration=True).take(ROWS).map(lambda n: n % 99),
    "RandomDataset": lambda _: experimental.RandomDataset(3).take(ROWS).map(lambda n: n % 99),
    "from_tensor_slices": lambda _: Dataset.from_tensor_slices(np.arange(ROWS)),
    "from_tensors": lambda _: Dataset.from_tensors(np.arange(ROWS)).unbatch(),
    "from_list": lambda _: experimental.from_list(list(np.arange(ROWS))),
    "from_generator": lambda _: Dataset.from_generator(lambda: np.random.permutation(ROWS), output_signature=NUMBER),
    "from_variant": lambda _: experimental.from_variant(experimental.to_variant(rows()), NUMBER),
    "list_files": lambda folder: (
        Dataset.list_files(f"{folder}/*.tfrecord", seed=2).flat_map(tf.data.TFRecordDataset).map(number_in)
    ),
    "TFRecordDataset": lambda folder: tf.data.TFRecordDataset(
        sorted(map(str, folder.glob("*.tfrecord"))), num_parallel_reads=2
    ).map(number_in),
    "TextLineDataset": lambda folder: tf.data.TextLineDataset(f"{folder}/lines.csv").map(number_in),
    "FixedLengthRecordDataset": lambda folder: tf.data.FixedLengthRecordDataset(f"{folder}/lines.csv", 4).map(
        lambda line: number_in(tf.strings.strip(line))
    ),
    "CsvDataset": lambda folder: experimental.CsvDataset(f"{folder}/lines.csv", [tf.int64]).map(lambda n: n),
    "SqlDataset": lambda folder: experimental.SqlDataset(
        "sqlite", f"{folder}/rows.db", "SELECT number FROM rows", (tf.int64,)
    ).map(lambda n: n),
    "load": lambda folder: Dataset.load(f"{folder}/saved"),
    "make_csv_dataset": lambda folder: first_of(
        experimental.make_csv_dataset(
            f"{folder}/lines.csv", 4, ["n"], [tf.int64], header=False, num_epochs=1, shuffle_seed=2
        )
    ),
    "make_batched_features_dataset": lambda folder: first_of(
        experimental.make_batched_features_dataset(f"{folder}/examples", 4, FEATURES, num_epochs=1, shuffle_seed=2)
    ),
    "parse_example_dataset": lambda folder: first_of(
        tf.data.TFRecordDataset(f"{folder}/examples").batch(4).apply(experimental.parse_example_dataset(FEATURES))
    ),
}


def tuned():
    options = tf.data.Options()
    options.experimental_optimization.map_parallelization = True
    options.experimental_symbolic_checkpoint = True
    return options


def halves(n):
    return n % 2


def padded(data, batch):
    return batch(data.map(lambda n: tf.fill([1 + n % 3], n))).map(lambda lists: lists[:, 0]).unbatch()


def sums():
    return experimental.Reducer(
        lambda _: tf.constant(0, tf.int64), lambda total, n: total + n, lambda total: total % 99
    )


def failing(n):
    with tf.control_dependencies([tf.debugging.Assert(n % 7 != 3, [n])]):
        return tf.identity(n)


def classes(data):
    return data.map(lambda _, n: n)


#: Each takes numbers and gives numbers.
TRANSFORMATIONS = {
    "apply": lambda data: data.apply(lambda inner: inner.shuffle(5, seed=4)),
    "assert_cardinality": lambda data: data.repeat().take(ROWS).apply(experimental.assert_cardinality(ROWS)),
    "batch": lambda data: data.batch(4, num_parallel_calls=2).unbatch(),
    "bucket_by_sequence_length": lambda data: padded(
        data, lambda lists: lists.bucket_by_sequence_length(lambda one: tf.shape(one)[0], [2], [3, 4])
    ),
    "cache": lambda data: data.cache(),
    "choose_from_datasets": lambda data: Dataset.choose_from_datasets([data, rows(100)], Dataset.range(2).repeat(12)),
    "concatenate": lambda data: data.concatenate(rows(100).take(7)),
    "copy_to_device": lambda data: data.apply(experimental.copy_to_device("/cpu:0")),
    "enumerate": lambda data: data.enumerate().map(lambda index, n: (index + n) % 99),
    "filter": lambda data: data.filter(lambda n: n % 5 != 0),
    "flat_map": lambda data: data.batch(5).flat_map(lambda some: Dataset.from_tensor_slices(some).shuffle(5, seed=3)),
    "group_by_reducer": lambda data: data.apply(experimental.group_by_reducer(lambda n: n % 20, sums())),
    "group_by_window": lambda data: data.group_by_window(halves, lambda _, window: window, 3),
    "ignore_errors": lambda data: data.map(failing).ignore_errors(),
    "interleave": lambda data: data.batch(4).interleave(Dataset.from_tensor_slices, 3, num_parallel_calls=2),
    "map": lambda data: data.map(lambda n: n + 1, num_parallel_calls=tf.data.AUTOTUNE),
    "map that draws": lambda data: data.map(lambda n: n + tf.random.uniform((), 0, 9, tf.int64), synchronous=True),
    "map_and_batch": lambda data: data.apply(experimental.map_and_batch(lambda n: n + 1, 4)).unbatch(),
    "pad_to_cardinality": lambda data: first_of(
        data.take(20).map(lambda n: {"n": n}).apply(experimental.pad_to_cardinality(24, "valid")).batch(2)
    ),
    "padded_batch": lambda data: padded(data, lambda lists: lists.padded_batch(4)),
    "parallel_interleave": lambda data: data.batch(4).apply(
        experimental.parallel_interleave(Dataset.from_tensor_slices, 2)
    ),
    "prefetch": lambda data: data.prefetch(9),
    "prefetch_to_device": lambda data: data.apply(experimental.prefetch_to_device("/cpu:0")),
    "ragged_batch": lambda data: padded(data, lambda lists: lists.ragged_batch(4).map(lambda one: one.to_tensor())),
    "rebatch": lambda data: data.batch(4).rebatch(3).unbatch(),
    "rejection_resample": lambda data: classes(
        data.rejection_resample(lambda n: tf.cast(n % 2, tf.int32), [0.4, 0.6], [0.5, 0.5], seed=5)
    ),
    "repeat": lambda data: data.take(16).repeat(2),
    "sample_from_datasets": lambda data: Dataset.sample_from_datasets([data, rows(100).take(9)], seed=5),
    "scan": lambda data: data.scan(tf.constant(0, tf.int64), lambda total, n: (total + n, total % 99)),
    "shard": lambda data: data.repeat(2).shard(2, 1),
    "shuffle": lambda data: data.shuffle(9, seed=6),
    "shuffle once": lambda data: data.shuffle(9, seed=6, reshuffle_each_iteration=False),
    "shuffle_and_repeat": lambda data: data.take(16).apply(experimental.shuffle_and_repeat(9, 2, seed=6)),
    "skip": lambda data: data.skip(2),
    "sparse_batch": lambda data: padded(data, lambda lists: lists.sparse_batch(4, [3]).map(tf.sparse.to_dense)),
    "take": lambda data: data.take(ROWS - 3),
    "take_while": lambda data: data.enumerate().take_while(lambda index, _: index < 25).map(lambda _, n: n),
    "unbatch": lambda data: data.batch(7).unbatch(),
    "unique": lambda data: data.map(lambda n: n % 23).unique(),
    "window": lambda data: data.window(3, 2).flat_map(lambda window: window.take(2)),
    "with_options": lambda data: data.with_options(tuned()),
    "zip": lambda data: Dataset.zip(data, rows(100)).map(lambda first, second: first + second),
}
#: These write what they are given to a folder, and have a test of their own.
ON_DISK = {"snapshot": lambda data, path: data.snapshot(path), "cache": lambda data, path: data.cache(path)}
OLDER_NAMES = {"dense_to_ragged_batch", "dense_to_sparse_batch", "enumerate_dataset"}
#: These make no dataset.
OTHERS = {
    *("as_numpy_iterator", "cardinality", "element_spec", "fingerprint", "get_single_element", "options", "reduce"),
    *("save", "distributed_save", "TFRecordWriter", "to_variant", "at", "get_structure", "get_next_as_optional"),
    *("Dataset", "DatasetSpec", "Iterator", "IteratorSpec", "NumpyIterator", "Optional", "Reducer"),
    *("DatasetInitializer", "index_table_from_dataset", "table_from_dataset", "make_saveable_from_iterator"),
    *("enable_debug_mode", "get_model_proto", "AutoShardPolicy", "AutotuneAlgorithm", "ExternalStatePolicy"),
}


def public_names():
    things = [(name, getattr(owner, name)) for owner in (Dataset, tf.data, experimental) for name in dir(owner)]
    usable = [name for name, thing in things if callable(thing) and not inspect.ismodule(thing)]
    return {name for name in usable if not name.startswith("_") and not name.endswith("Options")}


class TfDataTest(parts.TestCase):
    def setUp(self):
        super().setUp()
        write_files(self.dir)
        self.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")

    def check(self, numbers, stops, *, has_iterators, steps_per_epoch=None):
        def data():
            batches = numbers().map(parts.example).batch(6)
            return batches if steps_per_epoch is None else batches.repeat()

        self.folder = self.dir / tempfile.mkdtemp(dir=self.dir)
        between = None if has_iterators else self.delete_the_iterators
        expected = self.assert_resumes_exactly(data, stops, between=between, epochs=3, steps_per_epoch=steps_per_epoch)
        self.assertNotEmpty(expected.rows)

    def test_each_public_name_has_a_case(self):
        self.assertEqual(public_names() - {*SOURCES, *TRANSFORMATIONS, *ON_DISK, *OLDER_NAMES, *OTHERS}, set())

    @parameterized.parameters(helpers.sample(SOURCES, "from_generator", "make_csv_dataset"))
    def test_source(self, name):
        for has_iterators in helpers.sample([True, False], True):
            self.check(lambda: SOURCES[name](self.dir).shuffle(4, seed=1), [2, 7], has_iterators=has_iterators)

    @parameterized.parameters(helpers.sample(TRANSFORMATIONS, "cache", "map that draws", "shuffle_and_repeat"))
    def test_transformation(self, name):
        for has_iterators in helpers.sample([True, False], True):
            self.check(lambda: TRANSFORMATIONS[name](rows()), [2, 7], has_iterators=has_iterators)

    def test_a_mix_of_datasets_of_which_one_has_ended(self):
        self.check(lambda: Dataset.sample_from_datasets([rows(), Dataset.range(2)], seed=5), [4], has_iterators=True)

    @parameterized.parameters(helpers.sample(ON_DISK, "cache"))
    def test_a_copy_on_disk(self, name):
        def numbers():
            return ON_DISK[name](Dataset.range(ROWS), str(self.dir / "copy")).shuffle(9, seed=1)

        self.check(numbers, [2, 7], has_iterators=True)

    @helpers.long
    @settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=60 if helpers.EVERYTHING else 3,
        phases=[Phase.generate],
    )
    @given(
        st.sampled_from(list(SOURCES)),
        st.lists(st.sampled_from(list(TRANSFORMATIONS)), min_size=2, max_size=4),
        st.lists(st.integers(1, 14), min_size=1, max_size=2),
        st.booleans(),
        st.sampled_from([None, 4]),
    )
    def test_compositions(self, source, names, stops, has_iterators, steps_per_epoch):
        def numbers():
            data = SOURCES[source](self.dir)
            for name in names:
                data = TRANSFORMATIONS[name](data)
            return data

        self.check(numbers, stops, has_iterators=has_iterators, steps_per_epoch=steps_per_epoch)


if __name__ == "__main__":
    absltest.main()
