"""Ends a process whose main thread is stuck.

Where native code holds the interpreter, no Python thread can do that. The timer for that case is `faulthandler`'s,
which needs no interpreter. It prints the stacks and exits with status 1.
"""

from __future__ import annotations

import faulthandler
import math
import multiprocessing
import os
import threading
import time
from typing import NoReturn

_STDERR = 2
_LONGEST_SECS = 10**7
_deadlines: dict[object, float] = {}
_lock = threading.Lock()


def arm(owner: object, secs: float) -> None:
    """Ends the process in `secs` seconds, unless `owner` calls this again or calls `disarm`."""
    with _lock:
        _deadlines[owner] = time.monotonic() + secs
        _set_timer()


def disarm(owner: object) -> None:
    with _lock:
        if _deadlines.pop(owner, None) is not None:
            _set_timer()


def exit_now(status: int) -> NoReturn:
    """Like Python's own exit, it ends the data loaders that `multiprocessing` has started as daemons."""
    try:
        for child in multiprocessing.active_children():
            if child.daemon:
                child.terminate()
    finally:
        os._exit(status)


def _set_timer() -> None:
    secs = min(_deadlines.values(), default=math.inf) - time.monotonic()
    if secs > _LONGEST_SECS:
        faulthandler.cancel_dump_traceback_later()
    else:
        faulthandler.dump_traceback_later(max(secs, 0.1), exit=True, file=_STDERR)


def _before_fork() -> None:
    """A child would wait at its exit for the timer's thread, which it does not have."""
    _lock.acquire()
    if _deadlines:
        faulthandler.cancel_dump_traceback_later()


def _after_fork_in_parent() -> None:
    if _deadlines:
        _set_timer()
    _lock.release()


def _after_fork_in_child() -> None:
    _deadlines.clear()
    _lock.release()


if os.name == "posix":
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
