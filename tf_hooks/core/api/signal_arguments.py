"""The arguments `signals` and `signal_grace_secs`."""

from __future__ import annotations

import math
import signal
from collections.abc import Iterable

from tf_hooks.common import checks

DEFAULT = ("SIGTERM", "SIGINT")
# Kubernetes and Slurm kill a job 30 seconds after SIGTERM.
GRACE_SECS = 25
_CATCHABLE = {
    name: int(number) for name, number in signal.Signals.__members__.items() if name not in ("SIGKILL", "SIGSTOP")
}


def numbers_of(signals: Iterable[str | int] | str | int) -> list[int]:
    """Returns signals, given by name or by number, as numbers."""
    if isinstance(signals, Iterable) and not isinstance(signals, str):
        given = list(signals)
    else:
        given = [signals]
    numbers = []
    for item in given:
        if isinstance(item, str) and item in _CATCHABLE:
            numbers.append(_CATCHABLE[item])
        elif isinstance(item, int) and not isinstance(item, bool) and item in _CATCHABLE.values():
            numbers.append(int(item))
        else:
            raise ValueError(
                "signals must list signals that a process can catch, such as ('SIGTERM', 'SIGINT', 'SIGUSR1'). "
                f"Received: signals={signals!r}."
            )
    return numbers


def grace_of(name: str, secs: float | None) -> float:
    """None is no limit."""
    return math.inf if secs is None else checks.positive(name, secs)
