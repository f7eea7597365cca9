"""`StepCounterHook`."""

from __future__ import annotations

import tensorflow as tf

from tf_hooks.common import checks, log
from tf_hooks.core.api import cadence
from tf_hooks.core.api.cadence import Timed
from tf_hooks.core.api.hook_base import RunContext, RunValues
from tf_hooks.frontends.hook import Hook
from tf_hooks.monitoring.sinks import Sink

_EVERY_N_STEPS = checks.Default(100)


class StepCounterHook(Timed, Hook):
    """Logs steps and examples per second, and the share of the time spent waiting for input.

    If it has a folder or a writer, it also writes them as the summaries `global_step/sec`, `examples/sec` and
    `input_wait_share`.

    ```python
    model.fit(x, y, callbacks=[tf_hooks.StepCounterHook(every_n_steps=2)])
    ```

    Args:
        every_n_steps: The steps between two lines; 100 by default.
        every_n_secs: The time between two lines, in place of `every_n_steps`.
        output_dir: By default the config's `model_dir`.
        summary_writer: A `tf.summary` writer, in place of a folder.

    Raises:
        ValueError: If both cadences are given.
    """

    def __init__(
        self,
        every_n_steps: int | None = _EVERY_N_STEPS,
        every_n_secs: float | None = None,
        output_dir: checks.PathLike | None = None,
        summary_writer: tf.summary.SummaryWriter | None = None,
    ) -> None:
        super().__init__(cadence.timer_from(every_n_steps=every_n_steps, every_n_secs=every_n_secs))
        self._sink = Sink(output_dir, summary_writer)

    def begin(self) -> None:
        super().begin()
        self._last: tuple[int, float] | None = None

    def after_run(self, run_context: RunContext, run_values: RunValues) -> None:
        session = run_context.session
        seconds, steps = self._triggered(run_context.step)
        last, self._last = self._last, session.input_totals()
        if last is None or not seconds or not steps:
            return
        rates = {
            "global_step/sec": steps / seconds,
            "examples/sec": (self._last[0] - last[0]) / seconds,
            "input_wait_share": min(1.0, (self._last[1] - last[1]) / seconds),
        }
        line = "step {}: global_step/sec: {:.4g}, examples/sec: {:.6g}, waiting for input: {:.0%}"
        log.info(line.format(run_context.step, *rates.values()))
        if self._sink.exists(session):
            for name, value in rates.items():
                self._sink.write(session, name, value)
