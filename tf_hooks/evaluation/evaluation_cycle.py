"""What becomes of each evaluation, whoever makes it: a log line, the exports, and then the result on disk."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

from tf_hooks.core.api.news import EvaluationNews
from tf_hooks.core.api.session import Session
from tf_hooks.core.api.state import RunState
from tf_hooks.evaluation import eval_results
from tf_hooks.evaluation.exporter_set import ExporterSet
from tf_hooks.evaluation.exporters import Exporter
from tf_hooks.storage.event_files import EventWriter

#: Returns None if a signal has cut the evaluation short.
Evaluate = Callable[[Session], dict[str, Any] | None]


class EvaluationCycle:
    """
    Args:
        name: Tells these results from another evaluator's.
        eval_dir: The folder for the results, if there is one.
        export_root: The folder that holds `export`.
        exporters: Are offered each result.

    Attributes:
        step: That of the last evaluation, to which `metrics`, `news` and the monotonic `time` belong too.
        exports: The last of each exporter.
    """

    def __init__(
        self, name: str | None, eval_dir: str | None, export_root: str | None, exporters: list[Exporter]
    ) -> None:
        self._name, self.eval_dir, self._export_root = name, eval_dir, export_root
        self.exporters = ExporterSet(exporters)
        self.step: int | None = None
        self.metrics: dict[str, Any] | None = None
        self.news: EvaluationNews | None = None
        self.time = -math.inf
        self.exports: list[str | None] = [None] * len(exporters)

    def record(self, writer: EventWriter | None, state: RunState, step: int, metrics: dict[str, Any]) -> None:
        """Without a `writer` it leaves the folder as it is."""
        self.step, self.metrics, self.time = step, metrics, time.monotonic()
        self.news = eval_results.as_news(step, metrics)
        eval_results.log_line(self._name, step, metrics)
        if writer is not None:
            # A restart takes a result on disk for the sign that its export is done.
            self.export(state, final=False)
            eval_results.write(writer, step, metrics)

    def export(self, state: RunState, *, final: bool) -> None:
        if self.step is not None and self.metrics is not None and self._export_root is not None:
            made = self.exporters.export(state, self._export_root, self.step, self.metrics, final=final)
            self.exports = [new or old for new, old in zip(made, self.exports, strict=True)]

    # Inside a training run.

    def start(self, session: Session) -> None:
        # Opened now, so that the results of a lost run are gone before a stop can depend on them.
        self._writer_of(session)
        self.exporters.start_from(session.state)

    def _writer_of(self, session: Session) -> EventWriter | None:
        return session.event_writer(self.eval_dir) if self.eval_dir else None

    def run(self, session: Session, evaluate: Evaluate) -> None:
        metrics = evaluate(session)
        if metrics is not None:
            eval_results.publish(session.monitor, self._name, session.global_step, metrics)
            self.record(self._writer_of(session), session.state, session.global_step, metrics)

    def end(self, session: Session, evaluate: Evaluate) -> None:
        if self.step != session.global_step:
            self.run(session, evaluate)
        self.exporters.note_weights(session.state)

    def with_final_weights(self, session: Session, evaluate: Evaluate) -> None:
        if self.exporters.weights_have_changed(session.state):
            self.run(session, evaluate)
        if self.step == session.global_step and session.writes_summaries:
            self.export(session.state, final=True)
