"""Evaluation on one worker, in the middle of training or in an evaluator task."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from tf_hooks.core.api.session import Data, Results, made
from tf_hooks.core.api.values import Nest
from tf_hooks.core.run.evaluations import Evaluation
from tf_hooks.core.run.iterator_feed import IteratorFeed
from tf_hooks.core.run.run_builder import RunSetup, open_run
from tf_hooks.core.state.training_state import TrainingState
from tf_hooks.core.tf_internals import graphs, patches
from tf_hooks.frontends import keras_kinds
from tf_hooks.frontends.keras import current_call, evaluate_predict, model_adapter, models, step_recording
from tf_hooks.frontends.keras.flavors.choice import flavor_of
from tf_hooks.frontends.keras.model_subject import ModelSubject
from tf_hooks.frontends.plain import function_steps

#: Takes the spec of the batches.
_MakeSetup = Callable[[Nest], RunSetup]


class ModelEvaluator:
    """Evaluates on one device, with the compiled model unless there is an `eval_fn`. It changes no variable."""

    def __init__(self) -> None:
        self._by_function = function_steps.FunctionEvaluator(step_recording.layers_and_optimizers)

    def __call__(self, evaluation: Evaluation) -> Results | None:
        if evaluation.eval_fn is not None:
            return self._by_function(evaluation)
        state, model = evaluation.state, evaluation.state.model
        if not (keras_kinds.is_model(model) and flavor_of(model).models.is_compiled(model)):
            raise ValueError(
                "There is no compiled model to evaluate. Give the evaluator eval_fn, a function from a batch to a "
                "dict of tensors."
            )
        variant = "averaged" if state.has_averages else "local"

        def make_setup(element_spec: Nest) -> RunSetup:
            return function_steps.setup_for(
                evaluation, model_adapter.program_of(model, "test", element_spec, variant), self
            )

        for hook in evaluation.hooks:
            if keras_kinds.is_a(hook, "callbacks.Callback"):
                hook.set_model(model)
        evaluate = _by_the_model if overrides_evaluate(model) else _batch_by_batch
        # The state of a loop leaves out what `compile` made, such as the metrics.
        compiled = TrainingState(ModelSubject(model))
        with graphs.random_state_kept(), state.preserved(), compiled.preserved(["metric"]):  # noqa: SIM117
            with state.localized(averaged=True), compiled.localized():
                logs = evaluate(model, made(evaluation.data), evaluation.steps, make_setup)
                # A metric's result may be its variable, which is about to be put back.
                results = {name: float(one) if np.ndim(one) == 0 else np.array(one) for name, one in logs.items()}
        return None if evaluation.signals.pending else results


def overrides_evaluate(model: keras.Model) -> bool:
    return getattr(model.evaluate, "__func__", None) is not keras_kinds.package_of(model).Model.evaluate


def _has_stock_test_step(model: keras.Model) -> bool:
    stock = keras_kinds.package_of(model).Model
    return type(model).test_step is stock.test_step and type(model).compute_loss is stock.compute_loss


def _batch_by_batch(model: keras.Model, source: Data, steps: int | None, make_setup: _MakeSetup) -> dict[str, Any]:
    if isinstance(source, (np.ndarray, list)) and vars(model).get("loss") and _has_stock_test_step(model):
        raise ValueError(
            f"The evaluator's data is a {type(source).__name__}, which stands for the features alone, and the loss "
            "needs labels too. Pass the tuple (x, y)."
        )
    batches = models.local_input(model, source)
    with open_run(make_setup(batches.dataset.element_spec)) as run:
        model.reset_metrics()
        run.start()
        batches.begin_epoch()
        run.cleanup.callback(batches.end_epoch)
        feed = IteratorFeed(iter(batches.dataset), limit=steps or batches.num_batches)
        while run.advance(feed).batches:
            pass
        if feed.position == 0 and not run.stopping.halted:
            raise ValueError(function_steps.NO_BATCH)
        run.finish()
        return flavor_of(model).models.final_logs(model, run.executor.results)


def _by_the_model(model: keras.Model, source: Data, steps: int | None, make_setup: _MakeSetup) -> dict[str, Any]:
    """Calls the model's own `evaluate`, and stands in for the step if that goes on to Keras'."""

    def stand_in(force: bool = False) -> None:
        call = current_call.call("evaluate")
        evaluate_predict.stand_in(call, make_setup(call.input.dataset.element_spec))

    x, y, sample_weight = models.parts_of(source)
    options = _accepted_by(model.evaluate, {"steps": steps, "verbose": 0, "return_dict": True})
    options.update(y=y, sample_weight=sample_weight)
    with (
        patches.patched(model, "make_test_function", stand_in),
        # An older Keras' `evaluate` replaces the History that the running `fit` is to return.
        patches.patched(model, "history", model.history) if hasattr(model, "history") else contextlib.nullcontext(),
        warnings.catch_warnings(),
    ):
        # For us `steps` is only a limit.
        warnings.filterwarnings("ignore", "Your input ran out of data")
        logs = model.evaluate(x, **{name: value for name, value in options.items() if value is not None})
    if not isinstance(logs, Mapping):
        raise TypeError(
            f"{type(model).__name__}.evaluate returned {logs!r}, and an evaluator needs the results by name. "
            "Have it return a dict when it is given return_dict=True."
        )
    return dict(logs)


def _accepted_by(function: Callable[..., Any], options: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return options
    return {name: value for name, value in options.items() if name in parameters}
