"""The batches of one stretch on parameter servers."""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Iterator, Sequence

import tensorflow as tf

from tf_hooks.cluster.server_watch import ServerWatch
from tf_hooks.common import exit_status, log
from tf_hooks.common.formatting import duration
from tf_hooks.core.execution.batch_loop import LoopPosition, Phase
from tf_hooks.core.execution.step_executor import Failure
from tf_hooks.core.execution.worker_pool import Task, WorkerPool
from tf_hooks.core.execution.worker_step import WorkerStep
from tf_hooks.core.guard.step_checks import Checks, Status
from tf_hooks.core.step.batches import Flat
from tf_hooks.core.tf_internals import errors
from tf_hooks.core.workers import messages

# After a signal, so that there is time to save: the workers may have got it too.
_HURRY_SECS = 5.0
_POLL_SECS = 0.1


class WorkerStretch:
    """Gives each batch to the workers, and takes in their replies in whatever order those come."""

    def __init__(self, step: WorkerStep, checks: Checks, pool: WorkerPool, watch: ServerWatch) -> None:
        self.step, self._checks, self._pool, self._watch = step, checks, pool, watch
        self._finished: queue.SimpleQueue[Task] = queue.SimpleQueue()
        #: The place in the stretch, and the batch.
        self._pending: dict[Task, tuple[int, Flat]] = {}
        self._hurried_at: float | None = None
        self._phase, self._changing_the_phase = Phase.STEP, threading.Lock()
        self.size = self.applied = 0
        self.last_batch: Flat | None = None
        #: The batch and its reply.
        self.last_applied: tuple[Flat, Sequence[bytes]] | None = None
        #: Those of the batches that were applied, if they have any.
        self.statuses: list[Status] = []
        #: By their places.
        self._failed: dict[int, tuple[Status, Flat]] = {}

    @property
    def is_ending(self) -> bool:
        return bool(self._failed) or self._hurried_at is not None

    @property
    def under_way(self) -> int:
        return len(self._pending) - self._finished.qsize()

    def failures(self) -> tuple[Failure, ...]:
        return tuple(Failure(*self._failed[place], self.size - 1 - place) for place in sorted(self._failed))

    @contextlib.contextmanager
    def in_the_input(self) -> Iterator[None]:
        self._phase = Phase.INPUT
        try:
            yield
        finally:
            with self._changing_the_phase:
                self._phase = Phase.STEP

    def submit(self, flat: Flat) -> None:
        task = Task(functools.partial(self.step.run, self.step.pack(flat)), self._finished)
        self._pending[task], self.last_batch = (self.size, flat), flat
        self.size += 1
        self._pool.submit(task, self.step)

    def wait(self, most_pending: int) -> None:
        while len(self._pending) > most_pending:
            try:
                self._take(self._finished.get(timeout=_POLL_SECS))
            except queue.Empty:
                self._look_after_the_workers()

    def _take(self, task: Task) -> None:
        if task.error is not None:
            if isinstance(task.error, tf.errors.InvalidArgumentError) and "is not in [0," in task.error.message:
                errors.add_sentence(
                    task.error, "For a split table, those are rows of one part. A NumericsGuard names the id"
                )
            raise task.error
        place, flat = self._pending.pop(task)
        status = Status(self.step.status_in(task.reply), self._checks)
        if self._checks and status.failed:
            self._failed[place] = status, flat
        if not (self._checks and status.symptoms):
            self.applied, self.last_applied = self.applied + 1, (flat, task.reply)
            self.statuses.append(status)

    def _look_after_the_workers(self) -> None:
        self._pool.pass_on_overdue_tasks(self.step)
        if self._hurried_at is not None and time.monotonic() > self._hurried_at + _HURRY_SECS:
            log.event(f"The run is ending, and no longer waits for {len(self._pending)} batches of its workers.")
            self.close()
        secs = self._pool.secs_without_a_worker()
        if secs > self._watch.config.cluster_timeout_secs:
            error = messages.WorkerError(
                f"Every worker has been gone or stalled for {duration(secs)}, which is more than cluster_timeout_secs. "
                f"{messages.RESTART}"
            )
            exit_status.use_if_uncaught(error, self._watch.config.restart_exit_status)
            raise error

    def close(self) -> int:
        """Withdraws the batches that no worker has begun, and returns how many were applied."""
        for task in self._pending:
            task.is_settled = True
        self._pending.clear()
        self._finished = queue.SimpleQueue()
        return self.applied

    # For other threads.

    def place(self) -> LoopPosition:
        return LoopPosition(self._phase, self.applied)

    def end_soon(self) -> None:
        self._hurried_at = self._hurried_at or time.monotonic()

    def halt_for_good(self) -> LoopPosition:
        """The chief will not leave the input again, so this thread may take in the replies that are still to come."""
        self.end_soon()
        self._changing_the_phase.acquire()
        if self._phase is Phase.INPUT:
            self.wait(0)
            return self.place()
        return LoopPosition(Phase.STEP, self.applied)
