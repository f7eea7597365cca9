"""A retrieval model of TensorFlow Recommenders, on tf_keras. Killed and run again, it ends with the same bits.

pip install --no-deps tf_keras tensorflow-recommenders
python examples/retrieval.py runs/a --kill-at 130
python examples/retrieval.py runs/a
python examples/retrieval.py runs/b
tf-hooks diff runs/a runs/b
"""

import argparse
import os
import signal

os.environ["TF_USE_LEGACY_KERAS"] = "1"  # Recommenders takes its Keras from `tf.keras`.

import numpy as np
import tensorflow as tf
import tensorflow_recommenders as tfrs

import tf_hooks

USERS = [f"user-{number}" for number in range(200)]
FILMS = [f"film-{number}" for number in range(100)]
GENRES = 10


def viewings(count, seed):
    """Returns made-up viewings in which each user keeps to one genre."""
    random = np.random.default_rng(seed)
    users = random.integers(len(USERS), size=count)
    films = users % GENRES + GENRES * random.integers(len(FILMS) // GENRES, size=count)
    return {"user": np.take(USERS, users), "film": np.take(FILMS, films), "weight": np.ones(count, "float32")}


def tower(name, vocabulary):
    layers = tf.keras.layers
    lookup = layers.StringLookup(vocabulary=vocabulary)
    return tf.keras.Sequential([lookup, layers.Embedding(len(vocabulary) + 1, 16), layers.Dropout(0.1)], name=name)


class TwoTowers(tfrs.Model):
    def __init__(self):
        super().__init__()
        self.users, self.films = tower("users", USERS), tower("films", FILMS)
        candidates = tf.data.Dataset.from_tensor_slices(FILMS).batch(50).map(self.films)
        self.task = tfrs.tasks.Retrieval(metrics=tfrs.metrics.FactorizedTopK(candidates, ks=[10]))

    def compute_loss(self, features, training=False):
        users, films = self.users(features["user"], training=training), self.films(features["film"], training=training)
        return self.task(users, films, sample_weight=features["weight"], compute_metrics=not training)


class KillAt(tf_hooks.Hook):
    """Stands for a machine that goes away without warning."""

    def __init__(self, step):
        super().__init__(every_n_steps=step)

    def after_run(self, run_context, run_values):
        os.kill(os.getpid(), signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model_dir")
    parser.add_argument("--kill-at", type=int)
    arguments = parser.parse_args()
    tf.keras.utils.set_random_seed(0)
    model = TwoTowers()
    model.compile(optimizer=tf.keras.optimizers.Adagrad(0.1))

    rows = viewings(3200, seed=0)
    rows["weight"][1000] = np.nan
    train = tf.data.Dataset.from_tensor_slices(rows).shuffle(1000, seed=0).batch(64)
    held_out = tf.data.Dataset.from_tensor_slices(viewings(500, seed=1)).batch(250)
    config = tf_hooks.RunConfig(arguments.model_dir, save_checkpoints_steps=40)
    hooks = [*tf_hooks.standard_hooks(config), tf_hooks.NumericsGuard("skip")]
    if arguments.kill_at:
        hooks.append(KillAt(arguments.kill_at))
    model.fit(train, epochs=4, verbose=0, callbacks=hooks)
    results = model.evaluate(held_out, verbose=0, return_dict=True)
    print(f"Among the ten best of 100 films: {results['factorized_top_k/top_10_categorical_accuracy']:.0%}")


if __name__ == "__main__":
    main()
