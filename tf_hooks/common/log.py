"""The `tf_hooks` logger, which a script that configures no logging can see."""

from __future__ import annotations

import contextlib
import logging
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from tf_hooks.common.redaction import redacted

_logger = logging.getLogger("tf_hooks")
_contexts: list[tuple[str, Callable[[], None]]] = []
# TensorFlow puts these before the cause of an error in a graph.
_PREAMBLE = re.compile(r"Graph execution error:|Detected at node |\s+File |<stack traces|\d+ root error")
_warning_lock = threading.RLock()
#: The warnings logged since the last run ended, each with the warning filters that were in force.
_logged: dict[str, object] = {}


class _LastResort(logging.Handler):
    """Prints a record that no handler of the user's will receive."""

    def emit(self, record: logging.LogRecord) -> None:
        inherited = _logger.propagate and logging.root.handlers
        if len(_logger.handlers) == 1 and not inherited:
            # A log on a full disk or a closed pipe is no reason to end a run.
            with contextlib.suppress(OSError):
                print(self.format(record), file=sys.stderr, flush=True)


_logger.addHandler(_LastResort())
if _logger.level == logging.NOTSET:
    _logger.setLevel(logging.INFO)


@contextlib.contextmanager
def context(task: str, end_line: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Labels lines with `task`, and calls `end_line` first so that none lands inside a progress bar."""
    entry = (f"[{task}] " if task else "", end_line)
    _contexts.append(entry)
    try:
        yield
    finally:
        _contexts.remove(entry)
        if not _contexts:
            _logged.clear()


def _labelled(message: str) -> str:
    message = redacted(message)
    if not _contexts:
        return message
    label, end_line = _contexts[-1]
    with contextlib.suppress(OSError):
        end_line()
    return "\n".join(label + line for line in message.split("\n"))


def first_line(error: BaseException) -> str:
    """Returns as much of an error as fits inside a sentence of ours."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip() and not _PREAMBLE.match(line)]
    return redacted(next(iter(lines), type(error).__name__))[:300].rstrip(".")


def info(message: str) -> None:
    if _logger.isEnabledFor(logging.INFO):
        _logger.info("%s", _labelled(message))


def event(message: str) -> None:
    """Logs trouble that can recur, such as a skipped batch."""
    _logger.warning("%s", _labelled(message))


def warn(message: str) -> None:
    """Warns of something that the user should put right.

    The logger prints it, so that no warnings filter hides it. It is a Python warning too, which a test can
    record and a filter can turn into an error.
    """
    labelled = _labelled(message)
    if not _logger.isEnabledFor(logging.WARNING):
        warnings.warn(labelled, stacklevel=3)
        return
    with _warning_lock:
        # Like Python, start afresh inside `warnings.catch_warnings`, which installs a new list of filters.
        if _logged.get(message) is not warnings.filters:
            _logged[message] = warnings.filters
            _logger.warning("%s", labelled)
        goes_to_the_log_too = getattr(warnings.showwarning, "__module__", None) == "logging"
        if not goes_to_the_log_too:
            with _not_shown(labelled):
                warnings.warn(labelled, stacklevel=3)


@contextlib.contextmanager
def _not_shown(text: str) -> Iterator[None]:
    """Keeps Python from printing a warning a second time. Those of other threads are printed as ever."""
    original = warnings.formatwarning

    def format_others(message: Warning | str, *args: Any, **kwargs: Any) -> str:
        return "" if str(message) == text else original(message, *args, **kwargs)

    warnings.formatwarning = format_others
    try:
        yield
    finally:
        warnings.formatwarning = original


@contextlib.contextmanager
def root_handlers_kept() -> Iterator[None]:
    """absl configures the root logger on its first line, which would change the format of all that follow."""
    was_unconfigured = not logging.root.handlers
    try:
        yield
    finally:
        for handler in list(logging.root.handlers) if was_unconfigured else ():
            logging.root.removeHandler(handler)
