"""`NumericsGuard`."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from typing import Any

from tf_hooks.cluster import run_config
from tf_hooks.common import checks, log
from tf_hooks.common.best_effort import BestEffort
from tf_hooks.core.api.cadence import OnMultiples
from tf_hooks.core.api.faults import Fault
from tf_hooks.core.api.hook import RunContext, RunValues
from tf_hooks.core.api.session import Session
from tf_hooks.core.api.values import Foreign
from tf_hooks.dumps import budget
from tf_hooks.frontends.hook import Hook
from tf_hooks.health.alerts import NumericsAlert
from tf_hooks.health.stream import DEFAULT_DEVICE
from tf_hooks.numerics import bundles, diagnosis, journal, remedies
from tf_hooks.numerics.nan_hook import CHECK_ORDER
from tf_hooks.numerics.report import FaultReport, NumericsError

_JOURNAL_STEPS = 500
_RECENT = 8


class NumericsGuard(Hook):
    """Refuses any step with a non-finite loss, gradient, update or layer state, and names the cause.

    `on_fault` then says what follows: "raise", "stop", "skip" (up to `max_skips` batches in a row) or "rollback"
    (to a snapshot taken every `snapshot_every_steps`, up to `max_rollbacks` times). With `report_dir`, each fault
    leaves a bundle there, within the dump budget `max_bytes`. `on_alert` gets a `NumericsAlert` per fault.

    ```python
    x[40, 0] = np.nan
    guard = tf_hooks.NumericsGuard("skip")
    model.fit(x, y, shuffle=False, callbacks=[guard])
    assert (guard.reports[0].step, guard.reports[0].phase, guard.reports[0].rows) == (2, "input", [8])
    ```
    """

    run_order = CHECK_ORDER
    training_only = True

    def __init__(
        self,
        on_fault: str = "raise",
        *,
        max_skips: int = 10,
        snapshot_every_steps: int = 100,
        max_rollbacks: int = 3,
        report_dir: checks.PathLike | None = None,
        max_bytes: int | None = None,
        on_alert: Callable[[NumericsAlert], Any] | None = None,
    ) -> None:
        super().__init__()
        self._action = checks.one_of("on_fault", on_fault, ("raise", "stop", "skip", "rollback"))
        self._max_skips = checks.integer("max_skips", max_skips, minimum=0)
        self._snapshot_steps = checks.integer("snapshot_every_steps", snapshot_every_steps)
        self._max_rollbacks = checks.integer("max_rollbacks", max_rollbacks, minimum=0)
        self._root = None if report_dir is None else budget.local_folder("report_dir", report_dir)
        self._cadences = []
        if self._action == "rollback":
            self._cadences.append(OnMultiples(self._snapshot_steps))
        if self._root is not None:
            self._cadences.append(OnMultiples(_JOURNAL_STEPS))
        self._limit = budget.limit_from(max_bytes)
        self._on_alert = checks.function("on_alert", on_alert, optional=True)
        self._session: Session | None = None
        #: A `FaultReport` for each fault so far.
        self.reports: list[FaultReport] = []

    @staticmethod
    def replay(bundle: checks.PathLike, model: Foreign) -> FaultReport:
        """Reproduces a bundle's fault in a compiled model or an unentered `MonitoredSession` like the run's.

        It overwrites the weights.
        """
        return bundles.replay(checks.path("bundle", bundle), model)

    def begin(self) -> None:
        self._rollbacks = self._skips = 0
        self._last_good: Any = None
        #: The tags of the snapshots, the newest last, and whether that one has been gone back to already.
        self._snapshots: list[str] = []
        self._newest_failed = False
        self._journal: journal.Journal | None = None

    def after_create_session(self, session: Session, coord: Session) -> None:
        self._session = session
        session.check_numerics(refuse=True)
        if self._root is not None:
            self._folder = os.path.join(self._root, run_config.task_name(session.config))
            self._budget, self._journal = budget.Budget(self._root, self._limit), journal.Journal(self._folder)
            self._best_effort = BestEffort(f"fault bundles and losses to {self._root}")
            self._write_journal()
        self._first_step = session.step
        #: The step of a snapshot that stands in for an earlier one, which the interruption lost.
        self._resumed_off_the_beat: int | None = None
        if self._action == "rollback":
            self._take_snapshot(session)
            if session.progress.resumed and session.step % self._snapshot_steps:
                self._resumed_off_the_beat = session.step

    def next_step(self, step: int) -> int | None:
        return min((cadence.next_step(step) for cadence in self._cadences), default=None)

    def after_run(self, run_context: RunContext, run_values: RunValues) -> None:
        self._write_journal()
        if self._action == "rollback" and run_context.step % self._snapshot_steps == 0:
            self._take_snapshot(run_context.session)

    def _take_snapshot(self, session: Session) -> None:
        # The newest may be from a run that was diverging already, so the one before it is kept too.
        tag = "guard b" if self._snapshots[-1:] == ["guard a"] else "guard a"
        session.progress.hold(tag)
        self._snapshots, self._newest_failed = [*self._snapshots[-1:], tag], False

    def after_fault(self, run_context: RunContext, fault: Fault) -> None:
        if not fault.symptoms:
            return
        session = run_context.session
        action, why = self._decide(session)
        report = self._investigate(session, fault, action)
        if action == "raise":
            raise NumericsError(report, why)
        if action == "rollback":
            if self._newest_failed and len(self._snapshots) > 1:
                self._snapshots.pop()
            elif self._newest_failed and session.progress.resumed:
                self._resumed_off_the_beat = self._first_step
            session.progress.return_to(self._snapshots[-1])
            if session.step == self._resumed_off_the_beat:
                log.warn(
                    f"This rollback goes to step {session.step}, where the run was resumed. A run that had not been "
                    "interrupted would have gone further back, so the two now differ."
                )
            self._newest_failed = True
            if self._journal is not None:
                self._journal.pass_over(session.recent_steps)
        elif action == "stop":
            run_context.request_stop(f"a numeric fault in step {report.step}: {report.detail}")
        outcomes = {
            "stop": "Stopping.",
            "skip": "Skipping the batch.",
            "rollback": f"Going back to step {session.step}.",
        }
        log.event(f"{report}\n{outcomes[action]}")

    def _decide(self, session: Session) -> tuple[str, str]:
        last_good = next(reversed(session.recent_steps), None)
        self._skips = self._skips + 1 if last_good is self._last_good else 1
        self._last_good = last_good
        if self._action == "rollback":
            self._rollbacks += 1
        if self._action == "skip" and self._skips > self._max_skips:
            return "raise", f"{self._skips} batches in a row were bad, which is more than max_skips={self._max_skips}."
        if self._rollbacks > self._max_rollbacks:
            return "raise", f"The run has gone bad again after max_rollbacks={self._max_rollbacks} rollbacks."
        return self._action, ""

    def _investigate(self, session: Session, fault: Fault, action: str) -> FaultReport:
        snapshot, state = session.progress.snapshot("restart"), session.state
        replicas, shares = zip(*session.last_batch().items(), strict=True)
        scene = {"step": fault.step, "symptoms": fault.symptoms, "replicas": replicas, "shares": list(shares)}
        report = diagnosis.diagnose(
            session.replayer, bundles.evidence_from(state, snapshot, {name: name for name in snapshot.values}, scene)
        )
        # A NaN in a good step's record stands for a figure that the step does not have.
        recent = session.recent_steps[-_RECENT:]
        report.recent_losses = [record.loss for record in recent if not math.isnan(record.loss)]
        report.recent_gradient_norms = [r.gradient_norm for r in recent if not math.isnan(r.gradient_norm)]
        report.action = action
        report.remedy = remedies.remedy(report)
        self.reports.append(report)
        if self._journal is not None:
            self._write_journal()
            with self._best_effort:
                self._journal.add_fault(report.step, action, report.phase)
            with self._best_effort:
                bundles.write(self._budget, self._folder, report, snapshot, scene)
        if self._on_alert is not None:
            pill, name = report.output_pill, "/".join(filter(None, (report.layer, report.op_type))) or report.phase
            counts = (pill.nan_count, pill.neg_inf_count, pill.pos_inf_count) if pill else (0, 0, 0)
            self._on_alert(NumericsAlert(DEFAULT_DEVICE, name, time.time(), *counts))
        return report

    def _write_journal(self) -> None:
        if self._journal is not None and self._session is not None:
            with self._best_effort:
                self._journal.add_steps(self._session.recent_steps)

    def end(self, session: Session) -> None:
        self._write_journal()
        self._session = None

    def on_error(self, error: BaseException) -> None:
        self._write_journal()
        self._session = None

    def get_state(self) -> dict[str, Any]:
        return {"rollbacks": self._rollbacks}

    def set_state(self, state: dict[str, Any]) -> None:
        self._rollbacks = state["rollbacks"] if self._action == "rollback" else 0
