"""Real processes, really killed."""

import os
import random
import resource
import signal
import subprocess
import sys
import time

import keras
from absl.testing import absltest

import tf_hooks
from tests import helpers
from tf_hooks.checkpoints import checkpoint_format, store

STEPS = 300 if helpers.LONG else 120


def train(directory):
    def layers():
        return [
            keras.layers.Dense(300, "tanh"),
            keras.layers.Dropout(0.1),
            keras.layers.Dense(300),
            keras.layers.Dense(1),
        ]

    model = helpers.make_model(layers=layers)
    hooks = [
        tf_hooks.CheckpointSaverHook(directory, save_steps=1, keep_max=1),
        tf_hooks.StopAtStepHook(last_step=STEPS),
    ]
    helpers.fit(model, hooks, helpers.dataset().shuffle(8, seed=1), epochs=STEPS)
    return model


class KillsTest(helpers.TestCase):
    def test_kills_at_seeded_moments_lose_nothing(self):
        moments, reached = random.Random(0), -1
        code = f"from tests.checkpoints.kills_test import train; train({str(self.dir / 'killed')!r})"
        numbers = (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGKILL)
        for number in helpers.sample(numbers, *numbers[:2]):
            with subprocess.Popen([sys.executable, "-c", code], cwd=helpers.ROOT, stderr=subprocess.DEVNULL) as job:
                try:
                    deadline = time.monotonic() + 200
                    while (seen := tf_hooks.latest_step(self.dir / "killed") or 0) <= reached + 2:
                        self.assertLess(time.monotonic(), deadline)
                        self.assertIsNone(job.poll())
                        time.sleep(0.01)
                    time.sleep(moments.uniform(0, 0.1))
                    job.send_signal(number)
                    self.assertEqual(job.wait(100), 143 if number == signal.SIGTERM else -9)
                finally:
                    job.kill()
            reached = store.load_latest(str(self.dir / "killed"))[0][1].step
            self.assertGreaterEqual(reached, seen)
        self.assert_same_weights(train(self.dir / "killed"), train(self.dir / "straight"))
        self.assertCountEqual(os.listdir(self.dir / "killed"), os.listdir(self.dir / "straight"))

    def test_only_our_own_half_written_files_are_cleared_away(self):
        for name in ("checkpoint.tmp-582e5ef7", "checkpoint.tmp-mine", "notes.tmp-582e5ef7"):
            (self.dir / name).touch()
        store.CheckpointStore(str(self.dir), 1, None).close()
        self.assertCountEqual(
            [path.name for path in self.dir.glob("*.tmp-*")], ["checkpoint.tmp-mine", "notes.tmp-582e5ef7"]
        )

    @helpers.long
    def test_a_write_that_finds_no_room_is_raised_and_loses_nothing(self):
        def run(last_step):
            hooks = [
                tf_hooks.CheckpointSaverHook(self.dir, save_steps=2, keep_max=1),
                tf_hooks.StopAtStepHook(last_step=last_step),
            ]
            helpers.fit(helpers.shared_model(), hooks)

        run(2)
        code = (
            "import resource, tf_hooks; from tests import helpers; model = helpers.make_model()\n"
            f"resource.setrlimit({resource.RLIMIT_FSIZE}, (1000, 1000))\n"
            f"helpers.fit(model, [tf_hooks.CheckpointSaverHook({str(self.dir)!r}, save_steps=2, keep_max=1)])"
        )
        before = sorted(os.listdir(self.dir))
        self.assertIn(
            "OSError: Could not write the checkpoint of step 4", helpers.python("-c", code, check=False).stderr
        )
        self.assertEqual(sorted(os.listdir(self.dir)), before)
        self.assertEqual(checkpoint_format.read(str(self.dir / "model.ckpt-2")).step, 2)


if __name__ == "__main__":
    absltest.main()
