"""Where a job's time has gone, over all its runs."""

from __future__ import annotations

import collections
from collections.abc import Mapping

#: What people read for each part, in the order in which they read them.
LABELS = {
    "steps": "useful steps",
    "repeated steps": "steps done twice",
    "start-up": "start-up and tracing",
    "input": "input",
    "saves": "saves",
    "evaluation": "evaluation",
    "hooks": "hooks and callbacks",
    "other workers": "waiting for other workers",
    "down": "down, or stuck in a step",
}


def with_repeats_apart(seconds: Mapping[str, float], steps_run: int, new_steps: int) -> dict[str, float]:
    """Splits the time of one run's steps, of which `new_steps` went beyond what the job had done before."""
    useful_share = min(1.0, max(0, new_steps) / steps_run) if steps_run else 1.0
    return {
        **seconds,
        "steps": useful_share * seconds["steps"],
        "repeated steps": (1 - useful_share) * seconds["steps"],
    }


def added(*accounts: Mapping[str, float]) -> dict[str, float]:
    totals: dict[str, float] = collections.defaultdict(float, dict.fromkeys(LABELS, 0.0))
    for account in accounts:
        for part, secs in account.items():
            totals[part] += secs
    return {part: round(secs, 3) for part, secs in totals.items()}


def shares(seconds: Mapping[str, float]) -> list[tuple[str, float, float]]:
    """Returns the label, the seconds and the share of the whole of each part."""
    total = sum(seconds.values()) or 1.0
    return [(LABELS.get(part, part), secs, secs / total) for part, secs in seconds.items()]
