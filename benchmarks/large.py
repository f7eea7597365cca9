"""Large models: what the guard and the saver cost in time and in peak memory, and checkpoints of frozen weights."""

import pathlib
import statistics
import sys
import tempfile
import time

import keras
import numpy as np
import tensorflow as tf

import tf_hooks
from benchmarks import measure, steps

layers = keras.layers


def _wide():
    return [keras.Input((2048,)), *(layers.Dense(2048, "relu") for _ in range(8)), layers.Dense(1)]


def _embedding():
    table = layers.Embedding(500_000, 64)
    return [
        keras.Input((20,), dtype="int32"),
        table,
        layers.GlobalAveragePooling1D(),
        layers.Dense(64, "relu"),
        layers.Dense(1),
    ]


def _lora():
    """Has 252 MB frozen, and 1 MB to train."""
    return [keras.Input((2048,)), *(layers.Dense(2048, "relu", lora_rank=4) for _ in range(15)), layers.Dense(1)]


# The layers, the optimizer, and the steps in one timed run.
MODELS = {
    "wide": (_wide, "adam", 4),
    "embedding with Adagrad": (_embedding, "adagrad", 12),
    "embedding with SGD": (_embedding, "sgd", 50),
    "LoRA": (_lora, "adam", 2),
}
HOOKS = {
    "bare fit": lambda folder: [],
    "NumericsGuard": steps.guard,
    "the guard and a saver": lambda folder: [*steps.guard(folder), tf_hooks.CheckpointSaverHook(folder, save_steps=5)],
}


def subject(name, jit_compile=False):
    make_layers, optimizer, count = MODELS[name]
    model, random = keras.Sequential(make_layers()), np.random.default_rng(0)
    model.compile(optimizer, "mse", jit_compile=jit_compile)
    x = random.integers(0, 500_000, (256, 20), "int32") if "embedding" in name else random.random((32, 2048), "float32")
    options = tf.data.Options()
    options.autotune.enabled = False
    return (
        model,
        tf.data.Dataset.from_tensors((x, random.random((len(x), 1), "float32"))).repeat().with_options(options),
        count,
    )


def guard(name, rounds, jit_compile=False):
    shared = subject(name, jit_compile)
    variants = {"bare fit": steps.variant(shared), "bare fit again": steps.variant(shared)}
    measure.compare(name + " under XLA" * jit_compile, {**variants, **steps.guards(shared)}, rounds)


def memory(name, rounds, jit_compile=False):
    """Each variant has a process to itself. Where there is a GPU, it is the memory of that."""
    peaks = {
        hooks: [
            measure.in_new_process("-m", "benchmarks.large", name, hooks, int(jit_compile))[0] for _ in range(rounds)
        ]
        for hooks in HOOKS
    }
    bare = statistics.median(peaks.pop("bare fit"))
    print(f"\n{name}{' under XLA' * jit_compile}: bare fit has a peak of {bare:.0f} MB")
    for hooks, values in peaks.items():
        print(f"  {hooks:<44}{measure.spread([value / bare for value in values], 'x')}", flush=True)


class _TimeSaves(tf_hooks.CheckpointSaverListener):
    def __init__(self):
        self.seconds = []

    def before_save(self, session, global_step_value):
        self._started = time.perf_counter()

    def after_save(self, session, global_step_value):
        self.seconds.append(time.perf_counter() - self._started)


def frozen_checkpoints(rounds):
    model, data, _ = subject("LoRA")
    shares = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            timer = _TimeSaves()
            saver = tf_hooks.CheckpointSaverHook(folder, save_steps=1, listeners=[timer])
            model.fit(data, steps_per_epoch=4, shuffle=False, verbose=0, callbacks=[saver])
            files = {path.stat().st_ino: path.stat().st_size for path in pathlib.Path(folder).glob("model.ckpt-*")}
        first, _, *later = timer.seconds
        shares.append(100 * statistics.median(later) / first)
    whole = max(files.values())
    print(f"\nA LoRA checkpoint after the first two; the first takes {first:.2f} s for {whole / 1e6:.0f} MB frozen")
    each = (sum(files.values()) - 2 * whole) / len(timer.seconds)
    print(f"  time {measure.spread(shares, '%')}, bytes {each / whole:.2%}")


def many_saves():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1)])
    model.compile("sgd", "mse")
    data, timer = tf.data.Dataset.from_tensors((tf.ones((2, 4)), tf.ones((2, 1)))).repeat(), _TimeSaves()
    with tempfile.TemporaryDirectory() as folder:
        saver = tf_hooks.CheckpointSaverHook(folder, save_steps=1, keep_max=None, listeners=[timer])
        model.fit(data, steps_per_epoch=2025, shuffle=False, verbose=0, callbacks=[saver])
    early, late = statistics.median(timer.seconds[5:55]), statistics.median(timer.seconds[-50:])
    print(f"\nThe saves around the 2,000th take {late / early:.2f}x the {1000 * early:.1f} ms of those from the 5th on")


if __name__ == "__main__":
    steps.variant(subject(sys.argv[1], sys.argv[3] == "1"), HOOKS[sys.argv[2]], steps=10)()
    if tf.config.list_physical_devices("GPU"):
        print(tf.config.experimental.get_memory_info("GPU:0")["peak"] / 1e6)
    else:
        print(measure.peak_megabytes())
