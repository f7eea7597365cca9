"""Watches the training thread from beside it. A run and the runs inside it, such as its evaluations, share one."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Protocol

import tensorflow as tf

from tf_hooks.common import log, stacks, threads
from tf_hooks.common.formatting import duration
from tf_hooks.core.api import activity
from tf_hooks.core.api.activity import Activity, Sighting, Whereabouts
from tf_hooks.core.supervision import rescue
from tf_hooks.core.supervision.signals import Signals
from tf_hooks.core.supervision.worker_link import WorkerLink
from tf_hooks.core.tf_internals import coordination
from tf_hooks.core.workers.messages import Alarm

REMINDER_SECS = 60.0
_TICK_SECS = 1.0
# While the run gets further more often than this, nobody looks into the graph or the stack.
_CLOSER_LOOK_SECS = 0.2


class Watched(rescue.Rescuable, Protocol):
    """One open run."""

    signals: Signals

    def step(self) -> int:
        """Returns the steps done."""

    def look_closer(self, block: Sighting, frames: list[FrameType]) -> Sighting:
        """Returns where in the `block` the training thread is."""

    def hurry(self) -> None:
        """Cuts a long stretch short."""

    def hurry_if_overlong(self) -> None:
        """Does so for a stretch that the run has chosen itself, and whose steps have since become slow."""


class Supervisor:
    """Knows where the run is, says so when it waits long, and frees it from workers that are gone."""

    def __init__(self, task: str) -> None:
        self.activity = Activity()
        self.link: WorkerLink | None = None
        #: The outermost first.
        self.runs: list[Watched] = []
        self._task = task
        self._last_look = Sighting("hooks")
        self._looking = threading.Lock()
        self._reminders = 0
        self._abandoning = threading.Lock()
        self._runs_on_the_link = 0

    # Where the run is. Any thread may ask.

    def look(self) -> Sighting:
        block, runs = self.activity.sighting(), list(self.runs)
        if not runs or self.activity.idle_secs < _CLOSER_LOOK_SECS:
            return block
        with self._looking:
            seen = runs[-1].look_closer(block, stacks.frames_of(self.activity.thread_id))
            before, self._last_look = self._last_look, seen
        slow_work_has_ended = before.kind in ("tracing", "save") and seen.kind != before.kind
        if slow_work_has_ended or (seen.mark is not None and seen.mark != before.mark):
            self.activity.note_progress()
        return seen

    def whereabouts(self, seen: Sighting) -> Whereabouts:
        outermost = self.runs[:1]
        return self.activity.whereabouts(self._task, outermost[0].step() if outermost else 0, seen)

    def here(self) -> Whereabouts:
        return self.whereabouts(self.look())

    def holdup(self, here: Whereabouts) -> Whereabouts:
        link = self.link
        return here if link is None else link.holdup(here)

    def alarm(self) -> Alarm | None:
        link = self.link
        return None if link is None else link.alarm()

    # Signals.

    def pending_signal(self) -> int | None:
        return next((run.signals.pending for run in list(self.runs) if run.signals.pending is not None), None)

    def hear_of_signal(self, number: int) -> None:
        for run in list(self.runs):
            run.signals.hear_of(number)
            run.hurry()

    # Giving up.

    def abandon(self, reason: str, status: int, within_secs: float) -> None:
        """Returns at once, and the process ends soon after. Only the first call counts."""
        if self._abandoning.acquire(blocking=False):
            self.activity.hold_for_good()
            alarm = Alarm(reason, status=status, within_secs=within_secs)
            threads.start("rescue", lambda: rescue.save_and_exit(self.runs[::-1], self.link, alarm))

    # The thread.

    def tick(self) -> None:
        here, link = self.here(), self.link
        if link is not None:
            link.free_from_collectives(here)
        for run in self.runs[-1:]:
            run.hurry_if_overlong()
        due = int(here.idle_secs / REMINDER_SECS)
        if due > self._reminders:
            log.info(self._reminder(here))
        self._reminders = due

    def _reminder(self, here: Whereabouts) -> str:
        holdup, alarm = self.holdup(here), self.alarm()
        what = here.place if holdup.task == here.task else f"{holdup.task}, which is in {holdup.place}"
        line = f"Waiting for {what}, for {duration(here.idle_secs)} now, after step {here.step}."
        return line if alarm is None else f"{line} {alarm.reason}"

    @contextlib.contextmanager
    def linked(self, strategy: tf.distribute.Strategy) -> Iterator[WorkerLink | None]:
        """Yields the link to the strategy's other workers, if it has any. The last run to leave closes it."""
        if coordination.rank_and_size(strategy)[1] == 1:
            yield None
            return
        link = self.link = self.link or WorkerLink(strategy, self)
        self._runs_on_the_link += 1
        try:
            yield link
        finally:
            self._runs_on_the_link -= 1
            if not self._runs_on_the_link:
                link.close()
                self.link = None

    @property
    def is_last_on_the_link(self) -> bool:
        return self._runs_on_the_link == 1


class _OfThisThread(threading.local):
    supervisor: Supervisor | None = None
    ticking: threads.Repeating | None = None
    users = 0


_this_thread = _OfThisThread()


@contextlib.contextmanager
def shared(task: str) -> Iterator[Supervisor]:
    """Yields this thread's supervisor, which lasts until the last of its runs has ended."""
    mine = _this_thread
    if mine.supervisor is None:
        mine.supervisor = Supervisor(task)
        mine.ticking = threads.Repeating("the supervisor", _TICK_SECS, mine.supervisor.tick)
        activity.use(mine.supervisor.activity)
    mine.users += 1
    try:
        yield mine.supervisor
    finally:
        mine.users -= 1
        if not mine.users and mine.ticking is not None:
            mine.ticking.stop()
            mine.supervisor = mine.ticking = None
            activity.use(None)
