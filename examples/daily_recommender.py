"""Retrains a recommender on three days of TFRecords in one folder, while new users and films keep coming.

    python examples/daily_recommender.py runs/films --kill-at 150   # dies on the second day
    python examples/daily_recommender.py runs/films                 # ends with the bits of an undisturbed run

Each day's job is `train_on(day)`. A scheduler would call that once a day, and again after a kill.
"""

import argparse
import collections
import glob
import os
import signal

import keras
import numpy as np
import tensorflow as tf

import tf_hooks

DAYS, SHARDS, RATINGS = 3, 4, 3200
FEATURES = {
    "user": tf.io.FixedLenFeature((), tf.string),
    "film": tf.io.FixedLenFeature((), tf.string),
    "rating": tf.io.FixedLenFeature((), tf.float32),
}


def write_day(folder, day):
    """Each day brings ten more users and five more films."""
    tastes, genres = np.random.default_rng(0).normal(size=(2, 100, 2))
    random = np.random.default_rng(day)
    os.makedirs(folder, exist_ok=True)
    for shard in range(SHARDS):
        with tf.io.TFRecordWriter(f"{folder}/{shard}.tfrecord") as writer:
            for user, film in random.integers([30 + 10 * day, 20 + 5 * day], size=(RATINGS // SHARDS, 2)):
                example = tf.train.Example()
                example.features.feature["user"].bytes_list.value.append(b"user %d" % user)
                example.features.feature["film"].bytes_list.value.append(b"film %d" % film)
                example.features.feature["rating"].float_list.value.append(tastes[user] @ genres[film])
                writer.write(example.SerializeToString(deterministic=True))


def parse(records):
    columns = tf.io.parse_example(records, FEATURES)
    return (columns["user"], columns["film"]), columns["rating"]


def build_model(paths):
    """The commonest tokens come first, so most of them have another index each day."""
    names, _ = next(iter(tf.data.TFRecordDataset(paths).batch(RATINGS).map(parse)))
    inputs, embedded = [], []
    for kind, column in zip(("user", "film"), names, strict=True):
        tokens = [token.decode() for token, _ in collections.Counter(column.numpy()).most_common()]
        lookup = keras.layers.StringLookup(vocabulary=tokens, name=f"{kind}s")
        table = keras.layers.Embedding(lookup.vocabulary_size(), 4, name=f"{kind}_table")
        inputs.append(keras.Input((), dtype="string"))
        embedded.append(table(lookup(inputs[-1])))
    model = keras.Model(inputs, keras.layers.Dot(-1)(embedded))
    model.compile(keras.optimizers.Adam(0.03), "mse", jit_compile=False)
    return model


def train_on(folder, model_dir, more_hooks=()):
    keras.utils.set_random_seed(0)
    model = build_model(sorted(glob.glob(f"{folder}/*.tfrecord")))
    records = tf.data.Dataset.list_files(f"{folder}/*.tfrecord").interleave(tf.data.TFRecordDataset, 2)
    data = records.shuffle(500).batch(32).map(parse)
    hooks = [
        *tf_hooks.standard_hooks(tf_hooks.RunConfig(model_dir)),
        tf_hooks.CheckpointSaverHook(model_dir, save_steps=20, on_new_data="continue"),
    ]
    history = model.fit(data, shuffle=False, verbose=0, callbacks=[*hooks, *more_hooks])
    return model, history.history["loss"][-1]


class Kill(tf_hooks.Hook):
    def after_run(self, run_context, run_values):
        os.kill(os.getpid(), signal.SIGKILL)


def main(root, kill_at=None):
    """Returns the last model, and each day's loss. Like a scheduler, it keeps a note of the days that are done."""
    model, losses = None, {}
    for day in range(DAYS):
        if not os.path.exists(done := f"{root}/day-{day}/done"):
            write_day(f"{root}/day-{day}", day)
            hooks = [] if kill_at is None else [Kill(every_n_steps=kill_at)]
            model, losses[day] = train_on(f"{root}/day-{day}", f"{root}/model", hooks)
            print(f"Day {day + 1}: {model.get_layer('users').vocabulary_size() - 1} users, loss {losses[day]:.3f}")
            open(done, "w").close()
    return model, losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("root")
    parser.add_argument("--kill-at", type=int, help="the step after which the process kills itself")
    main(**vars(parser.parse_args()))
