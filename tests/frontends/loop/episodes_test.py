"""A step that needs Python for each call, as an episode of reinforcement learning is."""

import itertools
import random

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers

GENERATORS = [
    ("generator", np.random.default_rng),
    ("random_state", np.random.RandomState),
    ("python", random.Random),
]


def play(folder, last_step, make_generator, *, given_to="session", has_data=True):
    """Returns the weights of a policy that has walked along a line, for a random number of moves in each episode."""
    keras.utils.set_random_seed(0)
    world, optimizer = make_generator(1), keras.optimizers.Adam(0.1)
    policy = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2, "softmax")])

    def episode(_):
        place, log_chance = world.uniform(-1, 1), 0.0
        with tf.GradientTape() as tape:
            for _ in range(1 + int(world.uniform(0, 3))):
                chances = policy(np.float32([[place]]))[0]
                move = int(np.random.rand() < chances[1])
                place, log_chance = place + move - 0.5, log_chance + tf.math.log(chances[move])
            loss = log_chance * abs(place)
        optimizer.apply(tape.gradient(loss, policy.trainable_weights), policy.trainable_weights)
        return loss

    states = {"session": {"policy": policy, "optimizer": optimizer}, "saver": {}}
    states[given_to]["world"] = world
    saver = tf_hooks.CheckpointSaverHook(folder, save_steps=100, state=states["saver"])
    hooks = [saver, tf_hooks.NumericsGuard(), tf_hooks.StopAtStepHook(last_step=last_step)]
    data, batch = (itertools.count(), None) if has_data else (None, 0)
    with tf_hooks.MonitoredSession(episode, data, state=states["session"], hooks=hooks, run_eagerly=True) as loop:
        while not loop.should_stop():
            loop.run(batch)
    return policy.get_weights()


class EpisodesTest(helpers.TestCase):
    def assert_resumes(self, make_generator, **options):
        whole = play(self.dir / "whole", 6, make_generator, **options)
        play(self.dir / "parts", 3, make_generator, **options)
        np.testing.assert_equal(play(self.dir / "parts", 6, make_generator, **options), whole)

    @parameterized.named_parameters(GENERATORS)
    def test_a_resume_goes_on_with_the_worlds_generator(self, make_generator):
        self.assert_resumes(make_generator)

    def test_the_saver_takes_a_generator_too(self):
        self.assert_resumes(np.random.default_rng, given_to="saver")

    def test_a_resume_that_has_to_wait_for_a_batch_has_its_slots_and_draws_nothing_more(self):
        self.assert_resumes(np.random.default_rng, has_data=False)

    def test_a_generator_with_no_state_is_refused(self):
        with self.assertRaisesRegex(TypeError, r"state\['world'\] must be"):
            play(self.dir, 1, random.SystemRandom)

    def test_an_eager_step_cannot_be_compiled(self):
        with self.assertRaisesRegex(ValueError, "run_eagerly=True and jit_compile=True"):
            tf_hooks.MonitoredSession(abs, state={}, run_eagerly=True, jit_compile=True)


if __name__ == "__main__":
    absltest.main()
