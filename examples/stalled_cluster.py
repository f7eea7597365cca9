"""Two workers. With --block-at, one's input blocks for ever; the watchdog ends the job, and the restart finishes it.

tf-hooks launch --workers 2 --restarts 1 -- python examples/stalled_cluster.py runs/a --block-at 70
tf-hooks status runs/a --watch     # meanwhile, in another terminal
tf-hooks launch --workers 2 -- python examples/stalled_cluster.py runs/b
tf-hooks diff runs/a runs/b
"""

import argparse
import itertools
import pathlib
import threading

import digits
import tensorflow as tf

import tf_hooks


def blocking_once(batches, at, marker):
    """Stands for a read from a mount that has died, and is back after a restart."""
    reads = itertools.count()

    def read(features):
        if next(reads) == at and not marker.exists():
            marker.touch()
            threading.Event().wait()
        return features

    def through_python(features, labels):
        return tf.ensure_shape(tf.numpy_function(read, [features], features.dtype), features.shape), labels

    return batches.map(through_python)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model_dir")
    parser.add_argument("--block-at", type=int)
    parser.add_argument("--timeout-secs", type=float, default=20)
    arguments = parser.parse_args()
    config = tf_hooks.RunConfig(arguments.model_dir, save_checkpoints_steps=50, save_summary_steps=10)
    with tf_hooks.make_strategy(config).scope():
        model = tf_hooks.prepare_multi_worker(digits.build_model(steps_per_execution=8))
    block_at = None if config.is_chief else arguments.block_at
    train = blocking_once(digits.batches(digits.load()[0]), block_at, pathlib.Path(f"{arguments.model_dir}.blocked"))
    hooks = [
        *tf_hooks.standard_hooks(config),
        tf_hooks.WatchdogHook(arguments.timeout_secs),
        tf_hooks.StatusHook(every_n_secs=1),
    ]
    model.fit(train, epochs=5, shuffle=False, verbose=0, callbacks=hooks)


if __name__ == "__main__":
    main()
