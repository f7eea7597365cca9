"""What becomes of a job's evaluations, and the listener that makes them inside the trainer."""

from __future__ import annotations

import math
import time
from typing import Any

from tf_hooks.checkpoints.listeners import CheckpointSaverListener
from tf_hooks.core.api.session import Session
from tf_hooks.core.api.state import RunState
from tf_hooks.evaluation import eval_results, exporter_set
from tf_hooks.jobs.specs import EvalSpec
from tf_hooks.storage import event_files


class JobEvaluations:
    """Records each evaluation and runs the exporters on it."""

    def __init__(self, model_dir: str, spec: EvalSpec) -> None:
        self.model_dir, self.spec = model_dir, spec
        self.eval_dir = eval_results.eval_dir_in(model_dir, spec.name)
        self.step: int | None = None
        self.metrics: dict[str, Any] | None = None
        self.exports: list[str | None] = [None] * len(spec.exporters)
        self.time = -math.inf
        #: The last evaluation, as a status shows it.
        self.news: dict[str, Any] | None = None
        self.exporters = exporter_set.ExporterSet(spec.exporters)

    def add(
        self, writer: event_files.EventWriter | None, state: RunState, step: int, metrics: dict[str, Any] | None
    ) -> None:
        """There is no `writer` in a fit that a restart only passes through, and that must leave the folder as it is."""
        if metrics is not None:
            self.step, self.metrics, self.time = step, metrics, time.monotonic()
            self.news = eval_results.as_news(step, metrics)
            eval_results.log_line(self.spec.name, step, metrics)
            if writer is not None:
                # A restart takes a result on disk for the sign that its export is done.
                self.export(state, final=False)
                eval_results.write(writer, step, metrics)

    def export(self, state: RunState, *, final: bool) -> None:
        if self.step is not None and self.metrics is not None:
            made = self.exporters.export(state, self.model_dir, self.step, self.metrics, final=final)
            self.exports = [new or old for new, old in zip(made, self.exports, strict=True)]


class EvaluateOnSave(CheckpointSaverListener):
    """Evaluates each checkpoint from the weights in memory, which are that checkpoint's."""

    def __init__(self, outcome: JobEvaluations) -> None:
        self._outcome = outcome
        self._first = True

    def after_save(self, session: Session, global_step_value: int) -> None:
        outcome, first, self._first = self._outcome, self._first, False
        if first:
            # Opened now, so that the results of a lost run are gone before anyone reads them.
            session.event_writer(outcome.eval_dir)
            outcome.exporters.start_from(session.state)
        # The first checkpoint is the one started from. It lacks a result only if a kill came before that.
        done = first and (
            global_step_value == 0 or global_step_value in eval_results.read_eval_metrics(outcome.eval_dir)
        )
        if not (done or session.interrupted) and time.monotonic() >= outcome.time + outcome.spec.throttle_secs_alone:
            self._evaluate(session)

    def end(self, session: Session, global_step_value: int) -> None:
        if self._outcome.step != global_step_value:
            self._evaluate(session)
        self._outcome.exporters.note_weights(session.state)

    def with_final_weights(self, session: Session) -> None:
        if self._outcome.exporters.weights_have_changed(session.state):
            self._evaluate(session)
        if self._outcome.step == session.global_step and session.writes_summaries:
            self._outcome.export(session.state, final=True)

    def _evaluate(self, session: Session) -> None:
        spec = self._outcome.spec
        metrics = session.evaluate(spec.data, spec.steps, spec.hooks)
        if metrics is not None:
            eval_results.publish(session.monitor, spec.name, session.global_step, metrics)
        self._outcome.add(session.event_writer(self._outcome.eval_dir), session.state, session.global_step, metrics)
