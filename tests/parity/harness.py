"""Holds a `fit` with hooks against one without, in four ways."""

import dataclasses
import inspect
import shutil
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf
from absl.testing import parameterized

import tf_hooks
from tests import helpers
from tf_hooks import testing
from tf_hooks.frontends import keras_kinds

BATCH, ROWS = 4, 22
SAVED_AT = 8


def rows():
    return tuple(part[:ROWS] for part in helpers.data(6, BATCH))


def with_a_bad_batch(x, y):
    """Returns the same batches, and a third one between them whose labels are NaN."""
    at = 2 * BATCH
    return np.insert(x, at, x[:BATCH], axis=0), np.insert(y, at, np.full_like(y[:BATCH], np.nan), axis=0)


def network(*middle, kind=keras.Sequential):
    hidden = keras.layers.Dense(8, "tanh", name="hidden")
    return kind([keras.Input((4,)), hidden, *middle, keras.layers.Dense(1, name="out")])


def compiled(model=None, optimizer=None, **options):
    model = model or network()
    options = {"loss": "mse", "metrics": ["mae"], "jit_compile": False, **options}
    model.compile(optimizer or keras.optimizers.SGD(0.02, momentum=0.5), **options)
    return model


def arrays(x, y):
    return {"x": x, "y": y, "batch_size": BATCH}


def batched(x, y):
    return tf.data.Dataset.from_tensor_slices((x, y)).batch(BATCH)


def dataset(x, y):
    return {"x": batched(x, y)}


@dataclasses.dataclass
class Case:
    #: Returns a compiled model.
    model: Callable = compiled
    #: From features and labels to arguments of `fit`.
    data: Callable = dataset
    #: From a folder to Keras' callbacks.
    callbacks: Callable = lambda folder: []
    #: From features to what `predict` takes.
    features: Callable = lambda x: x
    #: Whether the same rows make the same batches and epochs when one more batch is put among them.
    keeps_order: bool = True
    #: Why a bare `fit` is no measure on two replicas, if it is not.
    not_on_two_replicas: str = ""
    #: Whether `make test` too runs it on two replicas.
    is_about_replicas: bool = False


def public(module, base):
    return {kind.__name__ for kind in vars(module).values() if inspect.isclass(kind) and issubclass(kind, base)}


def each_of(cases, *quick):
    """Makes a test of each case under `make test-all`, and otherwise of the quick ones."""
    return parameterized.named_parameters(
        (f"_{name}", cases[name]) for name in helpers.sample(cases, *quick) if name in cases
    )


class Recorder(keras_kinds.Callback):
    """Notes each call that it gets, with the values in its logs."""

    def __init__(self):
        super().__init__()
        self.calls = []
        for method in dir(keras.callbacks.Callback):
            if method.startswith("on_") and not method.startswith("on_batch"):
                setattr(self, method, lambda *given, method=method, **named: self.note(method, *given, *named.values()))

    def note(self, method, *arguments):
        plain = tf.nest.map_structure(lambda value: np.asarray(value).tolist(), [part or None for part in arguments])
        self.calls.append((method, *plain))


def observers(folder):
    return [
        tf_hooks.NumericsGuard(),
        tf_hooks.HealthPillHook(folder / "pills", every_n_steps=5),
        tf_hooks.StepCounterHook(3, output_dir=folder / "rate"),
        tf_hooks.CheckpointSaverHook(folder / "run", save_steps=SAVED_AT, keep_max=None),
    ]


@dataclasses.dataclass
class Outcome:
    model: keras.Model
    history: dict
    calls: list


class ParityTest(helpers.TestCase):
    #: How far a prediction may move when LoRA factors are merged into their kernel.
    merging_error = 0
    package = keras

    def make(self, case, strategy="default"):
        self.package.utils.set_random_seed(0)
        with testing.get_strategy(strategy).scope():
            return case.model()

    def fit(self, case, name, hooks=(), *, model=None, data=None, **arguments):
        model, recorder = model or self.make(case), Recorder()
        (self.dir / name).mkdir(exist_ok=True)
        self.package.utils.set_random_seed(1)
        arguments = {"epochs": 2, "shuffle": False, "verbose": 0, **case.data(*(data or rows())), **arguments}
        with self.warnings_about(""):
            history = model.fit(**arguments, callbacks=[*case.callbacks(self.dir / name), recorder, *hooks])
        return Outcome(model, history.history, recorder.calls)

    def assert_same(self, found, expected):
        self.assert_same_weights(found.model, expected.model)
        self.assertEqual(found.history, expected.history)

    def check(self, case):
        bare = self.fit(case, "bare")
        self.check_observers(case, bare, "default")
        self.check_resume(case, bare)
        self.check_warm_starts(case, bare)
        self.check_skip(case, bare)
        if not case.not_on_two_replicas and (helpers.EVERYTHING or case.is_about_replicas):
            self.check_observers(case, self.fit(case, "bare on two", model=self.make(case, "mirrored")), "mirrored")

    def check_observers(self, case, bare, strategy):
        observed = self.fit(case, strategy, observers(self.dir / strategy), model=self.make(case, strategy))
        self.assert_same(observed, bare)
        self.assertEqual(observed.calls, bare.calls)

    def check_resume(self, case, bare):
        """A kill just after a save leaves that checkpoint and no later one."""
        whole, killed = self.dir / "default/run", self.dir / "killed"
        killed.mkdir()
        step = max(step for step in helpers.kept(whole) if step <= SAVED_AT)
        for path in whole.glob(f"model.ckpt-{step}.*"):
            shutil.copy(path, killed)
        self.assert_same(self.fit(case, "resumed", [tf_hooks.CheckpointSaverHook(killed, 600)]), bare)

    def check_warm_starts(self, case, bare):
        # Our checkpoint has the raw weights, from before Keras put averages or the best ones in their place.
        ours, theirs, old = self.dir / "default/run", self.dir / "old.weights.h5", self.make(case)
        with self.warnings_about(""):
            tf_hooks.warm_start(old, ours)
            old.save_weights(theirs)
            loaded, from_theirs = self.make(case), self.make(case)
            loaded.load_weights(theirs)
            tf_hooks.warm_start(from_theirs, theirs)
        # Each predicts once, since that moves the seeds of some layers on.
        started, features = self.make(case), case.features(rows()[0][:BATCH])
        before, expected, *found = (np.asarray(model(features)) for model in (started, loaded, from_theirs, old))
        np.testing.assert_array_equal(found[0], expected)
        np.testing.assert_allclose(found[1], expected, atol=self.merging_error)
        self.assertFalse(np.array_equal(before, expected))
        # Keras' file has LoRA factors merged into the kernel, so there the measure is the model that it came from.
        trained_on = self.fit(case, "loaded", model=old if self.merging_error else loaded)
        self.assert_same(self.fit(case, "started", [tf_hooks.WarmStartHook(ours)], model=started), trained_on)

    def check_skip(self, case, bare):
        guard = tf_hooks.NumericsGuard("skip")
        guarded = self.fit(case, "skipped", [guard], data=with_a_bad_batch(*rows()))
        self.assertNotEmpty(guard.reports)
        if case.keeps_order:
            self.assert_same(guarded, bare)
        else:
            self.assertTrue(all(np.isfinite(weight).all() for weight in guarded.model.get_weights()))
            self.assertTrue(np.isfinite(guarded.history["loss"]).all())

    def assert_all_are_known(self, names, covered, excused):
        self.assertEqual(set(names) - set(covered) - set(excused), set(), "Give each a case, or a reason for none.")
        self.assertEqual(set(covered) & set(excused), set())
