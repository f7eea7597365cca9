"""Threads through which the workers know of one another, wherever their training threads are stuck.

About once a second each worker reports where it is. The first worker is the hub: it collects the reports, looks for
a worker that is gone, and gives all one answer. Each message is read once, and that by one worker.
"""

from __future__ import annotations

import itertools
import json
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import tensorflow as tf

from tf_hooks.common import threads
from tf_hooks.core.api.activity import Whereabouts
from tf_hooks.core.workers import messages
from tf_hooks.core.workers.messages import Alarm, Mailbox

BEAT_SECS = 1.0
_LATE_SECS = 2 * BEAT_SECS
_SHORTEST_WAIT_SECS = 0.05
#: A worker that is in one of these may only be waiting for another.
WAITING = ("step", "workers", "collective")


class Beat(NamedTuple):
    """One worker's report, or the hub's answer."""

    #: In an answer, those of the worker for which the others wait, if there is one.
    whereabouts: Whereabouts | None
    #: In an answer, the least of any worker.
    idle_secs: float
    alarm: Alarm | None
    signal: int | None
    is_last: bool = False

    def as_text(self) -> str:
        return json.dumps(self)

    @classmethod
    def from_text(cls, text: str) -> Beat:
        beat = cls(*json.loads(text))
        return beat._replace(
            whereabouts=beat.whereabouts and Whereabouts(*beat.whereabouts), alarm=beat.alarm and Alarm(*beat.alarm)
        )


class Heartbeat(Protocol):
    #: Where each worker is. Only the hub knows.
    everyone: Sequence[Whereabouts]

    def hurry(self) -> None:
        """Reports now, since there is an alarm to spread."""

    def part(self, is_patient: Callable[[], bool]) -> None:
        """Ends the reports. The hub's process holds all messages, so it waits for the others while `is_patient`."""


def start(mailbox: Mailbox, report: Callable[[], Beat], hear: Callable[[Beat], None]) -> Heartbeat:
    """Starts this worker's thread, which calls `report` for what to say and `hear` with each answer."""
    if mailbox.rank == 0:
        return _Hub(mailbox, report, hear)
    return _Spoke(mailbox, report, hear)


class _Spoke:
    everyone: Sequence[Whereabouts] = ()

    def __init__(self, mailbox: Mailbox, report: Callable[[], Beat], hear: Callable[[Beat], None]) -> None:
        self._mailbox, self._report, self._hear = mailbox, report, hear
        self._woken = threading.Event()
        self._is_parting = False
        self._thread = threads.start("heartbeat", self._beat)

    def hurry(self) -> None:
        self._woken.set()

    def part(self, is_patient: Callable[[], bool]) -> None:
        self._is_parting = True
        self._woken.set()
        self._thread.join(2 * _LATE_SECS)

    def _beat(self) -> None:
        rank = self._mailbox.rank
        for number in itertools.count():
            self._woken.wait(BEAT_SECS)
            self._woken.clear()
            report = self._report()._replace(is_last=self._is_parting)
            self._mailbox.put(f"report/{rank}/{number}", report.as_text())
            if report.is_last:
                return
            answer = self._wait_for(f"answer/{rank}/{number}")
            if answer is None:
                self._hear(Beat(None, report.idle_secs, messages.gone(self._mailbox, 0), None))
                return
            self._hear(answer)
            if answer.is_last:
                return

    def _wait_for(self, key: str) -> Beat | None:
        """Returns None if the hub is gone."""
        while True:
            try:
                text = self._mailbox.get(key, _LATE_SECS)
            except tf.errors.OpError:
                return None
            if text is not None:
                self._mailbox.delete(key)
                return Beat.from_text(text)
            if self._mailbox.is_gone(0):
                return None


class _Hub:
    def __init__(self, mailbox: Mailbox, report: Callable[[], Beat], hear: Callable[[Beat], None]) -> None:
        self._mailbox, self._report, self._hear = mailbox, report, hear
        #: For each other worker that is still there: the number of its next report, and when its last one came.
        self._expected = dict.fromkeys(range(1, mailbox.size), 0)
        self._latest = {rank: (self._before_any_report(rank), time.monotonic()) for rank in self._expected}
        self._alarm: Alarm | None = None
        self.everyone: Sequence[Whereabouts] = ()
        self._is_parting = False
        self._thread = threads.start("heartbeat", self._beat)

    def _before_any_report(self, rank: int) -> Beat:
        place = "its script or its first batch, and has not come to this run"
        return Beat(Whereabouts(self._mailbox.names[rank], 0, "hooks", place, 0.0, True), 0.0, None, None)

    def hurry(self) -> None:
        """The next answer carries it."""

    def part(self, is_patient: Callable[[], bool]) -> None:
        while self._thread.is_alive() and is_patient():
            self._thread.join(0.1)
        self._is_parting = True
        self._thread.join(2 * _LATE_SECS)

    def _beat(self) -> None:
        while self._expected and not self._is_parting:
            try:
                heard = self._collect()
            except tf.errors.OpError:
                return  # This process is ending.
            self._look_for_the_gone(heard)
            answer = self._answer()
            text = answer.as_text()
            for rank, number in heard.items():
                self._mailbox.put(f"answer/{rank}/{number}", text)
            self._hear(answer)
        self.everyone = ()
        # Those who are still in the run, or have yet to come to it, find this when they next report.
        farewell = Beat(None, 0.0, self._alarm or self._report().alarm, None, is_last=True).as_text()
        for rank, number in self._expected.items():
            self._mailbox.put(f"answer/{rank}/{number}", farewell)

    def _collect(self) -> dict[int, int]:
        """Reads the reports, and returns the number of each that wants an answer, by rank."""
        deadline, heard = time.monotonic() + _LATE_SECS, {}
        for rank, number in list(self._expected.items()):
            key = f"report/{rank}/{number}"
            text = self._mailbox.get(key, max(_SHORTEST_WAIT_SECS, deadline - time.monotonic()))
            if text is None:
                continue
            self._mailbox.delete(key)
            report = Beat.from_text(text)
            self._latest[rank] = report, time.monotonic()
            self._alarm = self._alarm or report.alarm
            if report.is_last:
                del self._expected[rank]
            else:
                self._expected[rank], heard[rank] = number + 1, number
        return heard

    def _look_for_the_gone(self, heard: dict[int, int]) -> None:
        """A worker that is late may be busy. Only one that does not answer a ping is gone."""
        for rank in [rank for rank in self._expected if rank not in heard]:
            if self._alarm is None and self._mailbox.is_gone(rank):
                self._alarm = messages.gone(self._mailbox, rank)
                del self._expected[rank]

    def _answer(self) -> Beat:
        own = self._report()
        reports = [own, *(self._as_of_now(rank) for rank in self._expected)]
        self.everyone = [report.whereabouts for report in reports if report.whereabouts is not None]
        self._alarm = self._alarm or own.alarm
        busy = [one for one in self.everyone if one.kind not in WAITING]
        return Beat(
            whereabouts=max(busy, key=lambda one: one.idle_secs, default=None),
            idle_secs=min(report.idle_secs for report in reports),
            alarm=self._alarm,
            signal=next((report.signal for report in reports if report.signal is not None), None),
        )

    def _as_of_now(self, rank: int) -> Beat:
        """A worker whose reports have stopped has got no further since its last."""
        report, came_at = self._latest[rank]
        assert report.whereabouts is not None
        idle_secs = report.idle_secs + max(0.0, time.monotonic() - came_at - _LATE_SECS)
        return report._replace(whereabouts=report.whereabouts._replace(idle_secs=idle_secs), idle_secs=idle_secs)
