"""Two workers and two parameter servers: the pace against tf_keras' own `fit`, and the chief's memory."""

import os
import statistics
import tempfile
import time

import numpy as np

import tf_hooks
from benchmarks import measure

STEPS, EPOCHS, BATCH, WIDTH = 500, 4, 128, 32
SMALL, LARGE = 400_000, 4_000_000


def _model(keras, rows):
    ids, numbers = keras.Input((8,), dtype="int64"), keras.Input((16,))
    vectors = keras.layers.Flatten()(keras.layers.Embedding(rows, WIDTH)(ids))
    hidden = keras.layers.Dense(128, "relu")(keras.layers.Concatenate()([vectors, numbers]))
    model = keras.Model([ids, numbers], keras.layers.Dense(1, "sigmoid")(keras.layers.Dense(64, "relu")(hidden)))
    model.compile(keras.optimizers.Adagrad(0.05), "binary_crossentropy", metrics=["accuracy"])
    return model


def _data(rows):
    import tensorflow as tf

    random, count = np.random.default_rng(0), 50 * BATCH
    features = random.integers(0, rows, (count, 8)), random.random((count, 16), "float32")
    labels = random.integers(0, 2, (count, 1)).astype("float32")
    return tf.data.Dataset.from_tensor_slices((features, labels)).batch(BATCH).cache().repeat().prefetch(2)


def _pace(which, folder):
    """Returns the steps per second of each epoch but the first."""
    config = tf_hooks.RunConfig(folder)
    if which == "bare tf_keras" and config.is_chief:
        import tensorflow as tf

        os.environ["GRPC_FAIL_FAST"] = "use_caller"
        partitioner = tf.distribute.experimental.partitioners.MinSizePartitioner(max_shards=2)
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver(rpc_layer="grpc")
        strategy = tf.distribute.ParameterServerStrategy(resolver, partitioner)
    else:
        strategy = tf_hooks.make_strategy(config)
    import keras
    import tf_keras

    front_end, marks = tf_keras if "tf_keras" in which else keras, []
    hooks = [front_end.callbacks.LambdaCallback(on_epoch_end=lambda *_: marks.append(time.perf_counter()))]
    if which != "bare tf_keras":
        hooks += tf_hooks.standard_hooks(config)
    if "guard" in which:
        hooks.append(tf_hooks.NumericsGuard())
    with strategy.scope():
        model = _model(front_end, SMALL)
    model.fit(_data(SMALL), epochs=EPOCHS, steps_per_epoch=STEPS, shuffle=False, verbose=0, callbacks=hooks)
    return (STEPS / np.diff(marks)).tolist()


def _peak(rows, folder):
    """Returns the chief's peak after it has trained and saved, resumed, and warm-started another model."""
    strategy = tf_hooks.make_strategy()
    import keras

    for last_step in (20, 40):
        with strategy.scope():
            model = _model(keras, rows)
        hooks = [*tf_hooks.standard_hooks(tf_hooks.RunConfig(folder)), tf_hooks.StopAtStepHook(last_step=last_step)]
        model.fit(_data(rows), steps_per_epoch=100, shuffle=False, verbose=0, callbacks=hooks)
    tf_hooks.warm_start(model, folder)
    return measure.peak_megabytes()


def _on_a_cluster(function, argument):
    from tf_hooks import testing

    with tempfile.TemporaryDirectory() as folder:
        # TensorFlow's own strategy does not tell the other tasks that the job has ended.
        chief = testing.run_cluster(function, [argument, folder], ps=2, timeout_secs=900, check=False)["chief-0"]
    if chief.value is None:
        raise RuntimeError(chief.traceback or chief.output)
    return chief.value


def pace(rounds):
    variants = ["bare tf_keras", "standard hooks", "standard hooks on tf_keras", "standard hooks and a guard"]
    rates = {name: [] for name in variants}
    for index in range(rounds):
        for name in variants[::-1] if index % 2 else variants:
            rates[name].append(statistics.median(_on_a_cluster(_pace, name)))
    bare = rates.pop(variants[0])
    print(f"\nOn two workers and two servers, bare tf_keras takes {measure.spread(bare, ' steps a second')}")
    for name, own in rates.items():
        print(f"  {name}: {measure.spread(np.divide(own, bare))} times as many")


def memory():
    small, large = (_on_a_cluster(_peak, rows) for rows in (SMALL, LARGE))
    sizes = [rows * WIDTH * 4 / 1e6 for rows in (SMALL, LARGE)]
    print(f"\nWith tables of {sizes[0]:.0f} and {sizes[1]:.0f} MB, the chief's peak is {small:.0f} and {large:.0f} MB")
    print(f"  it grows by {(large - small) / sizes[1]:.2f} of the larger table")
