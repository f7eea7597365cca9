"""The evaluator task: it follows a folder, and evaluates the checkpoints that a trainer leaves there."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras

from tf_hooks.checkpoints import checkpoint_format, listing, results
from tf_hooks.cluster.run_config import RunConfig
from tf_hooks.common import log, threads
from tf_hooks.common.format_versions import check_version
from tf_hooks.common.formatting import duration
from tf_hooks.core.api.session import made
from tf_hooks.core.api.state import Snapshot
from tf_hooks.core.run.evaluations import Evaluation, IdentifyingEvaluator
from tf_hooks.core.state import snapshot_matching
from tf_hooks.core.state.training_state import CAPTURED, TrainingState
from tf_hooks.core.supervision import policies
from tf_hooks.core.supervision.signals import Signals
from tf_hooks.evaluation.eval_results import read_eval_metrics
from tf_hooks.evaluation.evaluation_cycle import EvaluationCycle
from tf_hooks.frontends import keras_kinds
from tf_hooks.frontends.keras import model_evaluator, models, optimizers
from tf_hooks.frontends.keras.flavors.choice import flavor_of
from tf_hooks.frontends.keras.flavors.shared import layers as insides
from tf_hooks.frontends.keras.model_subject import ModelSubject
from tf_hooks.jobs.specs import EvalSpec
from tf_hooks.status import status_hook, status_writer
from tf_hooks.status.status_format import StatusRecord
from tf_hooks.storage import commit, event_files, files
from tf_hooks.storage.outages import Outage

_POLL_SECS, _REMOTE_POLL_SECS = 0.5, 2.0
# The folder is listed now and then all the same: a writer may have been killed just before it told of a checkpoint.
_LIST_SECS = 300.0
_WAITING = "a wait for the next checkpoint"
_FINISHED = ".tf_hooks-finished"
_MARK_VERSION, _MARK_BYTES = 1, 1000
# How long a mark that was there before the evaluator must stand: a restarted chief is about to remove it.
_STALE_MARK_SECS = 20.0


def mark_finished(model_dir: str, step: int | None) -> None:
    """Tells the evaluator that training has ended at `step`; None takes that back."""
    if step is None:
        _write_mark(model_dir, None)
    else:
        Outage(model_dir, "The evaluator is told of the end when it is back.").outlast(
            lambda: _write_mark(model_dir, step)
        )


def _write_mark(model_dir: str, step: int | None) -> None:
    path = files.join(model_dir, _FINISHED)
    if step is None:
        files.remove(path)
    else:
        mark = {"version": _MARK_VERSION, "step": step, "time": time.time()}
        files.write_atomically(path, json.dumps(mark).encode())
    listing.tell_followers(model_dir, f"{'training' if step is None else 'finished'} at {time.time()}")


def _finished_mark(model_dir: str) -> dict[str, Any] | None:
    path = files.join(model_dir, _FINISHED)
    content = files.read_if_there(path, _MARK_BYTES)
    with contextlib.suppress(ValueError):
        mark = json.loads(content or b"")
        check_version(mark["version"], _MARK_VERSION, path)
        return mark
    return None


class _ModelDir:
    """The checkpoints and the mark. While nothing happens, a look at them reads one small file."""

    def __init__(self, model_dir: str) -> None:
        self._model_dir = model_dir
        self._news: bytes | None = None
        self._listed_at = -math.inf
        self._found: tuple[dict[str, Any] | None, list[listing.Checkpoint]] = None, []

    def look(self, *, closely: bool = False) -> tuple[dict[str, Any] | None, list[listing.Checkpoint]]:
        news = listing.news_in(self._model_dir)
        if closely or news != self._news or time.monotonic() > self._listed_at + _LIST_SECS:
            mark, found = _finished_mark(self._model_dir), listing.scan(self._model_dir)
            self._found = mark, [checkpoint for checkpoint in found if checkpoint.ours and not checkpoint.damage]
            self._news, self._listed_at = news, time.monotonic()
        return self._found


@dataclasses.dataclass
class _Track:
    """One spec, and how far its evaluations have come."""

    spec: EvalSpec
    cycle: EvaluationCycle
    writer: event_files.EventWriter
    evaluator: IdentifyingEvaluator
    #: That of the last checkpoint that it has taken.
    stamp: dict[str, Any] | None = None
    has_ended: bool = False

    def next_among(self, found: list[listing.Checkpoint]) -> listing.Checkpoint | None:
        if not self.spec.every_checkpoint:
            return None if found[-1].stamp == self.stamp else found[-1]
        if self.stamp is not None:
            return next((one for one in found if one.stamp["time"] > self.stamp["time"]), None)
        last = max(read_eval_metrics(str(self.cycle.eval_dir)), default=-1)
        return next((one for one in found if (one.step or 0) > last), found[-1])


def follow(
    model: keras.Model, config: RunConfig, evaluations: list[tuple[EvalSpec, EvaluationCycle]], max_steps: int | None
) -> None:
    """Evaluates checkpoints as they come, until the final one or the timeout."""
    with contextlib.ExitStack() as stack:
        tracks = []
        for spec, cycle in evaluations:
            writer = stack.enter_context(contextlib.closing(event_files.EventWriter(str(cycle.eval_dir))))
            tracks.append(_Track(spec, cycle, writer, IdentifyingEvaluator(model_evaluator.ModelEvaluator())))
        follower = _CheckpointFollower(model, config, tracks)
        with _with_a_status(config, [cycle for _, cycle in evaluations], lambda: follower.place):
            follower.follow(max_steps)


@contextlib.contextmanager
def _with_a_status(config: RunConfig, cycles: list[EvaluationCycle], place: Callable[[], str]) -> Iterator[None]:
    file = status_writer.StatusFile(str(config.model_dir), config, status_hook.EVERY_SECS)

    def record(**fields: str) -> StatusRecord:
        cycle = max(cycles, key=lambda cycle: cycle.time)
        return file.record(step=cycle.step or 0, evaluation=cycle.news, **fields)

    thread = threads.Repeating(
        "the status", file.every_secs, lambda: file.write(lambda: record(place=place())), at_once=True
    )
    ending = {"state": "finished"}
    try:
        yield
    except BaseException as error:
        ending = dict(zip(("state", "reason"), status_writer.ending_of(error), strict=True))
        raise
    finally:
        thread.stop()
        file.close(lambda: record(**ending))


class _CheckpointFollower:
    """The evaluator task."""

    def __init__(self, model: keras.Model, config: RunConfig, tracks: list[_Track]) -> None:
        self._config, self._model_dir = config, str(config.model_dir)
        self._tracks = tracks
        self._outage = Outage(self._model_dir, "The evaluator waits until it is back.")
        self._started = time.monotonic()
        self.place = _WAITING
        self._old_mark = _finished_mark(self._model_dir)
        self._state = TrainingState(ModelSubject(model))
        #: The kinds of variable that an evaluation needs.
        self._kinds = ["weight", "state", "table", "vocabulary"]
        self._build(model, tracks[0])

    def _build(self, model: keras.Model, track: _Track) -> None:
        if not all(layer.built for layer in (model, *insides.sublayers(model))):
            build_from_spec = flavor_of(model).build_from_spec
            if model_evaluator.overrides_evaluate(model) or build_from_spec is None:
                # Only the model knows what it makes of the data.
                track.evaluator(Evaluation(self._state, track.spec.data, 1, [], self._config, 0, Signals()))
            else:
                build_from_spec(model, models.local_input(model, made(track.spec.data)).dataset.element_spec)
        if keras_kinds.is_optimizer(model.optimizer) and optimizers.keeps_averages(model.optimizer):
            self._kinds.append("optimizer")
            if not flavor_of(model.optimizer).optimizers.is_built(model.optimizer):
                with flavor_of(model).models.scope(model):
                    flavor_of(model.optimizer).optimizers.build(model.optimizer, model.trainable_variables)
        self._state.rediscover()

    def follow(self, max_steps: int | None) -> None:
        specs = [track.spec for track in self._tracks]
        if delay_secs := max(spec.start_delay_secs for spec in specs):
            time.sleep(delay_secs)
        folder = _ModelDir(self._model_dir)
        timeout_secs = max(math.inf if spec.timeout_secs is None else spec.timeout_secs for spec in specs)
        idle_since = reminded_at = time.monotonic()
        while True:
            is_last_look = time.monotonic() > idle_since + timeout_secs
            lost_secs = self._outage.secs
            mark, found = self._outage.outlast(functools.partial(folder.look, closely=is_last_look))
            # During an outage the trainer could not save either.
            is_busy = self._outage.secs > lost_secs
            for track in self._tracks:
                if track.writer.is_behind:
                    track.writer.flush()
                if found and not track.has_ended:
                    is_busy |= self._catch_up(track, found, is_over=self._is_final(found[-1], mark, max_steps))
            if all(track.has_ended for track in self._tracks):
                return
            if is_busy:
                idle_since = time.monotonic()
            if is_last_look and time.monotonic() > idle_since + timeout_secs:
                log.event(f"No new checkpoint in {self._model_dir} for {timeout_secs:g} s, so the evaluator ends.")
                return
            if time.monotonic() > max(idle_since, reminded_at) + policies.REMINDER_SECS:
                reminded_at = time.monotonic()
                waited = duration(reminded_at - idle_since)
                log.info(f"Waiting for a new checkpoint in {self._model_dir}, for {waited} now.")
            time.sleep(_POLL_SECS if files.is_local(self._model_dir) else _REMOTE_POLL_SECS)

    def _catch_up(self, track: _Track, found: list[listing.Checkpoint], *, is_over: bool) -> bool:
        """Returns whether there was anything new. With `is_over`, the last of the checkpoints is the final one."""
        cycle, latest = track.cycle, found[-1]
        checkpoint = first = self._outage.outlast(lambda: track.next_among(found))
        while checkpoint is not None and (is_over or time.monotonic() >= cycle.time + track.spec.throttle_secs):
            self.place = f"the evaluation of step {checkpoint.step}"
            is_done = self._evaluate(track, checkpoint, final=is_over and checkpoint is latest)
            self.place = _WAITING
            if not is_done:
                return True
            track.stamp = checkpoint.stamp
            checkpoint = track.next_among(found)
        if is_over and cycle.step == latest.step:
            if len(self._tracks) > 1:
                # Another spec may have loaded an earlier checkpoint since.
                self._load(self._outage.outlast(lambda: checkpoint_format.read(latest.prefix)))
            cycle.export(self._state, final=True)
            self._outage.outlast(track.writer.catch_up)
            track.has_ended = True
        return first is not None

    def _load(self, snapshot: Snapshot) -> None:
        snapshot_matching.restore(self._state, snapshot, self._kinds)

    def _is_final(self, checkpoint: listing.Checkpoint, mark: dict[str, Any] | None, max_steps: int | None) -> bool:
        if max_steps is not None and (checkpoint.step or 0) >= max_steps:
            return True
        if mark is None or mark["step"] != checkpoint.step:
            return False
        return mark != self._old_mark or time.monotonic() > self._started + _STALE_MARK_SECS

    def _evaluate(self, track: _Track, checkpoint: listing.Checkpoint, *, final: bool) -> bool:
        """Returns False for a checkpoint that is being replaced by another of its step, and must be tried again."""
        spec, cycle = track.spec, track.cycle
        self._outage.outlast(lambda: results.claim(str(cycle.eval_dir), checkpoint.step or 0))
        snapshot = self._outage.outlast(lambda: _read(checkpoint))
        if snapshot is None and final:
            if commit.is_moving(self._outage.outlast(lambda: files.names_in(self._model_dir))):
                return False
            snapshot = self._outage.outlast(lambda: _read(checkpoint))
        if snapshot is None:
            if final and listing.latest(self._model_dir) is not None:
                raise ValueError(
                    f"The final checkpoint, {checkpoint.prefix}, is damaged. Run the training again to replace it."
                )
            return True
        self._load(snapshot)
        outside = [name for name in snapshot.values if name.startswith(CAPTURED)]
        if outside:
            log.warn(
                f"The evaluator cannot load {outside[0]}, which the step uses and the model does not hold. "
                "If an evaluation depends on it, make it an attribute of a layer."
            )
        cycle.exporters.start_from(self._state)
        task = Evaluation(self._state, spec.data, spec.steps, spec.hooks, self._config, snapshot.step, Signals())
        metrics = track.evaluator(task)
        if metrics is not None:
            cycle.record(track.writer, self._state, snapshot.step, metrics)
        return True


def _read(checkpoint: listing.Checkpoint) -> Snapshot | None:
    try:
        return checkpoint_format.read(checkpoint.prefix)
    except (FileNotFoundError, *checkpoint_format.DAMAGE) as error:
        log.event(f"Passing over {checkpoint.prefix}, which was deleted or is damaged: {log.first_line(error)}")
        return None
