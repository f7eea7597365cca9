"""The end of a process whose training thread is stuck: another thread saves what it can, and exits."""

from __future__ import annotations

import contextlib
import logging
import sys
import time
from collections.abc import Sequence
from typing import NoReturn, Protocol

from tf_hooks.common import exit_timer, log, stacks, threads
from tf_hooks.core.api.monitor import StallError
from tf_hooks.core.supervision.worker_link import WorkerLink
from tf_hooks.core.workers.messages import Alarm
from tf_hooks.core.workers.rounds import Rounds

# The most time for a part other than the save, and the most that it gets of the whole.
_SHORT_SECS, _SHORT_SHARE = 2.0, 0.1
_EXIT_TIMER_SECS = _HEARING_SECS = 5.0


class Rescuable(Protocol):
    def give_up(self, error: StallError) -> None:
        """Does what would follow `error`, had the training thread raised it."""

    def close(self, error: BaseException | None) -> None:
        """Tells those who asked to hear of the end."""


def save_and_exit(runs: Sequence[Rescuable], link: WorkerLink | None, alarm: Alarm) -> NoReturn:
    """Each part has a thread and a time limit, since it may need a lock or a disk on which the run is stuck."""
    assert alarm.status is not None
    error, deadline = StallError(alarm.reason), time.monotonic() + alarm.within_secs
    short_secs = min(_SHORT_SECS, _SHORT_SHARE * alarm.within_secs)
    exit_timer.arm(error, alarm.within_secs + _EXIT_TIMER_SECS, alarm.status)

    def left_but_for(short_parts: int) -> float:
        return max(0.0, deadline - time.monotonic() - short_parts * short_secs)

    def give_up() -> None:
        for run in runs:
            run.give_up(error)

    def close() -> None:
        for run in runs:
            run.close(error)

    try:
        if link is not None:
            link.sound(alarm)
            Rounds(link.mailbox).leave_word("abandoning")
        message = f"{alarm.reason}\n{stacks.of_all_threads()}"
        threads.within(short_secs, "log", lambda: log.event(message))
        has_ended = threads.within(left_but_for(2), "save", give_up)
        threads.within(short_secs, "status", close)
        if link is not None:
            _wait_for_the_others(link, left_but_for(1))
        threads.within(short_secs, "log", lambda: _say_farewell(alarm, has_ended))
    finally:
        exit_timer.exit_now(alarm.status)


def _wait_for_the_others(link: WorkerLink, secs: float) -> None:
    """A launcher ends all tasks soon after the first, and the chief may still be saving."""
    peers = Rounds(link.mailbox, link.alarm)
    peers.leave_word("abandoned")

    def wait() -> None:
        # A worker that has not come to the run hears of nothing. The others end when the first worker's process does.
        if peers.rank > 0 or peers.last_words("abandoning", _HEARING_SECS) is not None:
            peers.last_words("abandoned", secs)

    threads.within(secs, "farewell", wait)


def _say_farewell(alarm: Alarm, has_ended: bool) -> None:
    if not has_ended:
        log.event(
            "The time has run out before a save, or a hook's on_error, had ended. Earlier checkpoints are intact."
        )
    log.event(f"Exiting with status {alarm.status}.")
    logging.shutdown()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
