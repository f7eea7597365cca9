"""Writes that a run can do without: summaries, pills, dumps, profiles and fault bundles."""

from __future__ import annotations

from types import TracebackType

from tf_hooks.common import log
from tf_hooks.storage import files


class BestEffort:
    """A `with` block that a storage error only cuts short. The first such error gets a warning.

    Args:
        what: Completes "Cannot write", as in "summaries to runs/a".
        fate: What becomes of the writes that fail.
    """

    def __init__(self, what: str, fate: str = "is lost") -> None:
        self._what, self._fate = what, fate
        self._warned = False
        #: Whether the last block was cut short.
        self.failed = False

    def __enter__(self) -> None:
        self.failed = False

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        if error is None or not files.is_failure(error):
            return False
        self.failed = True
        if not self._warned:
            self._warned = True
            log.warn(
                f"Cannot write {self._what}: {log.first_line(error.__cause__ or error)}. Training goes on, and what "
                f"cannot be written {self._fate}. Make room, or mend the permissions or the store."
            )
        return True
