"""Each of tf_keras' optimizers and callbacks, its random layers, and its ways to take data and to write a step."""

import functools
from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import absltest

from tests import helpers
from tests.parity import harness
from tests.parity.harness import Case

tf_keras = helpers.tf_keras()
callbacks, layers, optimizers = tf_keras.callbacks, tf_keras.layers, tf_keras.optimizers


def network(*middle, built=True):
    stack = [layers.Dense(8, "tanh", name="hidden"), *middle, layers.Dense(1, name="out")]
    return tf_keras.Sequential([tf_keras.Input((4,))] * built + stack)


def compiled(model=None, optimizer=None, **options):
    model = model or network()
    model.compile(optimizer or optimizers.SGD(0.02, momentum=0.5), **{"loss": "mse", "metrics": ["mae"], **options})
    return model


def noisy(seed=5, **options):
    random = layers.Dropout(0.3), layers.GaussianNoise(0.1, seed=seed), layers.GaussianDropout(0.1)
    return compiled(network(layers.BatchNormalization(), *random), **options)


def with_optimizer(make):
    return Case(lambda: compiled(optimizer=make()))


def decaying():
    return optimizers.schedules.ExponentialDecay(0.05, 3, 0.5)


def scaling(inner):
    return tf_keras.mixed_precision.LossScaleOptimizer(inner, initial_scale=8.0, dynamic_growth_steps=5)


OPTIMIZERS = {
    "Adadelta": lambda: optimizers.Adadelta(decaying()),
    "Adafactor": lambda: optimizers.Adafactor(0.02),
    "Adagrad": lambda: optimizers.Adagrad(0.02, clipvalue=0.1),
    "Adam": lambda: optimizers.Adam(0.02, amsgrad=True),
    "AdamW": lambda: optimizers.AdamW(0.02, weight_decay=0.1, global_clipnorm=0.1),
    "Adamax": lambda: optimizers.Adamax(0.02, clipnorm=0.1),
    "Ftrl": lambda: optimizers.Ftrl(0.02),
    "Lion": lambda: optimizers.Lion(0.02),
    "Nadam": lambda: optimizers.Nadam(0.02),
    "RMSprop": lambda: optimizers.RMSprop(0.02, momentum=0.5, centered=True, use_ema=True, ema_momentum=0.5),
    "SGD": lambda: optimizers.SGD(0.02, use_ema=True, ema_overwrite_frequency=5),
    "LossScaleOptimizer": lambda: scaling(optimizers.Adam(0.02)),
}
LEGACY = {
    "Adadelta": lambda: optimizers.legacy.Adadelta(decaying()),
    "Adagrad": lambda: optimizers.legacy.Adagrad(0.02, clipvalue=0.1),
    "Adam": lambda: optimizers.legacy.Adam(0.02, amsgrad=True, decay=0.1),
    "Adamax": lambda: optimizers.legacy.Adamax(0.02, clipnorm=0.1),
    "Ftrl": lambda: optimizers.legacy.Ftrl(0.02),
    "Nadam": lambda: optimizers.legacy.Nadam(0.02),
    "RMSprop": lambda: optimizers.legacy.RMSprop(0.02, momentum=0.5, centered=True),
    "SGD": lambda: optimizers.legacy.SGD(0.02, momentum=0.5, nesterov=True),
    "LossScaleOptimizer": lambda: scaling(optimizers.legacy.Adam(0.02)),
}


def validated(x, y):
    return {"x": harness.batched(x, y), "validation_data": harness.batched(*harness.rows()).take(2), "epochs": 3}


#: Those that leave the weights alone share a case.
ONLOOKERS = {
    "BackupAndRestore": lambda folder: callbacks.BackupAndRestore(str(folder / "backup")),
    "CSVLogger": lambda folder: callbacks.CSVLogger(folder / "log.csv"),
    "History": lambda _: callbacks.History(),
    "LambdaCallback": lambda _: callbacks.LambdaCallback(on_epoch_end=lambda _, logs: logs.update(added=1.0)),
    "ModelCheckpoint": lambda folder: callbacks.ModelCheckpoint(str(folder / "{epoch}.h5"), save_freq=5),
    "ProgbarLogger": lambda _: callbacks.ProgbarLogger("steps"),
    "RemoteMonitor": lambda _: callbacks.RemoteMonitor("http://127.0.0.1:9"),
    "TensorBoard": lambda folder: callbacks.TensorBoard(folder / "board", 1, update_freq=2),
    "TerminateOnNaN": lambda _: callbacks.TerminateOnNaN(),
}
STEERSMEN = {
    "EarlyStopping": lambda _: callbacks.EarlyStopping(min_delta=9.0, patience=2, restore_best_weights=True),
    "LearningRateScheduler": lambda _: callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
    "ReduceLROnPlateau": lambda _: callbacks.ReduceLROnPlateau(patience=1, min_delta=9.0),
}
EXCUSED = {
    "BaseLogger": "It is for the fit of Keras 1, and raises in this one.",
    "Callback": "It is the base of the others.",
    "SidecarEvaluatorModelExport": "It is for SidecarEvaluator, and not for fit.",
}


def together(makers, folder):
    return [make(folder) for make in makers.values()]


class Unfreezing(callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 1 and not self.model.get_layer("hidden").trainable:
            self.model.get_layer("hidden").trainable = True
            compiled(self.model, optimizers.RMSprop(0.02))
            self.model.make_train_function(force=True)


def frozen():
    model = network(layers.Dropout(0.3))
    model.get_layer("hidden").trainable = False
    return compiled(model)


class OwnStep(tf_keras.Sequential):
    """As the guides of Keras 2 write it."""

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            predictions = self(x, training=True)
            loss = self.compiled_loss(y, predictions, regularization_losses=self.losses)
        weights = self.trainable_variables
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        self.compiled_metrics.update_state(y, predictions)
        return {metric.name: metric.result() for metric in self.metrics}


class Penalized(layers.Layer):
    def call(self, inputs):
        size = tf.reduce_mean(inputs**2)
        if size > 0.3:
            inputs = inputs / 2
        self.add_loss(0.1 * size)
        self.add_metric(size, name="size")
        return inputs


class Batches(tf_keras.utils.Sequence):
    def __init__(self, x, y):
        self.batches = list(harness.batched(x, y).as_numpy_iterator())

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def embedded(make_optimizer):
    ids = layers.Lambda(lambda x: tf.cast(tf.abs(x) * 3, tf.int32) % 5)
    stack = [tf_keras.Input((4,)), ids, layers.Embedding(5, 3), layers.LSTM(3, dropout=0.2), layers.Dense(1)]
    return compiled(tf_keras.Sequential(stack), make_optimizer())


def in_half_precision():
    return compiled(network(layers.Dense(8, dtype="mixed_float16")), scaling(optimizers.Adam(0.02)))


def weighted(x, y):
    return {**harness.arrays(x, y), "sample_weight": np.abs(x[:, 0])}


def endless(x, y):
    return {"x": harness.batched(x, y).repeat(), "steps_per_epoch": 5, "epochs": 3}


CASES = {
    **{name: with_optimizer(make) for name, make in OPTIMIZERS.items()},
    **{f"legacy_{name}": with_optimizer(make) for name, make in LEGACY.items()},
    "onlookers": Case(compiled, validated, functools.partial(together, ONLOOKERS)),
    "steersmen": Case(compiled, validated, functools.partial(together, STEERSMEN)),
    "recompiles": Case(frozen, callbacks=lambda _: [Unfreezing()], not_on_two_replicas="It is out of the scope."),
    "random_layers": Case(noisy, weighted),
    "steps_per_execution": Case(functools.partial(noisy, None, steps_per_execution=4)),
    "xla": Case(functools.partial(compiled, jit_compile=True), not_on_two_replicas="tf_keras fails there."),
    "eager": Case(functools.partial(compiled, run_eagerly=True)),
    "own_step": Case(lambda: compiled(OwnStep([tf_keras.Input((4,)), layers.Dense(1)]))),
    "added_losses": Case(lambda: compiled(network(Penalized()))),
    "half_precision": Case(in_half_precision),
    "sparse_gradients": Case(functools.partial(embedded, OPTIMIZERS["Adagrad"])),
    "legacy_sparse_gradients": Case(functools.partial(embedded, optimizers.legacy.Adam)),
    "shuffled_arrays": Case(compiled, lambda x, y: {**harness.arrays(x, y), "shuffle": True}, keeps_order=False),
    "sequence": Case(compiled, lambda x, y: {"x": Batches(x, y)}),
    "endless": Case(compiled, endless, keeps_order=False),
}


class TfKerasTest(harness.ParityTest):
    package = tf_keras

    def test_none_is_left_out(self):
        for module, cases in ((optimizers, OPTIMIZERS), (optimizers.legacy, LEGACY)):
            self.assert_all_are_known(harness.public(module, module.Optimizer) - {"Optimizer"}, cases, ["OptimizerV2"])
        self.assert_all_are_known(harness.public(callbacks, callbacks.Callback), {*ONLOOKERS, *STEERSMEN}, EXCUSED)

    @harness.each_of(CASES, "random_layers")
    @helpers.long
    def test(self, case):
        # RemoteMonitor's server.
        with mock.patch("requests.post"):
            self.check(case)


if __name__ == "__main__":
    absltest.main()
