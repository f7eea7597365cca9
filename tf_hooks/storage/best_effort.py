"""Writes that a run can do without: summaries, pills, dumps, profiles and fault bundles."""

from __future__ import annotations

import time
from types import TracebackType

from tf_hooks.common import log
from tf_hooks.storage import files


class BestEffort:
    """A `with` block that a storage error only cuts short. The first such error gets a warning.

    Args:
        what: Completes "Cannot write", as in "summaries to runs/a".
    """

    def __init__(self, what: str) -> None:
        self._what = what
        self._warned = False
        #: Whether the last block was cut short.
        self.failed = False
        self._entered_at = self._next_try_at = 0.0

    @property
    def is_worth_trying(self) -> bool:
        """False for a while after a slow failure, so that a store that is down costs training a tenth of its time."""
        return time.monotonic() >= self._next_try_at

    def __enter__(self) -> None:
        self.failed, self._entered_at = False, time.monotonic()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if error is None or not files.is_failure(error):
            return False
        self.failed = True
        self._next_try_at = self._entered_at + 10 * (time.monotonic() - self._entered_at)
        if not self._warned:
            self._warned = True
            log.warn(
                f"Cannot write {self._what}: {log.first_line(error.__cause__ or error)}. Training goes on, and what "
                "cannot be written is lost. Make room, or mend the permissions or the store."
            )
        return True
