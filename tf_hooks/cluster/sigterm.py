"""Undoes what joining a cluster does to SIGTERM."""

from __future__ import annotations

import signal
import threading


def take_back() -> None:
    """TensorFlow installs a handler that swallows it, unknown to Python. This puts back the one that Python knows."""
    handler = signal.getsignal(signal.SIGTERM)
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)
