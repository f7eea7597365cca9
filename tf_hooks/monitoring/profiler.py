"""`ProfilerHook`."""

from __future__ import annotations

import contextlib
import functools
import os

import tensorflow as tf

from tf_hooks.common import checks, log
from tf_hooks.core.api import cadence
from tf_hooks.core.api.cadence import Timed
from tf_hooks.core.api.hook_base import RunContext, RunValues
from tf_hooks.core.api.session import Session
from tf_hooks.frontends.hook import Hook
from tf_hooks.storage import files, scratch, urls
from tf_hooks.storage.best_effort import BestEffort
from tf_hooks.storage.outages import Impatience


class ProfilerHook(Timed, Hook):
    """On the chief, records single steps for TensorBoard's profiler.

    The first step, which is spent tracing, is never recorded.

    ```python
    model.fit(x, y, callbacks=[tf_hooks.ProfilerHook(save_steps=3, output_dir="runs/a")])
    ```

    Args:
        save_steps: The steps between two records. Give this or `save_secs`.
        save_secs: The time between two records.
        output_dir: By default the config's `model_dir`, or else the current folder.
        show_dataflow: Is ignored, since a record always has it.
        show_memory: Is ignored, since a record always has it.

    Raises:
        ValueError: Unless exactly one cadence is given.
    """

    # Its after_run comes before the other hooks', whose work is no part of the step.
    run_order = -5
    surrounds_input = True

    def __init__(
        self,
        save_steps: int | None = None,
        save_secs: float | None = None,
        output_dir: checks.PathLike = "",
        show_dataflow: bool = True,
        show_memory: bool = False,
    ) -> None:
        super().__init__(cadence.timer_from(save_steps=save_steps, save_secs=save_secs))
        self._output_dir = urls.optional("output_dir", output_dir or None)
        self._trace: tf.profiler.experimental.Trace | None = None

    def after_create_session(self, session: Session, coord: Session) -> None:
        self._directory = self._output_dir or session.config.model_dir or "."
        files.require_access(self._directory)
        self._impatience = Impatience(self._directory)
        self._best_effort = BestEffort(f"profiles to {self._directory}")
        self._earliest = session.step + 2 if session.writes_summaries else None
        if self._timer is not None and self._timer.last_triggered_step() is None:
            self._triggered(session.step)

    @cadence.can_wait
    def next_step(self, step: int) -> int | None:
        due = super().next_step(step)
        return None if due is None or self._earliest is None else max(due, self._earliest)

    def before_run(self, run_context: RunContext) -> None:
        self._stop()
        # TensorBoard lists a run only where it finds an event file.
        run_context.session.write_summary("profiled_step", run_context.step + 1, directory=self._directory)
        self._scratch = contextlib.ExitStack()
        self._local = self._scratch.enter_context(scratch.folder())
        try:
            tf.profiler.experimental.start(self._local)
        except (tf.errors.AlreadyExistsError, tf.errors.UnavailableError):
            self._scratch.close()
            log.warn("ProfilerHook passes over a step, since another profiler is running.")
            return
        self._trace = tf.profiler.experimental.Trace("train", step_num=run_context.step + 1, _r=1)
        self._trace.__enter__()

    def after_run(self, run_context: RunContext, run_values: RunValues) -> None:
        self._triggered(run_context.step)
        self._stop(f"step_{run_context.step:09d}")

    def end(self, session: Session) -> None:
        self._stop()

    def on_error(self, error: BaseException) -> None:
        self._stop()

    def _stop(self, name: str | None = None) -> None:
        """Ends a trace; one with no name is of a step that never finished, and is dropped."""
        if self._trace is None:
            return
        self._trace.__exit__(None, None, None)
        self._trace = None
        with self._scratch, self._best_effort:
            tf.profiler.experimental.stop(save=name is not None)
            recorded = os.path.join(self._local, "plugins", "profile")
            for path in files.sizes_under(recorded):
                # The profiler names a trace's folder by the second, so the next could overwrite it.
                target = files.join(self._directory, "plugins", "profile", path.replace("/", f"_{name}/", 1))
                self._impatience.call(functools.partial(files.upload, os.path.join(recorded, path), target))
