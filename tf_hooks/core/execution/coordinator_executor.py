"""Runs the step program on the workers of parameter servers, each of which takes one batch at a time."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection, Iterator

from tf_hooks.common import log
from tf_hooks.core.api import fetches
from tf_hooks.core.api.fetches import Key, Kind
from tf_hooks.core.api.monitor import WorkerReport
from tf_hooks.core.execution import server_limits, worker_pool, worker_step
from tf_hooks.core.execution.step_executor import Feed, InFlight, StepExecutor, StretchResult
from tf_hooks.core.execution.step_program import StepProgram
from tf_hooks.core.execution.step_values import StepValues
from tf_hooks.core.execution.worker_stretch import WorkerStretch
from tf_hooks.core.guard.step_checks import NO_CHECKS, Checks
from tf_hooks.core.step import replica_step
from tf_hooks.core.step.batches import Flat
from tf_hooks.core.step.step_clock import StepClock
from tf_hooks.core.workers.rounds import Rounds

# A stretch ends with the workers waiting for the last of them, so it lasts this long, or for so many steps of each.
_STRETCH_SECS, _STRETCH_STEPS = 1.0, 20


class CoordinatorExecutor(StepExecutor):
    """The chief reads the data. Between two stretches no step runs, so hooks see the variables at rest.

    Args:
        program: The step.
        clock: Its count.
        peers: The chief alone.
    """

    limits_its_stretches = True

    def __init__(self, program: StepProgram, clock: StepClock, peers: Rounds) -> None:
        super().__init__(program, clock, peers)
        server_limits.check(program, clock)
        self._watch = program.adapter.subject.strategy.watch
        self._pool = worker_pool.of(program.adapter.subject.strategy)
        self._pool.step = self._step_so_far
        self._static_traces, self.batches_at_once = 0, len(self._pool)
        self._input_error: Exception | None = None
        log.info(
            f"Training on {len(self._pool)} workers and {len(self._watch.server_names)} parameter servers. Updates are "
            "asynchronous, so no two runs give the same bits. Each batch is trained on once, and steps and metrics "
            "are counted exactly, except that the batch of a worker that is lost or stalls may be applied twice."
        )

    def _step_so_far(self) -> int:
        flight = self.in_flight
        return self._clock.calls + (0 if flight is None else flight.loop.place().done)

    def workers(self) -> list[WorkerReport]:
        return self._pool.reports()

    def correct_the_count(self) -> None:
        if self._pool.has_repeated:
            self._clock.correct_the_counter()

    def require_fetchable(self, key: Key) -> None:
        catalog = self._program.catalog() if key.needs_step and key not in (fetches.FEATURES, fetches.LABELS) else None
        if catalog is None:
            return
        if key.kind is Kind.OPS or any(found.kind not in worker_step.SENT_BACK for found in catalog.expand(key)):
            raise ValueError(
                f"Cannot fetch {key.name or key.kind.value!r} on parameter servers: the step runs on a worker, which "
                "sends back only its losses and what it returns. Return the value from the step, or make it a metric."
            )

    def pull(self, feed: Feed) -> Flat | None:
        self._raise_the_inputs_error(feed)
        return super().pull(feed)

    def _raise_the_inputs_error(self, feed: Feed) -> None:
        error, self._input_error = self._input_error, None
        if error is not None:
            feed.advance(0, failed=True)
            self.end_step()
            raise error

    def run_batch(self, flat: Flat, keys: tuple[Key, ...], checks: Checks) -> StretchResult:
        for key in keys:
            self.require_fetchable(key)
        with self._stretch(checks, None) as stretch:
            stretch.submit(flat)
        return self._account_for(stretch, checks, keys)

    def run_stretch(self, feed: Feed, count: int, checks: Checks, *, end_soon: bool = False) -> StretchResult:
        self._raise_the_inputs_error(feed)
        with self._stretch(checks, feed) as stretch:
            started = time.monotonic()
            while (flat := self._pull_in(stretch, feed)) is not None:
                stretch.submit(flat)
                feed.advance(1)
                # One batch more than there are workers keeps them busy while the next is read.
                stretch.wait(self.batches_at_once)
                secs = time.monotonic() - started
                is_long = secs > _STRETCH_SECS and secs > _STRETCH_STEPS * self._pool.usual_secs
                if stretch.size == count or stretch.is_ending or is_long:
                    break
        ran_out = flat is None and self._input_error is None and feed.left == 0
        if not stretch.size:
            self._raise_the_inputs_error(feed)
            return StretchResult(0, ran_out=ran_out)
        return self._account_for(stretch, checks, ())._replace(counted=stretch.size, ran_out=ran_out)

    def _pull_in(self, stretch: WorkerStretch, feed: Feed) -> Flat | None:
        """An error of the input waits until the batches before it have been accounted for."""
        waited = self._waited
        try:
            with stretch.in_the_input():
                return self.pull(feed)
        except Exception as error:
            self._input_error = error
            return None
        finally:
            if stretch.under_way >= self.batches_at_once:
                self._waited = waited  # No worker has had to wait.
            self.seconds_of_input_in_stretches += self._waited - waited

    def end_before_the_input(self, feed: Feed, done: int, checks: Checks = NO_CHECKS) -> None:
        """The feed has been told of each batch as that was given out."""
        if done:
            self._clock.advance(done)
            self.batch = None
        super().end_before_the_input(feed, 0)

    def run_again(self, keys: Collection[Key]) -> StepValues:
        raise ValueError(
            "A batch cannot be run again on parameter servers, since its update could not be undone. Ask for the "
            "value in before_run."
        )

    @contextlib.contextmanager
    def _stretch(self, checks: Checks, feed: Feed | None) -> Iterator[WorkerStretch]:
        with self._running(("workers", checks)):
            stretch = WorkerStretch(self._program.worker_step(checks), checks, self._pool, self._watch)
            self.in_flight = InFlight(stretch, feed, is_the_runs_own=False)
            try:
                yield stretch
                stretch.wait(0)
            finally:
                self.in_flight, self.batches_lost = None, stretch.close()
        self.batches_lost = 0

    def _account_for(self, stretch: WorkerStretch, checks: Checks, keys: tuple[Key, ...]) -> StretchResult:
        self.batch, self.values = stretch.last_batch, StepValues()
        if checks.numerics:
            self._record(stretch.statuses)
        self._clock.advance(stretch.applied)
        self.batches_applied += stretch.applied
        self.correct_the_count()
        if stretch.last_applied is None:
            self.results = self._results_without(stretch.step.symbolic[replica_step.RETURNED])
        else:
            self.applied_batch, reply = stretch.last_applied
            outputs = stretch.step.outputs_in(reply)
            self.results, self._loss = outputs[replica_step.RETURNED], outputs.get(fetches.LOSS)
            self.values.add_loss(outputs)
            if keys:
                shares = self._program.layout.shares(self.applied_batch)
                self.values.add(keys, outputs, stretch.step.catalog, shares, self._peers)
        return StretchResult(stretch.size, stretch.failures())
