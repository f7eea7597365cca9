"""A job whose embedding counts how often each row has been trained on, for any number of workers."""

import collections
import warnings

import keras
import numpy as np
import tensorflow as tf

import tf_hooks
from tests.core.resume import parts

ROWS, BATCH, FILES = 288, 12, 6
Dataset = tf.data.Dataset


def pair(number):
    return tf.cast(number, tf.int64)[None], 0.0


def from_files(paths):
    return paths.interleave(tf.data.TFRecordDataset, 2).map(tf.strings.to_number)


def batched(numbers):
    return {"x": numbers.map(pair).batch(BATCH)}


def in_memory(numbers):
    return {"x": np.asarray(numbers)[:, None], "y": np.zeros(len(numbers)), "batch_size": BATCH}


def paths_in(folder):
    return [f"{folder}/{index}.tfrecord" for index in range(FILES)]


def by_function(numbers):
    def make(context):
        own = numbers.shard(context.num_input_pipelines, context.input_pipeline_id)
        return own.map(pair).batch(context.get_per_replica_batch_size(BATCH)).repeat()

    return {"x": tf.distribute.get_strategy().distribute_datasets_from_function(make), "steps_per_epoch": ROWS // BATCH}


class Indexed(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.order = np.random.permutation(ROWS)

    def __len__(self):
        return ROWS // BATCH

    def __getitem__(self, index):
        return self.order[BATCH * index : BATCH * (index + 1), None], np.zeros(BATCH)

    def on_epoch_end(self):
        np.random.shuffle(self.order)


#: Each takes the folder of the files and the worker's rank. No shuffle has a seed.
DATA = {
    "files": lambda folder, _: batched(from_files(Dataset.list_files(f"{folder}/*.tfrecord")).shuffle(20)),
    "arrays": lambda *_: in_memory(range(ROWS)),
    "in memory": lambda *_: batched(Dataset.range(ROWS).shuffle(ROWS)),
    "shuffled by numpy": lambda *_: in_memory(np.random.permutation(ROWS)),
    "py_dataset": lambda *_: {"x": Indexed()},
    "by function": lambda *_: by_function(Dataset.range(ROWS)),
    "shuffled and then sharded": lambda *_: by_function(Dataset.range(ROWS).shuffle(ROWS)),
    "x[rank::2]": lambda _, rank: in_memory(range(rank, ROWS, 2)),
    "files[rank::2]": lambda folder, rank: batched(from_files(Dataset.from_tensor_slices(paths_in(folder)[rank::2]))),
    "shard(2, rank)": lambda _, rank: batched(Dataset.range(ROWS).shard(2, rank)),
}
SHARED = ["files", "arrays", "in memory", "shuffled by numpy", "py_dataset"]


class Seen(keras.Layer):
    """Each worker notes its own rows in a table."""

    def __init__(self):
        super().__init__()
        self.table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)

    def compute_output_shape(self, shape):
        return shape

    def call(self, numbers):
        self.table.insert(numbers, tf.ones_like(numbers))
        return numbers


def count_rows(strategy, folder, kind, *hooks, epochs=1, **saver):
    """Returns how many rows have been trained on how often, and how many this worker's table has."""
    config = tf_hooks.RunConfig()
    with strategy.scope():
        table = keras.layers.Embedding(ROWS, 1, embeddings_initializer="zeros")
        model = keras.Sequential([keras.Input((1,), dtype="int64"), seen := Seen(), table, keras.layers.Flatten()])
        # The loss of each row is minus its weight.

        model.compile(keras.optimizers.SGD(float(BATCH)), lambda _, counts: -counts[:, 0], jit_compile=False)
        data = DATA[kind](folder, int(not config.is_chief))
    saver = parts.Saver(f"{folder}/{kind}", **{"save_steps": 1000, **saver})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tf_hooks.prepare_multi_worker(model).fit(**data, epochs=epochs, callbacks=[*hooks, saver], verbose=0)
    counts = collections.Counter(np.round(table.get_weights()[0], 3).ravel().tolist())
    return sorted(counts.items()), int(seen.table.size())
