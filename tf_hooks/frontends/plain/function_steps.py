"""Steps that are plain functions of a batch, for training or for evaluation."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from tf_hooks.core.api import values
from tf_hooks.core.api.session import BatchFunction, Data, Results, made
from tf_hooks.core.api.values import Foreign, Nest
from tf_hooks.core.execution.step_program import StepProgram
from tf_hooks.core.run.evaluations import Evaluation, Evaluator
from tf_hooks.core.run.iterator_feed import IteratorFeed
from tf_hooks.core.run.run_builder import RunSetup, open_run
from tf_hooks.core.state.subject import Subject
from tf_hooks.core.state.training_state import TrainingState
from tf_hooks.core.step.step_adapter import Mode, Settings
from tf_hooks.core.tf_internals import graphs
from tf_hooks.frontends.plain import function_inputs

Observing = Callable[[TrainingState], contextlib.AbstractContextManager[None]]
NO_BATCH = "The evaluation data gave no batch. For a generator, pass the function that makes it."
_BATCH_SIZE = 32


@dataclasses.dataclass
class FunctionAdapter:
    """A function that returns a dict of tensors, or one tensor, which is "loss". Each call is one step."""

    function: BatchFunction
    subject: Subject
    mode: Mode
    settings: Settings
    #: Makes the subject's layers and optimizers report what they compute.
    observe: Observing
    #: Whether the function has turned out to return one tensor.
    returns_one: bool = False

    def step(self, share: Nest) -> dict[str, Nest]:
        function = graphs.as_plain_function(self.function)
        if not tf.executing_eagerly():
            function = graphs.with_autograph(function)
        results = function(share)
        if results is None:
            return {}
        if isinstance(results, Mapping) and all(isinstance(name, str) for name in results):
            return dict(results)
        if tf.nest.is_nested(results) or values.as_tensor(results) is None:
            raise TypeError(
                f"{getattr(self.function, '__name__', 'The function')} must return a dict of tensors by name, or "
                f"one tensor, which is the loss. It returned {results!r}."
            )
        self.returns_one = True
        return {"loss": results}

    def observing(self, state: TrainingState) -> contextlib.AbstractContextManager[None]:
        return self.observe(state)

    def build(self, state: TrainingState, spec: Nest) -> bool:
        """Only a trace shows what a function makes."""
        return False

    def has_changed(self) -> bool:
        return False

    def accept_change(self) -> None:
        """A function stays as it is."""

    def counter(self, state: TrainingState, applied: Callable[[], list[Foreign] | None]) -> None:
        return None


class FunctionEvaluator:
    """Evaluates with an `eval_fn`, which it traces once."""

    def __init__(self, observe: Observing) -> None:
        self._observe = observe
        self._programs: dict[tuple[BatchFunction, str, bool], StepProgram] = {}

    def __call__(self, evaluation: Evaluation) -> Results | None:
        state = evaluation.state
        averaged = state.has_averages
        with graphs.random_state_kept(), state.preserved(), state.localized(averaged=True):
            stream = function_inputs.Stream(_in_batches(made(evaluation.data)), state.subject.strategy)
            if stream.spec is None:
                raise ValueError(NO_BATCH)
            means = self._evaluate(evaluation, stream, averaged)
        if evaluation.signals.pending:
            return None
        return means

    def _program(self, evaluation: Evaluation, spec: Nest, averaged: bool) -> StepProgram:
        assert evaluation.eval_fn is not None
        key = evaluation.eval_fn, repr(spec), averaged
        if key not in self._programs:
            settings = Settings(eager=tf.config.functions_run_eagerly(), joins_results=True)
            adapter = FunctionAdapter(evaluation.eval_fn, evaluation.state.subject, "test", settings, self._observe)
            self._programs[key] = StepProgram(adapter, spec)
        return self._programs[key]

    def _evaluate(self, evaluation: Evaluation, stream: function_inputs.Stream, averaged: bool) -> Results:
        """Returns the mean over all rows of each number that the function gives."""
        program = self._program(evaluation, stream.spec, averaged)

        def batches() -> Iterator[Nest]:
            spec = stream.spec
            for batch in stream.dataset:
                if stream.spec is not spec:
                    spec = stream.spec
                    program.use_spec(spec)
                    program.trace_again()
                yield batch

        totals: dict[str, float] = collections.defaultdict(float)
        all_rows = 0
        with open_run(setup_for(evaluation, program, self)) as run:
            run.start()
            feed = IteratorFeed(batches(), limit=evaluation.steps)
            while run.advance(feed).batches:
                assert run.executor.batch is not None
                rows = program.layout.count_rows(run.executor.batch)
                all_rows += rows
                for name, value in run.executor.results.items():
                    if isinstance(value, tf.Tensor) and value.shape.rank <= 1 and value.dtype != tf.string:
                        totals[name] += rows * float(np.mean(value))
            if all_rows == 0 and not run.stopping.halted:
                raise ValueError(NO_BATCH)
            run.finish()
        return {name: total / all_rows for name, total in totals.items()}


def setup_for(evaluation: Evaluation, program: StepProgram, evaluator: Evaluator) -> RunSetup:
    """Returns the setup of the run that an evaluation is."""
    return RunSetup(
        program,
        evaluation.hooks,
        evaluator,
        global_step=lambda: evaluation.global_step,
        name="an evaluator",
        config=evaluation.config,
        signals=evaluation.signals,
    )


def _in_batches(data: Data) -> Data:
    if isinstance(data, (tuple, dict, np.ndarray, tf.Tensor)):
        return tf.data.Dataset.from_tensor_slices(data).batch(_BATCH_SIZE)
    return data
