"""Keeps a flood of one fault cheap and quiet: few are replayed, fewer are logged in full, and all are counted."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

from tf_hooks.common import log
from tf_hooks.common.tables import printable
from tf_hooks.numerics import inputs, spikes
from tf_hooks.numerics.evidence import Scene
from tf_hooks.numerics.report import FaultReport

# So many faults that look alike are replayed, and then one more for so many steps.
_REPLAYS, _STEPS_PER_REPLAY = 10, 200
# A replay is all that can name the rows of some spikes.
_REPLAYS_OF_SPIKES = 30
_IN_FULL = 3


@dataclasses.dataclass
class _Allowance:
    replays: float
    #: The latest fault that was replayed.
    model: FaultReport


class Repeats:
    """Faults look alike if they have the same symptoms, and the same inputs that are not finite."""

    def __init__(self) -> None:
        self._allowances: dict[Hashable, _Allowance] = {}

    def recognize(self, scene: Scene) -> FaultReport | None:
        """Returns a report made without a replay, once there have been enough of those for such a fault."""
        bad_rows = inputs.not_finite(scene.shares)
        allowance = self._allowances.get((scene.symptoms, *bad_rows))
        if allowance is None or _replays_left(allowance, scene) >= 1:
            return None
        model = allowance.model
        if scene.spikes:
            report = spikes.without_a_replay(scene)
        else:
            rows = bad_rows.get(model.inputs[0], []) if model.inputs else []
            report = FaultReport(scene.step, model.phase, model.layer, model.op_type, rows, source=model.source)
            report.detail, report.inputs, report.remedy = model.detail, model.inputs, model.remedy
            if rows:
                report.output_pill = inputs.pill_of(model.inputs[0], scene.shares)
        report.reproduced, report.repeats_step = False, model.step
        return report

    def note_replay(self, scene: Scene, report: FaultReport) -> None:
        looks = (scene.symptoms, *inputs.not_finite(scene.shares))
        self._allowances[looks] = _Allowance(_replays_left(self._allowances.get(looks), scene) - 1, report)


def _replays_left(allowance: _Allowance | None, scene: Scene) -> float:
    most = _REPLAYS_OF_SPIKES if scene.spikes else _REPLAYS
    if allowance is None:
        return most
    return min(most, allowance.replays + max(0, scene.step - allowance.model.step) / _STEPS_PER_REPLAY)


@dataclasses.dataclass
class _Tally:
    first: FaultReport
    last_step: int = 0
    count: int = 0


class FaultLog:
    """Logs the first few faults of a cause in full, those that were replayed in a line, and sums up the rest."""

    def __init__(self) -> None:
        self._tallies: dict[Hashable, _Tally] = {}

    def add(self, report: FaultReport, outcome: str) -> None:
        cause = report.phase, report.layer, report.op_type, report.action, *report.inputs[:1]
        tally = self._tallies.setdefault(cause, _Tally(report))
        tally.count, tally.last_step = tally.count + 1, report.step
        if report.repeats_step is not None:
            if str(tally.count).rstrip("0") == "1":
                _sum_up(tally, "so far")
        elif tally.count <= _IN_FULL:
            log.event(f"{report}\n{outcome}")
        else:
            rows = f" Rows: {report.listed_rows}." if report.rows else ""
            log.event(
                printable(f"step {report.step}: fault {tally.count} of its kind: {report.detail}.{rows} {outcome}")
            )

    def close(self) -> None:
        for tally in self._tallies.values():
            if tally.count > _IN_FULL:
                _sum_up(tally, "in all")
        self._tallies.clear()


def _sum_up(tally: _Tally, when: str) -> None:
    first = tally.first
    steps = f"from step {first.step} to {tally.last_step}"
    log.event(printable(f"{tally.count} batches refused {when}, {steps}, for faults like this: {first.detail}."))
