"""What the hooks of a run tell one another."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, MutableMapping
from typing import Any, TypedDict


class CheckpointNews(TypedDict):
    step: int
    time: float
    path: str


class EvaluationNews(TypedDict):
    step: int
    time: float
    metrics: dict[str, float]


@dataclasses.dataclass
class News(MutableMapping[str, Any]):
    """The fields are those of the built-in hooks. As a dict it has those that are set, and any keys of the user's."""

    checkpoint: CheckpointNews | None = None
    evaluation: EvaluationNews | None = None
    resumed: bool | None = None
    #: Why the run has stopped.
    stop: str | None = None
    #: The earliest step, and the earliest `time.monotonic()`, at which a hook will stop it.
    last_step: int | None = None
    last_time: float | None = None
    #: The latest value of each scalar summary.
    scalars: dict[str, float] | None = None
    #: A saver sets this to False. Whoever makes it True gets a checkpoint after the next step.
    wants_a_save: bool | None = None
    #: Whether the error that is ending the run has ended the one before it too, at the same step.
    will_fail_again: bool | None = None

    def _known(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).copy().items() if value is not None}

    def __getitem__(self, key: str) -> Any:
        return self._known()[key]

    def __setitem__(self, key: str, value: Any) -> None:
        vars(self)[key] = value

    def __delitem__(self, key: str) -> None:
        del vars(self)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._known())

    def __len__(self) -> int:
        return len(self._known())
