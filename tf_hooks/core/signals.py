"""Holds back SIGTERM and Ctrl-C until the run is between two steps and has been saved."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, NoReturn


class Signals:
    def __init__(self) -> None:
        #: The signal that this worker, or by agreement another, has received.
        self.pending: int | None = None
        self._previous: dict[int, Any] = {}
        self._received: tuple[int, Any] | None = None

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        # Python lets only the main thread handle signals. A handler that it did not install cannot be put back.
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._handle)
        try:
            yield
        finally:
            for held, previous in self._previous.items():
                if signal.getsignal(held) == self._handle:
                    signal.signal(held, previous)

    def _handle(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and self._received is not None:
            raise KeyboardInterrupt
        self.pending, self._received = number, (number, frame)

    def deliver(self) -> NoReturn:
        """Calls the user's own handler, and ends the run as the signal would have."""
        if self._received is not None and callable(previous := self._previous[self._received[0]]):
            previous(*self._received)
        if self.pending == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + signal.SIGTERM)
