"""Tiny real models, and the base of every test case."""

import contextlib
import importlib
import json
import logging.handlers
import os
import pathlib
import re
import subprocess
import sys
import tempfile
import time
import unittest
import warnings
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import tf_hooks
from tf_hooks import testing
from tf_hooks.core.data import saved_iterators
from tf_hooks.core.execution.step_executor import StepExecutor
from tf_hooks.core.run import stretch_length
from tf_hooks.core.state.training_state import TrainingState
from tf_hooks.frontends.keras.model_subject import ModelSubject

testing.set_up_devices()

ROOT = pathlib.Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
BATCH = 6
# `make test-all` sets this, and the long matrices then run whole.
EVERYTHING = bool(os.environ.get("TF_HOOKS_TEST_ALL"))
# In this version a bare fit is no measure in some cases.
OLD_KERAS = tuple(map(int, keras.__version__.split(".")[:2])) < (3, 11)


LONG = EVERYTHING or bool(os.environ.get("TF_HOOKS_TEST_LONG"))
#: Marks a slow test, such as one that kills a cluster.
long = unittest.skipUnless(LONG, "make test-long runs it")


def one_case_if_quick(test):
    """Marks a parameterized test with slow cases. `make test` runs only the first."""
    test.family = object()
    return test


def tf_keras():
    """Returns Keras 2, and skips the test, or the whole file, where it is not installed."""
    try:
        return importlib.import_module("tf_keras")
    except ModuleNotFoundError:
        raise unittest.SkipTest("tf_keras is not installed") from None


def sample(cases, *chosen):
    """Returns all cases under `make test-all`, the chosen ones under `make test-long`, and else the first of those."""
    return list(cases if EVERYTHING else chosen if LONG else chosen[:1])


def blocks(page):
    """Returns the language and the text of each block of code."""
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page)


def reference(name):
    return json.loads((DATA / name).read_text(encoding="utf-8"))


def data(batches=8, batch=BATCH, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(batches * batch, 4)).astype("float32")
    return x, (x[:, :1] + x[:, 1:2] ** 2).astype("float32")


def overflowing(source, *rows):
    """Returns the same data with labels whose square overflows. That is a fault, and none of the input."""
    x, y = map(np.copy, source)
    y[list(rows)] = 1e30
    return x, y


def dataset(batches=8):
    return tf.data.Dataset.from_tensor_slices(data(batches)).batch(BATCH)


def calling_at(batch, action, source):
    """Calls `action()` while `source` makes one batch; with None, `action(index)` for each."""

    def act(index):
        if batch is None:
            action(index)
        elif index == batch:
            action()
        return index

    def through(index, value):
        with tf.control_dependencies([tf.numpy_function(act, [index], tf.int64)]):
            return tf.nest.map_structure(tf.identity, value)

    return on_demand(source.enumerate().map(through))


def on_demand(source):
    """Left to itself, tf.data would make batches ahead and side by side."""
    options = tf.data.Options()
    options.autotune.enabled = options.experimental_optimization.apply_default_optimizations = False
    return source.with_options(options)


def make_model(strategy="default", optimizer=None, *, rich=False, built=True, layers=None, seed=0, **compile_arguments):
    """Returns hidden -> out; `rich` puts batch norm and dropout in between."""
    keras.utils.set_random_seed(seed)
    with (testing.get_strategy(strategy) if isinstance(strategy, str) else strategy).scope():
        middle = [keras.layers.BatchNormalization(name="norm"), keras.layers.Dropout(0.2)] if rich else []
        stack = (
            layers()
            if layers
            else [keras.layers.Dense(5, "tanh", name="hidden"), *middle, keras.layers.Dense(1, name="out")]
        )
        model = keras.Sequential([keras.Input((4,))] * built + stack)
        compile_arguments.setdefault("loss", "mse")
        compile_arguments.setdefault("metrics", ["mae"])
        model.compile(optimizer() if optimizer else keras.optimizers.Adam(0.01), **compile_arguments)
    return model


class Gan(keras.Model):
    """Drives two optimizers of its own, one of them twice a step."""

    def __init__(self):
        super().__init__()
        self.forger = keras.Sequential([keras.Input((1,)), keras.layers.Dense(4)], name="forger")
        self.critic = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)], name="critic")
        self.forger_optimizer, self.critic_optimizer = keras.optimizers.Adam(0.01), keras.optimizers.Adam(0.01)
        self.built = True

    def call(self, inputs):
        return self.critic(inputs)

    def train_step(self, data):
        x, y = data
        for _ in range(2):
            with tf.GradientTape() as tape:
                critic_loss = tf.reduce_mean((self.critic(x) - 1) ** 2)
            self.critic_optimizer.apply(tape.gradient(critic_loss, self.critic.weights), self.critic.weights)
        with tf.GradientTape() as tape:
            forger_loss = tf_hooks.tap("loss", tf.reduce_mean((self.critic(self.forger(y)) - 1) ** 2))
        self.forger_optimizer.apply(tape.gradient(forger_loss, self.forger.weights), self.forger.weights)
        return {"forger_loss": forger_loss}


def gan(**compile_arguments):
    keras.utils.set_random_seed(0)
    model = Gan()
    model.compile(**compile_arguments)
    return model


_shared = {}


def shared_model(strategy="default", steps_per_execution=1):
    """Returns a model at step 0 that keeps its traces from earlier tests."""
    key = strategy, steps_per_execution
    if key not in _shared:
        model = make_model(strategy, steps_per_execution=steps_per_execution)
        with model.distribute_strategy.scope():
            model.optimizer.build(model.trainable_variables)
        _shared[key] = model, [variable.numpy() for variable in (*model.variables, *model.optimizer.variables)]
    model, start = _shared[key]
    for variable, value in zip((*model.variables, *model.optimizer.variables), start, strict=True):
        variable.assign(value)
    return model


def fit(model, callbacks=(), source=None, **arguments):
    source = data() if source is None else source
    if isinstance(source, tuple):
        arguments = {"y": source[1], "batch_size": BATCH, "shuffle": False, **arguments}
        source = source[0]
    return model.fit(source, callbacks=list(callbacks), **{"verbose": 0, **arguments})


@contextlib.contextmanager
def early_stretches():
    """Has the run choose stretches after a few batches, whatever their pace. Yields the length of each."""
    lengths, run_stretch = [], StepExecutor.run_stretch

    def noted(self, *arguments, **options):
        ran = run_stretch(self, *arguments, **options)
        lengths.append(ran.batches)
        return ran

    with (
        mock.patch.multiple(stretch_length, WARM_UP_BATCHES=2, _WORTH_BATCHES=0, STRETCH_SECS=1000),
        mock.patch.object(StepExecutor, "run_stretch", noted),
    ):
        yield lengths


def state_of(model):
    return TrainingState(ModelSubject(model))


def all_values(model):
    return [value for replicas in state_of(model).snapshot().values() for value in replicas]


def kept(directory):
    """Returns the steps of a folder's checkpoints."""
    names = [name.strip("/") for name in tf.io.gfile.listdir(str(directory))]
    return sorted(int(name[11:-6]) for name in names if name.endswith(".index"))


class Fetch(tf_hooks.Hook):
    """Keeps its fetches by step."""

    def __init__(self, fetches=None, **cadence):
        super().__init__(**cadence)
        self.fetches, self.seen = fetches, {}

    def before_run(self, run_context):
        return tf_hooks.SessionRunArgs(self.fetches)

    def after_run(self, run_context, run_values):
        self.seen[run_context.step] = run_values.results


class At(tf_hooks.Hook):
    """Calls `action(run_context)` after one step."""

    def __init__(self, step, action):
        self._step, self._action = step, action

    def next_step(self, step):
        return self._step if step < self._step else None

    def after_run(self, run_context, run_values):
        self._action(run_context)


class Pause(At):
    """Stops the job at a step, as a time limit would."""

    def __init__(self, step):
        super().__init__(step, lambda context: context.request_stop())


class Clock:
    """Stands in for time.time, time.monotonic and time.sleep."""

    def __init__(self):
        self.now, self.sleeps, self.on_sleep = time.time(), [], lambda: None

    def sleep(self, seconds):
        self.sleeps.append(seconds)
        self.now += seconds
        self.on_sleep()

    def per_batch(self, seconds):
        return keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda *_, **__: setattr(self, "now", self.now + seconds)
        )


def python(*arguments, timeout=240, check=True, environment=None, **options):
    # Bazel sets PYTHONSAFEPATH, under which a script cannot import the files beside it.
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "PYTHONSAFEPATH": "", **(environment or {})}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        env=environment,
        **options,
    )
    if check and done.returncode:
        raise AssertionError(f"Status {done.returncode}:\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}")
    return done


class TestCase(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(testing.tf_config(None))
        # Or a pause of the machine would decide whether an iterator is saved.
        self.enter_context(mock.patch.object(saved_iterators, "_CHEAP_SECS", float("inf")))
        self.dir = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory(dir=os.environ.get("TEST_TMPDIR"))))

    def fake_clock(self):
        clock, offset = Clock(), time.time() - time.monotonic()
        # s3fs runs on an event loop. A jump would time out its requests, and its pause before a retry would never end.
        self.enter_context(mock.patch("asyncio.BaseEventLoop.time", staticmethod(time.monotonic)))
        self.enter_context(mock.patch("time.time", lambda: clock.now))
        self.enter_context(mock.patch("time.monotonic", lambda: clock.now - offset))
        self.enter_context(mock.patch("time.sleep", clock.sleep))
        return clock

    @contextlib.contextmanager
    def warnings_about(self, text):
        """Yields a list that ends up with the warnings that mention `text`."""
        found = []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield found
        found += [str(warning.message) for warning in caught if text in str(warning.message)]

    @contextlib.contextmanager
    def logs_about(self, text):
        """Yields a list that ends up with the `tf_hooks` logger's lines that mention `text`."""
        found, handler = [], logging.handlers.BufferingHandler(10**6)
        logging.getLogger("tf_hooks").addHandler(handler)
        try:
            yield found
        finally:
            logging.getLogger("tf_hooks").removeHandler(handler)
            found += [record.getMessage() for record in handler.buffer if text in record.getMessage()]

    def assert_same_weights(self, first, second, atol=0):
        first, second = (item.get_weights() if hasattr(item, "get_weights") else item for item in (first, second))
        for a, b in zip(first, second, strict=True):
            self.assertTrue(np.isfinite(a).all())
            np.testing.assert_allclose(a, b, rtol=0, atol=atol)
