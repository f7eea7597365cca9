"""How long training waits for a checkpoint, and what a vocabulary remap costs."""

import os
import pathlib
import statistics
import sys
import tempfile
import time

import keras
import numpy as np
import tensorflow as tf

import tf_hooks
from benchmarks import measure

ROWS = 1_000_000


def checkpoint(megabytes, rounds):
    """Times the gap that a save makes between steps, and the steps after it, against ordinary steps."""
    # Each layer has 4 MB of weights, and Adam doubles that again twice.
    model = keras.Sequential([keras.Input((1000,)), *(keras.layers.Dense(1000) for _ in range(megabytes // 12))])
    model.compile(keras.optimizers.Adam(1e-6), "mse")
    x = np.ones((8 * 14, 1000), "float32")

    def ours(steps_counted):
        ends = []
        clock = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: ends.append(time.perf_counter()))

        class Settle(tf_hooks.Hook):
            def after_create_session(self, session, coord):
                while tf_hooks.latest_step(folder) is None:
                    time.sleep(0.05)

            run_order = 99

        with tempfile.TemporaryDirectory() as folder:
            hooks = [clock, Settle(), tf_hooks.CheckpointSaverHook(folder, save_steps=8, keep_max=1)]
            model.fit(x, x, batch_size=8, verbose=0, callbacks=hooks)
        gaps = np.diff(ends)
        return sum(gaps[7 : 7 + steps_counted]) - steps_counted * statistics.median(gaps[1:7])

    def manager():
        with tempfile.TemporaryDirectory() as folder:
            saver = tf.train.CheckpointManager(tf.train.Checkpoint(model=model), folder, 1)
            saver.save()
            started = time.perf_counter()
            saver.save()
            return time.perf_counter() - started

    ours(1)
    variants = {
        "CheckpointManager.save": manager,
        "the snapshot and the next step": lambda: ours(1),
        "the snapshot and the next six steps": lambda: ours(6),
    }
    measure.compare(f"A {megabytes} MB checkpoint", variants, rounds, warm_up=False)


def remap(rounds, estimator_python):
    with tempfile.TemporaryDirectory() as folder:
        random = np.random.default_rng(0)
        new = random.permutation(ROWS) + ROWS // 10
        for name, numbers in (("old", range(ROWS)), ("new", new)):
            pathlib.Path(folder, f"{name}.txt").write_text("".join(f"word{number}\n" for number in numbers))
        tf.raw_ops.SaveV2(
            prefix=f"{folder}/old",
            tensor_names=["table"],
            shape_and_slices=[""],
            tensors=[tf.random.normal((ROWS, 128))],
        )
        commands = {"tf_hooks": (["-m", "benchmarks.storage", folder], sys.executable)}
        if estimator_python:
            commands["Estimator"] = (["-m", "benchmarks.estimator", "remap", folder, ROWS], estimator_python)
        results = {name: [] for name in commands}
        for _ in range(rounds):
            for name, (arguments, python) in commands.items():
                results[name].append(measure.in_new_process(*arguments, python=python))
    print("\nA vocabulary remap of 1,000,000 x 128")
    for name, runs in results.items():
        seconds, tables = [run[0] for run in runs], [run[1] / 512 for run in runs]
        print(f"  {name:<12}{measure.spread(seconds, ' s')}, extra peak memory {measure.spread(tables, ' tables')}")


def _remap_once(folder):
    warm_start = tf_hooks.warm_start
    table = tf.Variable(tf.ones((ROWS, 128)))
    before, started = measure.peak_megabytes(), time.perf_counter()
    info = tf_hooks.VocabInfo(os.path.join(folder, "new.txt"), ROWS, 0, os.path.join(folder, "old.txt"))
    warm_start({"table": table}, os.path.join(folder, "old"), None, {"table": info})
    print(time.perf_counter() - started, measure.peak_megabytes() - before)


if __name__ == "__main__":
    _remap_once(sys.argv[1])
