"""`InMemoryEvaluatorHook`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from tf_hooks.common import checks
from tf_hooks.core.api.cadence import SecondOrStepTimer, Timed
from tf_hooks.core.api.hook import RunContext, RunValues, listed
from tf_hooks.core.api.session import BatchFunction, Data, Session, checked_data
from tf_hooks.evaluation import exporters as exporting
from tf_hooks.evaluation import results
from tf_hooks.frontends.hook import Hook


class InMemoryEvaluatorHook(Timed, Hook):
    """Evaluates before the first step, every `every_n_iter` steps and at the end, leaving training untouched.

    `data` is what `evaluate` takes, a tuple of arrays, or a function that returns either. Results go to
    `results`, and to `output_dir`: by default `eval` or `eval_<name>` in the config's `model_dir`, if it has one.
    Exports go to `export` in `model_dir`, else in `output_dir`. Where there is no compiled model, `eval_fn(batch)`
    returns a dict of tensors, each a mean over the batch or a value per row, and the results are their means.

    ```python
    evaluator = tf_hooks.InMemoryEvaluatorHook((x, y), every_n_iter=2)
    model.fit(x, y, callbacks=[evaluator])
    print(evaluator.results[2]["accuracy"])
    ```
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
        exporters: Iterable[exporting.Exporter] = (),
        hooks: Iterable[Hook] = (),
        eval_fn: BatchFunction | None = None,
    ) -> None:
        self._cadence = SecondOrStepTimer(every_steps=checks.integer("every_n_iter", every_n_iter))
        super().__init__(self._cadence)
        self._data = checked_data(data)
        self._steps = checks.optional_integer("steps", steps)
        self._name = None if name is None else checks.folder_name("name", name)
        self._output_dir = checks.optional_path("output_dir", output_dir)
        # Two evaluators keep their own results, whatever their order in the list.
        folder = os.path.basename(os.path.normpath(self._output_dir or ""))
        self.state_key = f"{type(self).__name__}:{self._name or folder}"
        self._exporters = exporting.ExporterSet(exporting.checked_exporters(exporters))
        self._hooks = listed("hooks", hooks, Hook)
        self._eval_fn = checks.function("eval_fn", eval_fn, optional=True)
        #: Each evaluation's metrics, by global step.
        self.results: dict[int, dict[str, Any]] = {}

    def after_create_session(self, session: Session, coord: Session) -> None:
        model_dir, step = session.config.model_dir, session.global_step
        self._export_root = model_dir or self._output_dir
        if self._exporters and self._export_root is None:
            raise ValueError("exporters need a folder. Give InMemoryEvaluatorHook an output_dir.")
        directory = self._output_dir or (model_dir and results.eval_dir_in(model_dir, self._name))
        # Opened now, so that the results of a lost run are gone before a stop can depend on them.
        self._writer = session.event_writer(directory) if directory else None
        self.results = {past: metrics for past, metrics in self.results.items() if past <= step}
        self._evaluated_at: int | None = None
        self._exporters.start_from(session.state)
        if self._cadence.should_trigger_for_step(step):
            self._evaluate(session)

    def after_run(self, run_context: RunContext, run_values: RunValues) -> None:
        self._evaluate(run_context.session)

    def end(self, session: Session) -> None:
        if self._evaluated_at != session.global_step:
            self._evaluate(session)
        self._exporters.note_weights(session.state)

    def with_final_weights(self, session: Session) -> None:
        if self._exporters.weights_have_changed(session.state):
            self._evaluate(session)
        if self._evaluated_at == session.global_step:
            self._export(session, final=True)

    def get_state(self) -> dict[str, Any]:
        return {**super().get_state(), "results": self.results}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.results = state["results"]

    def _evaluate(self, session: Session) -> None:
        step = session.global_step
        metrics = session.evaluate(self._data, self._steps, self._hooks, eval_fn=self._eval_fn)
        if metrics is None:
            return
        self.results[step], self._evaluated_at = metrics, step
        self._triggered(step)
        results.record(self._writer, self._name, step, metrics)
        results.publish(session.monitor, self._name, step, metrics)
        self._export(session, final=False)

    def _export(self, session: Session, *, final: bool) -> None:
        if self._export_root is not None and session.writes_summaries:
            step = session.global_step
            self._exporters.export(session.state, self._export_root, step, self.results[step], final=final)
