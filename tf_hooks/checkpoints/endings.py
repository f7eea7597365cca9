"""How the runs of this process have ended, by which a saver tells a model's next `fit` from a restart."""

from __future__ import annotations

import weakref
from typing import NamedTuple

from tf_hooks.common import log
from tf_hooks.core.api.session import Session

#: By the id of a model's first weight, which outlasts a `compile`, and then by folder.
_endings: dict[int, dict[str, Ending]] = {}


class Ending(NamedTuple):
    step: int
    #: Whether the run reached its end or that of an epoch, and was not stopped inside one.
    was_finished: bool
    #: The key under which it is in `Progress.memo`, which a `compile` clears.
    mark: str

    def is_under_another_optimizer(self, session: Session) -> bool:
        return self.mark not in session.progress.memo

    def has_been_left(self, session: Session) -> bool:
        """Returns whether the model has since been compiled anew, trained on or loaded from a file."""
        return self.is_under_another_optimizer(session) or session.global_step != self.step


def _of_model(session: Session) -> dict[str, Ending]:
    weights = session.state.weights
    first = next((weights[name] for name in weights), None)
    if first is None:
        return {}
    if id(first) not in _endings:
        _endings[id(first)] = {}
        weakref.finalize(first, _endings.pop, id(first), None)
    return _endings[id(first)]


def note(session: Session, directory: str) -> None:
    was_finished = not session.should_stop() or session.progress.between_epochs
    ending = _of_model(session)[directory] = Ending(session.global_step, was_finished, f"ended in {directory}")
    session.progress.memo[ending.mark] = True


def say_once_that_fits_share(session: Session, directory: str) -> None:
    mark = f"several runs in {directory}"
    if mark not in session.progress.memo:
        session.progress.memo[mark] = True
        log.event(
            f"This model has trained in {directory} before, and trains on as it is. A restart of the script can tell "
            "its runs apart only if each has a folder of its own, or an initial_epoch that goes on from the last."
        )


def take(session: Session, directory: str) -> Ending | None:
    """Returns how this model's last run in a folder ended, unless the model has since been set back to step 0."""
    ending = _of_model(session).pop(directory, None)
    if ending is None or ending.is_under_another_optimizer(session):
        return ending
    return ending if session.global_step > 0 else None
