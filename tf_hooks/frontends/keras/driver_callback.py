"""The callback through which a `fit`, `evaluate` or `predict` gets its one run."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import keras

from tf_hooks.core.api.hook_base import HookBase
from tf_hooks.core.run.run import Run
from tf_hooks.core.run.run_builder import RunSetup
from tf_hooks.core.step.step_adapter import Mode
from tf_hooks.frontends import keras_kinds
from tf_hooks.frontends.keras import (
    current_call,
    evaluate_predict,
    fit,
    model_adapter,
    model_evaluator,
    model_queries,
    models,
)
from tf_hooks.frontends.keras.flavors.choice import check_stack, flavor_of
from tf_hooks.frontends.keras.flavors.shared import calls, step_functions


class _Driver(keras_kinds.Callback):
    """Comes last in its list, so that every other callback has begun, and reset its state, before it does."""

    _training: Run | None = None

    def __init__(self) -> None:
        super().__init__()
        #: The hooks that have been called through the list, perhaps by a callback that wraps them.
        self._called: dict[int, HookBase] = {}
        #: Keras gives the callbacks a copy of the logs, to which they may add.
        self._epoch_logs: dict[str, Any] = {}

    def note(self, hook: HookBase) -> None:
        # During training, only an evaluator's hooks are new.
        if self._training is None:
            self._called[id(hook)] = hook

    def _is_in_charge(self) -> bool:
        """A list that is inside another may have been given a driver before it was put there."""
        callbacks = calls.calling_list()
        return callbacks is None or self in callbacks.callbacks

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        if not self._is_in_charge():
            return
        try:
            with fit.opening(current_call.fit(list(self._called.values()))) as opened:
                self._training = opened.run
                opened.train(lambda: self._epoch_logs)
        finally:
            self._training = None

    def on_epoch_begin(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        if self._training is None and self._is_in_charge():
            raise calls.outside_any_run("fit")

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        self._epoch_logs = logs or {}

    def on_test_begin(self, logs: dict[str, Any] | None = None) -> None:
        self._stand_in("evaluate", "test")

    def on_predict_begin(self, logs: dict[str, Any] | None = None) -> None:
        self._stand_in("predict", "predict")

    def _stand_in(self, method: str, mode: Mode) -> None:
        if not self._is_in_charge():
            return
        call = current_call.call(method, list(self._called.values()))
        if self._training is not None and not step_functions.is_keras_own(call.model, mode):
            return
        step_functions.require_keras_own(call.model, mode)
        setup = RunSetup(
            model_adapter.program_of(call.model, mode, call.input.dataset.element_spec),
            call.hooks,
            model_evaluator.ModelEvaluator(),
            global_step=functools.partial(model_queries.global_step, call.model),
            name=method,
            end_line=call.end_progress_line,
        )
        if self._training is not None:
            # The hooks in the list of a `fit` are there for its training steps, not for its validation.
            config, signals = self._training.session.config, self._training.stopping.signals
            setup = dataclasses.replace(setup, hooks=(), config=config, signals=signals)
        evaluate_predict.stand_in(call, setup)


def attach(hook: HookBase | None = None) -> None:
    """Adds a driver to the callback list that is calling, if there is one and it has none."""
    callbacks = calls.calling_list()
    if callbacks is None:
        return
    driver = next((callback for callback in callbacks.callbacks if isinstance(callback, _Driver)), None)
    if driver is None:
        driver = _Driver()
        callbacks.callbacks.append(driver)
    if hook is not None:
        driver.note(hook)


def join_call(hook: HookBase, method: str) -> None:
    """Does the same for a hook that is told that one of the model's methods has begun."""
    if calls.calling_list() is None:
        raise calls.outside_any_run(method)
    attach(hook)


def prepare_multi_worker(model: keras.Model) -> keras.Model:
    """Makes a compiled model's `fit`, `evaluate` and `predict` work under `MultiWorkerMirroredStrategy`.

    Call it on every worker, with hooks or without. Under other strategies it does no harm.

    ```python
    with tf_hooks.make_strategy().scope():
        model = build_model()
    tf_hooks.prepare_multi_worker(model).fit(x, y)
    ```

    Args:
        model: The compiled model.

    Returns:
        The same model.

    Raises:
        ValueError: If the model is not compiled.
    """
    check_stack(model)
    if not flavor_of(model).models.is_compiled(model):
        raise ValueError(f"prepare_multi_worker needs a compiled model. Call compile on {model.name!r} first.")
    flavor_of(model).models.skip_early_build(model)
    models.note_prepared_for_workers(model)
    for mode in ("train", "test", "predict"):
        calls.after_each_call(model, f"make_{mode}_function", attach)
    return model
