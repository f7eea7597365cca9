"""Values as people and scripts read them: plain-text tables and strict JSON."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Sequence
from typing import Any


def printable(value: Any) -> str:
    """Returns `value` as text that cannot steer a terminal."""
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def strict_json(value: Any) -> Any:
    """Returns a nest with "nan", "inf" and "-inf" for those floats, which JSON lacks, and with bytes as text."""
    if isinstance(value, dict):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [strict_json(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return (
        str(value) if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)) else value
    )


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    cells = [list(header), *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def date(secs: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(secs))


def duration(secs: float) -> str:
    """Returns a length of time in the units that a person would use."""
    if secs < 9.95:
        return f"{secs:.1f} s"
    if secs < 119.5:
        return f"{secs:.0f} s"
    hours, minutes = divmod(round(secs / 60), 60)
    if hours == 0:
        return f"{minutes} min"
    if hours < 48:
        return f"{hours} h {minutes} min"
    return f"{hours // 24} d {hours % 24} h"
