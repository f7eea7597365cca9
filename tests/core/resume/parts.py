"""Data whose labels are the numbers of its rows, and one start of a job under each front end."""

import collections
import pathlib
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

import tf_hooks
from tests import helpers

FRONT_ENDS = ["fit", "tf_keras", "loop"]
BATCH = helpers.BATCH
Saver, Stop, Pause = tf_hooks.CheckpointSaverHook, tf_hooks.StopAtStepHook, helpers.Pause


def example(number):
    number = tf.cast(tf.reshape(number, [1]), tf.float32)
    return tf.sin(number * [1.0, 2.0, 3.0, 4.0]), number


def arrays(numbers):
    labels = np.float32(list(numbers))[:, None]
    return np.sin(labels * np.float32([1, 2, 3, 4])), labels


def write_records(path, numbers):
    pathlib.Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path)) as writer:
        for number in numbers:
            writer.write(f"{number:06d}")
    return str(path)


def write_shards(folder, first=0, shards=4, rows=12):
    starts = range(first, first + shards * rows, rows)
    return [write_records(f"{folder}/{index}.tfrecord", range(at, at + rows)) for index, at in enumerate(starts)]


def parsed(records, batch=BATCH):
    return records.map(lambda text: example(tf.strings.to_number(text))).batch(batch)


def in_order(paths):
    return parsed(tf.data.TFRecordDataset(paths))


def shuffled(folder, seed=1, batch=BATCH):
    """The usual pipeline: shuffle the files, interleave them, and shuffle the records."""
    files = tf.data.Dataset.list_files(f"{folder}/*.tfrecord", seed=seed)
    return parsed(files.interleave(tf.data.TFRecordDataset, 2).shuffle(10, seed=seed), batch).prefetch(2)


def counts(rows):
    """Returns how many rows have come once, twice and so on."""
    return dict(collections.Counter(collections.Counter(rows).values()))


class Start(NamedTuple):
    rows: list
    step: int
    weights: list
    history: dict


class Rows(tf_hooks.Hook):
    def __init__(self):
        super().__init__()
        self.rows = []

    def before_run(self, run_context):
        return tf_hooks.SessionRunArgs("labels")

    def after_run(self, run_context, run_values):
        self.rows += np.ravel(run_values.results).astype(int).tolist()

    def end(self, session):
        self.step = session.global_step

    def get_state(self):
        return {}


def fresh_model(package, seed=0, rate=0.01):
    if seed is not None:
        package.utils.set_random_seed(seed)
    layers = package.layers
    model = package.Sequential(
        [package.Input((4,)), layers.Dense(5, "tanh", name="hidden"), layers.Dense(1, name="out")]
    )
    model.compile(package.optimizers.Adam(rate), "mse")
    return model


def start(front, hooks, make_data, *, seed=0, model=None, strategy="default", **arguments):
    """Runs a script from its top, with a model at step 0."""
    if model is None and front == "fit":
        model = helpers.shared_model(strategy)
    elif model is None:
        model = fresh_model(helpers.tf_keras() if front == "tf_keras" else keras)
    keras.utils.set_random_seed(seed)
    data, rows, history = make_data(), Rows(), {}
    if front == "loop":
        _loop(model, [rows, *hooks], data)
    else:
        history = helpers.fit(model, [rows, *hooks], data, **arguments).history
    return Start(rows.rows, rows.step, model.get_weights(), history)


def _loop(model, hooks, data):
    def step(batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(batch[0]) - batch[1]) ** 2)
        model.optimizer.apply(tape.gradient(loss, model.weights), model.weights)
        return loss

    if isinstance(data, tuple):
        data = tf.data.Dataset.from_tensor_slices(data).batch(BATCH)
    with tf_hooks.MonitoredSession(
        step, data, state={"model": model, "optimizer": model.optimizer}, hooks=hooks
    ) as loop:
        while not loop.should_stop():
            loop.run()


class TestCase(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = self.dir / "run"

    def start(self, make_data, *, front="fit", steps=None, last_step=None, hooks=(), saver=None, **arguments):
        """`steps` interrupts the job, and `last_step` finishes it."""
        hooks = [*hooks, Saver(self.folder, **{"save_steps": 1000, **(saver or {})})]
        if steps is not None:
            hooks.append(Pause(steps))
        if last_step is not None:
            hooks.append(Stop(last_step=last_step))
        return start(front, hooks, make_data, **arguments)

    def files_of_the_run(self):
        return {path.name: path.read_bytes() for path in self.folder.glob("model*")}

    def assert_resumes_exactly(self, make_data, stops, *, front="fit", saver=None, between=None, **arguments):
        """`stops` are global steps, and `between` is called after each."""
        expected, rows = start(front, [], make_data, **arguments), []
        with self.warnings_about("") as said:
            for stop in sorted({stop for stop in stops if stop < expected.step}):
                rows += self.start(make_data, front=front, steps=stop, saver=saver, **arguments).rows
                if between is not None:
                    between()
            last = self.start(make_data, front=front, saver=saver, **arguments)
        self.assertEqual(rows + last.rows, expected.rows)
        self.assert_same_weights(last.weights, expected.weights)
        self.assertEqual(last.history, expected.history)
        self.assertEqual([text for text in said if "resume" in text or "The data" in text], [])
        return expected

    def delete_the_iterators(self):
        for path in self.folder.glob(".tf_hooks-iterator-*"):
            path.unlink()
