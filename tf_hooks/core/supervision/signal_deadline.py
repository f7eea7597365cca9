"""The time that a run has after a signal. A thread keeps it, since a stuck training thread runs no handler."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Collection, Iterator

from tf_hooks.common import exit_timer, log, threads
from tf_hooks.core.api.monitor import StallError
from tf_hooks.core.supervision.signals import Signals
from tf_hooks.core.supervision.supervisor import Supervisor

_POLL_SECS = 0.1
_LAST_WORD_SECS = 0.3
# A scheduler may signal a task and its launcher, which passes the signal on. Those two are one.
_ECHO_SECS = 0.25
# After a second Ctrl-C, the training thread has this long to raise KeyboardInterrupt by itself.
_INTERRUPT_SECS = 1.0
# The shares of the grace after which a run is given up: in its input; elsewhere between steps; anywhere.
_IN_THE_INPUT, _BETWEEN_STEPS, _ANYWHERE = 0.2, 0.5, 0.9
_LAST_MOMENT = 0.98


@contextlib.contextmanager
def keeping(secs: float, numbers: Collection[int], signals: Signals, supervisor: Supervisor) -> Iterator[None]:
    """Ends the process within `secs` of one of these signals, unless the block has ended. For the main thread."""
    if _is_interactive():
        # Ctrl-C must not take a notebook's kernel with it.
        numbers = set(numbers) - {signal.SIGINT}
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        previous = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        grace = _Grace(secs, signals, supervisor)
        thread = threads.start("signals", lambda: grace.listen(reader, numbers, previous))
        try:
            yield
        finally:
            ours = signal.set_wakeup_fd(previous)
            if ours != writer.fileno():
                signal.set_wakeup_fd(ours)
            writer.shutdown(socket.SHUT_WR)
            thread.join(_INTERRUPT_SECS + 1)
            exit_timer.disarm(grace)


def _is_interactive() -> bool:
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules


class _Grace:
    def __init__(self, secs: float, signals: Signals, supervisor: Supervisor) -> None:
        self._secs, self._signals, self._supervisor = secs, signals, supervisor
        #: When each signal first came, in their order.
        self._came_at: dict[int, float] = {}

    def listen(self, reader: socket.socket, numbers: Collection[int], previous_listener: int) -> None:
        """Python writes the number of each signal to the socket, as it did to `previous_listener` before."""
        while True:
            if select.select([reader], [], [], _POLL_SECS if self._came_at else None)[0]:
                received = reader.recv(64)
                if not received:
                    return
                if previous_listener != -1:
                    with contextlib.suppress(OSError):
                        os.write(previous_listener, received)
                for number in received:
                    if number in numbers and self._signals.is_holding(number):
                        self._receive(number)
            if self._came_at:
                self._press()

    def _receive(self, number: int) -> None:
        if not self._came_at:
            exit_timer.arm(self, self._secs, 128 + number)
        if time.monotonic() - self._came_at.setdefault(number, time.monotonic()) < _ECHO_SECS:
            return
        if number == signal.SIGINT and self._signals.second_interrupt.wait(_INTERRUPT_SECS):
            return
        threads.within(_LAST_WORD_SECS, "status", lambda: self._say_why(number))
        exit_timer.exit_now(128 + number)

    def _say_why(self, number: int) -> None:
        error = StallError(f"A second {signal.Signals(number).name} has come, so the process ends now.")
        log.event(str(error))
        for run in self._supervisor.runs[::-1]:
            run.close(error)

    def _press(self) -> None:
        """Helps the run to its save, and gives it up if it does not get there."""
        number, came_at = next(iter(self._came_at.items()))
        self._supervisor.hear_of_signal(number)
        holdup = self._supervisor.holdup(self._supervisor.here())
        spent_secs = time.monotonic() - came_at
        if holdup.kind in ("step", "tracing", "save") or self._signals.is_in_the_users_handler:
            share = _ANYWHERE
        elif holdup.kind == "input" and holdup.idle_secs >= _IN_THE_INPUT * self._secs:
            share = _IN_THE_INPUT
        else:
            share = _BETWEEN_STEPS
        if spent_secs >= share * self._secs:
            reason = (
                f"{signal.Signals(number).name} came {spent_secs:.1f} s ago, and {holdup}. The run is given up, to end "
                f"within signal_grace_secs={self._secs:g}."
            )
            self._supervisor.abandon(reason, 128 + number, _LAST_MOMENT * self._secs - spent_secs)
