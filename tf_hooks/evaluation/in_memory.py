"""`InMemoryEvaluatorHook`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from tf_hooks.common import checks
from tf_hooks.core.api.cadence import SecondOrStepTimer, Timed
from tf_hooks.core.api.hook_base import ExpectedEvaluation, RunContext, RunDescription, RunValues, listed
from tf_hooks.core.api.session import BatchFunction, Data, Session, checked_data
from tf_hooks.evaluation import eval_results, exporter_set
from tf_hooks.evaluation.evaluation_cycle import EvaluationCycle
from tf_hooks.evaluation.exporters import Exporter
from tf_hooks.frontends.hook import Hook
from tf_hooks.storage import urls


class InMemoryEvaluatorHook(Timed, Hook):
    """Evaluates before the first step, on a cadence and at the end, and leaves training untouched.

    ```python
    evaluator = tf_hooks.InMemoryEvaluatorHook((x, y), every_n_iter=2)
    model.fit(x, y, callbacks=[evaluator])
    print(evaluator.results[2]["accuracy"])
    ```

    Args:
        data: What `evaluate` takes, a tuple of arrays, or a function that returns either.
        steps: The most batches in one evaluation.
        every_n_iter: The steps between two evaluations.
        name: Tells this evaluator's results from another's.
        output_dir: The folder for the results. By default it is `eval` or `eval_<name>` in the config's `model_dir`, if
            there is one.
        exporters: Are offered each result. They write to `export` in `model_dir`, or else in `output_dir`.
        hooks: Hooks that see each batch of an evaluation.
        eval_fn: In place of a compiled model: takes a batch, and returns a dict of tensors. Each is a mean over the
            batch or a value for each row, and the result is its mean over all rows.

    Attributes:
        results: Each evaluation's metrics, by global step.

    Raises:
        TypeError: If `data` is none of those.
        ValueError: During the run, if the data has no batch, there is nothing to evaluate with, or the exporters have
            no folder.
    """

    # After the numeric checks, and before the stops that read its results.
    run_order = 20
    training_only = True

    def __init__(
        self,
        data: Data,
        steps: int | None = None,
        *,
        every_n_iter: int = 100,
        name: str | None = None,
        output_dir: checks.PathLike | None = None,
        exporters: Iterable[Exporter] = (),
        hooks: Iterable[Hook] = (),
        eval_fn: BatchFunction | None = None,
    ) -> None:
        self._cadence = SecondOrStepTimer(every_steps=checks.integer("every_n_iter", every_n_iter))
        super().__init__(self._cadence)
        self._data = checked_data(data)
        self._steps = checks.optional_integer("steps", steps)
        self._name = None if name is None else checks.folder_name("name", name)
        self._output_dir = urls.optional("output_dir", output_dir)
        # Two evaluators keep their own results, whatever their order in the list.
        folder = os.path.basename(os.path.normpath(self._output_dir or ""))
        self.state_key = f"{type(self).__name__}:{self._name or folder}"
        self._exporters = exporter_set.checked_exporters(exporters)
        self._hooks = listed("hooks", hooks, Hook)
        self._eval_fn = checks.function("eval_fn", eval_fn, optional=True)
        self.results: dict[int, dict[str, Any]] = {}

    def describe_run(self, description: RunDescription) -> None:
        description.evaluations.append(ExpectedEvaluation(eval_results.folder_of(self._name), self.next_step))

    def after_create_session(self, session: Session, coord: Session) -> None:
        model_dir, step = session.config.model_dir, session.global_step
        export_root = model_dir or self._output_dir
        if self._exporters and export_root is None:
            raise ValueError("exporters need a folder. Give InMemoryEvaluatorHook an output_dir.")
        directory = self._output_dir or (model_dir and eval_results.eval_dir_in(model_dir, self._name))
        self.results = {past: metrics for past, metrics in self.results.items() if past <= step}
        self._cycle = EvaluationCycle(self._name, directory, export_root, self._exporters)
        self._cycle.start(session)
        if self._cadence.should_trigger_for_step(step):
            self._cycle.run(session, self._evaluate)

    def after_run(self, run_context: RunContext, run_values: RunValues) -> None:
        self._cycle.run(run_context.session, self._evaluate)

    def end(self, session: Session) -> None:
        self._cycle.end(session, self._evaluate)

    def with_final_weights(self, session: Session) -> None:
        self._cycle.with_final_weights(session, self._evaluate)

    def get_state(self) -> dict[str, Any]:
        return {**super().get_state(), "results": self.results}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.results = state["results"]

    def _evaluate(self, session: Session) -> dict[str, Any] | None:
        metrics = session.evaluate(self._data, self._steps, self._hooks, eval_fn=self._eval_fn)
        if metrics is not None:
            self.results[session.global_step] = metrics
            self._triggered(session.global_step)
        return metrics
