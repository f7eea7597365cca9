"""Each kind of input, each argument of `fit`, `evaluate` and `predict`, and models that override those."""

import inspect

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from absl.testing import absltest, parameterized

from tests import helpers
from tests.parity import harness
from tests.parity.harness import BATCH, Case, arrays, batched, compiled

DROPS_BATCHES = "Keras drops some of a generator's first batches there, and how many is up to a thread."
NO_STRETCHES = "Keras fails on steps_per_execution."


def slices(x, y):
    return [(x[start : start + BATCH], y[start : start + BATCH]) for start in range(0, len(x), BATCH)]


class Batches(keras.utils.PyDataset):
    def __init__(self, x, y, **options):
        super().__init__(**options)
        self.batches = slices(x, y)

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def endless(x, y):
    while True:
        yield from slices(x, y)


def in_a_dict(x):
    return {"left": x[:, :1], "right": x[:, 1:]}


def on_a_dict():
    inputs = {"left": keras.Input((1,), name="left"), "right": keras.Input((3,), name="right")}
    return compiled(keras.Model(inputs, harness.network()(keras.layers.Concatenate()(list(inputs.values())))))


class Densified(keras.Model):
    def __init__(self):
        super().__init__()
        self.inner = harness.network()
        self.built = True

    def call(self, inputs):
        if isinstance(inputs, tf.SparseTensor):
            return self.inner(tf.sparse.to_dense(inputs))
        return self.inner(inputs.to_tensor(shape=[None, 4]))


def ragged(x):
    return tf.ragged.boolean_mask(x, x > -1)


def sparse(x):
    return tf.sparse.from_dense(np.maximum(x, 0))


def with_features(features, model):
    reason = "Keras' build before the callbacks fails on such a batch."
    return Case(model, lambda x, y: {"x": batched(features(x), y)}, features=features, not_on_two_replicas=reason)


def with_arguments(**facts):
    case = {name: facts.pop(name) for name in ("keeps_order", "not_on_two_replicas") if name in facts}
    return Case(data=lambda x, y: {**arrays(x, y), **facts}, **case)


def held_out():
    return tuple(part[:10] for part in harness.rows())


INPUTS = {
    "arrays": Case(data=arrays),
    "tensors": Case(data=lambda x, y: arrays(tf.constant(x), tf.constant(y))),
    "dict": Case(on_a_dict, lambda x, y: arrays(in_a_dict(x), y), features=in_a_dict),
    "pandas": Case(data=lambda x, y: arrays(pd.DataFrame(x), pd.Series(y[:, 0]))),
    "ragged": with_features(ragged, lambda: compiled(Densified())),
    "sparse": with_features(sparse, lambda: compiled(Densified())),
    "shuffled_dataset": Case(data=lambda x, y: {"x": batched(x, y).shuffle(9, seed=1)}, keeps_order=False),
    "generator": Case(
        data=lambda x, y: {"x": endless(x, y), "steps_per_epoch": len(slices(x, y))}, not_on_two_replicas=DROPS_BATCHES
    ),
    "py_dataset": Case(data=lambda x, y: {"x": Batches(x, y)}),
    "py_dataset_with_threads": Case(data=lambda x, y: {"x": Batches(x, y, workers=2)}),
}
if not helpers.OLD_KERAS:  # That counts an update when such data ends.
    INPUTS["unknown_length"] = Case(data=lambda x, y: {"x": batched(x, y).filter(lambda *_: True)})
    INPUTS["unknown_length_in_fours"] = Case(
        lambda: compiled(steps_per_execution=4), INPUTS["unknown_length"].data, not_on_two_replicas=NO_STRETCHES
    )

#: Arguments that do not get in each other's way share a case.
SEVERAL = {
    "validation": {"validation_data": held_out(), "validation_steps": 2, "validation_batch_size": 2, "verbose": 1},
    "epochs": {"initial_epoch": 1, "epochs": 3, "validation_data": held_out(), "validation_freq": [2]},
}
ARGUMENTS = {
    **{name: with_arguments(**arguments) for name, arguments in SEVERAL.items()},
    "validation_split": with_arguments(validation_split=0.2, keeps_order=False),
    "shuffle": with_arguments(shuffle=True, keeps_order=False),
    "class_weight": Case(data=lambda x, y: {**arrays(x, np.sign(y).clip(0)), "class_weight": {0: 0.5, 1: 2.0}}),
    "sample_weight": Case(data=lambda x, y: {**arrays(x, y), "sample_weight": np.abs(x[:, 0])}),
    "steps_per_epoch": Case(
        data=lambda x, y: {"x": batched(x, y).repeat(), "steps_per_epoch": 5, "epochs": 3}, keeps_order=False
    ),
    "run_eagerly": Case(lambda: compiled(run_eagerly=True)),
    "run_eagerly_in_fours": Case(
        lambda: compiled(run_eagerly=True, steps_per_execution=4), not_on_two_replicas=NO_STRETCHES
    ),
    "steps_per_execution": Case(lambda: compiled(steps_per_execution=4), not_on_two_replicas=NO_STRETCHES),
    "jit_compile": Case(lambda: compiled(jit_compile=True), not_on_two_replicas="Keras turns XLA off there."),
    "loss_weights": Case(lambda: compiled(loss_weights=0.5, weighted_metrics=["mse"])),
}
IN_OTHER_CASES = {*SEVERAL["validation"], *SEVERAL["epochs"], "weighted_metrics"}
IN_EVERY_CASE = {"self", "x", "y", "batch_size", "callbacks", "optimizer", "loss", "metrics", "auto_scale_loss"}


class OwnFit(keras.Sequential):
    def fit(self, x, y, **options):
        return super().fit(2 * x, y, **options)


class OwnEvaluate(keras.Sequential):
    def evaluate(self, x, y, **options):
        return {**super().evaluate(2 * x, y, **options), "more": 1.0}


class OwnLoss(keras.Sequential):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return super().compute_loss(x, y, y_pred, sample_weight, training) + 0.1 * keras.ops.mean(y_pred**2)


class OwnStep(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=data[1], y_pred=self(data[0], training=True))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.compute_metrics(*data, self(data[0]))
        return {"loss": loss, "largest": tf.reduce_max(self.weights[0])}


class OwnMaker(keras.Sequential):
    def make_train_function(self, force=False):
        vars(self)["was_made"] = True
        return super().make_train_function(force)


class OwnTestFunction(keras.Sequential):
    def make_test_function(self, force=False):
        if self.test_function is None:
            super().make_test_function()
            inner = self.test_function
            self.test_function = lambda iterator: {**inner(iterator), "more": 1.0}


def of_class(kind, data=harness.dataset):
    return Case(lambda: compiled(harness.network(kind=kind)), data)


OVERRIDES = {
    "fit": of_class(OwnFit, arrays),
    "evaluate": of_class(OwnEvaluate, ARGUMENTS["validation"].data),
    "compute_loss": of_class(OwnLoss),
    "train_step": of_class(OwnStep),
    "make_train_function": of_class(OwnMaker),
    "make_test_function": of_class(OwnTestFunction, ARGUMENTS["validation"].data),
}
#: For `evaluate`; `predict` takes those of them that it knows.
PASSES = {"plain": {}, "steps": {"steps": 3}, "verbose": {"verbose": 1}, "return_dict": {"return_dict": True}}
PASSES["sample_weight"] = {"sample_weight": np.abs(harness.rows()[0][:, 0])}


class CallsTest(harness.ParityTest):
    def test_no_argument_is_left_out(self):
        of_fit = {*ARGUMENTS, *IN_OTHER_CASES}
        for method, cases in (("fit", of_fit), ("compile", of_fit), ("evaluate", PASSES), ("predict", PASSES)):
            names = inspect.signature(getattr(keras.Model, method)).parameters
            self.assert_all_are_known(names, {*cases, *IN_EVERY_CASE, "kwargs"}, ())

    @harness.each_of(INPUTS, "generator" if helpers.OLD_KERAS else "unknown_length_in_fours")
    def test_input(self, case):
        self.check(case)

    @harness.each_of(ARGUMENTS, "run_eagerly_in_fours")
    def test_argument(self, case):
        self.check(case)

    @harness.each_of(OVERRIDES, "compute_loss")
    @helpers.long
    def test_override(self, case):
        self.check(case)

    @parameterized.parameters(helpers.sample([("default", 1), ("default", 4), ("mirrored", 1)], ("default", 4)))
    def test_evaluate_and_predict(self, strategy, steps_per_execution):
        model, (x, y) = (
            self.make(Case(lambda: compiled(steps_per_execution=steps_per_execution)), strategy),
            harness.rows(),
        )
        known_to_predict = inspect.signature(model.predict).parameters.keys()
        for name, options in PASSES.items():
            if name == "steps":
                # Keras rounds it up to whole groups.
                options = {"steps": 4}
            calls = [(model.evaluate, (x, y))] + [(model.predict, (x,))] * (options.keys() <= known_to_predict)
            for method, data in calls:
                results = []
                for hooks in ([], [helpers.Fetch("outputs/*", every_n_steps=3)]):
                    recorder = harness.Recorder()
                    result = method(*data, batch_size=BATCH, **{"verbose": 0, **options}, callbacks=[recorder, *hooks])
                    results.append((np.asarray(result).tolist(), recorder.calls))
                self.assertEqual(results[1], results[0], (name, method.__name__))


if __name__ == "__main__":
    absltest.main()
