"""Evaluating a job's checkpoints: beside the trainer as its own task, or inside it."""

from __future__ import annotations

import contextlib
import json
import math
import time
from typing import Any

import keras

from tf_hooks.checkpoints import bundles, listing
from tf_hooks.checkpoints.saver import CheckpointSaverListener
from tf_hooks.cluster.run_config import RunConfig
from tf_hooks.common import events, files, log
from tf_hooks.core import passes, snapshots
from tf_hooks.core.bridge import data, models, optimizers
from tf_hooks.core.session import Session
from tf_hooks.core.state import TrainingState
from tf_hooks.evaluation import exporters, results
from tf_hooks.jobs.specs import EvalSpec

_POLL_SECS = 0.5
_FINISHED = ".tf_hooks-finished"
# How long a mark that was there before the evaluator must stand: a restarted chief is about to remove it.
_STALE_MARK_SECS = 20.0


def mark_finished(model_dir: str, step: int | None) -> None:
    """Tells the evaluator that training has ended at `step`; None takes that back."""
    path = files.join(model_dir, _FINISHED)
    if step is None:
        files.remove(path)
    else:
        files.write_atomically(path, json.dumps({"version": 1, "step": step, "time": time.time()}).encode())


def _finished_mark(model_dir: str) -> Any:
    content = files.read_if_there(files.join(model_dir, _FINISHED))
    with contextlib.suppress(ValueError):
        return json.loads(content or b"")
    return None


class Outcome:
    """Records each evaluation and runs the exporters on it."""

    def __init__(self, model_dir: str, spec: EvalSpec) -> None:
        self.model_dir, self.spec = model_dir, spec
        self.eval_dir = results.eval_dir_in(model_dir, spec.name)
        self.step: int | None = None
        self.metrics: dict[str, Any] | None = None
        self.exports: list[str | None] = [None] * len(spec.exporters)
        self.time = -math.inf
        self.exporters = exporters.ExporterSet(spec.exporters)

    def add(
        self, writer: events.EventWriter | None, state: TrainingState, step: int, metrics: dict[str, Any] | None
    ) -> None:
        if metrics is not None:
            self.step, self.metrics, self.time = step, metrics, time.time()
            results.record(writer, self.spec.name, step, metrics)
            self.export(state, final=False)

    def export(self, state: TrainingState, *, final: bool) -> None:
        if self.step is not None and self.metrics is not None:
            made = self.exporters.export(state, self.model_dir, self.step, self.metrics, final=final)
            self.exports = [new or old for new, old in zip(made, self.exports, strict=True)]


class EvaluateOnSave(CheckpointSaverListener):
    """Evaluates each checkpoint from the weights in memory, which are that checkpoint's."""

    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._first = True

    def after_save(self, session: Session, global_step_value: int) -> None:
        outcome, first, self._first = self._outcome, self._first, False
        if first:
            # Opened now, so that the results of a lost run are gone before anyone reads them.
            session.event_writer(outcome.eval_dir)
            outcome.exporters.start_from(session.state)
        # The first checkpoint is the one started from. It lacks a result only if a kill came before that.
        done = first and (global_step_value == 0 or global_step_value in results.read_eval_metrics(outcome.eval_dir))
        if not (done or session.interrupted) and time.time() >= outcome.time + outcome.spec.throttle_secs_alone:
            self._evaluate(session)

    def end(self, session: Session, global_step_value: int) -> None:
        if self._outcome.step != global_step_value:
            self._evaluate(session)
        if self._outcome.step == global_step_value:
            self._outcome.export(session.state, final=True)

    def _evaluate(self, session: Session) -> None:
        spec = self._outcome.spec
        metrics = session.evaluate(spec.data, spec.steps, spec.hooks)
        self._outcome.add(session.event_writer(self._outcome.eval_dir), session.state, session.global_step, metrics)


def follow(model: keras.Model, config: RunConfig, outcome: Outcome, max_steps: int | None) -> None:
    """Evaluates the latest checkpoint as they come, until the final one or the timeout."""
    with contextlib.closing(events.EventWriter(outcome.eval_dir)) as writer:
        _follow(model, config, outcome, max_steps, writer)


def _follow(
    model: keras.Model, config: RunConfig, outcome: Outcome, max_steps: int | None, writer: events.EventWriter
) -> None:
    spec, seen, started = outcome.spec, None, time.time()
    old_mark = _finished_mark(outcome.model_dir)
    state, kinds = _built(model, spec, config)
    if spec.start_delay_secs:
        time.sleep(spec.start_delay_secs)
    news = time.time()
    while True:
        mark, latest = _finished_mark(outcome.model_dir), listing.latest(outcome.model_dir)
        if latest is not None and latest.ours:
            trusted = mark is not None and (mark != old_mark or time.time() > started + _STALE_MARK_SECS)
            final = (latest.step or 0) >= (max_steps or math.inf) or (trusted and mark["step"] == latest.step)
            if latest.stamp != seen and (final or time.time() >= outcome.time + spec.throttle_secs):
                seen = latest.stamp
                if (snapshot := _read(latest)) is not None:
                    snapshots.restore(state, snapshot, kinds)
                    metrics = passes.evaluate_locally(state, spec.data, spec.steps, spec.hooks, config, snapshot.step)
                    outcome.exporters.start_from(state)
                    outcome.add(writer, state, snapshot.step, metrics)
                elif final and listing.latest(outcome.model_dir) is not None:
                    raise ValueError(
                        f"The final checkpoint, {latest.prefix}, is damaged. Run the training again to replace it."
                    )
            if final and outcome.step == latest.step:
                outcome.export(state, final=True)
                return
            if latest.stamp != seen or outcome.time > news:
                news = time.time()
        if spec.timeout_secs is not None and time.time() > news + spec.timeout_secs:
            log.event(f"No new checkpoint in {outcome.model_dir} for {spec.timeout_secs:g} s, so the evaluator ends.")
            return
        time.sleep(_POLL_SECS)


def _built(model: keras.Model, spec: EvalSpec, config: RunConfig) -> tuple[TrainingState, list[str]]:
    if not all(layer.built for layer in (model, *models.sublayers(model))):
        if passes.overrides_evaluate(model):
            # Only the model knows what it makes of the data.
            passes.evaluate_locally(TrainingState(model), spec.data, 1, (), config, 0)
        else:
            models.build_symbolically(model, data.local_input(passes.made(spec.data)).dataset.element_spec)
    averages = model.optimizer is not None and optimizers.inner(model.optimizer).use_ema
    if averages and not model.optimizer.built:
        with models.scope(model):
            model.optimizer.build(model.trainable_variables)
    return TrainingState(model), ["weight", "optimizer"] if averages else ["weight"]


def _read(checkpoint: listing.Checkpoint) -> snapshots.Snapshot | None:
    try:
        return bundles.read(checkpoint.prefix)
    except (FileNotFoundError, *bundles.DAMAGE) as error:
        log.event(f"Passing over {checkpoint.prefix}, which was deleted or is damaged: {log.first_line(error)}")
        return None
