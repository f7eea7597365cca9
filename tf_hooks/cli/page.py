"""The report page: plain HTML and SVG, with no script and nothing to fetch."""

from __future__ import annotations

import dataclasses
import math
from html import escape

from tf_hooks.health.pills import HealthPill
from tf_hooks.numerics.report import FaultReport

Points = list[tuple[int, float]]
_WIDTH, _HEIGHT, _LEFT, _EDGE, _BOTTOM = 480, 210, 52, 14, 24
_MAX_COLUMNS, _MAX_POINTS, _MAX_FAULTS = 40, 2000, 200
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; max-width: 1020px; margin: 24px auto; padding: 0 16px }
h1 { margin-bottom: 0; overflow-wrap: anywhere } h2 { margin: 24px 0 8px } h3 { margin: 0 0 6px; font-size: 1em }
.note { color: #566070; margin: 4px 0 } .charts { display: flex; flex-wrap: wrap; gap: 16px }
figure { margin: 0; flex: 1 1 380px } figcaption { font-weight: 600 } svg { width: 100% }
svg text { font-size: 11px; fill: #566070 } .grid { stroke: #e3e7ed }
.curve { fill: none; stroke: #2563b0; stroke-width: 1.4 }
.mark { stroke: #c62828; stroke-width: 1.5; color: #c62828 }
.skip { stroke: #b45f06; color: #b45f06; stroke-dasharray: 4 3 }
.rollback { stroke: #7b3fb5; color: #7b3fb5; stroke-dasharray: 9 3 }
.fault { border-left: 4px solid #c62828; background: #faf6f5; padding: 10px 14px; margin: 12px 0 }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 1px 16px; margin: 0 }
dt { color: #566070 } dd { margin: 0; overflow-wrap: anywhere }
.scroll { overflow-x: auto } table { border-spacing: 1px; font-size: 12px }
th { font-weight: 400; text-align: left; padding-right: 8px }
td { min-width: 18px; text-align: center } td.bad { background: #c62828; color: white }
"""


@dataclasses.dataclass
class Run:
    name: str
    losses: Points = dataclasses.field(default_factory=list)
    gradient_norms: Points = dataclasses.field(default_factory=list)
    #: The step and the guard's action, for each fault.
    marks: list[tuple[int, str]] = dataclasses.field(default_factory=list)
    health: dict[str, dict[int, HealthPill]] = dataclasses.field(default_factory=dict)
    faults: list[FaultReport] = dataclasses.field(default_factory=list)


def headline(run: Run) -> str:
    count = max(len(run.faults), len(run.marks))
    steps = f"{max(step for step, _ in run.losses)} steps, " if run.losses else ""
    return f"{steps}{count or 'no'} numeric fault{'s' * (count != 1)}"


def render(run: Run) -> str:
    charts = _chart("Loss", run.losses, run.marks) + _chart("Gradient norm", run.gradient_norms, run.marks)
    actions = dict.fromkeys(action for _, action in run.marks)
    legend = " ".join(f'<span class="{_mark_class(action)}">&#9474; {escape(str(action))}</span>' for action in actions)
    faults = "".join(map(_fault, run.faults[:_MAX_FAULTS])) or '<p class="note">None was recorded.</p>'
    more = f'<p class="note">And {len(run.faults) - _MAX_FAULTS} more.</p>' if len(run.faults) > _MAX_FAULTS else ""
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{escape(run.name)}: run report</title><style>{_STYLE}</style></head><body>
<h1>{escape(run.name)}</h1><p class="note">{headline(run)}</p>
<div class="charts">{charts}</div><p class="note">{legend}</p>
<h2>Faults</h2>{faults}{more}
<h2>Health by layer</h2>{_health(run.health)}
</body></html>
"""


def _mark_class(action: str) -> str:
    return f"mark {action}" if action in ("skip", "rollback") else "mark"


def _chart(title: str, points: Points, marks: list[tuple[int, str]]) -> str:
    points = [(step, value) for step, value in points if math.isfinite(value)]
    if not points:
        note = '<p class="note">NumericsGuard(report_dir=...) records it.</p>'
        return f"<figure><figcaption>{title}</figcaption>{note}</figure>"
    low, high = min(value for _, value in points), max(value for _, value in points)
    logarithmic = low > 0 and high / low > 100
    scale = math.log10 if logarithmic else float
    bottom, span = scale(low), scale(high) - scale(low) or 1
    steps = [step for step, _ in (*points, *marks)]
    first, last = min(steps), max(steps)

    def x(step: float) -> float:
        return round(_LEFT + (step - first) / (last - first or 1) * (_WIDTH - _LEFT - _EDGE), 1)

    def y(share: float) -> float:
        return round(_HEIGHT - _BOTTOM - share * (_HEIGHT - _BOTTOM - _EDGE), 1)

    parts = []
    for share in (0, 0.25, 0.5, 0.75, 1):
        level, step = bottom + share * span, round(first + share * (last - first))
        label = 10**level if logarithmic else level
        parts += [
            f'<line class="grid" x1="{_LEFT}" x2="{_WIDTH - _EDGE}" y1="{y(share)}" y2="{y(share)}"/>',
            f'<text x="{_LEFT - 5}" y="{y(share) + 4}" text-anchor="end">{label:.3g}</text>',
            f'<text x="{x(step)}" y="{_HEIGHT - 6}" text-anchor="{"end" if share == 1 else "middle"}">{step}</text>',
        ]
    # Thinning keeps the highest of each group, since a spike is what one looks for.
    group = math.ceil(len(points) / _MAX_POINTS)
    kept = [max(points[start : start + group], key=lambda point: point[1]) for start in range(0, len(points), group)]
    # The line breaks where a rollback or a restart goes back.
    moves = ["M" if index == 0 or step < kept[index - 1][0] else "L" for index, (step, _) in enumerate(kept)]
    path = " ".join(
        f"{move}{x(step)},{y((scale(value) - bottom) / span)}" for move, (step, value) in zip(moves, kept, strict=True)
    )
    parts.append(f'<path class="curve" d="{path}"/>')
    parts += [
        f'<line class="{_mark_class(action)}" x1="{x(step)}" x2="{x(step)}" y1="{y(0)}" y2="{y(1)}">'
        f"<title>{escape(f'{action} at step {step}')}</title></line>"
        for step, action in marks[:_MAX_POINTS]
    ]
    caption = f"{title} by step{', log scale' if logarithmic else ''}"
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{caption}">{"".join(parts)}</svg>'
    return f"<figure><figcaption>{caption}</figcaption>{svg}</figure>"


def _fault(report: FaultReport) -> str:
    title = f"Step {report.step}: {report.phase}" + (f" in {report.layer}" if report.layer else "")
    facts = "".join(f"<dt>{label}</dt><dd>{escape(str(text))}</dd>" for label, text in report.facts())
    return f'<section class="fault"><h3>{escape(f"{title} ({report.action})")}</h3><dl>{facts}</dl></section>'


def _health(health: dict[str, dict[int, HealthPill]]) -> str:
    if not health:
        return '<p class="note">HealthPillHook records it.</p>'
    steps = sorted({step for pills in health.values() for step in pills})
    size = math.ceil(len(steps) / _MAX_COLUMNS)
    columns = [steps[start : start + size] for start in range(0, len(steps), size)]
    rows = ["<tr><th>step</th>" + "".join(f"<th>{column[-1]}</th>" for column in columns) + "</tr>"]
    for name, pills in health.items():
        cells = "".join(_cell([(step, pills[step]) for step in column if step in pills]) for column in columns)
        rows.append(f"<tr><th>{escape(name.removesuffix(':0'))}</th>{cells}</tr>")
    note = "Darker is a larger magnitude, from 1e-4 to 1e4; ! is a NaN or an Inf. Point at a cell for its pill."
    return f'<p class="note">{note}</p><div class="scroll"><table>{"".join(rows)}</table></div>'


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
