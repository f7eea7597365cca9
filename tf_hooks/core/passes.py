"""Hooks in `evaluate` and `predict`, and evaluation on one worker in the middle of training."""

from __future__ import annotations

import contextlib
import inspect
import random
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_hooks.cluster.run_config import RunConfig
from tf_hooks.core import agreement, fetches
from tf_hooks.core.bridge import calls, data, graphs, iterators, optimizers, privates
from tf_hooks.core.engine import Engine, Feed
from tf_hooks.core.program import StepProgram
from tf_hooks.core.signals import Signals
from tf_hooks.core.state import TrainingState


class KerasPass:
    """Stands in for the test or predict function while Keras' own loop runs."""

    def __init__(self, call: calls.Call, engine: Engine) -> None:
        self._call = call
        self._mode = engine.mode
        self._engine = engine
        call.wrap_loop(self._scope)

    @classmethod
    def join(cls, call: calls.Call, mode: str, training: Engine | None) -> None:
        """Runs the hooks among a call's callbacks. `training` is the `fit` whose validation this is."""
        program = StepProgram.of(call.model, mode, call.input.dataset.element_spec)
        # The hooks in the list of a `fit` are there for its training steps, not for its validation.
        engine = Engine(call.model, mode, program, call.callbacks.callbacks if training is None else ())
        engine.hooks.refuse_training_only("evaluate" if mode == "test" else "predict")
        if training is not None:
            engine.config, engine.signals = training.config, training.signals
        cls(call, engine)

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        engine, call = self._engine, self._call
        function = self._test if self._mode == "test" else self._predict
        with engine.running(call.end_progress_line) as stack:
            stack.enter_context(iterators.safe_to_drop(call.input.dataset))
            stack.enter_context(call.synchronous_callbacks())
            stack.enter_context(privates.patched(call.model, f"{self._mode}_function", function))
            engine.start()
            yield
            engine.finish()
            engine.peers.close()

    def _test(self, iterator: Any) -> Any:
        engine, model, limit = self._engine, self._call.model, self._call.input.steps_per_epoch
        started = engine.clock.step
        goal = min(started + model.steps_per_execution, limit or sys.maxsize)
        while engine.clock.step < goal and engine.advance(Feed(iterator, engine.clock.step, goal - engine.clock.step)):
            pass
        if engine.ran_out and engine.clock.step == started:
            raise StopIteration
        model.stop_evaluating |= self._halts()
        return engine.stepper.logs

    def _predict(self, batches: list[Any]) -> Any:
        engine, outputs = self._engine, []
        for batch in batches:
            if engine.advance(Feed(iter([batch]), engine.clock.step, 1)):
                outputs += agreement.in_batch_order(engine.peers.exchange(engine.stepper.logs))
        self._call.model.stop_predicting |= self._halts()
        if not outputs:
            raise ValueError(f"predict has nothing to return. {engine.stop}")
        return tf.nest.map_structure(lambda *parts: fetches.join_tensors(parts, "concat"), *outputs, check_types=False)

    def _halts(self) -> bool:
        self._engine.sync()
        return self._engine.halted


@contextlib.contextmanager
def _random_state_kept() -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with graphs.op_seeds_kept():
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def evaluate_locally(
    state: TrainingState,
    source: Any,
    steps: int | None,
    hooks: Iterable[Any],
    config: RunConfig,
    global_step: int,
    signals: Signals | None = None,
) -> dict[str, Any] | None:
    """Evaluates on one device, and puts back the metrics, the seeds and the random state.

    Returns None if a signal cuts it short.
    """
    model, hooks = state.model, list(hooks)
    averaged = any(optimizers.averages(optimizer) for optimizer in state.optimizers.values())
    signals = signals or Signals()
    for hook in hooks:
        hook.set_model(model)

    def make_engine(element_spec: Any) -> Engine:
        program = StepProgram.of(model, "test", element_spec, "averaged" if averaged else "local")
        engine = Engine(model, "test", program, hooks)
        engine.config, engine.signals, engine.steps_trained = config, signals, global_step
        engine.hooks.refuse_training_only("an evaluator")
        return engine

    evaluate = _evaluate_by_the_model if overrides_evaluate(model) else _evaluate_batches
    with _random_state_kept(), state.preserved(("metric", "seed")), state.localized(averaged=True):
        logs = evaluate(model, made(source), steps, make_engine)
    if signals.pending:
        return None
    return {name: float(value) if np.ndim(value) == 0 else np.asarray(value) for name, value in logs.items()}


def overrides_evaluate(model: keras.Model) -> bool:
    return getattr(model.evaluate, "__func__", None) is not keras.Model.evaluate


def _evaluate_batches(
    model: keras.Model, source: Any, steps: int | None, make_engine: Callable[[Any], Engine]
) -> dict[str, Any]:
    batches = data.local_input(source)
    engine = make_engine(batches.dataset.element_spec)
    with engine.running() as stack:
        model.reset_metrics()
        engine.start()
        batches.begin_epoch()
        stack.callback(batches.end_epoch)
        iterator, limit = iter(batches.dataset), steps or batches.num_batches
        while engine.advance(Feed(iterator, engine.clock.step, limit and limit - engine.clock.step)):
            pass
        if engine.clock.step == 0 and not engine.halted:
            raise ValueError("The evaluation data gave no batch. For a generator, pass the function that makes it.")
        engine.finish()
        return calls.final_logs(model, engine.stepper.logs)


def _evaluate_by_the_model(
    model: keras.Model, source: Any, steps: int | None, make_engine: Callable[[Any], Engine]
) -> dict[str, Any]:
    """Calls the model's own `evaluate`, and stands in for the step if that goes on to Keras'."""

    def stand_in(force: bool = False) -> None:
        call = calls.Call("evaluate")
        KerasPass(call, make_engine(call.input.dataset.element_spec))

    x, y, weights = keras.utils.unpack_x_y_sample_weight(source) if isinstance(source, tuple) else (source, None, None)
    options = {"y": y, "sample_weight": weights, "steps": steps, "verbose": 0, "return_dict": True}
    accepted = inspect.signature(model.evaluate).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
        options = {name: value for name, value in options.items() if name in accepted or name in ("y", "sample_weight")}
    with privates.patched(model, "make_test_function", stand_in), warnings.catch_warnings():
        # For us `steps` is only a limit.
        warnings.filterwarnings("ignore", "Your input ran out of data")
        logs = model.evaluate(x, **{name: value for name, value in options.items() if value is not None})
    if not isinstance(logs, Mapping):
        raise TypeError(
            f"{type(model).__name__}.evaluate returned {logs!r}, and an evaluator needs the results by name. "
            "Have it return a dict when it is given return_dict=True."
        )
    return dict(logs)


def made(source: Any) -> Any:
    """Returns the data, given it or a function that makes it."""
    return source() if callable(source) and not isinstance(source, (tf.data.Dataset, keras.utils.PyDataset)) else source


def checked_data(source: Any) -> Any:
    if source is None or isinstance(source, (str, bytes, int, float)):
        raise TypeError(
            f"data must be a dataset, a tuple of arrays, or a function that returns one. Received: {source!r}."
        )
    return source
