"""How long a resume takes, early and late in sharded, shuffled TFRecords."""

import pathlib
import tempfile
import time

import keras
import numpy as np
import tensorflow as tf

import tf_hooks
from benchmarks import measure
from tf_hooks import testing

EARLY, LATE = 1_000, 100_000
SHARDS, RECORDS = 8, 200_000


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


class _FirstStep(tf_hooks.Hook):
    """Notes when the first step has ended, and ends the run there."""

    def after_run(self, run_context, run_values):
        raise _TimedError(time.perf_counter())


class _TimedError(Exception):
    pass


def _time_resumes(folder, name, rounds):
    """Returns the seconds from `fit` to the end of the first step, by round, of an early and a late resume."""
    strategy = tf_hooks.make_strategy() if name == "two workers" else testing.get_strategy(name)

    def start(step, hook):
        with strategy.scope():
            model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
            model.compile("sgd", "mse", steps_per_execution=1000)
        hooks = [tf_hooks.CheckpointSaverHook(f"{folder}/{name}-{step}", save_secs=3600), hook]
        data, started = _dataset(folder), time.perf_counter()
        try:
            tf_hooks.prepare_multi_worker(model).fit(data, steps_per_epoch=10**7, verbose=0, callbacks=hooks)
        except _TimedError as timed:
            return timed.args[0] - started
        return None

    for step in (EARLY, LATE):
        start(step, tf_hooks.StopAtStepHook(last_step=step))
    return [[start(step, _FirstStep()) for step in (EARLY, LATE)] for _ in range(rounds)]


def at_any_length(rounds):
    print(f"\nA resume at batch {LATE:,} over one at {EARLY:,}, from the call of fit to the end of the first step")
    with tempfile.TemporaryDirectory() as folder:
        _write_records(folder)
        for name in ("default", "mirrored", "two workers"):
            if name == "two workers":
                times = testing.run_cluster(_time_resumes, [folder, name, rounds], timeout_secs=3000)["chief-0"].value
            else:
                times = _time_resumes(folder, name, rounds)
            ratios, seconds = [late / early for early, late in times], [early for early, _ in times]
            print(f"  {name:<14}{measure.spread(ratios, 'x')} of {measure.spread(seconds, ' s')}", flush=True)
