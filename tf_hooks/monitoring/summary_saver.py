"""`SummarySaverHook`."""

from __future__ import annotations

import keras
import tensorflow as tf

from tf_hooks.common import checks
from tf_hooks.core.api import cadence, fetches
from tf_hooks.core.api.cadence import Timed
from tf_hooks.core.api.hook_base import RunContext, RunValues, SessionRunArgs
from tf_hooks.core.api.session import Session
from tf_hooks.core.api.values import Nest
from tf_hooks.frontends.hook import Hook
from tf_hooks.monitoring.sinks import Sink


class SummarySaverHook(Timed, Hook):
    """Writes fetches for TensorBoard after the first step, and then on a cadence.

    With no fetches given, it writes the batch's losses, the learning rate and the metrics.
    In `predict`, give it fetches.

    ```python
    hook = tf_hooks.SummarySaverHook(100, output_dir="runs/a", scalars=["loss"], histograms=["hidden/kernel"])
    model.fit(x, y, callbacks=[hook])
    ```

    Args:
        save_steps: The steps between two summaries. Give this or `save_secs`.
        save_secs: The time between two summaries.
        output_dir: By default the config's `model_dir`.
        summary_writer: A `tf.summary` writer, in place of a folder.
        summary_op: A list or dict of fetches, which become scalars or histograms by their size.
        scalars: A list or dict of fetches.
        histograms: A list or dict of fetches.
        images: A list or dict of fetches.

    Raises:
        ValueError: Unless exactly one cadence is given. As the run starts, if it has nowhere to write, or there is no
            such fetch.
    """

    def __init__(
        self,
        save_steps: int | None = None,
        save_secs: float | None = None,
        output_dir: checks.PathLike | None = None,
        summary_writer: tf.summary.SummaryWriter | None = None,
        *,
        summary_op: Nest = None,
        scalars: Nest = None,
        histograms: Nest = None,
        images: Nest = None,
    ) -> None:
        super().__init__(cadence.timer_from(save_steps=save_steps, save_secs=save_secs))
        self._sink = Sink(output_dir, summary_writer)
        given = {"summary_op": summary_op, "scalars": scalars, "histograms": histograms, "images": images}
        self._wanted = {name: fetches.tagged(name, value) for name, value in given.items() if value is not None}
        self._chooses = not self._wanted

    def after_create_session(self, session: Session, coord: Session) -> None:
        if not self._sink.exists(session):
            raise ValueError("SummarySaverHook has nowhere to write. Give it output_dir or summary_writer.")
        self._sink.require_access(session)
        self._writes = session.writes_summaries
        if self._chooses:
            self._wanted = {"summary_op": {"": "metrics/*"}, "scalars": {"": "losses/*"}}
            if session.state.optimizers:
                self._wanted["scalars"]["learning_rate"] = "learning_rate"
        if self.next_step(session.step) != session.step + 1:
            session.check(self._wanted)

    @cadence.can_wait
    def next_step(self, step: int) -> int | None:
        return super().next_step(step) if self._writes else None

    def before_run(self, run_context: RunContext) -> SessionRunArgs:
        return SessionRunArgs(self._wanted)

    def after_run(self, run_context: RunContext, run_values: RunValues) -> None:
        self._triggered(run_context.step)
        summaries = {}
        for argument, results in run_values.results.items():
            kind = None if argument == "summary_op" else argument.removesuffix("s")
            for path, value in keras.tree.flatten_with_path(results):
                name = "/".join(str(part).removesuffix("/*") for part in path if part != "")
                summaries[name] = value, kind
        for name, (value, kind) in summaries.items():
            self._sink.write(run_context.session, name, value, kind)
