"""How long a resume takes, early and late in its data, and how long it takes to know that data."""

import os
import pathlib
import tempfile
import time

import keras
import numpy as np
import tensorflow as tf

import tf_hooks
from benchmarks import measure
from tf_hooks import testing
from tf_hooks.core.data.data_identity import identify

EARLY, LATE = 1_000, 100_000
SHARDS, RECORDS = 8, 200_000
_FILES, _FILE_BYTES, _BLOCK_BYTES = 10_000, 10**7, 8192


def _write_records(folder):
    random = np.random.default_rng(0)
    for shard in range(SHARDS):
        with tf.io.TFRecordWriter(f"{folder}/{shard}.tfrecord") as writer:
            for row in random.normal(size=(RECORDS // SHARDS, 9)):
                feature = {"row": tf.train.Feature(float_list=tf.train.FloatList(value=row))}
                writer.write(tf.train.Example(features=tf.train.Features(feature=feature)).SerializeToString())


def _dataset(folder):
    def parse(records):
        rows = tf.io.parse_example(records, {"row": tf.io.FixedLenFeature([9], tf.float32)})["row"]
        return rows[:, 1:], rows[:, :1]

    files = tf.data.Dataset.from_tensor_slices(sorted(map(str, pathlib.Path(folder).glob("*.tfrecord"))))
    records = files.shuffle(SHARDS, seed=1).repeat().interleave(tf.data.TFRecordDataset, 4)
    return records.shuffle(10_000, seed=2).batch(8, drop_remainder=True).map(parse).prefetch(2)


class _Indexed(keras.utils.PyDataset):
    def __len__(self):
        return 2 * LATE

    def __getitem__(self, index):
        return np.full((8, 8), index / LATE, "float32"), np.zeros((8, 1), "float32")


def _arrays(_):
    rows = np.random.default_rng(0).normal(size=(2 * LATE * 8, 9)).astype("float32")
    return {"x": rows[:, 1:], "y": rows[:, :1], "batch_size": 8}


DATA = {
    "TFRecords": lambda folder: {"x": _dataset(folder), "steps_per_epoch": 10**7},
    "arrays": _arrays,
    "PyDataset": lambda _: {"x": _Indexed()},
}


class _FirstStep(tf_hooks.Hook):
    """Notes when the first step has ended, and ends the run there."""

    def after_run(self, run_context, run_values):
        raise _TimedError(time.perf_counter())


class _TimedError(Exception):
    pass


def _time_resumes(folder, name, kind, rounds):
    """Returns the seconds from `fit` to the end of the first step, by round, of an early and a late resume."""
    strategy = tf_hooks.make_strategy() if name == "two workers" else testing.get_strategy(name)

    def start(step, hook):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
            model.compile("sgd", "mse", steps_per_execution=1000)
        hooks = [tf_hooks.CheckpointSaverHook(f"{folder}/{name}-{kind}-{step}", save_secs=3600), hook]
        data, started = DATA[kind](folder), time.perf_counter()
        try:
            tf_hooks.prepare_multi_worker(model).fit(**data, verbose=0, callbacks=hooks)
        except _TimedError as timed:
            return timed.args[0] - started
        return None

    for step in (EARLY, LATE):
        start(step, tf_hooks.StopAtStepHook(num_steps=step))
    return [[start(step, _FirstStep()) for step in (EARLY, LATE)] for _ in range(rounds)]


def at_any_length(rounds):
    print(f"\nA resume at batch {LATE:,} over one at {EARLY:,}, from the call of fit to the end of the first step")
    with tempfile.TemporaryDirectory() as folder:
        _write_records(folder)
        cases = [(name, "TFRecords") for name in ("default", "mirrored", "two workers")]
        for name, kind in [*cases, ("mirrored", "arrays"), ("mirrored", "PyDataset")]:
            arguments = [folder, name, kind, rounds]
            if name == "two workers":
                times = testing.run_cluster(_time_resumes, arguments, timeout_secs=3000)["chief-0"].value
            else:
                times = _time_resumes(*arguments)
            ratios, seconds = [late / early for early, late in times], [early for early, _ in times]
            print(f"  {kind:<11}{name:<14}{measure.spread(ratios, 'x')} of {measure.spread(seconds, ' s')}", flush=True)


def _write_large_file(path, random):
    """It is sparse but for the three blocks that are sampled, since the disk may be smaller than the data."""
    with open(path, "wb") as file:
        for offset in (0, (_FILE_BYTES - _BLOCK_BYTES) // 2, _FILE_BYTES - _BLOCK_BYTES):
            file.seek(offset)
            file.write(random.bytes(_BLOCK_BYTES))


def _forget(paths):
    """Drops the files from the page cache."""
    os.sync()
    for path in paths:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def identity(rounds):
    print(f"\nThe identity of {_FILES * _FILE_BYTES / 1e9:.0f} GB in {_FILES:,} files")
    with tempfile.TemporaryDirectory() as folder:
        paths, random = [f"{folder}/{index}.tfrecord" for index in range(_FILES)], np.random.default_rng(0)
        for path in paths:
            _write_large_file(path, random)
        for name, prepare in (("cached", list), ("from the disk", _forget)):
            seconds = []
            for _ in range(rounds):
                data = tf.data.Dataset.list_files(f"{folder}/*").interleave(tf.data.TFRecordDataset).batch(8)
                prepare(paths)
                started = time.perf_counter()
                identify(data)
                seconds.append(time.perf_counter() - started)
            print(f"  {name:<14}{measure.spread(seconds, ' s')}", flush=True)
