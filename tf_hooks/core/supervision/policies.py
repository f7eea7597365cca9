"""The rules by which the supervisor judges a wait. Each is a pure function of one sample of the run."""

from __future__ import annotations

import dataclasses
import signal
from collections.abc import Sequence
from typing import NamedTuple

from tf_hooks.common.formatting import duration
from tf_hooks.core.api.activity import Whereabouts
from tf_hooks.core.api.monitor import StallLimits
from tf_hooks.core.workers import messages
from tf_hooks.core.workers.messages import Alarm

REMINDER_SECS = 60.0
_OVERLONG_SECS = 0.5
# A step that is still running so long after another worker's error is waiting for that worker.
_ABORT_SECS = 2.0
_DEADLOCK_IDLE_SECS, _DEADLOCK_SECS = 1.0, 15.0
# The shares of a signal's grace after which a run is given up: in its input; elsewhere between steps; anywhere.
_IN_THE_INPUT, _BETWEEN_STEPS, _ANYWHERE = 0.2, 0.5, 0.9
_LAST_MOMENT = 0.98


class ReceivedSignal(NamedTuple):
    number: int
    #: The `time.monotonic()` at which it came.
    time: float
    grace_secs: float


@dataclasses.dataclass(frozen=True)
class Sample:
    """A run at one moment. Times are those of `time.monotonic()`."""

    now: float
    here: Whereabouts
    #: Where the task is that this one waits for; else the same as `here`.
    holdup: Whereabouts
    #: How long a stretch whose length the run has chosen itself has been running; 0 outside one.
    own_stretch_secs: float = 0.0
    signal: ReceivedSignal | None = None
    is_in_the_users_handler: bool = False
    #: The first error or stall of any worker, and when this one learnt of it.
    alarm: Alarm | None = None
    alarmed_at: float = 0.0
    #: Where each worker is. Only the first worker knows.
    everyone: Sequence[Whereabouts] = ()


def stall_limit(sample: Sample, limits: StallLimits) -> tuple[str, float]:
    """Returns the name and the value of the limit that holds where the run is."""
    if sample.holdup.may_take_long:
        return "start_timeout_secs", limits.start_timeout_secs
    return "timeout_secs", limits.timeout_secs


def stall(sample: Sample, limits: StallLimits) -> str | None:
    """Returns why the run counts as stalled, if it does."""
    (name, limit), holdup = stall_limit(sample, limits), sample.holdup
    if holdup.idle_secs < limit:
        return None
    return f"The run has stalled: {holdup}, with no progress for {duration(holdup.idle_secs)} ({name}={limit:g})."


def missed_signal_deadline(sample: Sample) -> Alarm | None:
    """Returns how the process must end, if the run will not reach its save within the grace of a signal."""
    if sample.signal is None:
        return None
    (number, came_at, grace_secs), holdup = sample.signal, sample.holdup
    if holdup.kind in ("step", "tracing", "save") or sample.is_in_the_users_handler:
        share = _ANYWHERE
    elif holdup.kind == "input" and holdup.idle_secs >= _IN_THE_INPUT * grace_secs:
        share = _IN_THE_INPUT
    else:
        share = _BETWEEN_STEPS
    spent_secs = sample.now - came_at
    if spent_secs < share * grace_secs:
        return None
    reason = (
        f"{signal.Signals(number).name} came {spent_secs:.1f} s ago, and {holdup}. The run is given up, to end "
        f"within signal_grace_secs={grace_secs:g}."
    )
    return Alarm(reason, status=128 + number, within_secs=_LAST_MOMENT * grace_secs - spent_secs)


def should_end_the_stretch(sample: Sample) -> bool:
    """A stretch that the run has chosen itself is meant to be short, but its steps can become slow."""
    return sample.own_stretch_secs > _OVERLONG_SECS


def should_abort_collectives(sample: Sample) -> bool:
    """Returns whether a collective op may be waiting for a worker that will never come."""
    alarm = sample.alarm
    if alarm is None or alarm.status is not None:
        return False
    is_overdue = min(sample.here.idle_secs, sample.now - sample.alarmed_at) > _ABORT_SECS
    return alarm.is_gone or (is_overdue and sample.here.kind in ("step", "tracing", "collective"))


def looks_deadlocked(sample: Sample) -> bool:
    """Some workers wait for a message and the rest in a collective op. Their reports can be out of date."""
    if {one.kind for one in sample.everyone} != {"workers", "collective"}:
        return False
    return min(one.idle_secs for one in sample.everyone) >= _DEADLOCK_IDLE_SECS


def deadlock(sample: Sample, since: float) -> Alarm | None:
    """Returns the error for workers that have looked deadlocked in every sample from the time `since`."""
    if not looks_deadlocked(sample) or sample.now - since < _DEADLOCK_SECS:
        return None
    by_kind = {one.kind: one for one in reversed(sample.everyone)}
    return Alarm(
        f"The workers wait for each other: {by_kind['collective']}, and {by_kind['workers'].task} does not join "
        "it. Code that reads a metric or calls the model must run on every worker; for the chief alone, use "
        f"session.run or session.evaluate in a Hook. {messages.RESTART}"
    )


def reminders_due(sample: Sample) -> int:
    """Returns how many lines the present wait should have had."""
    return int(sample.here.idle_secs / REMINDER_SECS)


def reminder(sample: Sample) -> str:
    here, holdup = sample.here, sample.holdup
    what = here.place if holdup.task == here.task else f"{holdup.task}, which is in {holdup.place}"
    line = f"Waiting for {what}, for {duration(here.idle_secs)} now, after step {here.step}."
    return line if sample.alarm is None else f"{line} {sample.alarm.reason}"
