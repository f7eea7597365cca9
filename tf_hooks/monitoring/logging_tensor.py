"""`LoggingTensorHook`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_hooks.common import checks, log
from tf_hooks.core.api import cadence, fetches
from tf_hooks.core.api.cadence import Timed
from tf_hooks.core.api.hook_base import RunContext, RunValues, SessionRunArgs
from tf_hooks.core.api.session import Session
from tf_hooks.core.api.values import Nest
from tf_hooks.frontends.hook import Hook


class LoggingTensorHook(Timed, Hook):
    """Logs fetches after the first step, and then on a cadence.

    ```python
    model.fit(x, y, callbacks=[tf_hooks.LoggingTensorHook(["loss", "learning_rate"], every_n_iter=100)])
    ```

    Args:
        tensors: A list of fetches, or a dict from tags to fetches.
        every_n_iter: The steps between two lines. Give this or `every_n_secs`.
        every_n_secs: The time between two lines.
        at_end: Whether to log at the end too. With no cadence, it logs only then.
        formatter: Turns the dict of values into the line.

    Raises:
        ValueError: If both cadences are given, or neither and no `at_end`. As the run starts, if there is no such
            fetch.
    """

    def __init__(
        self,
        tensors: Nest,
        every_n_iter: int | None = None,
        every_n_secs: float | None = None,
        at_end: bool = False,
        formatter: Callable[[dict[str, Any]], str] | None = None,
    ) -> None:
        only_at_end = at_end and every_n_iter is None and every_n_secs is None
        super().__init__(
            None if only_at_end else cadence.timer_from(every_n_iter=every_n_iter, every_n_secs=every_n_secs)
        )
        self._tensors = fetches.tagged("tensors", tensors)
        self._at_end = at_end
        self._formatter = checks.function("formatter", formatter, optional=True)

    def after_create_session(self, session: Session, coord: Session) -> None:
        # On the first step, asking for the values checks them.
        if self.next_step(session.step) != session.step + 1:
            session.check(self._tensors)

    def before_run(self, run_context: RunContext) -> SessionRunArgs:
        return SessionRunArgs(self._tensors)

    def after_run(self, run_context: RunContext, run_values: RunValues) -> None:
        self._log(run_context.step, run_values.results)

    def end(self, session: Session) -> None:
        if self._at_end and session.can_run(self._tensors):
            self._log(session.step, session.run(self._tensors))

    def _log(self, step: int, values: dict[str, Any]) -> None:
        seconds, _ = self._triggered(step)
        with np.printoptions(suppress=True):
            if self._formatter is not None:
                log.info(str(self._formatter(values)))
                return
            # The losses come by name, and each is shown as if it had been asked for.
            values = {**values.pop("losses/*", {}), **values}
            shown = ", ".join(f"{tag} = {_text(value)}" for tag, value in values.items())
        log.info(f"step {step}: {shown}" + ("" if seconds is None else f" ({seconds:.3f} sec)"))


def _text(value: Any) -> str:
    return f"rows {value.indices}: {value.values}" if isinstance(value, tf.IndexedSlices) else str(value)
