"""The evaluations of a job that has no evaluator task."""

from __future__ import annotations

import time
from typing import Any

from tf_hooks.checkpoints.listeners import CheckpointSaverListener
from tf_hooks.core.api.session import Session
from tf_hooks.evaluation.eval_results import read_eval_metrics
from tf_hooks.evaluation.evaluation_cycle import EvaluationCycle
from tf_hooks.jobs.specs import EvalSpec


class EvaluateOnSave(CheckpointSaverListener):
    """Evaluates each checkpoint from the weights in memory, which are that checkpoint's."""

    def __init__(self, spec: EvalSpec, cycle: EvaluationCycle) -> None:
        self._spec, self._cycle = spec, cycle
        self._first = True

    def after_save(self, session: Session, global_step_value: int) -> None:
        cycle, first, self._first = self._cycle, self._first, False
        if first:
            cycle.start(session)
        # The first checkpoint is the one started from. It lacks a result only if a kill came before that.
        done = first and (global_step_value == 0 or global_step_value in read_eval_metrics(str(cycle.eval_dir)))
        if not (done or session.interrupted) and time.monotonic() >= cycle.time + self._spec.throttle_secs_alone:
            cycle.run(session, self._evaluate)

    def end(self, session: Session, global_step_value: int) -> None:
        self._cycle.end(session, self._evaluate)

    def with_final_weights(self, session: Session) -> None:
        self._cycle.with_final_weights(session, self._evaluate)

    def _evaluate(self, session: Session) -> dict[str, Any] | None:
        return session.evaluate(self._spec.data, self._spec.steps, self._spec.hooks)
