"""What every hook must do, as tests."""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import tempfile
import warnings
from collections.abc import Callable, Collection
from types import ModuleType
from typing import TYPE_CHECKING

import keras
import numpy as np
import tensorflow as tf

from tf_hooks.checkpoints.saver import CheckpointSaverHook
from tf_hooks.common import codec
from tf_hooks.core.api.hook_base import RunContext, RunValues
from tf_hooks.core.api.values import Nest, Variable
from tf_hooks.core.tf_internals import graphs
from tf_hooks.frontends.hook import Hook
from tf_hooks.frontends.keras import layer_names
from tf_hooks.frontends.keras.flavors.choice import flavor_of
from tf_hooks.frontends.keras.flavors.keras3 import models as models3
from tf_hooks.frontends.keras.model_queries import global_step
from tf_hooks.frontends.loop.monitored_session import MonitoredSession
from tf_hooks.stopping.limits import StopAtStepHook
from tf_hooks.testing.combinations import combinations, get_strategy

if TYPE_CHECKING:
    from absl.testing.parameterized import TestCase as _Base
else:
    _Base = object

_BATCH, _BATCHES, _EPOCHS = 8, 6, 2
_STOP = 9
#: How the names of each front end's tests start.
_PREFIXES = {"fit": "test_conforms", "loop": "test_conforms_in_a_loop", "tf_keras": "test_conforms_on_tf_keras"}


class _ReusedModel:
    """A model that is traced once, and set back to its start for each run."""

    def __init__(self, model: keras.Model, data: tuple[Nest, Nest], front_end: str) -> None:
        self.model, self._data, self._front_end = model, data, front_end
        if front_end == "loop":
            # Keras cannot make variables inside a replica's trace.
            models3.build_symbolically(model, self._batches().element_spec)
        if front_end == "tf_keras":
            # It makes its metrics in the first step.
            model.evaluate(*data, verbose=0)
        self._start = [variable.numpy() for variable in self._variables()]
        self._step = tf.function(model.train_step)
        # That build makes an iterator for one batch and drops it, which is slow.
        flavor_of(model).models.skip_early_build(model)
        # Stock Keras cannot run stretches under every strategy, so the measure is a hook that only stops.
        self.train([StopAtStepHook(last_step=_STOP)])
        self.expected = model.get_weights()

    def _variables(self) -> list[keras.Variable]:
        if not flavor_of(self.model.optimizer).optimizers.is_built(self.model.optimizer):
            with self.model.distribute_strategy.scope():
                flavor_of(self.model.optimizer).optimizers.build(self.model.optimizer, self.model.trainable_variables)
        return [
            *self.model.variables,
            *flavor_of(self.model.optimizer).optimizers.slots_of(self.model.optimizer, self._weights()).values(),
        ]

    def _weights(self) -> dict[str, Variable]:
        return layer_names.weights_of(layer_names.layers_of(self.model))

    def reset(self) -> None:
        for variable, value in zip(self._variables(), self._start, strict=True):
            variable.assign(value)

    def train(self, hooks: list[Hook]) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*asks for control on every step")
            if self._front_end == "loop":
                self._loop(hooks)
            else:
                self.model.fit(*self._data, _BATCH, _EPOCHS, shuffle=False, verbose=0, callbacks=hooks)

    def _batches(self) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensor_slices(self._data).batch(_BATCH).repeat(_EPOCHS)

    def _loop(self, hooks: list[Hook]) -> None:
        model = self.model
        with MonitoredSession(
            self._step,
            self._batches(),
            state={"model": model, "optimizer": model.optimizer, **{metric.name: metric for metric in model.metrics}},
            hooks=hooks,
            strategy=model.distribute_strategy,
            steps_per_execution=model.steps_per_execution,
        ) as loop:
            while not loop.should_stop():
                loop.run()


def _small_model(package: ModuleType, steps_per_execution: int) -> keras.Model:
    def dense(units: int, activation: str | None, name: str) -> keras.Layer:
        seeded = package.initializers.GlorotUniform(seed=0)
        return package.layers.Dense(units, activation, kernel_initializer=seeded, name=name)

    model = package.Sequential([package.Input((4,)), dense(8, "relu", "hidden"), dense(3, None, "logits")])
    loss = package.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, metrics=["accuracy"], steps_per_execution=steps_per_execution)
    return model


class _Failure(Hook):
    def after_run(self, run_context: RunContext, run_values: RunValues) -> None:
        raise ZeroDivisionError("planted by the conformance suite")


_subjects: dict[object, _ReusedModel] = {}


class HookConformance(_Base):
    """A mixin that takes a hook through each front end and strategy, at `steps_per_execution` 1 and 4.

    The hook must leave the weights and the exact stop alone, serve a second run, leave the model as it found it
    after an error, and keep state that survives a checkpoint. That is checked with op determinism too. The model has
    the layers `hidden` and `logits`.

    ```python
    from absl.testing import absltest


    class MyHookTest(tf_hooks.testing.HookConformance, absltest.TestCase):
        def make_hook(self, directory):
            return tf_hooks.LoggingTensorHook(["loss"], every_n_iter=4)
    ```

    Attributes:
        observes_only: Set it to False for a hook that is meant to change weights, or to stop before step 9.
        stops_by_itself: Set it to True for a hook that stops the run on step 9. The suite then adds no stop there.
        front_ends: By default "fit" and "loop". Leave out "loop" for a hook that needs Keras' `fit`. Add "tf_keras" to
            test it in the `fit` of Keras 2 too.
    """

    observes_only = True
    stops_by_itself = False
    front_ends: Collection[str] = ("fit", "loop")

    def make_hook(self, directory: str) -> Hook | list[Hook]:
        """Returns a new hook, or a list of them. A subclass must define it.

        Args:
            directory: An empty folder that they may write to.
        """
        raise NotImplementedError(f"{type(self).__name__} must define make_hook(self, directory).")

    def make_model(self, steps_per_execution: int) -> keras.Model:
        """Returns a built and compiled model. It is called in the strategy's scope.

        Args:
            steps_per_execution: What to compile it with.
        """
        return _small_model(keras, steps_per_execution)

    def make_tf_keras_model(self, steps_per_execution: int) -> keras.Model:
        """Returns the same for the front end "tf_keras".

        Args:
            steps_per_execution: What to compile it with.
        """
        return _small_model(importlib.import_module("tf_keras"), steps_per_execution)

    def make_data(self) -> tuple[Nest, Nest]:
        """Returns 48 rows of features and labels."""
        random = np.random.default_rng(0)
        return random.normal(size=(_BATCH * _BATCHES, 4)).astype("float32"), random.integers(0, 3, _BATCH * _BATCHES)

    def _subject(self, front_end: str, strategy: str, steps_per_execution: int) -> _ReusedModel:
        make_model = type(self).make_tf_keras_model if front_end == "tf_keras" else type(self).make_model
        own = make_model, type(self).make_data
        key = own, front_end, strategy, steps_per_execution, graphs.ops_are_deterministic()
        if key not in _subjects:
            with get_strategy(strategy).scope():
                model = make_model(self, steps_per_execution)
            _subjects[key] = _ReusedModel(model, self.make_data(), front_end)
        return _subjects[key]

    def _check_conformance(self, front_end: str, strategy: str, steps_per_execution: int) -> None:
        if front_end not in self.front_ends:
            self.skipTest(f"front_ends leaves out {front_end!r}")
        subject = self._subject(front_end, strategy, steps_per_execution)
        with contextlib.ExitStack() as stack:

            def folder() -> str:
                return stack.enter_context(tempfile.TemporaryDirectory(dir=os.environ.get("TEST_TMPDIR")))

            def hooks() -> list[Hook]:
                made = self.make_hook(folder())
                return list(made) if isinstance(made, (list, tuple)) else [made]

            self._check_two_fits(subject, hooks())
            self._check_error(subject, hooks())
            self._check_resume(subject, hooks, folder())

    def _check_with_op_determinism(self, front_end: str, strategy: str) -> None:
        with graphs.deterministic_ops():
            for steps_per_execution in (1, 4):
                self._check_conformance(front_end, strategy, steps_per_execution)

    def _check_weights(self, subject: _ReusedModel, what: str) -> None:
        if self.observes_only:
            self.assertEqual(global_step(subject.model), _STOP, f"The run did not stop on its step {what}.")
            for found, expected in zip(subject.model.get_weights(), subject.expected, strict=True):
                np.testing.assert_array_equal(found, expected, f"The hook changed the weights {what}.")

    def _stop_at(self, step: int) -> list[Hook]:
        if self.stops_by_itself and step == _STOP:
            return []
        return [StopAtStepHook(last_step=step)]

    def _check_two_fits(self, subject: _ReusedModel, hooks: list[Hook]) -> None:
        subject.reset()
        subject.train([*hooks, *self._stop_at(_STOP)])
        self._check_weights(subject, "in a plain fit")
        for hook in hooks:
            codec.dumps(hook.get_state())
        subject.train([StopAtStepHook(num_steps=2), *hooks])
        if self.observes_only and not self.stops_by_itself:
            self.assertEqual(global_step(subject.model), _STOP + 2, "The hook does not serve a second fit.")

    def _check_error(self, subject: _ReusedModel, hooks: list[Hook]) -> None:
        subject.reset()
        owners = [subject.model, subject.model.optimizer, *subject.model.layers]
        before = [set(vars(owner)) for owner in owners]
        with self.assertRaises(ZeroDivisionError):
            subject.train([*hooks, _Failure(every_n_steps=_BATCHES)])
        self.assertEqual([set(vars(owner)) for owner in owners], before, "The hook left attributes on the model.")
        self.assertTrue(pickle.dumps(subject.model))

    def _check_resume(self, subject: _ReusedModel, make_hooks: Callable[[], list[Hook]], directory: str) -> None:
        for last_step in (4, _STOP):
            subject.reset()
            hooks = [hook for hook in make_hooks() if not isinstance(hook, CheckpointSaverHook)]
            subject.train([*hooks, CheckpointSaverHook(directory, save_steps=100), *self._stop_at(last_step)])
        self._check_weights(subject, "across a resume")


def _add_test(name: str, check: Callable[..., None], **arguments: object) -> None:
    """Adds a plain method, so that any TestCase can take the mixin."""
    setattr(HookConformance, name, lambda self: check(self, **arguments))


for _front_end, _prefix in _PREFIXES.items():
    _alone = {"front_end": _front_end, "strategy": combinations(["default"])[0]["strategy"]}
    _add_test(f"{_prefix}_with_op_determinism", HookConformance._check_with_op_determinism, **_alone)
    for _case in combinations(steps_per_execution=[1, 4]):
        _name = _case.pop("testcase_name")
        _add_test(f"{_prefix}_{_name}", HookConformance._check_conformance, front_end=_front_end, **_case)
