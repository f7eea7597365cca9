"""When hooks are due: the one place that knows about cadence."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, TypeVar

from tf_hooks.common import checks

Method = TypeVar("Method", bound=Callable[..., Any])


class SecondOrStepTimer:
    """Says when something is due: at once, and then after each period.

    ```python
    timer = tf_hooks.SecondOrStepTimer(every_steps=100)
    timer.update_last_triggered_step(5)
    assert timer.next_step(20) == 105 and not timer.should_trigger_for_step(104)
    ```

    Args:
        every_secs: The period in seconds. Give this or `every_steps`.
        every_steps: The period in steps.

    Raises:
        ValueError: Unless exactly one period is given.
    """

    def __init__(self, every_secs: float | None = None, every_steps: int | None = None) -> None:
        checks.exactly_one(every_secs=every_secs, every_steps=every_steps)
        self._every_secs = checks.optional_number("every_secs", every_secs)
        self._every_steps = checks.optional_integer("every_steps", every_steps)
        self.reset()

    def reset(self) -> None:
        """Forgets the last trigger."""
        self._last_step: int | None = None
        self._last_time = 0.0

    def should_trigger_for_step(self, step: int) -> bool:
        """Returns whether the timer is due.

        Args:
            step: The step to ask about.
        """
        if self._last_step is None:
            return True
        if self._every_steps is not None:
            return step >= self._last_step + self._every_steps
        return step != self._last_step and time.monotonic() >= self._last_time + (self._every_secs or 0)

    def update_last_triggered_step(self, step: int) -> tuple[float | None, int | None]:
        """Records a trigger.

        Args:
            step: Its step.

        Returns:
            The seconds and the steps since the one before; None twice if there was none.
        """
        now = time.monotonic()
        elapsed = (None, None) if self._last_step is None else (now - self._last_time, step - self._last_step)
        self._last_step, self._last_time = step, now
        return elapsed

    def go_back_to(self, step: int) -> None:
        """Forgets the triggers after a step, so that they come again.

        Args:
            step: The one that the run has gone back to.
        """
        if self._last_step is not None and self._last_step > step:
            self._last_step = step - (step - self._last_step) % (self._every_steps or 1)

    def last_triggered_step(self) -> int | None:
        """Returns the step of the last trigger."""
        return self._last_step

    def next_step(self, step: int) -> int | None:
        """Returns the next step that is due; None while a timed one is still waiting.

        Args:
            step: The steps done so far.
        """
        if self._every_steps is not None and self._last_step is not None:
            return max(step + 1, self._last_step + self._every_steps)
        return step + 1 if self.should_trigger_for_step(step + 1) else None

    def get_state(self) -> dict[str, Any]:
        """Returns what keeps the cadence across a restart."""
        return {"last_step": self._last_step, "every_steps": self._every_steps}

    def set_state(self, state: dict[str, Any]) -> None:
        """Takes up a saved cadence, unless the period has been changed since.

        Args:
            state: What `get_state` gave.
        """
        if state.get("last_step") is not None and state.get("every_steps") == self._every_steps:
            self.update_last_triggered_step(state["last_step"])


def timer_from(**arguments: float | None) -> SecondOrStepTimer:
    """Builds a timer from a hook's two arguments, steps first, with errors that use the hook's names."""
    given = {name: value for name, value in arguments.items() if not isinstance(value, checks.Default)}
    if any(value is not None for value in given.values()):
        arguments = {name: given.get(name) for name in arguments}
    checks.exactly_one(**arguments)
    steps, secs = arguments.items()
    return SecondOrStepTimer(checks.optional_number(*secs), checks.optional_integer(*steps))


def next_multiple(step: int, steps: int) -> int:
    return (step // steps + 1) * steps


def next_after_each_wait(step: int, timer: SecondOrStepTimer) -> int | None:
    """Is due each time that the timer has run down, counting from the first time that it is asked."""
    if timer.last_triggered_step() is None:
        timer.update_last_triggered_step(step)
    due = timer.next_step(step)
    if due is not None:
        timer.update_last_triggered_step(due)
    return due


def can_wait(next_step: Method) -> Method:
    """Marks a `next_step` that only answers. An override does not inherit the mark."""
    vars(next_step)["can_wait"] = True
    return next_step


class Timed:
    """A mixin for a hook with Estimator's cadence: on the first step, and then by a timer that outlives a restart.

    The hook calls `_triggered` each time that it acts. With no timer, it is never due.
    """

    def __init__(self, timer: SecondOrStepTimer | None) -> None:
        super().__init__()
        self._timer = timer

    def begin(self) -> None:
        if self._timer is not None:
            self._timer.reset()

    @can_wait
    def next_step(self, step: int) -> int | None:
        if self._timer is None:
            return None
        self._timer.go_back_to(step)
        return self._timer.next_step(step)

    def _triggered(self, step: int) -> tuple[float | None, int | None]:
        """Returns the seconds and steps since the last time."""
        if self._timer is None:
            return None, None
        return self._timer.update_last_triggered_step(step)

    def get_state(self) -> dict[str, Any]:
        if self._timer is None:
            return {}
        return self._timer.get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        if self._timer is not None:
            self._timer.set_state(state)
