"""Names that must not collide."""

from __future__ import annotations

from collections.abc import Collection, Sequence


def unique(name: str, taken: Collection[str]) -> str:
    """Returns `name`, or `name_1`, `name_2`... if it is taken."""
    number, result = 0, name
    while result in taken:
        number += 1
        result = f"{name}_{number}"
    return result


def few_of(names: Sequence[str], most: int = 3) -> str:
    """Returns the first few, and how many more there are."""
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
