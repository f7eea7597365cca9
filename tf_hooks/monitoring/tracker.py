"""`TrackerHook`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tf_hooks.common import checks, log
from tf_hooks.core.api import cadence
from tf_hooks.core.api.monitor import current_monitor
from tf_hooks.core.api.session import Session
from tf_hooks.frontends.hook import Hook


class TrackerHook(Hook):
    """Hands each scalar that any hook writes to an experiment tracker, on the chief.

    Beside it, hooks that write scalars need no folder. The results of an evaluator task are not passed on, since that
    is not the chief.

    ```python
    tracker = tf_hooks.TrackerHook(lambda step, scalars: print(step, scalars))
    model.fit(x, y, callbacks=[tracker, tf_hooks.SummarySaverHook(save_steps=2)])
    ```

    Args:
        log_fn: Takes the global step and a dict of floats by name, in one call for all that a step has written. It
            runs on the training thread, where MLflow keeps its active run. An error in it is only a warning.

    Raises:
        TypeError: If `log_fn` is no function.
    """

    # Last, so that it passes on what the others have written at the end.
    run_order = 70

    def __init__(self, log_fn: Callable[[int, dict[str, float]], object]) -> None:
        super().__init__()
        self._log_fn = checks.function("log_fn", log_fn)

    def begin(self) -> None:
        self._waiting: dict[int, dict[str, float]] = {}
        self._has_warned = False
        monitor = current_monitor()
        self._is_on_the_chief = monitor.config.is_chief
        monitor.listen_to_scalars(self._collect)

    def _collect(self, step: int, scalars: dict[str, float]) -> None:
        if self._is_on_the_chief:
            self._waiting.setdefault(step, {}).update(scalars)

    @cadence.can_wait
    def next_step(self, step: int) -> None:
        # This step may be the last of an epoch, whose results are yet to come.
        self._pass_on(but_for=step)

    def after_epoch(self, session: Session, logs: dict[str, Any]) -> None:
        self._pass_on()

    def end(self, session: Session) -> None:
        self._pass_on()

    def with_final_weights(self, session: Session) -> None:
        self._pass_on()

    def on_error(self, error: BaseException) -> None:
        self._pass_on()

    def _pass_on(self, but_for: int | None = None) -> None:
        for step in [step for step in self._waiting if step != but_for]:
            try:
                self._log_fn(int(step), self._waiting.pop(step))
            except Exception as error:
                if not self._has_warned:
                    self._has_warned = True
                    log.warn(
                        f"TrackerHook's log_fn raised {type(error).__name__}: {log.first_line(error)}. Training goes "
                        "on, and the scalars of each call that fails are not tracked."
                    )
