"""The thread that tells the supervisor of signals, since a stuck training thread runs no handler."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import time
from collections.abc import Collection, Iterator

from tf_hooks.common import exit_timer, log, threads
from tf_hooks.core.api.monitor import StallError
from tf_hooks.core.supervision.policies import ReceivedSignal
from tf_hooks.core.supervision.signals import Signals
from tf_hooks.core.supervision.supervisor import Supervisor

_LAST_WORD_SECS = 0.3
# A scheduler may signal a task and its launcher, which passes the signal on. Those two are one.
_ECHO_SECS = 0.25
# After a second Ctrl-C, the training thread has this long to raise KeyboardInterrupt by itself.
_INTERRUPT_SECS = 1.0


@contextlib.contextmanager
def listening(grace_secs: float, numbers: Collection[int], signals: Signals, supervisor: Supervisor) -> Iterator[None]:
    """Ends the process within the grace of one of these signals, unless the block has ended. For the main thread."""
    if _is_interactive():
        # Ctrl-C must not take a notebook's kernel with it.
        numbers = set(numbers) - {signal.SIGINT}
    reader, writer = socket.socketpair()
    with reader, writer:
        # A script may have given all sockets a timeout.
        reader.setblocking(True)
        writer.setblocking(False)
        previous = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        listener = _Listener(grace_secs, signals, supervisor)
        thread = threads.start("signals", lambda: listener.listen(reader, numbers, previous))
        try:
            yield
        finally:
            ours = signal.set_wakeup_fd(previous)
            if ours != writer.fileno():
                signal.set_wakeup_fd(ours)
            writer.shutdown(socket.SHUT_WR)
            thread.join(_INTERRUPT_SECS + 1)
            supervisor.count_down(None)


def _is_interactive() -> bool:
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules


class _Listener:
    def __init__(self, grace_secs: float, signals: Signals, supervisor: Supervisor) -> None:
        self._grace_secs, self._signals, self._supervisor = grace_secs, signals, supervisor
        #: When each signal first came, in their order.
        self._came_at: dict[int, float] = {}

    def listen(self, reader: socket.socket, numbers: Collection[int], previous_listener: int) -> None:
        """Python writes the number of each signal to the socket, as it did to `previous_listener` before."""
        while received := reader.recv(64):
            if previous_listener != -1:
                with contextlib.suppress(OSError):
                    os.write(previous_listener, received)
            for number in received:
                if number in numbers and self._signals.is_holding(number):
                    self._receive(number)

    def _receive(self, number: int) -> None:
        if not self._came_at:
            self._signals.deadline = time.monotonic() + self._grace_secs
            self._supervisor.count_down(ReceivedSignal(number, time.monotonic(), self._grace_secs))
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
