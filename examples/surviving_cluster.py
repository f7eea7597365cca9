"""A chief, a worker and an evaluator. With --kill-at, the worker is killed once, and the restart makes up for it.

tf-hooks launch --workers 2 --evaluator --restarts 1 -- python examples/surviving_cluster.py runs/a --kill-at 130
tf-hooks launch --workers 2 --evaluator -- python examples/surviving_cluster.py runs/b
tf-hooks diff runs/a runs/b
"""

import argparse
import os
import pathlib
import signal

import digits

import tf_hooks


class KillOnce(tf_hooks.Hook):
    def __init__(self, step, marker):
        super().__init__(every_n_steps=step)
        self._marker = marker

    def after_run(self, run_context, run_values):
        if not self._marker.exists():
            self._marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model_dir")
    parser.add_argument("--kill-at", type=int)
    arguments = parser.parse_args()
    config = tf_hooks.RunConfig(arguments.model_dir, save_checkpoints_steps=50)
    with tf_hooks.make_strategy(config).scope():
        model = digits.build_model(steps_per_execution=8)
    train, test = digits.load()
    doomed = arguments.kill_at and config.task_type == "worker"
    hooks = [KillOnce(arguments.kill_at, pathlib.Path(f"{arguments.model_dir}.killed"))] if doomed else []
    train_spec = tf_hooks.TrainSpec(lambda: digits.batches(train), 200, hooks, shuffle=False)
    eval_spec = tf_hooks.EvalSpec(test, steps=None, throttle_secs=1, timeout_secs=300)
    tf_hooks.train_and_evaluate(model, config, train_spec, eval_spec)


if __name__ == "__main__":
    main()
