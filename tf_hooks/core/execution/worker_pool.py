"""The workers of parameter servers, as the chief sees them: it hands out batches, and outlasts any one worker."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import queue
import statistics
import threading
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_hooks.common import log
from tf_hooks.common.formatting import duration
from tf_hooks.core.api.monitor import WorkerReport
from tf_hooks.core.tf_internals import scheduling
from tf_hooks.core.tf_internals.server_strategy import ParameterServerStrategy

# A step is slow if it takes this many times as long as most do. Its worker then rests for so many times its length,
# since every hook's turn would wait for it.
_SLOW_FACTOR, _LEAST_SLOW_SECS, _LONGEST_REST_SECS = 10, 0.5, 300.0
# A batch that has been slow for this long goes to another worker too.
_LEAST_PATIENCE_SECS = 10.0
_TRIES_ON_A_SERVER = 3


@dataclasses.dataclass(eq=False)
class Task:
    """One batch. Whoever runs it puts it into `finished`, with its `reply` or its `error`."""

    run: Callable[[], Any]
    finished: queue.SimpleQueue[Task]
    reply: Any = None
    error: Exception | None = None
    #: Whether nobody waits for it any longer.
    is_settled: bool = False
    tries: int = 0


@dataclasses.dataclass(eq=False)
class _Worker:
    name: str
    steps: int = 0
    state: str = "running"
    reason: str = ""
    seen_at: float = dataclasses.field(default_factory=time.monotonic)
    #: What it is running, unless that has gone to another worker too; and since when.
    task: Task | None = None
    started_at: float = 0.0
    #: The step that it has run last. The first call of another also prepares its graph, which takes long.
    function: object = None


class WorkerPool:
    """It lasts as long as its strategy. Use `of`."""

    def __init__(self, strategy: ParameterServerStrategy) -> None:
        self._coordinator = strategy.coordinator
        self._workers = [_Worker(name) for name in strategy.watch.worker_names]
        self._recent_secs: collections.deque[float] = collections.deque(maxlen=101)
        self._first_call_secs = 0.0
        self._lock = threading.Lock()
        #: Whether any batch has been given out twice. Its first update can still arrive, at any time.
        self.has_repeated = False
        #: The global step, for messages.
        self.step: Callable[[], int] = int

    def __len__(self) -> int:
        return len(self._workers)

    def reports(self) -> list[WorkerReport]:
        now = time.monotonic()
        return [WorkerReport(one.name, one.state, one.reason, one.steps, now - one.seen_at) for one in self._workers]

    def secs_without_a_worker(self) -> float:
        """Returns for how long all workers have been gone or stalled."""
        if any(worker.state in ("running", "slow") for worker in self._workers):
            return 0.0
        return time.monotonic() - max(worker.seen_at for worker in self._workers)

    @property
    def usual_secs(self) -> float:
        with self._lock:
            return statistics.median(self._recent_secs) if self._recent_secs else math.inf

    def submit(self, task: Task, function: object) -> None:
        scheduling.schedule(self._coordinator, functools.partial(self._work, task, function))

    def pass_on_overdue_tasks(self, function: object) -> None:
        patience = max(_LEAST_PATIENCE_SECS, 3 * self._first_call_secs, _SLOW_FACTOR * self.usual_secs)
        for worker in self._workers:
            task, secs = worker.task, time.monotonic() - worker.started_at
            if task is not None and secs > patience:
                worker.task, self.has_repeated = None, True
                self._note(worker, "stalled", f"It has not ended its batch in {duration(secs)}, so another takes that.")
                self.submit(task, function)

    # On the workers' threads.

    def _work(self, task: Task, function: object, index: int) -> None:
        if task.is_settled:
            return
        worker = self._workers[index]
        worker.started_at, worker.task = time.monotonic(), task
        try:
            reply = task.run()
        except Exception as error:
            self._fail(worker, task, function, error)
            return
        finally:
            worker.task = None
        with self._lock:
            is_first, task.is_settled = not task.is_settled, True
        if is_first:
            task.reply = reply
            task.finished.put(task)
        self._note_step(worker, function)

    def _fail(self, worker: _Worker, task: Task, function: object, error: Exception) -> None:
        if isinstance(error, tf.errors.OpError) and scheduling.is_of_a_lost_worker(error):
            self.has_repeated, worker.function = True, None
            self._note(worker, "gone", f"It was lost after step {self.step()}. Training goes on without it.")
            raise error
        task.tries += 1
        if scheduling.is_of_a_server(error) and task.tries < _TRIES_ON_A_SERVER:
            self.has_repeated = True
            self.submit(task, function)
        elif not task.is_settled:
            task.error, task.is_settled = error, True
            task.finished.put(task)

    def _note_step(self, worker: _Worker, function: object) -> None:
        worker.steps, worker.seen_at = worker.steps + 1, time.monotonic()
        secs, usual_secs = worker.seen_at - worker.started_at, self.usual_secs
        is_first_call, worker.function = worker.function is not function, function
        if not is_first_call:
            with self._lock:
                self._recent_secs.append(secs)
        elif worker.state != "stalled":
            self._first_call_secs = max(self._first_call_secs, secs)
        has_others = any(other.state == "running" for other in self._workers if other is not worker)
        if has_others and not is_first_call and secs > max(_LEAST_SLOW_SECS, _SLOW_FACTOR * usual_secs):
            self._note(worker, "slow", f"A step took it {duration(secs)}, so it gets fewer batches.")
            self._rest(min(_SLOW_FACTOR * secs, _LONGEST_REST_SECS))
        elif worker.state != "running":
            self._note(worker, "running", f"It was {worker.state}, and is back since step {self.step()}.")

    def _rest(self, secs: float) -> None:
        until = time.monotonic() + secs
        while time.monotonic() < until and any(other.state == "running" for other in self._workers):
            time.sleep(0.1)

    def _note(self, worker: _Worker, state: str, reason: str) -> None:
        if state != worker.state:
            log.event(f"{worker.name} is {state}. {reason}")
            worker.state, worker.reason = state, reason


of = functools.cache(WorkerPool)
