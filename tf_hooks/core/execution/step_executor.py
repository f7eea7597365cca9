"""Runs the step program on batches, and keeps what the host knows of the last one."""

from __future__ import annotations

import collections
import contextlib
import math
import time
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple, Protocol

import tensorflow as tf

from tf_hooks.common import log
from tf_hooks.core.api import fetches
from tf_hooks.core.api.activity import Doing
from tf_hooks.core.api.faults import StepRecord
from tf_hooks.core.api.fetches import Key
from tf_hooks.core.api.monitor import WorkerReport
from tf_hooks.core.api.values import Nest
from tf_hooks.core.execution.batch_loop import InputError, Watchable
from tf_hooks.core.execution.step_program import StepProgram
from tf_hooks.core.execution.step_values import StepValues
from tf_hooks.core.guard.step_checks import NO_CHECKS, Checks, Status
from tf_hooks.core.step import batches, recording, replica_step
from tf_hooks.core.step.batches import Flat, Shapes
from tf_hooks.core.step.replica_step import Outputs
from tf_hooks.core.step.step_clock import StepClock
from tf_hooks.core.workers.rounds import Rounds

_RECENT_STEPS = 4096


class Feed(Protocol):
    """Where steps get their batches."""

    @property
    def position(self) -> int:
        """The batches used so far. Stretches end where this is a multiple of `steps_per_execution`."""

    @property
    def left(self) -> int | None:
        """The most batches that there can still be."""

    @property
    def iterator(self) -> tf.data.Iterator | None:
        """An iterator from which a graph can take the next batches."""

    def pull(self) -> Nest | None:
        """Returns the next batch; None at the end."""

    def passes_over(self, error: tf.errors.OpError) -> bool:
        """Takes what the iterator has raised, and returns whether to go on."""

    def advance(self, batches: int, *, ran_out: bool = False, failed: bool = False) -> None:
        """Counts batches that steps have used, after which the iterator may have ended or raised."""


class Failure(NamedTuple):
    """A batch that has failed a check."""

    status: Status
    batch: Flat
    #: The batches of its stretch that came after it, and that other workers were running by then.
    later: int = 0


class StretchResult(NamedTuple):
    batches: int
    failures: tuple[Failure, ...] = ()
    #: Whether the data ended before the stretch did.
    ran_out: bool = False
    #: In a cluster: whether the stretch ran whole, and no worker has said at a barrier that it has news.
    is_quiet: bool = False
    #: How many of the batches the feed has been told of already.
    counted: int = 0


class InFlight(NamedTuple):
    """A stretch that a loop is running."""

    loop: Watchable
    #: None for a single batch.
    feed: Feed | None
    #: Whether it is longer than `steps_per_execution`.
    is_the_runs_own: bool


class StepExecutor:
    """Copies nothing to the host but a checked step's status."""

    #: Whether it ends a long stretch by the clock.
    limits_its_stretches = False

    def __init__(self, program: StepProgram, clock: StepClock, peers: Rounds) -> None:
        self._program = program
        self._clock = clock
        self._peers = peers
        self._static_traces = program.adapter.settings.static_traces if peers.size == 1 else 0
        self._examples, self._waited = 0, 0.0
        #: The part of the wait for the input that lay inside stretches.
        self.seconds_of_input_in_stretches = 0.0
        #: Whether gated writes have proved too cautious for this run.
        self._needs_copies = False
        #: Whether the variables may be in the middle of an update, or the batches used may be uncounted.
        self.is_in_step = False
        self.in_flight: InFlight | None = None
        #: The whole steps of a stretch that then raised inside a step.
        self.batches_lost = 0
        #: The batches that this run has applied, and how often it has gone back.
        self.batches_applied = self.rollbacks = 0
        #: What the last good step returned.
        self.results: Nest = {}
        self._loss: tf.Tensor | None = None
        self._have_run: set[Hashable] = set()
        self._loop_shapes: Shapes | None = None
        self.batch: Flat | None = None
        #: The one that hooks are being told has failed.
        self.failed_batch: Flat | None = None
        #: How many batches can be under way together.
        self.batches_at_once = 1
        #: The latest that has ended a stretch and was not undone.
        self.applied_batch: Flat | None = None
        self.values = StepValues()
        self.recent: collections.deque[StepRecord] = collections.deque(maxlen=_RECENT_STEPS)
        #: The shapes that get a trace of their own: the first ones that the job met, as in Keras.
        self.static_shapes: list[Shapes] = []

    def use_static_shapes(self, shapes: Sequence[Shapes]) -> None:
        """Takes up those of the run that this one resumes."""
        self.static_shapes = list(shapes)
        self._program.streams.static_shapes = self._program.streams.static_shapes or list(shapes)

    def workers(self) -> list[WorkerReport]:
        """Returns those that run its steps and have no run of their own. Any thread may call it."""
        return []

    def require_fetchable(self, key: Key) -> None:
        """Raises for a value that the step computes, and that this executor cannot give."""

    def correct_the_count(self) -> None:
        """Takes batches that were applied twice out of the optimizer's count."""

    def forget_steps_after(self, step: int) -> None:
        self.rollbacks += 1
        while self.recent and self.recent[-1].step > step:
            self.recent.pop()

    def totals(self) -> tuple[int, float]:
        """Returns the examples that this worker has seen, and the seconds that it has waited for them."""
        return self._examples, self._waited

    def losses(self) -> dict[str, float]:
        """Returns those of the last good step. Any thread may call it, and waits for the device."""
        loss, results = self._loss, self.results
        if loss is not None:
            return {"loss": float(loss.numpy().mean())}
        return {name: float(results[name].numpy().mean()) for name in recording.names_of_losses(results)}

    @contextlib.contextmanager
    def waiting_for_input(self) -> Iterator[None]:
        """Counts the block as time spent waiting, for a front end that reads ahead."""
        started = time.perf_counter()
        yield
        self._waited += time.perf_counter() - started

    def pull(self, feed: Feed) -> Flat | None:
        started = time.perf_counter()
        batch = feed.pull()
        self._waited += time.perf_counter() - started
        if batch is None:
            return None
        flat = self._program.layout.flatten(batch)
        self._examples += self._program.layout.count_rows(flat)
        return flat

    def begin_step(self) -> None:
        self._program.streams.follow_the_global_seed()
        self.is_in_step = True

    def end_step(self) -> None:
        self.is_in_step = False

    def run_batch(self, flat: Flat, keys: tuple[Key, ...], checks: Checks) -> StretchResult:
        """Runs one batch, and keeps the values of `keys`."""
        per_step = self._clock.calls_per_step
        if per_step == 1 or self._clock.exact_calls % per_step == 0:
            self.values = StepValues()
        shapes = self._loop_shapes = self._shapes_if_static(flat)
        compiled_for = batches.shapes_of(flat) if self._program.adapter.settings.jit_compile else shapes
        checks = self._as_needed(checks)
        with self._running(("batch", keys, checks, compiled_for)):
            outputs, catalog = self._program.run(flat, keys, checks, static=shapes is not None)
            rows = [outputs[replica_step.STATUS].numpy().tolist()] if checks else []
        if rows and Status(rows[0], checks).is_undecided:
            return self._decide(flat, keys, checks)
        self.batch = flat
        failure = self._account(1, outputs, rows, checks)
        if not _undid(failure):
            self.applied_batch = flat
            if keys and catalog is not None:
                self.values.add(keys, outputs, catalog, self._program.layout.shares(flat), self._peers)
        return StretchResult(1, _failures(failure, flat))

    def _as_needed(self, checks: Checks) -> Checks:
        return checks._replace(copies=True) if self._needs_copies and checks.numerics else checks

    def _decide(self, flat: Flat, keys: tuple[Key, ...], checks: Checks) -> StretchResult:
        """Runs a batch whose update was held back as doubtful, and checks that update once it is made."""
        result = self.run_batch(flat, keys, checks._replace(copies=True))
        if not any(_undid(failure.status) for failure in result.failures):
            # It has left large values in the slots, so every step from here on would be doubtful.
            self._needs_copies = True
            log.event(
                "The gradients, the optimizer's slots or the learning rate are too large to foresee whether an update "
                "stays finite. From here on the guard keeps a copy of the weights through each step, which is slower."
            )
        return result

    @property
    def suits_a_loop(self) -> bool:
        """Whether a loop would run batches like the last one, by the trace that ran that."""
        return not self._static_traces or self._loop_shapes is not None

    def run_stretch(self, feed: Feed, count: int, checks: Checks, *, end_soon: bool = False) -> StretchResult:
        """Runs up to `count` batches in a loop. `end_soon` is this worker's word to all that it has news."""
        counted = 0
        while True:
            try:
                ran = self._run_loop(feed, count - counted, self._as_needed(checks), end_soon=end_soon)
                return ran._replace(batches=ran.batches + counted, counted=counted)
            except InputError as failure:
                self.end_before_the_input(feed, failure.batches, checks)
                if not feed.passes_over(failure.error):
                    raise failure.error from None
                counted += failure.batches
            if self._peers.size == 1:
                return StretchResult(counted, counted=counted)
            # The others are waiting at the barrier for this worker's next batch.
            end_soon = True
            self.begin_step()

    def _run_loop(self, feed: Feed, count: int, checks: Checks, *, end_soon: bool) -> StretchResult:
        with self._running(("stretch", checks, self._loop_shapes)):
            loop = self._program.loop(checks, self._loop_shapes)
            self.in_flight = InFlight(loop, feed, count > self._program.adapter.settings.steps_per_execution)
            try:
                end = loop(feed.iterator, count, end_soon=end_soon)
            except tf.errors.OpError:
                self.batches_lost = loop.place().done
                raise
            finally:
                self.in_flight = None
        self._examples += end.examples
        self._waited += end.waited
        self.seconds_of_input_in_stretches += end.waited
        is_undecided = bool(end.statuses) and Status(end.statuses[-1], checks).is_undecided
        done, failed = end.done - is_undecided, None
        if done:
            self.batch, self.values = end.batch, StepValues()
            failed = self._account(done, end.outputs, end.statuses[:done], checks)
        if is_undecided:
            return StretchResult(done + 1, self._decide(end.batch, (), checks).failures)
        if done < count and end.has_batch:
            return StretchResult(done + 1, self.run_batch(end.batch, (), checks).failures)
        if done and not _undid(failed):
            self.applied_batch = self.batch
        is_quiet = self._peers.size > 1 and done == count and failed is None and not end.ends_soon
        return StretchResult(done, _failures(failed, end.batch), done < count and end.ran_out, is_quiet)

    def end_before_the_input(self, feed: Feed, done: int, checks: Checks = NO_CHECKS) -> None:
        """Counts the whole steps of a stretch whose input then raised or hung. Their figures are lost."""
        if done:
            if checks.numerics:
                self._record([Status([math.nan] * checks.status_width, checks)] * done)
            self._clock.advance(done)
            self.batches_applied += done
            self.batch = None
        feed.advance(done, failed=True)
        self.in_flight = None
        self.end_step()

    def run_again(self, keys: Collection[Key]) -> StepValues:
        """Computes values on the last batch without changing any variable."""
        assert self.batch is not None
        static = self._shapes_if_static(self.batch) is not None
        with self._program.state.preserved_through_a_step():
            outputs, catalog = self._program.run(self.batch, keys, NO_CHECKS, static=static)
        assert catalog is not None
        values = StepValues()
        values.add_loss(outputs)
        values.add(keys, outputs, catalog, self._program.layout.shares(self.batch), self._peers)
        return values

    def _running(self, function: Hashable) -> Doing:
        """The first call of a function traces and compiles it."""
        if (self._program.generation, function) in self._have_run:
            return Doing("step")
        self._have_run.add((self._program.generation, function))
        return Doing("tracing")

    def _shapes_if_static(self, flat: Flat) -> Shapes | None:
        """Returns those of a batch that has a trace of its own."""
        if not self._static_traces:
            return None
        shapes = batches.shapes_of(flat)
        if shapes not in self.static_shapes and len(self.static_shapes) < self._static_traces:
            self.static_shapes.append(shapes)
        return shapes if shapes in self.static_shapes else None

    def _account(self, count: int, outputs: Outputs, rows: list[list[float]], checks: Checks) -> Status | None:
        """Counts batches that have run, and returns the last one's status if it failed."""
        failure = None
        if rows and Status(rows[-1], checks).failed:
            failure = Status(rows[-1], checks)
        applied = count - 1 if _undid(failure) else count
        if checks.numerics:
            self._record([Status(row, checks) for row in rows[:applied]])
        self._clock.advance(applied)
        self.batches_applied += applied
        if _undid(failure):
            self.results = self._results_without(outputs[replica_step.RETURNED])
        else:
            self.results, self._loss = outputs[replica_step.RETURNED], outputs.get(fetches.LOSS)
            self.values.add_loss(outputs)
        return failure

    def _record(self, statuses: list[Status]) -> None:
        for calls, status in enumerate(statuses, self._clock.exact_calls):
            step = calls // self._clock.calls_per_step + 1
            self.recent.append(StepRecord(step, status.loss, status.gradient_norm))

    def _results_without(self, undone: Nest) -> Nest:
        """An undone step's own results hold the bad value, so the earlier ones and the metrics stand in."""
        if not isinstance(undone, dict):
            return {}
        known = {**self.results, **self._program.state.subject.metric_results()}
        return {name: value for name, value in known.items() if name in undone}


def _undid(failure: Status | None) -> bool:
    return failure is not None and bool(failure.symptoms)


def _failures(failure: Status | None, flat: Flat) -> tuple[Failure, ...]:
    return () if failure is None else (Failure(failure, flat),)
