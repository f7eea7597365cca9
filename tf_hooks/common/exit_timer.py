"""Ends a process whose main thread is stuck.

Where native code holds the interpreter, no Python thread can do that. So on Linux two timers of the kernel do: one
has `faulthandler` print the stacks, and the next calls `_exit`. `faulthandler`'s own timer is left to the user, since
a process has only one.
"""

from __future__ import annotations

import ctypes
import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
import time
from typing import NoReturn

_STDERR = 2
_LONGEST_SECS = 10**7
_PRINTING_SECS = 0.5
_SIGEV_SIGNAL, _SIGEV_THREAD = 0, 2


class _SigEvent(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_long),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("padding", ctypes.c_char * 40),
    )


class _Timer:
    """A POSIX timer. A forked child inherits none."""

    def __init__(self, event: _SigEvent) -> None:
        self._id = ctypes.c_void_p()
        if _librt.timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self._id)):
            raise OSError(ctypes.get_errno(), "Cannot create a timer")

    def set(self, secs: float) -> None:
        interval_and_value = (ctypes.c_long * 4)(0, 0, *divmod(int(secs * 1e9), 10**9))
        _librt.timer_settime(self._id, 0, interval_and_value, None)

    def delete(self) -> None:
        _librt.timer_delete(self._id)


_timers: dict[object, tuple[_Timer, _Timer]] = {}
_lock = threading.Lock()
if sys.platform == "linux":
    _librt = ctypes.CDLL("librt.so.1", use_errno=True)
    os.register_at_fork(after_in_child=_timers.clear)


def arm(owner: object, secs: float, status: int) -> None:
    """Ends the process in `secs` seconds, unless `owner` calls this again or calls `disarm`."""
    if sys.platform != "linux":
        return
    with _lock:
        if owner not in _timers:
            faulthandler.register(signal.SIGRTMAX, file=_STDERR)
            exit_function = ctypes.cast(_librt["_exit"], ctypes.c_void_p)
            _timers[owner] = (
                _Timer(_SigEvent(signal=signal.SIGRTMAX, notify=_SIGEV_SIGNAL)),
                _Timer(_SigEvent(value=status, notify=_SIGEV_THREAD, function=exit_function)),
            )
        secs = min(max(secs, 2 * _PRINTING_SECS), _LONGEST_SECS)
        printing, exiting = _timers[owner]
        printing.set(secs - _PRINTING_SECS)
        exiting.set(secs)


def disarm(owner: object) -> None:
    with _lock:
        timers = _timers.pop(owner, ())
        for timer in timers:
            timer.delete()
        if timers and not _timers:
            faulthandler.unregister(signal.SIGRTMAX)


def exit_now(status: int) -> NoReturn:
    """Like Python's own exit, it ends the data loaders that `multiprocessing` has started as daemons."""
    try:
        for child in multiprocessing.active_children():
            if child.daemon:
                child.terminate()
    finally:
        os._exit(status)


class ExitInTime(SystemExit):
    """If nobody catches it, the process ends by the `time.monotonic()` of `deadline`, though its clean-up hangs."""

    def __init__(self, status: int, deadline: float) -> None:
        super().__init__(status)
        self._deadline = deadline

    @property
    def code(self) -> int:  # type: ignore[override]
        # Only the interpreter asks with no Python caller, and it does so as it begins to shut down.
        if sys._getframe().f_back is None:
            arm(self, self._deadline - time.monotonic(), self.args[0])
        return int(self.args[0])
