"""The parts of a run that are saved and resumed, as this folder needs them."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

from tf_hooks.core.data.cursor import DataCursor
from tf_hooks.core.execution.step_executor import StepExecutor
from tf_hooks.core.execution.step_program import StepProgram
from tf_hooks.core.step.step_clock import StepClock
from tf_hooks.core.workers.rounds import Rounds


class Stateful(Protocol):
    """Something other than a hook whose state belongs in a checkpoint."""

    @property
    def state_key(self) -> str: ...

    def get_state(self) -> dict[str, Any]: ...

    def set_state(self, state: dict[str, Any]) -> None: ...


class Hooks(Protocol):
    def get_state(self) -> dict[str, dict[str, Any]]: ...

    def set_state(
        self, states: dict[str, dict[str, Any]], *, by_class_alone: bool = False, changed: Collection[str] = ()
    ) -> None: ...

    def forget_deadlines(self) -> None: ...


class Workers(Protocol):
    @property
    def peers(self) -> Rounds: ...

    @property
    def chief(self) -> int: ...

    def watch_variables(self, *, anew: bool = False) -> None: ...

    def share_variables(self) -> None: ...

    def refresh(self) -> None: ...


class SavedParts(NamedTuple):
    program: StepProgram
    executor: StepExecutor
    clock: StepClock
    cursor: DataCursor
    hooks: Hooks
    #: What the front end returns, such as a `History`.
    result: Stateful | None = None
