"""Plain-text tables."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any


def printable(value: Any) -> str:
    """Returns `value` as text that cannot steer a terminal."""
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    cells = [list(header), *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
