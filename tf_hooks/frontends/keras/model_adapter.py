"""A model's `train_step`, `test_step` or `predict_step`, as the core needs it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import keras
import numpy as np

from tf_hooks.core.api.values import Nest
from tf_hooks.core.execution.step_program import StepProgram
from tf_hooks.core.state.training_state import TrainingState
from tf_hooks.core.step.step_adapter import Mode, Settings
from tf_hooks.frontends.keras import model_memo, optimizers, step_recording
from tf_hooks.frontends.keras.flavors.choice import flavor_of
from tf_hooks.frontends.keras.flavors.shared import layers as insides, step_functions
from tf_hooks.frontends.keras.model_subject import ModelSubject


def program_of(model: keras.Model, mode: Mode, element_spec: Nest, variant: str = "") -> StepProgram:
    """Returns the program that an earlier run left on the model, or a new one.

    Args:
        model: The model.
        mode: Which of its steps.
        element_spec: That of the batches.
        variant: Sets apart a step that is traced on other variables, such as the averaged weights.
    """
    # Keras drops its own function when the model changes in a way that needs a new trace.
    keras_function = None
    if mode != "train" and not variant:
        keras_function = id(getattr(model, f"{mode}_function"))
    settings = flavor_of(model).models.settings_of(model)
    key = mode, repr(element_spec), variant, keras_function, settings, getattr(model, f"{mode}_step")
    programs = model_memo.of(model).programs
    if key not in programs:
        programs[key] = StepProgram(ModelAdapter(model, mode, settings), element_spec)
        if mode == "test" and not variant:
            _hand_over_the_places(model, programs[key])
    return programs[key]


def _test_programs(model: keras.Model) -> list[StepProgram]:
    programs = model_memo.of(model).programs
    return [program for (mode, _, variant, *_), program in programs.items() if mode == "test" and not variant]


def random_places_in_tests(model: keras.Model) -> list[np.ndarray]:
    """Returns those of the `tf.random` ops of the step that validates."""
    programs = _test_programs(model)
    return programs[-1].streams.places() if programs else model_memo.of(model).random_places_in_tests


def set_random_places_in_tests(model: keras.Model, places: list[np.ndarray]) -> None:
    """That step is made only by the first validation."""
    model_memo.of(model).random_places_in_tests = places
    for program in _test_programs(model)[-1:]:
        _hand_over_the_places(model, program)


def _hand_over_the_places(model: keras.Model, program: StepProgram) -> None:
    memo = model_memo.of(model)
    program.streams.go_to(memo.random_places_in_tests)
    memo.random_places_in_tests = []


def random_ops_in_tests(model: keras.Model) -> list[str]:
    """Returns the `tf.random` ops of the test steps that have been run."""
    programs = model_memo.of(model).programs.values()
    usages = [program.usage() for program in programs if program.adapter.mode == "test"]
    return sorted({op for usage in usages if usage is not None for op in usage.random_ops})


class ModelAdapter:
    def __init__(self, model: keras.Model, mode: Mode, settings: Settings) -> None:
        self._model, self._flavor = model, flavor_of(model)
        self.subject = ModelSubject(model)
        self.mode = mode
        self.settings = settings
        self._memo = model_memo.of(model)
        self._function = model.train_function

    def has_changed(self) -> bool:
        """Keras looks up `train_function` on every step, so a callback can compile the model anew."""
        if self._model.train_function is self._function:
            return False
        # After a load of weights we make Keras' function anew ourselves, and keep the memo on it.
        if model_memo.of(self._model) is self._memo and step_functions.is_keras_own(self._model, "train"):
            self._function = self._model.train_function
            return False
        return True

    def accept_change(self) -> None:
        step_functions.require_keras_own(self._model, "train")
        if not flavor_of(self._model.optimizer).optimizers.belongs_to(
            self._model.optimizer, self._model.distribute_strategy
        ):
            raise ValueError(
                "A callback has compiled the model with an optimizer that was not made under the model's strategy. "
                "Make it, and call compile, inside `with self.model.distribute_strategy.scope():`."
            )
        self._memo.programs = model_memo.of(self._model).programs
        model_memo.keep(self._model, self._memo)
        self._function = self._model.train_function
        # The groups of batches were laid out when `fit` began.
        self.settings = self._flavor.models.settings_of(self._model)._replace(
            steps_per_execution=self.settings.steps_per_execution
        )

    def step(self, share: Nest) -> Nest:
        return self._flavor.models.step(self._model, self.mode, share)

    @contextlib.contextmanager
    def observing(self, state: TrainingState) -> Iterator[None]:
        with step_recording.layers_and_optimizers(state), step_recording.losses(self._model):
            yield

    def build(self, state: TrainingState, spec: Nest) -> bool:
        if self._flavor.build_from_spec is None:
            return False
        layers_built = all(layer.built for layer in (self._model, *state.layers.values()))
        if layers_built and self.mode != "train":
            return True
        if self.settings.eager or (layers_built and insides.has_stock_step(self._model)):
            # If this fails, the step itself will say why.
            with contextlib.suppress(Exception):
                self._flavor.build_from_spec(self._model, spec)
                return True
        return False

    def counter(
        self, state: TrainingState, applied: Callable[[], list[keras.Optimizer] | None]
    ) -> optimizers.UpdateCounter | None:
        """The optimizer from `compile` counts the steps, if each step uses it once."""
        optimizer = self._model.optimizer
        if not any(optimizer is known for known in state.optimizers.values()):
            return None
        if insides.has_stock_step(self._model):
            # An eager model of tf_keras gets its weights in the first step.
            is_unbuilt = self._flavor.build_from_spec is None and not self._model.built
            counts = is_unbuilt or bool(self._model.trainable_weights)
        else:
            used = applied()
            if used is None:
                counts = len(optimizers.outermost(state.optimizers.values())) == 1
            else:
                counts = sum(optimizers.inner(one) is optimizers.inner(optimizer) for one in used) == 1
        return optimizers.UpdateCounter(optimizer) if counts else None
