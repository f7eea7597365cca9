"""What stands in the way of a warm start, with each cause told once."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tf_hooks.common.unique_names import few_of


class Problem(NamedTuple):
    """Problems that have the same remedy have the same cause."""

    #: The variable or layer that it concerns.
    subject: str
    fact: str
    remedy: str


class ProblemError(Exception):
    """One variable cannot be loaded."""

    def __init__(self, subject: str, fact: str, remedy: str) -> None:
        super().__init__(subject, fact, remedy)
        self.problem = Problem(subject, fact, remedy)


class ShapeError(ProblemError):
    """A tensor has another shape than its variable. `on_mismatch="skip"` leaves out that variable."""

    def __init__(self, subject: str, fact: str, remedy: str, *, shapes: str) -> None:
        super().__init__(subject, fact, remedy)
        self.shapes = shapes


class LayerError(ProblemError):
    """A layer would compute wrongly with any of its saved weights. `on_mismatch="skip"` leaves out all of them."""


def told(problems: Iterable[Problem]) -> list[str]:
    """Returns one message for each cause."""
    by_remedy: dict[str, list[Problem]] = {}
    for problem in problems:
        by_remedy.setdefault(problem.remedy, []).append(problem)
    messages = []
    for first, *others in by_remedy.values():
        messages.append(f"{first.fact} {first.remedy}{likewise([other.subject for other in others])}")
    return messages


def likewise(others: Sequence[str]) -> str:
    """Returns a sentence to add to a message, or nothing if there are no others."""
    return f" The same goes for {few_of(others)}." if others else ""
