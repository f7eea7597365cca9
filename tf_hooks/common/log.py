"""The `tf_hooks` logger, which a script that configures no logging can see."""

from __future__ import annotations

import contextlib
import logging
import sys
import warnings
from collections.abc import Callable, Iterator

_logger = logging.getLogger("tf_hooks")
_contexts: list[tuple[str, Callable[[], None]]] = [("", lambda: None)]


class _LastResort(logging.Handler):
    """Prints a record that no handler of the user's will receive."""

    def emit(self, record: logging.LogRecord) -> None:
        inherited = _logger.propagate and logging.root.handlers
        if len(_logger.handlers) == 1 and not inherited:
            print(self.format(record), file=sys.stderr, flush=True)


_logger.addHandler(_LastResort())
if _logger.level == logging.NOTSET:
    _logger.setLevel(logging.INFO)


@contextlib.contextmanager
def context(task: str, end_line: Callable[[], None]) -> Iterator[None]:
    """Labels lines with `task`, and calls `end_line` first so that none lands inside a progress bar."""
    entry = (f"[{task}] " if task else "", end_line)
    _contexts.append(entry)
    try:
        yield
    finally:
        _contexts.remove(entry)


def _labelled(message: str) -> str:
    label, end_line = _contexts[-1]
    end_line()
    return "\n".join(label + line for line in message.split("\n"))


def info(message: str) -> None:
    if _logger.isEnabledFor(logging.INFO):
        _logger.info("%s", _labelled(message))


def event(message: str) -> None:
    """Logs trouble that can recur, such as a skipped batch."""
    _logger.warning("%s", _labelled(message))


def warn(message: str) -> None:
    """Warns of something that the user should put right."""
    warnings.warn(_labelled(message), stacklevel=3)
