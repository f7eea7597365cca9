"""A curve by step, as SVG. No text of the user's goes into it."""

from __future__ import annotations

import io
import math
from typing import NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Points = list[tuple[int, float]]
#: A step, and what happened there: the guard's action, or "restart".
Marks = list[tuple[int, str]]
_BLUE, _RED, _GREY = "#2563b0", "#c62828", "#566070"
_MARK_COLORS = {"skip": "#b45f06", "rollback": "#7b3fb5", "restart": _GREY}
_STYLE = {
    "axes.edgecolor": "#e3e7ed",
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "font.size": 8,
    "grid.color": "#e3e7ed",
    "svg.fonttype": "none",
    "xtick.color": _GREY,
    "ytick.color": _GREY,
}
_MOST_DOTS = 30
# Up to this share of the points can be spikes. They are left off the scale if they would take most of the height.
_SPIKE_SHARE, _SPIKE_HEIGHT = 0.05, 0.6
_LOGARITHMIC_RATIO = 100


class Chart(NamedTuple):
    svg: str
    is_logarithmic: bool
    #: The highest point, if it is off the scale.
    spike: tuple[int, float] | None


def color_of(mark: str) -> str:
    return _MARK_COLORS.get(mark, _RED)


def _is_logarithmic(low: float, high: float) -> bool:
    return low > 0 and high / low > _LOGARITHMIC_RATIO


def _top_of_the_scale(values: np.ndarray) -> float:
    """A curve starts high, which is no spike. So the scale always has room for its first value."""
    low, high = values.min(), values.max()
    usual = max(values[0], np.quantile(values, 1 - _SPIKE_SHARE, method="lower"))
    if usual == low:
        return float(high)
    heights = np.log([low, usual, high]) if _is_logarithmic(low, high) else (low, usual, high)
    usual_share = (heights[1] - heights[0]) / (heights[2] - heights[0])
    if usual_share < 1 - _SPIKE_HEIGHT or high > _LOGARITHMIC_RATIO * abs(usual):
        return float(values[values <= usual + (usual - low)].max())
    return float(high)


def draw(points: Points, marks: Marks) -> Chart | None:
    """Returns None for a curve with no finite point."""
    points = [(step, value) for step, value in points if math.isfinite(value)]
    if not points:
        return None
    steps, values = np.array(points, float).T
    top = _top_of_the_scale(values)
    shown, is_logarithmic = np.minimum(values, top), _is_logarithmic(values.min(), top)
    # The line breaks where a rollback or a restart goes back.
    breaks = np.flatnonzero(np.diff(steps) < 0) + 1
    svg = io.StringIO()
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure(figsize=(5, 2.2), layout="constrained")
        axes = figure.add_subplot(yscale="log" if is_logarithmic else "linear")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        line = np.insert(steps, breaks, np.nan), np.insert(shown, breaks, np.nan)
        axes.plot(*line, ".-" if len(points) <= _MOST_DOTS else "-", color=_BLUE, linewidth=1.1, gid="curve")
        axes.plot(steps[values > top], shown[values > top], "^", color=_RED)
        for color in dict.fromkeys(color_of(what) for _, what in marks):
            at = [step for step, what in marks if color_of(what) == color]
            axes.vlines(at, 0, 1, color, "dashed", linewidth=1, transform=axes.get_xaxis_transform())
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    spike = points[values.argmax()] if values.max() > top else None
    return Chart("<svg" + svg.getvalue().partition("<svg")[2], is_logarithmic, spike)
