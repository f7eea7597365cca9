"""Locks on local files, which the system releases when their holder dies."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import threading
from collections.abc import Iterator

# A POSIX lock belongs to a process: forked data loaders do not inherit it, and threads need a lock of their own.
_thread_locks: dict[str, threading.Lock] = {}


@contextlib.contextmanager
def locked(path: str, *, wait: bool) -> Iterator[int]:
    """Holds the lock on `path`, and yields its descriptor.

    Raises:
        BlockingIOError: If it is held and `wait` is false.
    """
    lock = _thread_locks.setdefault(os.path.realpath(path), threading.Lock())
    if not lock.acquire(blocking=wait):
        raise BlockingIOError(path)
    with contextlib.ExitStack() as stack:
        stack.callback(lock.release)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        stack.callback(os.close, descriptor)
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise BlockingIOError(path) from None
                if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                    raise
        yield descriptor
