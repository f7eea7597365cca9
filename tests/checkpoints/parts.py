"""Jobs made of parts that keep state in odd places. Each call of `Job.start` stands for a new process."""

import dataclasses
import pathlib
import random

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import tf_hooks
from tests import helpers
from tf_hooks import testing

BATCH, BATCHES, EPOCHS = 4, 6, 3


class Custom(keras.Layer):
    def compute_output_shape(self, shape):
        return shape


class Counting(Custom):
    """Adds to each row how often its kind has been seen."""

    def __init__(self, table, holds_it=True):
        super().__init__()
        self.get_table = lambda: table
        if holds_it:
            self.table = table

    def call(self, rows, training=False):
        keys = tf.cast(rows[:, 0] > 0, tf.int64) + 1
        counts = tf.reshape(self.get_table().lookup(keys), [-1])
        if training:
            self.get_table().insert(keys, counts + 0.01)
        return rows + tf.cast(counts[:, None], rows.dtype)


class Drifting(Custom):
    """Keeps a running mean in a variable that only `get_variable` leads to."""

    def __init__(self, get_variable, module=None):
        super().__init__()
        self.get_variable, self.module = get_variable, module

    def call(self, rows, training=False):
        if training:
            self.get_variable().assign(0.9 * self.get_variable() + 0.1 * tf.reduce_mean(rows))
        return rows - self.get_variable()


class Noisy(Custom):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def call(self, rows, training=False):
        return rows + 0.1 * self.draw(tf.shape(rows)) if training else rows


class Tokens(Custom):
    """Embeds the sign of the first feature, through a vocabulary that each process adapts in another order."""

    def __init__(self, starts):
        super().__init__()
        self.lookup, self.embedding = layers.IntegerLookup(), layers.Embedding(3, 4)
        self.lookup.adapt(np.array([5, 5, 6] if starts % 2 else [6, 6, 5]))

    def build(self, shape):
        self.embedding.build((None,))

    def call(self, rows):
        return rows + self.embedding(self.lookup(tf.cast(rows[:, 0] > 0, tf.int64) + 5))


def running_mean():
    return tf.Variable(
        0.0,
        trainable=False,
        aggregation=tf.VariableAggregation.MEAN,
        synchronization=tf.VariableSynchronization.ON_READ,
    )


def in_a_module(_):
    module = tf.Module()
    module.mean = running_mean()
    return [Drifting(lambda: module.mean, module)]


def in_closures(_):
    first, second = running_mean(), running_mean()
    return [Drifting(lambda: first), layers.Activation("tanh"), Drifting(lambda: second)]


def mutable_table():
    return tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)


def dense_table():
    return tf.lookup.experimental.DenseHashTable(tf.int64, tf.float32, 0.0, -1, -2, initial_num_buckets=8)


def recurrent(layer):
    return [layers.Reshape((2, 2)), layer]


#: Each takes how often the job has been started, and gives layers from four features to four.
LAYERS = {
    "dropout": lambda _: [layers.Dropout(0.3)],
    "batch_norm": lambda _: [layers.BatchNormalization()],
    "stateful_rnn": lambda _: recurrent(layers.SimpleRNN(4, stateful=True, unroll=True)),
    "bidirectional": lambda _: recurrent(layers.Bidirectional(layers.SimpleRNN(2, unroll=True))),
    "table": lambda _: [Counting(mutable_table())],
    "dense_table": lambda _: [Counting(dense_table())],
    "table_in_a_closure": lambda _: [Counting(mutable_table(), holds_it=False)],
    "module": in_a_module,
    "closures": in_closures,
    "generator": lambda _: [Noisy(tf.random.Generator.from_seed(1).normal)],
    "vocabulary": lambda starts: [Tokens(starts)],
    "random_op": lambda _: [Noisy(tf.random.normal)],
}
#: Replicas would race for a table, and Keras gives a stateful layer the whole batch's size.
ONE_REPLICA = {"stateful_rnn", "table", "dense_table", "table_in_a_closure"}


def several_optimizers():
    by_name = keras.optimizers.OptimizerMap(keras.optimizers.Adam(0.01), {".*out/.*": keras.optimizers.RMSprop(0.02)})
    return keras.optimizers.MultiOptimizer(by_name)


OPTIMIZERS = {
    "adam": lambda: keras.optimizers.Adam(0.01),
    "schedule": lambda: keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.05, 20), momentum=0.5),
    "scaled": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.01), dynamic_growth_steps=5),
    "accumulated": lambda: keras.optimizers.Adam(0.01, gradient_accumulation_steps=2),
    "averaged": lambda: keras.optimizers.SGD(0.05, use_ema=True, ema_momentum=0.8),
}
if hasattr(keras.optimizers, "MultiOptimizer"):
    OPTIMIZERS["several"] = several_optimizers
    OPTIMIZERS["several_scaled"] = lambda: keras.optimizers.LossScaleOptimizer(several_optimizers(), 8.0)


class Weighted(keras.Loss):
    def __init__(self):
        super().__init__()
        self.weight = keras.Variable(1.0, trainable=False, name="weight")

    def call(self, labels, predictions):
        return self.weight * keras.ops.mean((labels - predictions) ** 2, -1)


class Annealing(keras.callbacks.Callback):
    """Sets the loss's weight from a count of its own, and from both global random generators."""

    epochs_begun = 0

    def on_epoch_begin(self, epoch, logs=None):
        self.epochs_begun += 1
        self.model.loss.weight.assign(1 / self.epochs_begun + 0.1 * random.random() + 0.1 * np.random.rand())


CALLBACKS = {
    "annealing": Annealing,
    "plateau": lambda: keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=9.0),
    "scheduler": lambda: keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.8 * rate),
    "best_weights": lambda: keras.callbacks.EarlyStopping("loss", 9.0, patience=9, restore_best_weights=True),
    "swap_averages": lambda: keras.callbacks.SwapEMAWeights(swap_on_epoch=True),
}


def fits(callback, optimizer):
    if callback == "swap_averages":
        return optimizer == "averaged"
    return callback not in ("plateau", "scheduler") or optimizer in ("adam", "accumulated", "averaged")


def rows():
    return helpers.data(BATCHES, BATCH)


def batched():
    return tf.data.Dataset.from_tensor_slices(rows()).shuffle(10, seed=1).batch(BATCH, drop_remainder=True)


class Classic(keras.utils.PyDataset):
    """Shuffles in place and adds noise, both from NumPy's global generator."""

    def __init__(self):
        super().__init__()
        self.order = np.arange(BATCHES * BATCH)

    def __len__(self):
        return BATCHES

    def __getitem__(self, index):
        x, y = (part[self.order[BATCH * index : BATCH * (index + 1)]] for part in rows())
        return x + np.random.normal(0, 0.1, x.shape).astype("float32"), y

    def on_epoch_end(self):
        np.random.shuffle(self.order)


def augmented():
    layer = layers.GaussianNoise(0.1, seed=3)
    return {"x": batched().map(lambda x, y: (layer(x, training=True), y)).prefetch(2)}


def with_a_random_op():
    return {"x": batched().map(lambda x, y: (x + 0.1 * tf.random.normal(tf.shape(x), seed=2), y))}


def validated_on_itself():
    data = batched()
    return {"x": data, "validation_data": data.take(1)}


#: Each gives the arguments of `fit`.
INPUTS = {
    "arrays": lambda: {"x": rows()[0], "y": rows()[1], "batch_size": BATCH, "shuffle": True},
    "shuffled": lambda: {"x": batched(), "validation_data": helpers.data(1, BATCH, seed=1)},
    "endless": lambda: {"x": batched().repeat().prefetch(3), "steps_per_epoch": BATCHES},
    "ordered": lambda: {"x": tf.data.Dataset.from_tensor_slices(rows()).batch(BATCH, True)},
    "unknown_length": lambda: {"x": batched().filter(lambda *_: True)},
    "augmented": augmented,
    "py_dataset": lambda: {"x": Classic()},
    "random_map": with_a_random_op,
    "validated_on_itself": validated_on_itself,
}
#: The parts with which a resume may be inexact, and what the warning says.
WARNINGS = {
    "validated_on_itself": "validation_data is cut from the shuffled training data",
}


def write_shards(folder):
    for shard in range(4):
        with tf.io.TFRecordWriter(f"{folder}/{shard}.tfrecord") as writer:
            for number in range(shard, 2000, 4):
                writer.write(str(number))


def records(folder, features=tf.ones, buffer=50):
    """Each row's label is its number."""
    files = tf.data.Dataset.from_tensor_slices(sorted(map(str, pathlib.Path(folder).glob("*.tfrecord"))))
    rows = files.shuffle(4, seed=1).repeat().interleave(tf.data.TFRecordDataset, 2).shuffle(buffer, seed=2)
    return rows.map(lambda text: (features([4]), tf.strings.to_number([text]))).batch(6).prefetch(2)


@dataclasses.dataclass
class Job:
    layers: tuple = ()
    optimizer: str = "adam"
    callbacks: tuple = ()
    input: str = "endless"
    strategy: str = "default"
    steps_per_execution: int = 1
    run_eagerly: bool = False
    starts: int = 0

    @property
    def warnings(self):
        return [text for part, text in WARNINGS.items() if part in (*self.layers, self.input)]

    def model(self):
        keras.utils.set_random_seed(0)
        with testing.get_strategy(self.strategy).scope():
            middle = [layer for name in self.layers for layer in LAYERS[name](self.starts)]
            first = keras.Input((4,), batch_size=BATCH if "stateful_rnn" in self.layers else None)
            model = keras.Sequential([first, layers.Dense(4), *middle, layers.Dense(1, name="out")])
            options = {"steps_per_execution": self.steps_per_execution, "run_eagerly": self.run_eagerly}
            model.compile(OPTIMIZERS[self.optimizer](), Weighted(), jit_compile=False, **options)
        return model

    def start(self, folder=None, more=(), **saver):
        """Returns the model and its `History`."""
        model = self.model()
        self.starts += 1
        arguments = INPUTS[self.input]()
        callbacks = [*(CALLBACKS[name]() for name in self.callbacks), *more]
        if folder is not None:
            callbacks.append(tf_hooks.CheckpointSaverHook(folder, **{"save_steps": 4, **saver}))
        history = model.fit(**{"epochs": EPOCHS, "shuffle": False, **arguments}, callbacks=callbacks, verbose=0)
        return model, history
