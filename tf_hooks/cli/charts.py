"""A curve by step, as SVG."""

from __future__ import annotations

import math
from html import escape
from typing import NamedTuple

import numpy as np

Points = list[tuple[int, float]]
#: A step, and what happened there: the guard's action, or "restart".
Marks = list[tuple[int, str]]
_WIDTH, _HEIGHT, _LEFT, _EDGE, _BOTTOM = 480, 210, 64, 14, 24
_MOST_POINTS, _MOST_DOTS = 2000, 30
# Up to this share of the points can be spikes. One is left off the scale if it would take most of the height.
_SPIKE_SHARE, _SPIKE_HEIGHT = 0.05, 0.6
_LOGARITHMIC_RATIO = 100


class _Scale(NamedTuple):
    low: float
    high: float

    @property
    def is_logarithmic(self) -> bool:
        return self.low > 0 and self.high / self.low > _LOGARITHMIC_RATIO

    def share_of(self, value: float) -> float:
        if self.high == self.low:
            return 0.5 if value <= self.high else 1.0
        value = min(value, self.high)
        if self.is_logarithmic:
            return (math.log(value) - math.log(self.low)) / (math.log(self.high) - math.log(self.low))
        return (value - self.low) / (self.high - self.low)

    def value_at(self, share: float) -> float:
        if self.is_logarithmic:
            return math.exp((1 - share) * math.log(self.low) + share * math.log(self.high))
        return (1 - share) * self.low + share * self.high


def _scale_of(values: list[float]) -> _Scale:
    """A curve starts high, which is no spike. So the scale always has room for its first value."""
    whole = _Scale(min(values), max(values))
    usual = max(values[0], float(np.quantile(values, 1 - _SPIKE_SHARE, method="lower")))
    is_flattened = whole.share_of(usual) < 1 - _SPIKE_HEIGHT or whole.high > _LOGARITHMIC_RATIO * abs(usual)
    if is_flattened and usual > whole.low:
        return _Scale(whole.low, max(value for value in values if value <= usual + (usual - whole.low)))
    return whole


def _label(value: float) -> str:
    if 999 < abs(value) < 10**6:
        return f"{float(f'{value:.3g}'):,.0f}"
    return f"{value:.3g}"


def mark_class(what: str) -> str:
    return f"mark {what}" if what in ("skip", "rollback", "restart") else "mark"


class _Canvas:
    def __init__(self, points: Points, marks: Marks) -> None:
        self.scale = _scale_of([value for _, value in points])
        steps = [step for step, _ in (*points, *marks)]
        self._first, self._last = min(steps), max(steps)

    def x(self, step: float) -> float:
        return round(_LEFT + (step - self._first) / (self._last - self._first or 1) * (_WIDTH - _LEFT - _EDGE), 1)

    def y(self, share: float) -> float:
        return round(_HEIGHT - _BOTTOM - share * (_HEIGHT - _BOTTOM - _EDGE), 1)

    def axes(self) -> list[str]:
        parts, shares = [], (0, 0.25, 0.5, 0.75, 1)
        for share in shares if self.scale.high > self.scale.low else (0.5,):
            y = self.y(share)
            parts += [
                f'<line class="grid" x1="{_LEFT}" x2="{_WIDTH - _EDGE}" y1="{y}" y2="{y}"/>',
                f'<text x="{_LEFT - 5}" y="{y + 4}" text-anchor="end">{_label(self.scale.value_at(share))}</text>',
            ]
        for step in dict.fromkeys(round(self._first + share * (self._last - self._first)) for share in shares):
            anchor = "end" if step == self._last > self._first else "middle"
            parts.append(f'<text x="{self.x(step)}" y="{_HEIGHT - 6}" text-anchor="{anchor}">{step}</text>')
        return parts

    def curve(self, points: Points) -> list[str]:
        # Thinning keeps the highest of each group, since a spike is what one looks for.
        size = math.ceil(len(points) / _MOST_POINTS)
        kept = [max(points[start : start + size], key=lambda point: point[1]) for start in range(0, len(points), size)]
        moves, dots = [], []
        for index, (step, value) in enumerate(kept):
            x, y = self.x(step), self.y(self.scale.share_of(value))
            # The line breaks where a rollback or a restart goes back.
            moves.append(f"{'M' if index == 0 or step < kept[index - 1][0] else 'L'}{x},{y}")
            title = f"<title>{value:.4g} at step {step}</title>"
            if value > self.scale.high:
                dots.append(f'<polygon class="spike" points="{x - 4},{y} {x + 4},{y} {x},{y - 8}">{title}</polygon>')
            elif len(kept) <= _MOST_DOTS:
                dots.append(f'<circle cx="{x}" cy="{y}" r="2.5">{title}</circle>')
        return [f'<path class="curve" d="{" ".join(moves)}"/>', *dots]

    def marks(self, marks: Marks) -> list[str]:
        return [
            f'<line class="{mark_class(what)}" x1="{self.x(step)}" x2="{self.x(step)}" y1="{self.y(0)}" '
            f'y2="{self.y(1)}"><title>{escape(what)} at step {step}</title></line>'
            for step, what in marks[:_MOST_POINTS]
        ]


def figure(title: str, points: Points, marks: Marks) -> str:
    """Returns nothing for a curve with no finite point."""
    points = [(step, value) for step, value in points if math.isfinite(value)]
    if not points:
        return ""
    canvas = _Canvas(points, marks)
    caption = escape(f"{title} by step{', log scale' if canvas.scale.is_logarithmic else ''}")
    parts = "".join([*canvas.axes(), *canvas.marks(marks), *canvas.curve(points)])
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{caption}">{parts}</svg>'
    step, highest = max(points, key=lambda point: point[1])
    note = ""
    if highest > canvas.scale.high:
        note = f'<p class="note">&#9650; is off the scale; the highest is {highest:.3g}, at step {step}.</p>'
    return f"<figure><figcaption>{caption}</figcaption>{svg}{note}</figure>"
