"""`NumericsGuard`."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from tf_hooks.cluster import run_config
from tf_hooks.common import checks
from tf_hooks.core.api import cadence
from tf_hooks.core.api.faults import BadRecord, Fault, Spike, SpikeRule, StepRecord
from tf_hooks.core.api.hook_base import RunContext, RunValues
from tf_hooks.core.api.session import Session
from tf_hooks.core.api.values import Foreign
from tf_hooks.dumps import budget
from tf_hooks.frontends.hook import Hook
from tf_hooks.health.alerts import NumericsAlert
from tf_hooks.health.pill_stream import DEFAULT_DEVICE
from tf_hooks.numerics import (
    diagnosis,
    fault_bundles,
    fault_rate_limit,
    input_checks,
    journal,
    rare_classes,
    remedies,
    source_rows,
)
from tf_hooks.numerics.evidence import Evidence, Scene
from tf_hooks.numerics.fault_report import FaultReport, NumericsError
from tf_hooks.numerics.nan_hook import CHECK_ORDER
from tf_hooks.numerics.rollback_snapshots import Snapshots
from tf_hooks.storage import urls
from tf_hooks.storage.best_effort import BestEffort
from tf_hooks.storage.outages import Impatience

_JOURNAL_STEPS = 500
_RECENT = 8
# Past so many faults, a bad record gets a line in the journal, and no folder.
_MOST_RECORDS_KEPT = 200


class NumericsGuard(Hook):
    """Refuses any step with a non-finite loss, gradient, update or layer state, or with a spike, and names the cause.

    A record that makes the input or the step raise, such as a corrupt one or a wrong label, is a fault too.

    ```python
    x[40, 0] = np.nan
    guard = tf_hooks.NumericsGuard("skip")
    model.fit(x, y, shuffle=False, callbacks=[guard])
    assert (guard.reports[0].step, guard.reports[0].phase, guard.reports[0].rows) == (2, "input", [8])
    ```

    Args:
        on_fault: What follows: "raise", "stop", "skip", or "rollback", which skips a fault that lies in the data.
        max_skips: More skipped batches in a row raise `NumericsError`. Those above `spike_sigmas` alone do not count.
        snapshot_every_steps: How often to take a snapshot for "rollback".
        max_rollbacks: More rollbacks raise `NumericsError`.
        report_dir: Where to keep the losses, and a bundle that reproduces each diagnosed fault.
        max_bytes: The dump budget for those.
        on_alert: Gets a `NumericsAlert` for each fault.
        spike_sigmas: Also refuses a batch whose loss, gradient norm or batch statistics rise by this many times their
            recent spread. Start with 6.
        spike_window: The batches over which that spread is taken.
        max_loss: Also refuses a batch whose loss is above this.
        max_gradient_norm: Also refuses a batch whose gradients, before clipping, have a norm above this.

    Attributes:
        reports: A `FaultReport` for each fault so far.

    Raises:
        ValueError: If an argument is out of range.
        NumericsError: During the run, for a fault with `on_fault="raise"`, and past `max_skips` or `max_rollbacks`.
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
        spike_sigmas: float | None = None,
        spike_window: int = 128,
        max_loss: float | None = None,
        max_gradient_norm: float | None = None,
    ) -> None:
        super().__init__()
        self._action = checks.one_of("on_fault", on_fault, ("raise", "stop", "skip", "rollback"))
        self._max_skips = checks.integer("max_skips", max_skips, minimum=0)
        self._snapshot_steps = checks.integer("snapshot_every_steps", snapshot_every_steps)
        self._max_rollbacks = checks.integer("max_rollbacks", max_rollbacks, minimum=0)
        self._root = None if report_dir is None else budget.checked_folder("report_dir", report_dir)
        self._periods = []
        if self._action == "rollback":
            self._periods.append(self._snapshot_steps)
        if self._root is not None:
            self._periods.append(_JOURNAL_STEPS)
        self._limit = budget.limit_from(max_bytes)
        self._on_alert = checks.function("on_alert", on_alert, optional=True)
        self._spike_rule = SpikeRule.from_arguments(spike_sigmas, spike_window, max_loss, max_gradient_norm)
        self._session: Session | None = None
        self.reports: list[FaultReport] = []

    @staticmethod
    def replay(bundle: checks.PathLike, model: Foreign) -> FaultReport:
        """Reproduces the fault of a bundle.

        Args:
            bundle: Its folder, which a report has as `bundle`.
            model: A compiled model like the run's, or a `MonitoredSession` that has not been entered. Its weights are
                overwritten.

        Returns:
            A new diagnosis. Its `reproduced` says whether the fault came back.

        Raises:
            ValueError: If the bundle is damaged, or is of another model.
        """
        return fault_bundles.replay(urls.checked("bundle", bundle), model)

    def begin(self) -> None:
        self._rollbacks = self._skips = self._last_rollback_step = 0
        self._last_good: StepRecord | None = None
        self._journal: journal.Journal | None = None
        self._repeats, self._log = fault_rate_limit.Repeats(), fault_rate_limit.FaultLog()

    def after_create_session(self, session: Session, coord: Session) -> None:
        self._session = session
        session.check_numerics(refuse=True)
        session.catch_bad_records()
        if self._spike_rule is not None:
            sigmas, window, loss, norm = self._spike_rule
            session.refuse_spikes(
                spike_sigmas=sigmas,
                spike_window=window,
                max_loss=loss,
                max_gradient_norm=norm,
                unless=self._is_a_rare_class,
            )
        if self._root is not None:
            self._folder = os.path.join(self._root, run_config.task_name(session.config))
            self._budget, self._journal = budget.Budget(self._root, self._limit), journal.Journal(self._folder)
            self._impatience = Impatience(self._root)
            self._best_effort = BestEffort(f"fault bundles and losses to {self._root}")
            self._write_journal()
        if self._action == "rollback":
            self._snapshots = Snapshots(session, self._snapshot_steps)

    @cadence.can_wait
    def next_step(self, step: int) -> int | None:
        return min((cadence.next_multiple(step, period) for period in self._periods), default=None)

    def after_run(self, run_context: RunContext, run_values: RunValues) -> None:
        self._write_journal()
        if self._action == "rollback" and run_context.step % self._snapshot_steps == 0:
            self._snapshots.take(run_context.session)

    def after_fault(self, run_context: RunContext, fault: Fault) -> None:
        session, replay = run_context.session, None
        if fault.record is not None:
            report = _report_of(fault.step, fault.record)
        elif fault.symptoms:
            report, replay = self._explain(session, fault)
        else:
            return
        report.epoch, report.batch = fault.epoch, fault.batch
        report.action, why = self._decide(session, report)
        report.remedy = report.remedy or remedies.remedy(report)
        self._keep(report, replay)
        if report.action == "raise":
            raise NumericsError(report, why)
        if report.action == "stop":
            run_context.request_stop(f"a fault in step {report.step}: {report.detail}")
            self._log.add(report, "Stopping.")
        elif report.action == "skip":
            self._log.add(report, "Skipping the batch.")
        else:
            self._snapshots.go_back(session)
            if self._journal is not None:
                self._journal.pass_over(session.recent_steps)
            self._log.add(report, f"Going back to step {session.step}.")

    def after_epoch(self, session: Session, logs: dict[str, Any]) -> None:
        last = next(reversed(self.reports), None)
        if last is None or last.record is None or session.should_stop():
            return
        if last.batch == 0 and last.step > session.global_step and self._last_good is self._last_step(session):
            raise NumericsError(last, "Bad records have left this epoch without a batch.")

    @staticmethod
    def _last_step(session: Session) -> StepRecord | None:
        return next(reversed(session.recent_steps), None)

    def _is_a_rare_class(self, fault: Fault) -> bool:
        session = self._session
        if session is None or not self._would_be_learnt(fault.spikes):
            return False
        scene = _scene_of(session, fault)
        rows = rare_classes.rows_of(scene)
        # Any one replica's statistics and seeds will do.
        return bool(rows) and rare_classes.are_the_cause(session.replayer, Evidence(scene, [{}]), rows)

    def _explain(self, session: Session, fault: Fault) -> tuple[FaultReport, fault_bundles.Replay | None]:
        """Returns what the batch was replayed on too, unless the fault is one of a flood."""
        scene = _scene_of(session, fault)
        report, replay = self._repeats.recognize(scene), None
        if report is None:
            snapshot = session.progress.snapshot("restart")
            evidence = fault_bundles.evidence_from(
                session.state, snapshot, {name: name for name in snapshot.values}, scene
            )
            report = diagnosis.diagnose(session.replayer, evidence)
            self._repeats.note_replay(scene, report)
            replay = fault_bundles.Replay(snapshot, scene)
        if report.rows and session.progress.arrays is not None:
            first = fault.batch * input_checks.count_rows(scene.shares)
            report.source_rows = source_rows.find(session.progress.arrays, scene.shares, report.rows, first)
        # A NaN in a good step's record stands for a figure that the step does not have.
        recent = session.recent_steps[-_RECENT:]
        report.recent_losses = [record.loss for record in recent if not math.isnan(record.loss)]
        report.recent_gradient_norms = [one.gradient_norm for one in recent if not math.isnan(one.gradient_norm)]
        return report, replay

    def _decide(self, session: Session, report: FaultReport) -> tuple[str, str]:
        """Returns the action, and why if that is to give up."""
        if self._action in ("raise", "stop"):
            return self._action, ""
        if report.record is not None and report.record.ends_the_input:
            return "raise", "No batch can follow this one."
        if self._action == "rollback" and self._calls_for_a_rollback(report):
            self._rollbacks, self._last_rollback_step = self._rollbacks + 1, report.step
            if self._rollbacks > self._max_rollbacks:
                return "raise", f"The run has gone bad again after max_rollbacks={self._max_rollbacks} rollbacks."
            return "rollback", ""
        last_good = self._last_step(session)
        if last_good is not self._last_good:
            self._skips, self._last_good = 0, last_good
        if not self._would_be_learnt(report.spikes):
            self._skips += 1
        if self._skips > self._max_skips:
            return "raise", f"{self._skips} batches in a row were bad, which is more than max_skips={self._max_skips}."
        return "skip", ""

    def _calls_for_a_rollback(self, report: FaultReport) -> bool:
        """A rise that a rollback has not cured is a lasting one, such as that of a new term in the loss."""
        if report.is_in_the_batch:
            return False
        if not self._would_be_learnt(report.spikes):
            return True
        has_been_tried = self._rollbacks > 0 and report.step <= self._last_rollback_step + self._snapshot_steps
        return not has_been_tried and self._rollbacks < self._max_rollbacks

    def _would_be_learnt(self, spikes: Sequence[Spike]) -> bool:
        """Returns whether a run of such batches comes to an end by itself, as the new level."""
        if not spikes or not all(math.isfinite(spike.value) for spike in spikes):
            return False
        rule = self._spike_rule
        return rule is None or all(spike.value <= rule.fixed_limit(spike.figure) for spike in spikes)

    def _keep(self, report: FaultReport, replay: fault_bundles.Replay | None) -> None:
        self.reports.append(report)
        if self._journal is not None:
            self._write_journal()
            self._try(self._journal.add_fault, report.step, str(report.action), report.phase)
            if replay is not None or (report.record is not None and len(self.reports) <= _MOST_RECORDS_KEPT):
                self._try(fault_bundles.write, self._budget, self._folder, report, replay)
        if self._on_alert is not None:
            self._on_alert(_alert_of(report))

    def _write_journal(self) -> None:
        if self._journal is not None and self._session is not None:
            self._try(self._journal.add_steps, self._session.recent_steps)

    def _try(self, write: Callable[..., None], *arguments: object) -> None:
        with self._best_effort:
            self._impatience.call(lambda: write(*arguments))

    def end(self, session: Session) -> None:
        self._close()

    def on_error(self, error: BaseException) -> None:
        self._close()

    def _close(self) -> None:
        self._write_journal()
        self._log.close()
        self._session = None

    def get_state(self) -> dict[str, Any]:
        return {"rollbacks": self._rollbacks, "last_rollback_step": self._last_rollback_step}

    def set_state(self, state: dict[str, Any]) -> None:
        self._rollbacks = state["rollbacks"] if self._action == "rollback" else 0
        self._last_rollback_step = state.get("last_rollback_step", 0)


def _report_of(step: int, record: BadRecord) -> FaultReport:
    detail = f"the input raised {record.error}" + (f", in {record.file}" if record.file else "")
    return FaultReport(step, "input", op_type=record.op_type, source=record.source, detail=detail, record=record)


def _scene_of(session: Session, fault: Fault) -> Scene:
    shares = session.last_batch()
    earlier = session.last_batch(applied=True) if fault.spikes else {}
    return Scene(
        fault.step, fault.symptoms, tuple(shares), list(shares.values()), fault.spikes, tuple(earlier.values())
    )


def _alert_of(report: FaultReport) -> NumericsAlert:
    pill, name = report.output_pill, "/".join(filter(None, (report.layer, report.op_type))) or report.phase
    counts = (pill.nan_count, pill.neg_inf_count, pill.pos_inf_count) if pill else (0, 0, 0)
    return NumericsAlert(DEFAULT_DEVICE, name, time.time(), *counts)
