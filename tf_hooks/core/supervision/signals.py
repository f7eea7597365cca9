"""Holds back the end of the process on a signal, until the run is between two steps and has been saved."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import threading
from collections.abc import Collection, Iterator
from types import FrameType
from typing import Any, NoReturn

from tf_hooks.common import exit_timer, log

#: Those whose handlers are installed, the innermost last.
_holding: list[Signals] = []


class Signals:
    def __init__(self) -> None:
        #: The signal that this worker, or by agreement another, has received.
        self.pending: int | None = None
        self.is_in_the_users_handler = False
        #: The `time.monotonic()` at which the grace of a signal to this process ends.
        self.deadline = math.inf
        #: Is set when a second SIGINT has been raised as KeyboardInterrupt.
        self.second_interrupt = threading.Event()
        self._previous: dict[int, Any] = {}
        self._received: tuple[int, FrameType | None] | None = None
        self._exit: BaseException | None = None

    def hear_of(self, number: int) -> None:
        """Takes note of a signal that another worker has received."""
        if self.pending is None:
            self.pending = number

    @contextlib.contextmanager
    def held_back(self, numbers: Collection[int]) -> Iterator[None]:
        """Holds back these signals, and any exit that the user's handler of another signal asks for."""
        if threading.current_thread() is not threading.main_thread():
            if numbers:
                log.warn(
                    f"This run is outside the main thread, where Python handles no signals, so "
                    f"{' or '.join(signal.Signals(number).name for number in sorted(numbers))} will end it unsaved. "
                    "Train in the main thread, or pass signals=() to CheckpointSaverHook."
                )
            yield
            return
        with contextlib.ExitStack() as stack:
            _holding.append(self)
            stack.callback(self.let_go)
            stack.callback(_holding.remove, self)
            for number in signal.valid_signals():
                previous = signal.getsignal(number)
                # None is a handler that Python did not install, and cannot put back.
                if number in numbers and previous not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._hold)
                elif callable(previous) and previous is not signal.default_int_handler:
                    self._previous[number] = signal.signal(number, self._hold_its_exit)
            yield

    def is_holding(self, number: int) -> bool:
        """False for a signal that is ignored, or whose handler has been replaced since."""
        return bool(signal.getsignal(number) == self._hold)

    def let_go(self) -> None:
        """Puts the earlier handlers back."""
        for number, previous in self._previous.items():
            if signal.getsignal(number) in (self._hold, self._hold_its_exit):
                signal.signal(number, previous)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self._received is not None:
            self.second_interrupt.set()
            raise KeyboardInterrupt
        self.pending, self._received = number, (number, frame)

    def _hold_its_exit(self, number: int, frame: FrameType | None) -> None:
        try:
            self._previous[number](number, frame)
        except (SystemExit, KeyboardInterrupt) as leaving:
            if self._exit is not None:
                raise
            self.pending, self._exit = number, leaving

    def deliver(self) -> NoReturn:
        """Calls the user's own handler, and ends the run as the signal would have."""
        log.info(f"{signal.Signals(self.pending or signal.SIGTERM).name} has ended the run.")
        if self._exit is not None:
            raise self._exit
        if self._received is not None:
            previous = self._previous[self._received[0]]
            if callable(previous):
                self.is_in_the_users_handler = True
                try:
                    previous(*self._received)
                finally:
                    self.is_in_the_users_handler = False
        if self.pending == signal.SIGINT:
            raise KeyboardInterrupt
        raise exit_timer.ExitInTime(128 + (self.pending or signal.SIGTERM), self.deadline)


class _OfThisThread(threading.local):
    #: The signals that were blocked before a fork.
    blocked: set[int | signal.Signals] | None = None


_this_thread = _OfThisThread()


def _block_for_a_fork() -> None:
    """Until it has let go, a child would report a signal of its own as its parent's."""
    if _holding:
        _this_thread.blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {n for one in _holding for n in one._previous})


def _unblock() -> None:
    blocked, _this_thread.blocked = _this_thread.blocked, None
    if blocked is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _let_go_in_a_child() -> None:
    """A forked data loader must die of SIGTERM as usual, and must not report its signals as its parent's."""
    if _holding:
        signal.set_wakeup_fd(-1)
    for signals in reversed(_holding):
        signals.let_go()
    _unblock()


if os.name == "posix":
    os.register_at_fork(before=_block_for_a_fork, after_in_parent=_unblock, after_in_child=_let_go_in_a_child)
