"""The report page: plain HTML and SVG, with no script and nothing to fetch."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from tf_hooks.checkpoints.listing import Checkpoint
from tf_hooks.cli import charts, status as status_screen
from tf_hooks.cli.charts import Marks, Points
from tf_hooks.common.formatting import duration
from tf_hooks.health.pills import HealthPill
from tf_hooks.numerics.fault_report import FaultReport
from tf_hooks.status import time_account

_MAX_COLUMNS, _MAX_CHARTS, _MAX_ROWS, _MAX_FAULTS = 40, 12, 20, 200
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; max-width: 1020px; margin: 24px auto; padding: 0 16px }
h1 { margin-bottom: 0; overflow-wrap: anywhere } h2 { margin: 24px 0 8px } h3 { margin: 0 0 6px; font-size: 1em }
.note { color: #566070; margin: 4px 0 }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(380px, 100%), 1fr)); gap: 16px }
figure { margin: 0 } figcaption { font-weight: 600; overflow-wrap: anywhere } svg { width: 100% }
svg text { font-size: 11px; fill: #566070 } .grid { stroke: #e3e7ed }
.curve { fill: none; stroke: #2563b0; stroke-width: 1.4 } circle { fill: #2563b0 } .spike { fill: #c62828 }
.mark { stroke: #c62828; stroke-width: 1.5; color: #c62828 }
.skip { stroke: #b45f06; color: #b45f06; stroke-dasharray: 4 3 }
.rollback { stroke: #7b3fb5; color: #7b3fb5; stroke-dasharray: 9 3 }
.restart { stroke: #566070; color: #566070; stroke-dasharray: 2 3 }
.fault { border-left: 4px solid #c62828; background: #faf6f5; padding: 10px 14px; margin: 12px 0 }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 1px 16px; margin: 0; align-content: start }
dt { color: #566070 } dd { margin: 0; overflow-wrap: anywhere }
.scroll { overflow-x: auto } th { font-weight: 400; text-align: left; padding-right: 8px }
.list { border-collapse: collapse } .list th { color: #566070 }
.list td { padding: 1px 20px 1px 0; vertical-align: top; white-space: nowrap }
.list td:last-child { white-space: normal }
.bar { display: inline-block; height: 10px; background: #2563b0 }
.pills { border-spacing: 1px; font-size: 12px } .pills td { min-width: 18px; text-align: center }
td.bad { background: #c62828; color: white }
"""


@dataclasses.dataclass
class JobRecord:
    """What a job has left. Curves go by their titles."""

    name: str
    #: What `read_status` returns.
    status: dict[str, Any] | None = None
    training: dict[str, Points] = dataclasses.field(default_factory=dict)
    evaluations: dict[str, Points] = dataclasses.field(default_factory=dict)
    checkpoints: list[Checkpoint] = dataclasses.field(default_factory=list)
    #: The step and the guard's action, for each fault.
    marks: Marks = dataclasses.field(default_factory=list)
    health: dict[str, dict[int, HealthPill]] = dataclasses.field(default_factory=dict)
    faults: list[FaultReport] = dataclasses.field(default_factory=list)
    damaged_bundles: list[str] = dataclasses.field(default_factory=list)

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
        parts.append("1 numeric fault")
    else:
        parts.append(f"{count or 'no'} numeric faults")
    return ", ".join(parts)


def render(run: JobRecord) -> str:
    runs = [] if run.status is None else run.status["runs"]
    restarts = [(later["first_step"], "restart") for later in runs[1:] if later["first_step"] is not None]
    sections = {
        "Status and time": _status(run.status),
        "Training": _charts(run.training, [*run.marks, *restarts]),
        "Evaluations": _charts(run.evaluations, []),
        "Faults": _faults(run),
        "Health by layer": _health(run.health),
        "Checkpoints": _checkpoints(run.checkpoints),
        "Runs and restarts": _runs(runs),
    }
    body = "\n".join(f"<h2>{title}</h2>{html}" for title, html in sections.items() if html)
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{escape(run.name)}: run report</title><style>{_STYLE}</style></head><body>
<h1>{escape(run.name)}</h1>{_note(f"{headline(run)}; as of {_date(time.time())}")}
{body}
</body></html>
"""


def _note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def _facts(facts: Iterable[tuple[str, str]]) -> str:
    return "<dl>" + "".join(f"<dt>{label}</dt><dd>{escape(str(text))}</dd>" for label, text in facts) + "</dl>"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML."""
    head = "".join(f"<th>{title}</th>" for title in header)
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return f'<div class="scroll"><table class="list"><tr>{head}</tr>{body}</table></div>'


def _date(secs: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(secs))


def _status(status: dict[str, Any] | None) -> str:
    if status is None:
        return ""
    rows = [
        (escape(label), duration(secs), f"{share:.1%}", f'<span class="bar" style="width:{120 * share:.0f}px"></span>')
        for label, secs, share in time_account.shares(status["seconds"])
        if secs
    ]
    spent = _table(("where the time has gone", "time", "share", ""), rows)
    return f'<div class="charts">{_facts(status_screen.facts_of(status))}{spent}</div>'


def _charts(curves: dict[str, Points], marks: Marks) -> str:
    figures = "".join(charts.figure(title, points, marks) for title, points in list(curves.items())[:_MAX_CHARTS])
    if not figures:
        return ""
    kinds = dict.fromkeys(what for _, what in marks)
    legend = " ".join(f'<span class="{charts.mark_class(what)}">&#9474; {escape(what)}</span>' for what in kinds)
    return f'<div class="charts">{figures}</div><p class="note">{legend}</p>{_more(len(curves) - _MAX_CHARTS)}'


def _more(count: int) -> str:
    return _note(f"And {count} more.") if count > 0 else ""


def _checkpoints(checkpoints: list[Checkpoint]) -> str:
    rows = []
    for checkpoint in checkpoints[::-1][:_MAX_ROWS]:
        written = _date(checkpoint.stamp["time"]) if checkpoint.stamp else ""
        remark = f"damaged: {checkpoint.damage}" if checkpoint.damage else ""
        rows.append((escape(checkpoint.name), written, escape(remark)))
    if not rows:
        return ""
    return _table(("the latest first", "written", ""), rows) + _more(len(checkpoints) - _MAX_ROWS)


def _runs(runs: list[dict[str, Any]]) -> str:
    rows = []
    for run in runs:
        steps = "none" if run["first_step"] is None else f"{run['first_step']} to {run['step']}"
        ending = f"{run['state']}: {run['reason']}" if run["reason"] else run["state"]
        rows.append((_date(run["started"]), duration(run["ended"] - run["started"]), escape(steps), escape(ending)))
    return _table(("started", "lasted", "steps", "end"), rows) if rows else ""


def _faults(run: JobRecord) -> str:
    sections = list(map(_fault, run.faults[:_MAX_FAULTS]))
    for folder in run.damaged_bundles[:_MAX_FAULTS]:
        facts = _facts([("bundle", folder), ("what", "Its report.json cannot be read.")])
        sections.append(f'<section class="fault"><h3>A damaged bundle</h3>{facts}</section>')
    if not sections:
        return _note("None has left a bundle. NumericsGuard(report_dir=...) keeps them.")
    return "".join(sections) + _more(len(run.faults) - _MAX_FAULTS)


def _fault(report: FaultReport) -> str:
    title = f"Step {report.step}: {report.phase}" + (f" in {report.layer}" if report.layer else "")
    return f'<section class="fault"><h3>{escape(f"{title} ({report.action})")}</h3>{_facts(report.facts())}</section>'


def _health(health: dict[str, dict[int, HealthPill]]) -> str:
    if not health:
        return ""
    steps = sorted({step for pills in health.values() for step in pills})
    size = math.ceil(len(steps) / _MAX_COLUMNS)
    columns = [steps[start : start + size] for start in range(0, len(steps), size)]
    rows = ["<tr><th>step</th>" + "".join(f"<th>{column[-1]}</th>" for column in columns) + "</tr>"]
    for name, pills in health.items():
        cells = "".join(_cell([(step, pills[step]) for step in column if step in pills]) for column in columns)
        rows.append(f"<tr><th>{escape(name.removesuffix(':0'))}</th>{cells}</tr>")
    note = "Darker is a larger magnitude, from 1e-4 to 1e4; ! is a NaN or an Inf. Point at a cell for its pill."
    return f'<p class="note">{note}</p><div class="scroll"><table class="pills">{"".join(rows)}</table></div>'


def _magnitude(pill: HealthPill) -> float:
    return math.inf if not pill.is_finite else max(-pill.min, pill.max, 0)


def _cell(pills: list[tuple[int, HealthPill]]) -> str:
    if not pills:
        return "<td></td>"
    step, worst = max(pills, key=lambda item: _magnitude(item[1]))
    title = escape(f"step {step}: {worst}")
    if not worst.is_finite:
        return f'<td class="bad" title="{title}">!</td>'
    darkness = min(1, max(0, (math.log10(_magnitude(worst) or 1e-9) + 4) / 8))
    return f'<td style="background:hsl(213 60% {97 - 75 * darkness:.0f}%)" title="{title}"></td>'
