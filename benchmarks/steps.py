"""The cost per step of hooks, of the guard and of pills, and the time to the first step."""

import contextlib
import functools
import logging
import sys
import tempfile
import time
import warnings

import keras
import tensorflow as tf

import tf_hooks
from benchmarks import measure, models
from tf_hooks import testing

STEPS = {"MLP": 416, "CNN": 100, "Transformer": 100, "30 layers": 100, "300 layers": 30}
logging.getLogger("tf_hooks").setLevel(logging.WARNING)
warnings.filterwarnings("ignore", ".*asks for control on every step")


class Stopwatch(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.started = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None):
        self.seconds = time.perf_counter() - self.started


def variant(
    name,
    hooks=lambda folder: [],
    strategy="default",
    around=lambda folder: contextlib.nullcontext(),
    steps=None,
    **options,
):
    """Returns a function that fits once more, and gives the seconds per step."""
    with testing.get_strategy(strategy).scope():
        model = models.compiled(name, **options)
    data, steps = models.dataset(name), steps or STEPS[name]

    def run():
        with tempfile.TemporaryDirectory() as folder, around(folder):
            callbacks = [watch := Stopwatch(), *hooks(folder)]
            model.fit(data, steps_per_epoch=steps, shuffle=False, verbose=0, callbacks=callbacks)
        return watch.seconds / steps

    return run


def standard(folder):
    logger = tf_hooks.LoggingTensorHook(["loss", "learning_rate"], every_n_iter=100)
    return [*tf_hooks.standard_hooks(tf_hooks.RunConfig(folder)), logger, tf_hooks.StopAtStepHook(last_step=10**9)]


def guard(folder):
    return [tf_hooks.NumericsGuard("skip")]


def pills(every):
    return lambda folder: [tf_hooks.HealthPillHook(folder, every_n_steps=every)]


@contextlib.contextmanager
def check_numerics(folder):
    tf.debugging.enable_check_numerics()
    yield
    tf.debugging.disable_check_numerics()


@contextlib.contextmanager
def dump_debug_info(folder):
    tf.debugging.experimental.enable_dump_debug_info(folder, "FULL_HEALTH")
    yield
    tf.debugging.experimental.disable_dump_debug_info()


def per_step(name, rounds, estimator_python=None):
    make = functools.partial(variant, name)
    variants = {
        "bare fit": make(),
        "bare fit again": make(),
        "a hook that is never due": make(lambda folder: [tf_hooks.Hook()]),
        "standard hooks, logging and a stop": make(standard),
        "NumericsGuard": make(guard),
        "pills on every step": make(pills(1)),
        "pills on every 100th": make(pills(100)),
    }
    if name == "MLP":
        variants["bare, steps_per_execution=32"] = make(steps_per_execution=32)
        variants["standard hooks, steps_per_execution=32"] = make(standard, steps_per_execution=32)
    measure.compare(name, variants, rounds)
    peers = {"bare fit": variants["bare fit"], "enable_check_numerics": make(around=check_numerics, steps=40)}
    if name == "MLP" and estimator_python:
        peers["Estimator"] = lambda: measure.in_new_process(
            "-m", "benchmarks.estimator", "step", python=estimator_python
        )[0]
    peers["enable_dump_debug_info"] = lambda: measure.in_new_process("-m", "benchmarks.steps", "dump", name)[0]
    measure.compare(f"{name}, peers", peers, 2)


def guarded(name, rounds, **options):
    variants = {"bare fit": variant(name, **options), "NumericsGuard": variant(name, guard, **options)}
    measure.compare(f"{name} {options or ''}", variants, rounds)


def first_step(name, rounds):
    def everything(folder):
        return [*standard(folder), *guard(folder), *pills(100)(folder)]

    def run(hooks):
        model, data, ends = models.compiled(name), models.dataset(name), []
        first = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: ends.append(time.perf_counter()))
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            model.fit(data, steps_per_epoch=1, shuffle=False, verbose=0, callbacks=[first, *hooks(folder)])
        return ends[0] - started

    variants = {"bare fit": lambda: run(lambda folder: []), "all hooks": lambda: run(everything)}
    measure.compare(f"{name}, to the first step", variants, rounds)


if __name__ == "__main__":
    # Debugger V2 keeps state that outlives being turned off, so it gets a process to itself.
    with tempfile.TemporaryDirectory() as scratch, dump_debug_info(scratch):
        dumping = variant(sys.argv[2], steps=40)
        dumping()
        print(dumping())
