"""What one worker knows of the others while its training thread is busy: for whom it waits, and any alarm."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Protocol

import tensorflow as tf

from tf_hooks.cluster import sigterm
from tf_hooks.core.api.activity import Whereabouts
from tf_hooks.core.supervision import heartbeat
from tf_hooks.core.supervision.heartbeat import Beat
from tf_hooks.core.tf_internals import coordination
from tf_hooks.core.workers import messages
from tf_hooks.core.workers.messages import Alarm, WorkerError

# After an alarm, the others have this long to hear of it before the process that holds the messages may end.
_LINGER_SECS = 10.0
# How long the cause of a failed collective op can take to come round.
_CAUSE_SECS = 6.0
# An answer is as good as new for this long.
_FRESH_SECS = 3 * heartbeat.BEAT_SECS
_BROKEN_COLLECTIVE = (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError)


class Worker(Protocol):
    """The process at this end of the link."""

    def here(self) -> Whereabouts: ...

    def pending_signal(self) -> int | None: ...

    def hear_of_signal(self, number: int) -> None: ...

    def abandon(self, alarm: Alarm) -> None: ...


class WorkerLink:
    """It lasts as long as the outermost run that the workers share."""

    def __init__(self, strategy: tf.distribute.Strategy, worker: Worker) -> None:
        # The strategy may be the user's own.
        sigterm.take_back()
        self.mailbox = coordination.CoordinationMailbox(strategy)
        self._worker = worker
        self._alarm: Alarm | None = None
        self.alarmed_at = self._answered_at = time.monotonic()
        self._answer = Beat(None, 0.0, None, None)
        self._is_parting = self._has_aborted = False
        self._heartbeat = heartbeat.start(self.mailbox, self._report, self._hear)

    def alarm(self) -> Alarm | None:
        """Returns the first that this worker has sounded or heard."""
        return self._alarm

    def sound(self, alarm: Alarm) -> None:
        self._note(alarm)
        self._heartbeat.hurry()

    def _note(self, alarm: Alarm) -> None:
        if self._alarm is None:
            self.alarmed_at, self._alarm = time.monotonic(), alarm

    def _report(self) -> Beat:
        here = self._worker.here()
        return Beat(here, here.idle_secs, self._alarm, self._worker.pending_signal())

    def _hear(self, answer: Beat) -> None:
        self._answer, self._answered_at = answer, time.monotonic()
        if self._is_parting:
            return
        if answer.signal is not None:
            self._worker.hear_of_signal(answer.signal)
        if answer.alarm is not None and self._alarm is None:
            self._note(answer.alarm)
            if answer.alarm.status is not None:
                self._worker.abandon(answer.alarm)

    def holdup(self, here: Whereabouts) -> Whereabouts:
        """Returns where the worker is that this one waits for; else `here`, idle only while all have been."""
        if here.kind not in heartbeat.WAITING:
            return here
        answer = self._answer
        overdue_secs = max(0.0, time.monotonic() - self._answered_at - _FRESH_SECS)
        other = answer.whereabouts
        if other is not None and other.task != here.task:
            return other._replace(idle_secs=min(here.idle_secs, other.idle_secs + overdue_secs))
        return here._replace(idle_secs=min(here.idle_secs, answer.idle_secs + overdue_secs))

    @property
    def everyone(self) -> Sequence[Whereabouts]:
        return self._heartbeat.everyone

    def abort_collectives(self) -> None:
        """Makes each collective op raise the alarm, now and from now on."""
        if self._alarm is not None and not self._is_parting and not self._has_aborted:
            self._has_aborted = True
            coordination.abort_collectives(self._alarm.reason)

    def cause_of(self, error: BaseException) -> WorkerError | None:
        """Returns the fault of another worker that is behind the error of a collective op here."""
        if not isinstance(error, tf.errors.OpError):
            return None
        if not isinstance(error, _BROKEN_COLLECTIVE) and "collective" not in error.message.lower():
            return None
        _wait_while(lambda: self._alarm is None, _CAUSE_SECS)
        return None if self._alarm is None else WorkerError(self._alarm.reason)

    def tell_of(self, error: BaseException) -> None:
        self.sound(messages.failed(self.mailbox, error))

    def part(self) -> None:
        """Follows the last round, or an error."""
        if self._is_parting:
            return
        self._is_parting, started = True, time.monotonic()

        def is_patient() -> bool:
            return self._alarm is None or time.monotonic() < max(started, self.alarmed_at) + _LINGER_SECS

        self._heartbeat.part(is_patient)

    def close(self) -> None:
        self.part()
        is_cut_off = self._alarm is not None and self._alarm.is_gone
        self.mailbox.close(heartbeat.BEAT_SECS if is_cut_off else _LINGER_SECS)


def _wait_while(condition: Callable[[], bool], longest_secs: float) -> None:
    deadline = time.monotonic() + longest_secs
    while condition() and time.monotonic() < deadline:
        time.sleep(0.05)
