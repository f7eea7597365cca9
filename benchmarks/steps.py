"""The cost per step of hooks, of the guard and of pills, and the time to the first step."""

import contextlib
import functools
import logging
import sys
import tempfile
import threading
import time
import timeit
import warnings

import keras
import tensorflow as tf

import tf_hooks
from benchmarks import measure, models
from tf_hooks import testing
from tf_hooks.core.api.activity import Doing
from tf_hooks.frontends import keras_kinds

# Short runs in many rounds, since the speed of a shared machine drifts within seconds.
STEPS = {"MLP": 128, "CNN": 20, "Transformer": 20, "30 layers": 40, "300 layers": 10}
logging.getLogger("tf_hooks").setLevel(logging.WARNING)
warnings.filterwarnings("ignore", ".*asks for control on every step")


class Stopwatch(keras_kinds.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        # Lets the checkpoint of step 0 be written, which a long run pays for only once.
        time.sleep(0.05)
        self.started = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None):
        self.seconds = time.perf_counter() - self.started


def subject(name, strategy="default", **options):
    with testing.get_strategy(strategy).scope():
        return models.compiled(name, **options), models.dataset(name), STEPS[name]


def variant(given, hooks=lambda folder: [], around=contextlib.nullcontext, steps=None):
    """Returns a function that fits a `subject` once more, and gives the seconds per step.

    Variants share a model where they can, since two copies of one can differ in speed by a fifth.
    """
    model, data, steps = *given[:2], steps or given[2]

    def run():
        with tempfile.TemporaryDirectory() as folder, around():
            callbacks = [watch := Stopwatch(), *hooks(folder)]
            model.fit(data, steps_per_epoch=steps, shuffle=False, verbose=0, callbacks=callbacks)
        return watch.seconds / steps

    return run


def standard(folder):
    logger = tf_hooks.LoggingTensorHook(["loss", "learning_rate"], every_n_iter=100)
    return [*tf_hooks.standard_hooks(tf_hooks.RunConfig(folder)), logger, tf_hooks.StopAtStepHook(last_step=10**9)]


def guard(folder):
    return [tf_hooks.NumericsGuard("skip")]


def guard_with_spikes(folder):
    """The work is the same at any limit. This one is never met, so no diagnosis is timed."""
    return [tf_hooks.NumericsGuard("skip", spike_sigmas=1e6)]


class FetchEverything(tf_hooks.Hook):
    """Has the values that pills are made of, and makes none."""

    def before_run(self, run_context):
        return tf_hooks.SessionRunArgs(["outputs/*", "variables/*", "gradients/*"])


def pills(every):
    return lambda folder: [tf_hooks.HealthPillHook(folder, every_n_steps=every)]


@contextlib.contextmanager
def check_numerics():
    tf.debugging.enable_check_numerics()
    yield
    tf.debugging.disable_check_numerics()


@contextlib.contextmanager
def dump_debug_info(folder):
    tf.debugging.experimental.enable_dump_debug_info(folder, "FULL_HEALTH")
    yield
    tf.debugging.experimental.disable_dump_debug_info()


def per_step(name, rounds):
    make = functools.partial(variant, subject(name))
    variants = {
        "bare fit": make(),
        "bare fit again": make(),
        "pills on every step": make(pills(1)),
        "their fetches alone": make(lambda folder: [FetchEverything()]),
    }
    measure.compare(name, variants, 3 * rounds)
    # These act on every 100th step, so each run has at least that many.
    make = functools.partial(make, steps=max(100, STEPS[name]))
    variants = {
        "bare fit": make(),
        "bare fit again": make(),
        "standard hooks, logging and a stop": make(standard),
        "pills on every 100th": make(pills(100)),
    }
    if name == "MLP":
        stretched = subject(name, steps_per_execution=32)
        variants["bare, steps_per_execution=32"] = variant(stretched)
        variants["standard hooks, steps_per_execution=32"] = variant(stretched, standard)
    measure.compare(f"{name}, in longer runs", variants, rounds)


def on_tf_keras(rounds):
    import tf_keras

    make = functools.partial(variant, (models.compiled("CNN", tf_keras), models.dataset("CNN"), 100))
    variants = {
        "bare fit": make(),
        "bare fit again": make(),
        "standard hooks, logging and a stop": make(standard),
        "pills on every 100th": make(pills(100)),
        "NumericsGuard": make(guard),
    }
    measure.compare("CNN of tf_keras", variants, rounds)


def against_estimator(rounds, estimator_python):
    make = functools.partial(variant, subject("MLP"), steps=800)
    variants = {"bare fit": make(), "standard hooks, logging and a stop": make(standard)}
    if estimator_python:
        arguments = "-m", "benchmarks.estimator", "step"
        variants["Estimator"] = lambda: measure.in_new_process(*arguments, python=estimator_python)[0]
    measure.compare("MLP, against Estimator", variants, rounds)


def peers(name):
    variants = {
        "bare fit": variant(subject(name)),
        "enable_check_numerics": variant(subject(name), around=check_numerics),
    }
    variants["enable_dump_debug_info"] = lambda: measure.in_new_process("-m", "benchmarks.steps", "dump", name)[0]
    variants["bare fit"](), variants["enable_check_numerics"]()
    measure.compare(f"{name}, peers", variants, 3, warm_up=False)


def guarded(name, rounds, **options):
    shared = subject(name, **options)
    measure.compare(f"{name} {options or ''}", {"bare fit": variant(shared), **guards(shared)}, rounds)


def guards(shared):
    return {"NumericsGuard": variant(shared, guard), "with spike_sigmas": variant(shared, guard_with_spikes)}


def own_loop(name, rounds):
    model, data, steps = subject(name)
    model.optimizer.build(model.trainable_weights)

    @tf.function
    def step(batch):
        with tf.GradientTape() as tape:
            loss = model.loss(batch[1], model(batch[0], training=True))
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    def timed(take_step):
        take_step()
        # Lets the checkpoint of step 0 be written, as Stopwatch does.
        time.sleep(0.05)
        started = time.perf_counter()
        for _ in range(steps):
            take_step()
        return (time.perf_counter() - started) / steps

    def bare():
        iterator = iter(data)
        return timed(lambda: step(next(iterator)))

    def monitored(hooks):
        state = {"model": model, "optimizer": model.optimizer}
        with (
            tempfile.TemporaryDirectory() as folder,
            tf_hooks.MonitoredSession(step, data, state=state, hooks=hooks(folder)) as loop,
        ):
            return timed(lambda: loop.should_stop() or loop.run())

    variants = {
        "a bare loop": bare,
        "a bare loop again": bare,
        "MonitoredSession": lambda: monitored(lambda folder: []),
        "with standard hooks, logging and a stop": lambda: monitored(standard),
    }
    measure.compare(f"{name}, in a loop of one's own", variants, rounds)


def tenth_step(name, rounds, lengths=None):
    """With `lengths`, under XLA on batches of so many sizes."""

    def everything(folder):
        logger = tf_hooks.LoggingTensorHook(["loss", "learning_rate"], every_n_iter=5)
        return [tf_hooks.CheckpointSaverHook(folder, save_steps=100), *guard(folder), logger]

    def run(hooks):
        model, data, ends = models.compiled(name, jit_compile=bool(lengths)), models.dataset(name), []
        if lengths:
            data = data.enumerate().map(lambda step, batch: tuple(part[step % lengths :] for part in batch))
        clock = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: ends.append(time.perf_counter()))
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            model.fit(data, steps_per_epoch=10, shuffle=False, verbose=0, callbacks=[clock, *hooks(folder)])
        return ends[-1] - started

    variants = {"bare fit": lambda: run(lambda folder: []), "saver, guard and logging": lambda: run(everything)}
    measure.compare(f"{name}{', under XLA' * bool(lengths)}, to the tenth step", variants, rounds)


def watching():
    """A hundredth of a step is far below the noise of a whole one. So this times the work by itself."""

    class Measure(tf_hooks.Hook):
        def after_create_session(self, session, coord):
            self._started = time.monotonic()

        def before_stop(self, session):
            ours = [thread for thread in threading.enumerate() if thread.name.startswith("tf_hooks ")]
            busy = sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in ours)
            print(f"\nThe {len(ours)} threads that watch use {busy / (time.monotonic() - self._started):.2%} of a core")
            timer = timeit.Timer("with doing('input'): pass\nwith doing('step'): pass", globals={"doing": Doing})
            print(f"  noting the input and the step takes {10 * timer.timeit(100_000):.1f} microseconds")

    def hooks(folder):
        own = [tf_hooks.WatchdogHook(), tf_hooks.TrackerHook(lambda *_: None), tf_hooks.StopAtSecsHook(30)]
        return [*standard(folder), *own, Measure()]

    variant(subject("MLP"), hooks, steps=10**7)()


if __name__ == "__main__":
    # Debugger V2 keeps state that outlives being turned off, so it gets a process to itself.
    with tempfile.TemporaryDirectory() as scratch, dump_debug_info(scratch):
        dumping = variant(subject(sys.argv[2]))
        dumping()
        print(dumping())
