"""Sequences the parts of a run: hooks, deadlines, agreement and steps."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_hooks.cluster import run_config, strategies
from tf_hooks.common import events, files, log
from tf_hooks.core import faults, fetches, scheduler, snapshots, tracing
from tf_hooks.core.agreement import Agreement
from tf_hooks.core.bridge import privates
from tf_hooks.core.clock import StepClock
from tf_hooks.core.dispatch import HookSet
from tf_hooks.core.hook import RunContext, StopReason
from tf_hooks.core.mirroring import Mirror
from tf_hooks.core.program import StepProgram
from tf_hooks.core.requests import StandingRequests
from tf_hooks.core.session import Session
from tf_hooks.core.signals import Signals
from tf_hooks.core.stepper import Stepper

if TYPE_CHECKING:
    from tf_hooks.core.progress import Progress


class Plan(NamedTuple):
    """What all workers hold before they go on."""

    deadline: int | None = None
    batches_left: int | None = None
    keys: Iterable[str] = ()


class Feed(NamedTuple):
    """Where a stretch gets its batches, and whom it tells."""

    iterator: Any
    batch: int
    batches_left: int | None
    #: Whether `batches_left` is sure to be there.
    dependable: bool = False
    before: Callable[[], None] | None = None
    #: Counts the batches that were used, also before an error. `after` follows where there was none.
    used: Callable[[int], None] | None = None
    after: Callable[[], None] | None = None


class Engine:
    """One `fit`, `evaluate` or `predict`, but for the loop over epochs."""

    def __init__(self, model: keras.Model, mode: str, program: StepProgram, callbacks: Iterable[Any]) -> None:
        self.model, self.mode, self.program = model, mode, program
        self._longest = 1 if program.eager or mode == "predict" else int(model.steps_per_execution)
        self.hooks = HookSet(callbacks, self._longest)
        self.config = self.hooks.config() or strategies.config_of(model.distribute_strategy)
        self.peers = Agreement(model.distribute_strategy)
        self.signals = Signals()
        self.requests = StandingRequests()
        #: A `fit` has the first. An `evaluate` or `predict` has the second, the global step, once it is known.
        self.progress: Progress | None = None
        self.steps_trained: int | None = None
        self.session = Session(self)
        self._context = RunContext(self.session)
        self._mirror: Mirror | None = None
        self.chief = 0
        self.stop: StopReason | None = None
        self._stop_after_step: StopReason | None = None
        #: True from the call of a step until its batches have been counted.
        self.stepping = False
        #: Whether the iterator has been asked for a batch that no step has used yet.
        self.read_ahead = False
        self.ran_out = False
        #: What the workers agreed at the last `sync`: to take no more steps, and for which signal.
        self.halted = False
        self.agreed_signal: int | None = None
        self._first_step: int | None = None
        self._start_time = time.time()
        self._writers: dict[str, events.EventWriter] = {}

    @contextlib.contextmanager
    def running(self, end_line: Callable[[], None] = lambda: None) -> Iterator[contextlib.ExitStack]:
        """Begins the hooks and builds the model; on any error, tells the hooks and the other workers."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(log.context(run_config.task_name(self.config), end_line))
            stack.callback(self._close_writers)
            try:
                self._find_chief()
                self.hooks.begin()
                self.program.build()
                if self.mode == "train":
                    self.clock = StepClock(snapshots.main_optimizer(self.program), privates.memo(self.model))
                else:
                    self.clock = StepClock(None, {})
                self.stepper = Stepper(self.program, self.clock, self.peers)
                if self.peers.size > 1:
                    self._mirror = Mirror(self.program.state, self.peers)
                    stack.enter_context(self._mirror.watching())
                yield stack
            except BaseException as error:
                self.peers.announce(error)
                if self.progress is not None:
                    self.progress.note_failure()
                self.hooks.fail(error)
                raise

    def event_writer(self, directory: str) -> events.EventWriter:
        key = os.path.realpath(directory) if files.is_local(directory) else directory.rstrip("/")
        if key not in self._writers:
            self._writers[key] = events.EventWriter(directory, self._first_step, self._start_time)
        return self._writers[key]

    def _close_writers(self) -> None:
        while self._writers:
            self._writers.popitem()[1].close()

    def _find_chief(self) -> None:
        if self.peers.size > 1:
            chiefs = [rank for rank, claim in enumerate(self.peers.exchange(bool(self.config.is_chief))) if claim]
            if len(chiefs) != 1:
                raise ValueError(
                    f"{len(chiefs)} of {self.peers.size} workers take themselves for the chief, and exactly one must. "
                    "Set TF_CONFIG, or pass RunConfig(cluster_resolver=...) to make_strategy or select_hooks."
                )
            self.chief = chiefs[0]

    def share_variables(self) -> None:
        """Gives every worker the chief's weights and optimizer."""
        if self._mirror is not None:
            self._mirror.mark_shared()
            self.sync()

    def refresh(self) -> None:
        """Follows a load of weights: see `derived`. All workers call this together."""
        with contextlib.nullcontext() if self._mirror is None else self._mirror.not_watching():
            self.program.state.refresh()
        if any(self.peers.exchange(self.program.is_stale)):
            self.program.trace_again()

    def start(self) -> None:
        """Runs `after_create_session`, and agrees on what its hooks asked of every step."""
        self._first_step = self.clock.step if self.mode == "train" else None
        self.hooks.call("after_create_session", self.session, self.session)
        self.requests.agree(self.peers)
        self.stepper.checks = faults.Checks(self.requests.check_numerics, tuple(sorted(self.requests.nan_fetches)))

    def finish(self) -> None:
        self.sync()
        self.hooks.end(self.session)
        self.sync()

    def request_stop(self, reason: str | None, hook: Any = None) -> None:
        self.stop = self.stop or StopReason(hook or self.hooks.current, self.clock.step, reason)

    def sync(self, plan: Plan = Plan(), *, in_step: bool = False) -> Plan:  # noqa: B008
        """Agrees on the plan, on stops and signals, and on variables assigned since the last step."""
        if self._mirror is None:
            stop, signal = self.stop, self.signals.pending
            if self.program.is_stale:
                self.program.trace_again()
        else:
            mine = {
                "plan": [plan.deadline, plan.batches_left, sorted(plan.keys)],
                "stop": self.stop and [self.stop.step, str(self.stop)],
                "signal": self.signals.pending and int(self.signals.pending),
                "loaded": self.program.is_stale,
                "assigned": self._mirror.take_assigned(),
            }
            heard = self.peers.exchange(mine)
            deadlines, lefts, keys = zip(*(worker["plan"] for worker in heard), strict=True)
            plan = Plan(_least(deadlines), _least(lefts), sorted({key for some in keys for key in some}))
            stop = next((StopReason(None, *worker["stop"]) for worker in heard if worker["stop"]), None)
            signal = next((worker["signal"] for worker in heard if worker["signal"]), None)
            self.stop, self.signals.pending = self.stop or stop, self.signals.pending or signal
            if assigned := {index for worker in heard for index in worker["assigned"]}:
                self._mirror.spread(assigned, self.chief)
            if any(worker["loaded"] for worker in heard):
                self.refresh()
        if not in_step:
            self.halted, self.agreed_signal = bool(stop or signal), signal
        return plan

    def advance(self, feed: Feed) -> int:
        """Runs the next stretch with the hooks around it. Returns its batches: none once halted or out of data."""
        self.ran_out = False
        plan = self.sync(Plan(self.hooks.deadline(self.clock.highest_possible_step), feed.batches_left))
        stretch = self._next_stretch(plan, feed.batch)
        if self.halted or stretch.batches == 0:
            return 0
        keys: Iterable[str] = ()
        single = stretch.due or self._longest == 1
        self.read_ahead = single
        if single and (flat := self.stepper.pull(feed.iterator)) is None:
            self.ran_out, self.read_ahead = True, False
            return 0
        if stretch.due:
            keys = self._open_step()
        if feed.before is not None:
            feed.before()
        if self._mirror is not None and (stretch.due or self.requests.batch_callbacks):
            keys = self.sync(Plan(keys=keys), in_step=True).keys
        self.stepping = True
        if single:
            assert flat is not None
            count, failed = 1, self.stepper.run_batch(flat, list(keys))
        else:
            count, failed = self._run_stretch(feed, stretch.batches)
            self.ran_out = count < stretch.batches and failed is None
        if failed is not None and not self.requests.refuse:
            failed = self._let_through(failed, list(keys))
        if feed.used is not None:
            feed.used(count)
        self.stepping = self.read_ahead = False
        if count and feed.after is not None:
            feed.after()
        if stretch.due or failed is not None:
            self._close_step(plan.deadline, None if failed is None else self._fault(failed))
        return count

    def _run_stretch(self, feed: Feed, batches: int) -> tuple[int, np.ndarray | None]:
        try:
            return self.stepper.run_stretch(feed.iterator, batches, dependable=feed.dependable and self._mirror is None)
        except tracing.InputError as failure:
            if feed.used is not None:
                feed.used(failure.batches)
            self.stepping, self.read_ahead = False, True
            raise failure.error from None

    def _next_stretch(self, plan: Plan, batch: int) -> scheduler.Stretch:
        def schedule(calls: int) -> scheduler.Stretch:
            return scheduler.next_stretch(
                calls=calls,
                calls_per_step=self.clock.calls_per_step,
                deadline=plan.deadline,
                batch=batch,
                batches_left=plan.batches_left,
                longest=self._longest,
            )

        stretch = schedule(self.clock.calls)
        return schedule(self.clock.exact_calls) if stretch.due else stretch

    def _open_step(self) -> list[str]:
        requests = self.hooks.open(self._context, self.clock.step + 1)
        # As in Estimator, a stop asked for before a step takes effect after it.
        self._stop_after_step, self.stop = self._stop_after_step or self.stop, None
        keys = {fetches.key_of(fetch, self.program.state) for fetch in tf.nest.flatten(requests)}
        return sorted(filter(fetches.needs_step, keys))

    def _close_step(self, deadline: int | None, fault: faults.Fault | None) -> None:
        done = deadline is not None and self.clock.step >= deadline
        if self._stop_after_step is not None and (done or fault is not None):
            waiting, self._stop_after_step = self._stop_after_step, None
            self.request_stop(waiting.reason, waiting.hook)
        self.hooks.close(self._context, self.session.run, fault, step_done=done)

    def _fault(self, status: np.ndarray) -> faults.Fault:
        flags = status[faults.Column.SYMPTOMS :] > 0
        symptoms = tuple(name for name, flag in zip(faults.SYMPTOMS, flags, strict=False) if flag)
        keys = [
            key for key, flag in zip(self.stepper.checks.nan_keys, flags[len(faults.SYMPTOMS) :], strict=True) if flag
        ]
        if symptoms:
            return faults.Fault(self.clock.step + 1, symptoms)
        step = -(-self.clock.exact_calls // self.clock.calls_per_step)
        return faults.Fault(step, (), self.requests.fetches_behind(keys))

    def _let_through(self, status: np.ndarray, keys: list[str]) -> np.ndarray | None:
        """Shows a bad batch to hooks that only observe, and then applies it as a bare `fit` would."""
        fault = self._fault(status)
        if not fault.symptoms:
            return status
        self.hooks.call("after_fault", self._context, fault)
        self.sync(in_step=True)
        assert self.stepper.batch is not None
        return self.stepper.run_batch(self.stepper.batch, keys, checked=False)


def _least(values: Iterable[int | None]) -> int | None:
    return min((value for value in values if value is not None), default=None)
