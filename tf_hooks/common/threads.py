"""Threads beside training. None keeps the process alive, and nobody waits for one without a limit."""

from __future__ import annotations

import threading
from collections.abc import Callable

from tf_hooks.common import log

_STOP_SECS = 5.0


def start(name: str, action: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=action, name=f"tf_hooks {name}", daemon=True)
    thread.start()
    return thread


def within(secs: float, name: str, action: Callable[[], object]) -> bool:
    """Runs `action` on a thread of its own, and returns whether it has ended in time."""
    thread = start(name, action)
    thread.join(min(secs, threading.TIMEOUT_MAX))
    return not thread.is_alive()


class Repeating:
    """Calls `action` every `secs` seconds. Its first error is logged, and none ends the series.

    Args:
        name: What the thread is for, as in "the watchdog".
        secs: The pause between two calls, or a function that returns the next one.
        action: What to call.
        at_once: Whether the first call comes before the first pause.
    """

    def __init__(
        self, name: str, secs: float | Callable[[], float], action: Callable[[], object], *, at_once: bool = False
    ) -> None:
        self._name, self._action = name, action
        self._secs = secs if callable(secs) else lambda: secs
        self._has_failed = self._is_stopped = False
        self._woken = threading.Event()
        self._thread = start(name, lambda: self._repeat(at_once))

    def _repeat(self, at_once: bool) -> None:
        if at_once:
            self._call()
        while True:
            self._woken.wait(min(self._secs(), threading.TIMEOUT_MAX))
            self._woken.clear()
            if self._is_stopped:
                return
            self._call()

    def _call(self) -> None:
        try:
            self._action()
        except Exception as error:
            if not self._has_failed:
                log.event(f"An error in {self._name}: {type(error).__name__}: {log.first_line(error)}.")
            self._has_failed = True

    def wake(self) -> None:
        """Ends the present pause."""
        self._woken.set()

    def stop(self, *, wait: bool = True) -> None:
        """Makes no further call, and waits a little for one that is under way."""
        self._is_stopped = True
        self.wake()
        if wait:
            self._thread.join(_STOP_SECS)
