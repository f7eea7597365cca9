"""A small GAN on the digits, in a hand-written loop. Kill it at any moment, and run it again.

python examples/gan_loop.py runs/gan --kill-at 250
python examples/gan_loop.py runs/gan
"""

import argparse
import hashlib
import os
import signal

import digits
import keras
import numpy as np
import tensorflow as tf

import tf_hooks

NOISE = 16
#: This image is corrupt, and the guard skips each batch that has it.
CORRUPT = 700


def build():
    """Returns the training step, and all that it changes."""
    keras.utils.set_random_seed(0)
    dense = keras.layers.Dense
    generator = keras.Sequential([keras.Input((NOISE,)), dense(64, "relu"), dense(64, "sigmoid")])
    critic = keras.Sequential([keras.Input((64,)), dense(64, "leaky_relu"), dense(1)])
    generator_optimizer, critic_optimizer = keras.optimizers.Adam(1e-3, 0.5), keras.optimizers.Adam(1e-3, 0.5)
    noise = tf.random.Generator.from_seed(0)

    def step(images):
        with tf.GradientTape(persistent=True) as tape:
            fakes = generator(noise.normal((tf.shape(images)[0], NOISE)))
            on_real, on_fake = critic(images), critic(fakes)
            critic_loss = tf.reduce_mean(tf.nn.softplus(-on_real) + tf.nn.softplus(on_fake))
            generator_loss = tf.reduce_mean(tf.nn.softplus(-on_fake))
        critic_gradients = tape.gradient(critic_loss, critic.trainable_weights)
        generator_gradients = tape.gradient(generator_loss, generator.trainable_weights)
        critic_optimizer.apply(critic_gradients, critic.trainable_weights)
        generator_optimizer.apply(generator_gradients, generator.trainable_weights)
        return {"critic_loss": critic_loss, "generator_loss": generator_loss}

    state = {
        "generator": generator,
        "critic": critic,
        "generator_optimizer": generator_optimizer,
        "critic_optimizer": critic_optimizer,
        "noise": noise,
    }
    return step, state


def main(model_dir, steps=600, kill_at=None):
    """Returns a digest of the generator's and the critic's weights."""
    (images, _), _ = digits.load()
    images[CORRUPT, 0] = np.nan
    step, state = build()
    with tf_hooks.MonitoredTrainingSession(
        step,
        digits.batches(images).repeat(),
        state=state,
        hooks=[tf_hooks.NumericsGuard("skip"), tf_hooks.StopAtStepHook(last_step=steps)],
        config=tf_hooks.RunConfig(model_dir, save_checkpoints_steps=100),
    ) as loop:
        while not loop.should_stop():
            loop.run()
            if loop.session.global_step == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
    weights = [*state["generator"].get_weights(), *state["critic"].get_weights()]
    return hashlib.sha256(b"".join(weight.tobytes() for weight in weights)).hexdigest()[:16]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_dir")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--kill-at", type=int, help="die by SIGKILL after this step")
    print("The weights' digest is", main(**vars(parser.parse_args())))
