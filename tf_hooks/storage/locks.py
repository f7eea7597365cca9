"""Locks on local files, which the system releases when their holder dies."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

import fasteners

_POLL_SECS = 0.005
# Such a lock belongs to a process: forked data loaders do not inherit it, and threads need a lock of their own.
_thread_locks: dict[str, threading.Lock] = {}


@contextlib.contextmanager
def locked(path: str, *, wait: bool) -> Iterator[None]:
    """Holds the lock on `path`. On a file system that has no locks, it only keeps out this process's other threads.

    Raises:
        BlockingIOError: If it is held and `wait` is false.
    """
    in_this_process = _thread_locks.setdefault(os.path.realpath(path), threading.Lock())
    if not in_this_process.acquire(blocking=wait):
        raise BlockingIOError(path)
    with contextlib.ExitStack() as stack:
        stack.callback(in_this_process.release)
        lock = fasteners.InterProcessLock(path)
        # That is the library's error for a file system that has none.
        with contextlib.suppress(threading.ThreadError):
            if not lock.acquire(blocking=wait, max_delay=_POLL_SECS, delay=_POLL_SECS):
                raise BlockingIOError(path)
            stack.callback(lock.release)
        yield
