"""Stops at a step, or after a time."""

from __future__ import annotations

import time

from tf_hooks.common import checks
from tf_hooks.core.api import cadence
from tf_hooks.core.api.hook_base import RunContext, RunDescription, RunValues
from tf_hooks.core.api.session import Session
from tf_hooks.frontends.hook import Hook

#: After the evaluators, so that a stop can depend on this step's results.
STOP_ORDER = 30


class StepLimit(Hook):
    """The base of the hooks that stop on a step."""

    run_order = STOP_ORDER
    training_only = True

    def __init__(self, num_steps: int | None = None, last_step: int | None = None) -> None:
        super().__init__()
        checks.exactly_one(num_steps=num_steps, last_step=last_step)
        self._num_steps = checks.optional_integer("num_steps", num_steps, minimum=0)
        self._last_step = checks.optional_integer("last_step", last_step, minimum=0) or 0

    def describe_run(self, description: RunDescription) -> None:
        if self._num_steps is not None:
            description.counts_steps = True
        elif description.last_step is None or self._last_step < description.last_step:
            description.last_step = self._last_step

    def after_create_session(self, session: Session, coord: Session) -> None:
        if self._num_steps is not None:
            self._last_step = session.global_step + self._num_steps
        news = session.monitor.news
        news.last_step = self._last_step if news.last_step is None else min(self._last_step, news.last_step)
        self._stop_if_there(session)

    @cadence.can_wait
    def next_step(self, step: int) -> int | None:
        return self._last_step if step < self._last_step else None

    def after_run(self, run_context: RunContext, run_values: RunValues) -> None:
        self._stop_if_there(run_context.session)

    def _stop_if_there(self, session: Session) -> None:
        if session.global_step >= self._last_step:
            session.request_stop(f"reached step {self._last_step}")


class StopAtStepHook(StepLimit):
    """Stops on an exact step, at any `steps_per_execution`.

    ```python
    model.fit(x, y, epochs=100, callbacks=[tf_hooks.StopAtStepHook(last_step=13)])
    assert tf_hooks.global_step(model) == 13
    ```

    Args:
        num_steps: How many steps this `fit` may take. Give this or `last_step`.
        last_step: The global step to stop on. A run that is there already takes none.

    Raises:
        ValueError: Unless exactly one of them is given, and it is not negative.
    """


class StopAtSecsHook(Hook):
    """Stops once this `fit` has run for a time. The clock is read between stretches.

    ```python
    model.fit(x, y, callbacks=[tf_hooks.StopAtSecsHook(6 * 3600)])
    ```

    Args:
        secs: The time.

    Raises:
        ValueError: If it is negative.
    """

    run_order = STOP_ORDER
    training_only = True

    def __init__(self, secs: float) -> None:
        super().__init__()
        self._secs = checks.number("secs", secs)

    def begin(self) -> None:
        self._deadline = time.monotonic() + self._secs

    def after_create_session(self, session: Session, coord: Session) -> None:
        self._session, news = session, session.monitor.news
        news.last_time = min(self._deadline, news.last_time or self._deadline)

    @cadence.can_wait
    def next_step(self, step: int) -> int | None:
        if time.monotonic() >= self._deadline:
            self._session.request_stop(f"ran for {self._secs:g} seconds", by=self)
        return None
