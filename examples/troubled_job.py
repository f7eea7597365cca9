"""The job of `demo.py`: the hooks that a long job wants, and ways to make it go wrong.

python examples/troubled_job.py runs/a --kill-at 250
python examples/troubled_job.py runs/a
"""

import argparse
import os
import signal
import time
import zlib

import digits
import numpy as np

import tf_hooks

STEPS, BATCH = 600, 50


def batches(train, hang_at):
    for number in range(STEPS):
        rows = np.random.default_rng(number).integers(len(train[0]), size=BATCH)
        features, labels = train[0][rows], train[1][rows]
        if number == 60:
            features[7, 5] = np.nan
        if number == 120:
            features[31, :8] = -999
        if number == hang_at:
            time.sleep(3600)
        yield features, labels


class KillAt(tf_hooks.Hook):
    def after_run(self, run_context, run_values):
        time.sleep(0.5)  # Lets the write of the last checkpoint end.
        os.kill(os.getpid(), signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model_dir")
    parser.add_argument("--kill-at", type=int)
    parser.add_argument("--hang-at", type=int)
    arguments = parser.parse_args()
    config = tf_hooks.RunConfig(arguments.model_dir, save_checkpoints_steps=100)
    hooks = [
        *tf_hooks.standard_hooks(config),
        tf_hooks.StatusHook(every_n_secs=0.2),
        tf_hooks.NumericsGuard("skip", spike_sigmas=6),
        tf_hooks.WatchdogHook(timeout_secs=3 if arguments.hang_at else 600),
    ]
    if arguments.kill_at:
        hooks.append(KillAt(every_n_steps=arguments.kill_at))
    train, test = digits.load()
    model = digits.build_model()
    model.fit(batches(train, arguments.hang_at), steps_per_epoch=STEPS, shuffle=False, verbose=0, callbacks=hooks)
    accuracy = np.mean(np.argmax(model(test[0]), axis=1) == test[1])
    checksum = zlib.crc32(b"".join(weight.tobytes() for weight in model.get_weights()))
    print(f"Accuracy on held-out digits: {accuracy:.1%}. Checksum of the weights: {checksum:08x}.")


if __name__ == "__main__":
    main()
