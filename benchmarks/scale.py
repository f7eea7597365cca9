"""The usual size beside ten times that."""

import json
import tempfile
import time

import keras
import numpy as np

import tf_hooks
from benchmarks import measure, models, steps
from tf_hooks.dumps.dump_writer import DumpWriter


def _timed(function):
    def run():
        started = time.perf_counter()
        function()
        return time.perf_counter() - started

    return run


def importing(rounds):
    code = "import time; t = time.perf_counter(); import tf_hooks; tf_hooks.is_chief(); print(time.perf_counter() - t)"
    times = [1000 * measure.in_new_process("-c", code)[0] for _ in range(rounds)]
    print(f"\nimport tf_hooks; tf_hooks.is_chief(): {measure.spread(times, ' ms')}")


def workers(rounds):
    def parse(count):
        text = json.dumps(
            {"cluster": {"worker": [f"host{i}:1" for i in range(count)]}, "task": {"type": "worker", "index": 1}}
        )
        return _timed(lambda: tf_hooks.RunConfig(tf_config=text))

    measure.compare("TF_CONFIG", {"1,000 workers": parse(1000), "10,000 workers": parse(10_000)}, rounds)


def hooks(rounds):
    def many(count):
        return steps.variant(mlp, lambda folder: [tf_hooks.LoggingTensorHook(["loss"], 100) for _ in range(count)])

    mlp = steps.subject("MLP")
    measure.compare("A step of the MLP", {"5 hooks": many(5), "50 hooks": many(50)}, rounds)


def dumps(rounds):
    def write_and_read(count):
        with tempfile.TemporaryDirectory() as folder:
            writer, tensors = DumpWriter(folder, 2**30), {f"node{i}:0 Add": np.ones(4, "float32") for i in range(100)}
            for step in range(count // 100):
                writer.write(step, ("DebugIdentity",), tensors)
            assert len(tf_hooks.DebugDumpDir(folder).tensors) == count

    variants = {f"{count:,} tensors": _timed(lambda count=count: write_and_read(count)) for count in (10_000, 100_000)}
    measure.compare("Dumping and indexing", variants, rounds)


def long_run():
    """Runs 200,000 steps in a process of its own, whose peak memory is that of this run alone."""
    early, late, traces = measure.in_new_process("-m", "benchmarks.scale")
    print(
        f"\nPeak memory: {early:.0f} MB after 20,000 steps, {late:.0f} MB after 200,000; {traces:.0f} traces in between"
    )


def _long_run():
    traces, marks = [], []

    class Counted(keras.Layer):
        def call(self, inputs):
            traces.append(None)
            return inputs

    model = keras.Sequential([keras.Input((8,)), Counted(), keras.layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", steps_per_execution=32)
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: marks.append((measure.peak_megabytes(), len(traces))))
    with tempfile.TemporaryDirectory() as folder:
        callbacks = [note, *steps.standard(folder), tf_hooks.NumericsGuard("rollback", report_dir=folder)]
        model.fit(
            models.dataset("30 layers"),
            steps_per_epoch=20_000,
            epochs=10,
            shuffle=False,
            verbose=0,
            callbacks=callbacks,
        )
    print(marks[0][0], marks[-1][0], marks[-1][1] - marks[0][1])


if __name__ == "__main__":
    _long_run()
