"""Keeps a flood of one fault cheap and quiet: few are replayed, fewer are logged in full, and all are counted."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

from tf_hooks.common import log
from tf_hooks.common.formatting import printable
from tf_hooks.numerics import input_checks, spike_rows
from tf_hooks.numerics.evidence import Scene
from tf_hooks.numerics.fault_report import FaultReport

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
        bad_rows = input_checks.not_finite(scene.shares)
        allowance = self._allowances.get((scene.symptoms, *bad_rows))
        if allowance is None or _replays_left(allowance, scene) >= 1:
            return None
        model = allowance.model
        if scene.spikes:
            report = spike_rows.without_a_replay(scene)
        elif model.inputs and model.inputs[0] in bad_rows:
            rows = sorted(set().union(*bad_rows.values()))
            report = FaultReport(scene.step, "input", rows=rows, detail=model.detail, inputs=model.inputs)
            report.output_pill, report.remedy = input_checks.pill_of(model.inputs[0], scene.shares), model.remedy
        else:
            # Another op may be to blame this time, so none is named.
            detail = f"it was not replayed, and has the symptoms of step {model.step}, where {model.detail}"
            report = FaultReport(scene.step, model.phase, detail=detail, remedy=model.remedy)
        report.reproduced, report.repeats_step = False, model.step
        return report

    def note_replay(self, scene: Scene, report: FaultReport) -> None:
        looks = (scene.symptoms, *input_checks.not_finite(scene.shares))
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
        #: By phase, that of the latest fault that was replayed.
        self._latest: dict[str, _Tally] = {}

    def add(self, report: FaultReport, outcome: str) -> None:
        cause = report.phase, report.layer, report.op_type, report.action, *report.inputs[:1]
        if report.repeats_step is None or report.inputs:
            self._latest[report.phase] = self._tallies.setdefault(cause, _Tally(report))
        tally = self._latest[report.phase]
        tally.count, tally.last_step = tally.count + 1, report.step
        if report.repeats_step is not None:
            if _is_a_power_of_ten(tally.count):
                _sum_up(tally, "so far")
        elif tally.count <= _IN_FULL:
            log.event(f"{report}\n{outcome}")
        else:
            rows = f" It is {report.listed_rows}." if report.rows else ""
            log.event(
                printable(f"step {report.step}: fault {tally.count} of its kind: {report.detail}.{rows} {outcome}")
            )

    def close(self) -> None:
        for tally in self._tallies.values():
            if tally.count > _IN_FULL:
                _sum_up(tally, "in all")
        self._tallies.clear()


def _is_a_power_of_ten(count: int) -> bool:
    return str(count).rstrip("0") == "1"


def _sum_up(tally: _Tally, when: str) -> None:
    first = tally.first
    steps = f"from step {first.step} to {tally.last_step}"
    log.event(printable(f"{tally.count} batches refused {when}, {steps}, for faults like this: {first.detail}."))
