"""Runs the benchmarks: all of them, or the parts named."""

import argparse
import os
import platform

import keras
import tensorflow as tf

from benchmarks import cluster, large, object_store, resume, scale, servers, spikes, steps, storage
from tf_hooks import testing

THREE = ("MLP", "CNN", "Transformer")


def parts(rounds, estimator):
    few = max(2, rounds // 2)
    guards = [(3 * rounds, {}), (rounds, {"jit_compile": True}), (rounds, {"strategy": "mirrored"})]
    return {
        "steps": lambda: [steps.per_step(name, rounds) for name in THREE],
        "loop": lambda: [steps.own_loop(name, 3 * rounds) for name in THREE[:2]],
        "peers": lambda: [steps.peers(name) for name in THREE],
        "estimator": lambda: steps.against_estimator(few, estimator),
        "tf_keras": lambda: steps.on_tf_keras(rounds),
        "watching": steps.watching,
        "cluster": lambda: cluster.two_workers(rounds),
        "servers": lambda: [servers.pace(few), servers.memory()],
        "large-guard": lambda: [large.guard(name, rounds) for name in large.MODELS],
        "memory": lambda: [large.memory(name, few) for name in large.MODELS],
        "xla": lambda: [
            (large.guard(name, rounds, jit_compile=True), large.memory(name, few, jit_compile=True))
            for name in ("wide", "embedding with Adagrad")
        ],
        "frozen": lambda: large.frozen_checkpoints(few),
        "saves": large.many_saves,
        "guard": lambda: [steps.guarded(name, count, **options) for name in THREE for count, options in guards],
        "spikes": lambda: spikes.against_a_plain_rule(few),
        "start": lambda: [
            scale.importing(rounds),
            *(steps.tenth_step(name, few, lengths) for lengths in (None, 6) for name in THREE),
        ],
        "checkpoint": lambda: storage.checkpoint(300, rounds),
        "s3": lambda: object_store.checkpoint(300, few),
        "remap": lambda: storage.remap(few, estimator),
        "resume": lambda: resume.at_any_length(few),
        "identity": lambda: resume.identity(few),
        "scale": lambda: [
            scale.workers(rounds),
            scale.hooks(few),
            scale.dumps(few),
            scale.long_run(),
        ],
        "deep": lambda: [steps.guarded(name, rounds) for name in ("30 layers", "300 layers")],
        "large": lambda: storage.checkpoint(3000, 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts(1, None)))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--estimator-python", help="a Python that has TensorFlow 2.15.1")
    arguments = parser.parse_args()
    chosen = parts(arguments.rounds, arguments.estimator_python)
    if unknown := set(arguments.parts) - set(chosen):
        parser.error(f"there is no part {unknown.pop()!r}")
    testing.set_up_devices()
    print(f"TensorFlow {tf.__version__}, Keras {keras.__version__}, {os.cpu_count()} cores of {platform.machine()}")
    for gpu in tf.config.list_physical_devices("GPU"):
        print(tf.config.experimental.get_device_details(gpu).get("device_name", gpu.name))
    for name in arguments.parts or chosen:
        chosen[name]()


if __name__ == "__main__":
    main()
