"""The base of hooks that act on a timer which outlives a restart."""

from __future__ import annotations

from typing import Any

from tf_hooks.core.hook import Hook
from tf_hooks.core.timer import SecondOrStepTimer


class TimedHook(Hook):
    """Is due on the first step, and then by its timer, which the subclass updates."""

    def __init__(self, timer: SecondOrStepTimer | None) -> None:
        super().__init__()
        self._timer = timer

    def begin(self) -> None:
        if self._timer is not None:
            self._timer.reset()

    def next_step(self, step: int) -> int | None:
        return None if self._timer is None else self._timer.next_step(step)

    def _triggered(self, step: int) -> tuple[float | None, int | None]:
        return (None, None) if self._timer is None else self._timer.update_last_triggered_step(step)

    def get_state(self) -> dict[str, Any]:
        return {} if self._timer is None else self._timer.get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        if self._timer is not None:
            self._timer.set_state(state)
