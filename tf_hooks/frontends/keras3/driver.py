"""The callback through which a `fit`, `evaluate` or `predict` gets its one run."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import keras

from tf_hooks.core.loop.opening import Setup
from tf_hooks.core.loop.run import Run
from tf_hooks.core.step.adapter import Mode
from tf_hooks.frontends.keras3 import adapter, calls, evaluation, fit, passes, privates, queries


class _Driver(keras.callbacks.Callback):
    """Comes last in its list, so that every other callback has begun, and reset its state, before it does."""

    _training: Run | None = None

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        try:
            with fit.opening(calls.FitCall()) as opened:
                self._training = opened.run
                opened.train()
        finally:
            self._training = None

    def on_epoch_begin(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        if self._training is None:
            raise calls.outside_any_run("fit")

    def on_test_begin(self, logs: dict[str, Any] | None = None) -> None:
        self._stand_in("evaluate", "test")

    def on_predict_begin(self, logs: dict[str, Any] | None = None) -> None:
        self._stand_in("predict", "predict")

    def _stand_in(self, method: str, mode: Mode) -> None:
        call = calls.Call(method)
        setup = Setup(
            adapter.program_of(call.model, mode, call.input.dataset.element_spec),
            call.hooks,
            evaluation.ModelEvaluator(),
            global_step=functools.partial(queries.global_step, call.model),
            name=method,
            end_line=call.end_progress_line,
        )
        if self._training is not None:
            # The hooks in the list of a `fit` are there for its training steps, not for its validation.
            config, signals = self._training.session.config, self._training.stopping.signals
            setup = dataclasses.replace(setup, hooks=(), config=config, signals=signals)
        passes.stand_in(call, setup)


def attach() -> None:
    """Adds a driver to the callback list that is calling, if there is one and it has none."""
    callbacks = calls.calling_list()
    if callbacks is not None and not any(isinstance(callback, _Driver) for callback in callbacks.callbacks):
        callbacks.callbacks.append(_Driver())


def join_call(method: str) -> None:
    """Does the same for a hook that is told that one of the model's methods has begun."""
    if calls.calling_list() is None:
        raise calls.outside_any_run(method)
    attach()


def prepare_multi_worker(model: keras.Model) -> keras.Model:
    """Makes a compiled model's `fit`, `evaluate` and `predict` work under `MultiWorkerMirroredStrategy`.

    Call it on every worker, with hooks or without. Under other strategies it does no harm.

    ```python
    with tf_hooks.make_strategy().scope():
        model = build_model()
    tf_hooks.prepare_multi_worker(model).fit(x, y)
    ```
    """
    privates.check_stack(model)
    if not model.compiled:
        raise ValueError(f"prepare_multi_worker needs a compiled model. Call compile on {model.name!r} first.")
    calls.skip_early_build(model)
    for mode in ("train", "test", "predict"):
        calls.after_each_call(model, f"make_{mode}_function", attach)
    return model
