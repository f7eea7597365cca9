"""A port of a `DNNLinearCombinedClassifier` job that ran on parameter servers. The same script runs on one machine.

python examples/wide_and_deep.py runs/alone
tf-hooks launch --workers 2 --ps 2 --evaluator --restarts 1 -- python examples/wide_and_deep.py runs/cluster --trouble

With --trouble a worker is killed, which the job outlasts; and then a server, after which it is restarted and resumes.
"""

import argparse
import os
import pathlib
import signal

import numpy as np

import tf_hooks

USERS, ITEMS, CROSSES, STEPS, BATCH = 20_000, 500, 100_000, 1500, 256


def clicks(rows, seed):
    """Made-up clicks. A few users account for most rows, and each likes one genre of item."""
    tastes, random = np.random.default_rng(0), np.random.default_rng(seed)
    genre_of_user, genre_of_item = tastes.integers(0, 4, USERS), tastes.integers(0, 4, ITEMS)
    appeal = tastes.normal(size=ITEMS)
    user, item, price = (
        (USERS * random.random(rows) ** 6).astype(int),
        random.integers(0, ITEMS, rows),
        random.random(rows),
    )
    logit = appeal[item] + 2 * (genre_of_user[user] == genre_of_item[item]) - 2 * price
    features = {"user": user, "item": item, "genre": genre_of_item[item], "price": price.astype("float32")}
    clicked = random.random(rows) < 1 / (1 + np.exp(-logit))
    return {name: column[:, None] for name, column in features.items()}, clicked.astype("float32")[:, None]


def build_model():
    import keras
    from keras import layers

    inputs = {name: keras.Input((1,), dtype="int64", name=name) for name in ("user", "item", "genre")}
    inputs["price"] = keras.Input((1,), name="price")

    def embedded(ids, rows, width, name, **options):
        return layers.Flatten()(layers.Embedding(rows, width, name=name, **options)(ids))

    # linear_feature_columns=[crossed_column(["user", "genre"], CROSSES), item]
    crossed = layers.HashedCrossing(CROSSES)([inputs["user"], inputs["genre"]])
    wide = [
        embedded(crossed, CROSSES, 1, "linear_user_x_genre", embeddings_initializer="zeros"),
        embedded(inputs["item"], ITEMS, 1, "linear_item", embeddings_initializer="zeros"),
    ]
    # dnn_feature_columns=[embedding_column(user, 16), embedding_column(item, 8), price], dnn_hidden_units=[32]
    # The two large tables are split over the servers, with no partitioner to ask for that.
    vectors = [
        embedded(inputs["user"], USERS, 16, "user_embedding"),
        embedded(inputs["item"], ITEMS, 8, "item_embedding"),
    ]
    deep = layers.Dense(1)(layers.Dense(32, "relu")(layers.Concatenate()([*vectors, inputs["price"]])))
    model = keras.Model(inputs, layers.Add()([*wide, deep]))
    optimizer = keras.optimizers.Adagrad(0.05, initial_accumulator_value=1e-4)
    model.compile(optimizer, keras.losses.BinaryCrossentropy(from_logits=True))
    return model


def kill_once(step, task, pids):
    """Returns a hook that kills a task of this machine after a step, unless an earlier run has."""

    class Kill(tf_hooks.Hook):
        can_wait = True

        def after_run(self, run_context, run_values):
            if run_context.step == step and not (pids / f"{task}.killed").exists():
                (pids / f"{task}.killed").touch()
                os.kill(int((pids / task).read_text()), signal.SIGKILL)

    return Kill(every_n_steps=step)


def run(model_dir, seed=0, trouble=False):
    """Returns the last held-out loss, on a task that has evaluated."""
    config = tf_hooks.RunConfig(model_dir, save_checkpoints_steps=500, log_step_count_steps=250, tf_random_seed=seed)
    pids = pathlib.Path(f"{model_dir}.pids")
    if trouble:
        pids.mkdir(parents=True, exist_ok=True)
        (pids / f"{config.task_type}-{config.task_id}").write_text(str(os.getpid()))
    # A worker or a server goes no further than this line.
    with tf_hooks.make_strategy(config).scope():
        model = build_model()
    hooks = [kill_once(300, "worker-1", pids), kill_once(700, "ps-0", pids)] if trouble else []
    train = tf_hooks.TrainSpec(clicks(STEPS * BATCH, seed=1), STEPS, hooks, batch_size=BATCH)
    held_out = tf_hooks.EvalSpec(clicks(10_000, seed=2), steps=None, throttle_secs=1, timeout_secs=600)
    results, _ = tf_hooks.train_and_evaluate(model, config, train, held_out)
    return results and results["loss"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model_dir")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trouble", action="store_true")
    loss = run(**vars(parser.parse_args()))
    if loss is not None:
        print(f"Held-out loss: {loss:.4f}")
