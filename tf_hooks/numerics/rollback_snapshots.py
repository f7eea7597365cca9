"""The guard's snapshots, and which one a rollback goes to."""

from __future__ import annotations

from tf_hooks.common import log
from tf_hooks.core.api.session import Session


class Snapshots:
    """The newest may be from a run that was diverging already, so the one before it is kept too."""

    def __init__(self, session: Session, every_steps: int) -> None:
        #: The newest last, and whether that one has been gone back to already.
        self._tags: list[str] = []
        self._newest_failed = False
        self._first_step = session.step
        #: The step of a snapshot that stands in for an earlier one, which an interruption has lost.
        self._stand_in: int | None = None
        if session.progress.resumed and session.step % every_steps:
            self._stand_in = session.step
        self.take(session)

    def take(self, session: Session) -> None:
        tag = "guard b" if self._tags[-1:] == ["guard a"] else "guard a"
        session.progress.hold(tag)
        self._tags, self._newest_failed = [*self._tags[-1:], tag], False

    def go_back(self, session: Session) -> None:
        if self._newest_failed and len(self._tags) > 1:
            self._tags.pop()
        elif self._newest_failed and session.progress.resumed:
            self._stand_in = self._first_step
        session.progress.return_to(self._tags[-1])
        self._newest_failed = True
        if session.step == self._stand_in:
            log.warn(
                f"This rollback goes to step {session.step}, where the run was resumed. A run that had not been "
                "interrupted would have gone further back, so the two now differ."
            )
