"""The thread that watches a run: it takes a sample, asks the policies, and does what they say.

A run and the runs inside it, such as its evaluations, share one supervisor.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Protocol

import tensorflow as tf

from tf_hooks.common import exit_timer, log, stacks, threads
from tf_hooks.core.api import activity
from tf_hooks.core.api.activity import Activity, Sighting, Whereabouts
from tf_hooks.core.api.monitor import StallLimits
from tf_hooks.core.supervision import policies, rescue
from tf_hooks.core.supervision.policies import ReceivedSignal, Sample
from tf_hooks.core.supervision.signals import Signals
from tf_hooks.core.supervision.worker_link import WorkerLink
from tf_hooks.core.tf_internals import coordination
from tf_hooks.core.workers.messages import Alarm

_TICK_SECS, _TICK_AFTER_A_SIGNAL_SECS, _TICKS_PER_LIMIT = 1.0, 0.1, 10
_LOGGING_SECS = 1.0
_SHORTEST_RESCUE_SECS = 60.0
# Healthy code can hold the interpreter for a minute: dropping an iterator does, while tf.data's autotuner sleeps.
_EXIT_TIMER_SECS = 120.0
# While the run gets further more often than this, nobody looks into the graph or the stack.
_CLOSER_LOOK_SECS = 0.2


class Watched(rescue.Rescuable, Protocol):
    """One open run."""

    signals: Signals

    def step(self) -> int:
        """Returns the steps done."""

    def look_closer(self, block: Sighting) -> Sighting:
        """Returns where in the `block` the training thread is."""

    def hurry(self) -> None:
        """Cuts a long stretch short."""

    def is_in_a_stretch_of_its_own(self) -> bool:
        """Returns whether a stretch is under way whose length the run has chosen itself."""


class Supervisor:
    """Call `close` to end its thread."""

    def __init__(self, task: str) -> None:
        self.activity = Activity()
        self.link: WorkerLink | None = None
        #: The outermost first.
        self.runs: list[Watched] = []
        self._task = task
        self._last_look = Sighting("hooks")
        self._looking = threading.Lock()
        self._abandoning = threading.Lock()
        self._runs_on_the_link = 0
        self._signal: ReceivedSignal | None = None
        #: Each of the limits in force, with the exit status for a stall.
        self._limits: list[tuple[StallLimits, int]] = []
        self._ticking, self._arming = threading.Lock(), threading.Lock()
        # What one tick leaves for the next.
        self._reminders = 0
        self._reported_stalls: set[StallLimits] = set()
        self._last_not_deadlocked = time.monotonic()
        self._thread = threads.Repeating("the supervisor", self._tick_secs, self.tick)

    def close(self) -> None:
        self._thread.stop()

    # Where the run is. Any thread may ask.

    def look(self) -> Sighting:
        block, runs = self.activity.sighting(), list(self.runs)
        if not runs or self.activity.idle_secs < _CLOSER_LOOK_SECS:
            return block
        with self._looking:
            seen = runs[-1].look_closer(block)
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

    # Stalls.

    @contextlib.contextmanager
    def enforcing(self, limits: StallLimits, status: int) -> Iterator[None]:
        entry = (limits, status)
        self._limits.append(entry)
        self._thread.wake()
        try:
            yield
        finally:
            with self._arming:
                self._limits.remove(entry)
                exit_timer.disarm(limits)

    def stall_limits(self) -> list[StallLimits]:
        return [limits for limits, _ in list(self._limits)]

    # Signals.

    def count_down(self, signal: ReceivedSignal | None) -> None:
        """Has the process end within the grace of a signal. With None, the run has ended in time."""
        self._signal = signal
        if signal is None:
            exit_timer.disarm(self)
        else:
            exit_timer.arm(self, signal.grace_secs, 128 + signal.number)
            self._thread.wake()

    def pending_signal(self) -> int | None:
        return next((run.signals.pending for run in list(self.runs) if run.signals.pending is not None), None)

    def hear_of_signal(self, number: int) -> None:
        for run in list(self.runs):
            run.signals.hear_of(number)
            run.hurry()

    # Giving up.

    def abandon(self, alarm: Alarm) -> None:
        """Returns at once, and the process ends soon after. Only the first call counts."""
        if self._abandoning.acquire(blocking=False):
            self.activity.hold_for_good()
            threads.start("rescue", lambda: rescue.save_and_exit(self.runs[::-1], self.link, alarm))

    # The thread.

    def _tick_secs(self) -> float:
        shortest = [min(one.timeout_secs, one.start_timeout_secs) / _TICKS_PER_LIMIT for one in self.stall_limits()]
        return min([_TICK_SECS if self._signal is None else _TICK_AFTER_A_SIGNAL_SECS, *shortest])

    def sample(self) -> Sample:
        here, link, runs = self.here(), self.link, list(self.runs)
        is_in_own_stretch = bool(runs) and runs[-1].is_in_a_stretch_of_its_own()
        return Sample(
            now=time.monotonic(),
            here=here,
            holdup=self.holdup(here),
            own_stretch_secs=self.activity.secs_in_block if is_in_own_stretch else 0.0,
            signal=self._signal,
            is_in_the_users_handler=any(run.signals.is_in_the_users_handler for run in runs),
            alarm=self.alarm(),
            alarmed_at=0.0 if link is None else link.alarmed_at,
            everyone=() if link is None else link.everyone,
        )

    def tick(self) -> None:
        with self._ticking:
            sample = self.sample()
            self._keep_the_signals_deadline(sample)
            self._free_the_workers(sample)
            if policies.should_end_the_stretch(sample):
                for run in self.runs[-1:]:
                    run.hurry()
            for limits, status in list(self._limits):
                self._check_for_a_stall(sample, limits, status)
            due = policies.reminders_due(sample)
            if due > self._reminders:
                _log_aside(log.info, policies.reminder(sample))
            self._reminders = due

    def _keep_the_signals_deadline(self, sample: Sample) -> None:
        if sample.signal is not None:
            self.hear_of_signal(sample.signal.number)
        alarm = policies.missed_signal_deadline(sample)
        if alarm is not None:
            self.abandon(alarm)

    def _free_the_workers(self, sample: Sample) -> None:
        if not policies.looks_deadlocked(sample):
            self._last_not_deadlocked = sample.now
        link, deadlock = self.link, policies.deadlock(sample, self._last_not_deadlocked)
        if link is not None and deadlock is not None:
            link.sound(deadlock)
        if link is not None and policies.should_abort_collectives(sample):
            link.abort_collectives()

    def _check_for_a_stall(self, sample: Sample, limits: StallLimits, status: int) -> None:
        with self._arming:
            if limits not in self.stall_limits():
                return
            if limits.exits:
                exit_timer.arm(limits, policies.stall_limit(sample, limits)[1] + _EXIT_TIMER_SECS, status)
        reason = policies.stall(sample, limits)
        if reason is None:
            self._reported_stalls.discard(limits)
        elif limits.exits:
            self.abandon(Alarm(reason, status=status, within_secs=max(_SHORTEST_RESCUE_SECS, limits.timeout_secs)))
        elif limits not in self._reported_stalls:
            self._reported_stalls.add(limits)
            _log_aside(log.event, f"{reason}\n{stacks.of_all_threads()}")

    # The other workers.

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


def _log_aside(write: Callable[[str], None], message: str) -> None:
    """A log on a blocked pipe must not keep the supervisor from its deadlines."""
    threads.within(_LOGGING_SECS, "log", lambda: write(message))


class _OfThisThread(threading.local):
    supervisor: Supervisor | None = None
    users = 0


_this_thread = _OfThisThread()


@contextlib.contextmanager
def shared(task: str) -> Iterator[Supervisor]:
    """Yields this thread's supervisor, which lasts until the last of its runs has ended."""
    mine = _this_thread
    supervisor = mine.supervisor = mine.supervisor or Supervisor(task)
    activity.use(supervisor.activity)
    mine.users += 1
    try:
        yield supervisor
    finally:
        mine.users -= 1
        if not mine.users:
            supervisor.close()
            mine.supervisor = None
            activity.use(None)
