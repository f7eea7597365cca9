"""The report page: plain HTML and SVG, with no script and nothing to fetch."""

from __future__ import annotations

import dataclasses
import math
import time
from typing import Any

import jinja2

from tf_hooks.checkpoints.listing import Checkpoint
from tf_hooks.cli import charts, status as status_screen
from tf_hooks.cli.charts import Marks, Points
from tf_hooks.common.formatting import date, duration
from tf_hooks.health.pills import HealthPill
from tf_hooks.numerics.fault_report import FaultReport
from tf_hooks.status import time_account

_MAX_COLUMNS = 40


@dataclasses.dataclass
class JobRecord:
    """What a job has left. Curves go by their titles."""

    name: str
    #: What `read_status` returns.
    status: dict[str, Any] | None = None
    training: dict[str, Points] = dataclasses.field(default_factory=dict)
    evaluations: dict[str, Points] = dataclasses.field(default_factory=dict)
    checkpoints: list[Checkpoint] = dataclasses.field(default_factory=list)
    #: Those of each checkpoint, by its step.
    results: dict[int, dict[str, float]] = dataclasses.field(default_factory=dict)
    #: The step and the guard's action, for each fault.
    marks: Marks = dataclasses.field(default_factory=list)
    health: dict[str, dict[int, HealthPill]] = dataclasses.field(default_factory=dict)
    faults: list[FaultReport] = dataclasses.field(default_factory=list)
    damaged_bundles: list[str] = dataclasses.field(default_factory=list)

    @property
    def causes(self) -> list[tuple[FaultReport, list[int]]]:
        """The faults, each with the later steps at which the same record was met again."""
        alike: dict[object, list[FaultReport]] = {}
        for fault in self.faults:
            place = repr(fault.source_rows or [fault.batch, fault.rows])
            is_of_a_record = fault.phase == "input" and fault.batch is not None
            alike.setdefault((fault.detail, fault.action, place) if is_of_a_record else id(fault), []).append(fault)
        return [(first, sorted({one.step for one in later} - {first.step})) for first, *later in alike.values()]

    @property
    def is_empty(self) -> bool:
        return self == JobRecord(self.name)


def headline(run: JobRecord) -> str:
    steps = [step for points in run.training.values() for step, _ in points]
    steps += [checkpoint.step or 0 for checkpoint in run.checkpoints]
    count = max(len(run.faults) + len(run.damaged_bundles), len(run.marks))
    parts = []
    if run.status is not None:
        steps, count = [run.status["step"]], max(count, run.status["faults"])
        parts.append(run.status["state"])
    if steps:
        parts.append(f"{max(steps)} steps")
    if count == 1:
        parts.append("1 fault")
    else:
        parts.append(f"{count or 'no'} faults")
    return ", ".join(parts)


def render(job: JobRecord) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tf_hooks", "cli"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(date=date, duration=duration)
    environment.globals.update(
        draw=charts.draw,
        color_of=charts.color_of,
        facts_of=status_screen.facts_of,
        shares=time_account.shares,
        worst_step=_worst_step,
        lightness=_lightness,
    )
    runs = [] if job.status is None else job.status["runs"]
    return environment.get_template("report.html").render(
        job=job,
        headline=headline(job),
        now=time.time(),
        runs=runs,
        restarts=[(later["first_step"], "restart") for later in runs[1:] if later["first_step"] is not None],
        columns=_columns(job.health),
    )


def _columns(health: dict[str, dict[int, HealthPill]]) -> list[list[int]]:
    """Returns the steps that each column of the health table stands for."""
    steps = sorted({step for pills in health.values() for step in pills})
    size = math.ceil(len(steps) / _MAX_COLUMNS) or 1
    return [steps[start : start + size] for start in range(0, len(steps), size)]


def _magnitude(pill: HealthPill) -> float:
    return math.inf if not pill.is_finite else max(-pill.min, pill.max, 0)


def _worst_step(pills: dict[int, HealthPill], steps: list[int]) -> int | None:
    return max((step for step in steps if step in pills), key=lambda step: _magnitude(pills[step]), default=None)


def _lightness(pill: HealthPill) -> int:
    """Returns a percentage."""
    darkness = min(1, max(0, (math.log10(_magnitude(pill) or 1e-9) + 4) / 8))
    return round(97 - 75 * darkness)
