"""One run: its phases, and each stretch of steps with the hooks around it."""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from tf_hooks.common import log
from tf_hooks.core.api.faults import BadRecord, Fault
from tf_hooks.core.api.fetches import Key
from tf_hooks.core.api.hook_base import RunContext
from tf_hooks.core.api.values import Nest
from tf_hooks.core.data.cursor import DataCursor
from tf_hooks.core.execution.step_executor import Failure, Feed, StretchResult
from tf_hooks.core.run import scheduler
from tf_hooks.core.run.live_session import LiveSession, RunParts
from tf_hooks.core.run.stretch_length import StretchLength
from tf_hooks.core.run.worker_sync import Plan
from tf_hooks.core.step.batches import Flat
from tf_hooks.core.step.step_adapter import StepAdapter


class StretchListener(Protocol):
    """Code of a front end's that runs before every stretch, and after it ahead of the hooks: Keras' batch callbacks."""

    @property
    def only_shows(self) -> bool:
        """Whether it changes nothing, and needs neither other workers nor every batch, as a progress bar."""

    def before_stretch(self, first_batch: int) -> None: ...

    def after_stretch(self, last_batch: int, results: Nest) -> None: ...


class Advance(NamedTuple):
    """What came of one call of `Run.advance`."""

    #: None were run once the run has halted or the data has ended.
    batches: int = 0
    out_of_data: bool = False
    fault: Fault | None = None
    #: Whether hooks ran after the batches, on any worker.
    hooks_ran: bool = False


class Run:
    """What a front end drives: `start`, `advance` for as long as it likes, `before_stop` and `finish`.

    Args:
        parts: What the run is made of.
        session: The hooks' handle on it.
        cleanup: Is closed when the run is over, after the hooks have heard of any error.
        listener: Is called around each stretch.
        cursor: The position in the data, in training.
        is_free: Whether the front end does nothing between two stretches but ask for the next.
    """

    def __init__(
        self,
        parts: RunParts,
        session: LiveSession,
        cleanup: contextlib.ExitStack,
        listener: StretchListener | None,
        cursor: DataCursor | None = None,
        *,
        is_free: bool = False,
    ) -> None:
        self.session = session
        self.cleanup = cleanup
        self.stopping, self.clock, self.executor = parts.stopping, parts.clock, parts.executor
        self.peers = parts.sync.peers
        self._parts = parts
        self._hooks, self._sync, self._requests = parts.hooks, parts.sync, parts.requests
        self._listener = listener
        self._context = RunContext(session)
        self._anyone_listens = self._anyone_surrounds_input = False
        self._told_of_stop = False
        self._cursor = cursor
        self._free_data = cursor if is_free else None
        self._pace = StretchLength(parts.program, parts.executor, is_alone=self.peers.size == 1)
        #: Whether no worker needs a turn between two stretches.
        self._is_free = False
        #: The plan that holds for the next stretch without a round.
        self._standing: Plan | None = None

    @property
    def saves(self) -> bool:
        """Whether a hook on any worker saves the run. It is known once the run has started."""
        return self._requests.saves

    @property
    def _longest(self) -> int:
        return longest_stretch(self._parts.program.adapter)

    # The phases of the run.

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Lets hooks or a front end's callbacks run, and ends with the round that must follow those."""
        yield
        self.end_turn()

    def end_turn(self) -> None:
        self._sync.after_turn()

    def start(self) -> None:
        """Resumes or warm-starts, and agrees on what the hooks ask of every step."""
        progress = self._parts.progress
        if progress is not None:
            progress.describe()
            self._hooks.call("initialize_state", self.session)
            progress.settle()
            self._parts.program.align_optimizers()
            if not progress.is_an_earlier_fit:
                self._parts.writers.train_from(self.clock.step)
        with self.turn():
            self._hooks.call("after_create_session", self.session, self.session)
        self._requests.fix(self.peers)
        self._parts.program.prepare_for(self._requests.checks)
        self._agree_on_needs()
        if progress is not None and self._requests.catches_bad_records:
            progress.catch_bad_records()
        if progress is not None and self._requests.saves:
            self._parts.monitor.hold_signals(self._requests.signals, self._requests.grace_secs)

    def _agree_on_needs(self) -> None:
        listens = self._listener is not None and not self._listener.only_shows
        is_bound = listens or self._free_data is None or not self._hooks.all_can_wait
        everyones = self.peers.exchange([listens, self._hooks.any_surrounds_input, is_bound])
        self._anyone_listens, self._anyone_surrounds_input, is_bound = map(any, zip(*everyones, strict=True))
        self._is_free = not is_bound
        if is_bound and self._longest < self.executor.batches_at_once:
            log.warn(
                f"Only {self._longest} of {self.executor.batches_at_once} workers can train at a time, since the loop, "
                "a hook or a callback with batch methods, such as TensorBoard, needs a turn after each group of steps. "
                "Raise steps_per_execution, in compile or MonitoredSession, to many times the number of workers."
            )

    def after_epoch(self, logs: dict[str, Any]) -> None:
        with self.turn(), self._lending_the_weights(True):
            self._hooks.call("after_epoch", self.session, logs)

    def before_stop(self) -> None:
        """Lets the hooks save, once, and ends the process if a signal is why."""
        if not self._told_of_stop:
            self._told_of_stop = True
            self.session.progress.note_stop(is_over=True)
            with self.turn():
                self._hooks.call("before_stop", self.session)
        if self.stopping.agreed_signal is not None:
            self._parts.monitor.part_from_the_workers()
            self.stopping.signals.deliver()

    def take_back_stop(self) -> None:
        """Goes on after a stop that was not firm. All workers call this together."""
        self.stopping.take_back()
        self.session.progress.note_stop(is_over=False)
        self._told_of_stop = False

    def finish(self, put_final_weights: Callable[[], None] | None = None) -> None:
        """Ends the hooks.

        Args:
            put_final_weights: Makes the weights those that the user is left with, where the front end does so.
        """
        if self.stopping.reason is not None:
            self._parts.monitor.news.stop = str(self.stopping.reason)
        with self.turn():
            self._hooks.end(self.session)
        with contextlib.ExitStack() as stack:
            if put_final_weights is not None:
                put_final_weights()
                stack.enter_context(self._parts.program.state.with_final_weights())
            with self.turn():
                self._hooks.call("with_final_weights", self.session)

    # One stretch.

    def advance(self, feed: Feed) -> Advance:
        """Runs the next stretch with the hooks around it.

        The hooks' turn after a stretch ends with the round that the next call begins with. So call this until it
        runs no batch, or else `end_turn`.
        """
        while True:
            plan, has_news = self._plan(feed)
            if plan.has_bad_records:
                self._report_bad_records()
                continue
            advance = self._follow(plan, feed, has_news=has_news)
            if advance.batches or not (self._requests.catches_bad_records and self.peers.anyone(self._has_bad_records)):
                return advance

    @property
    def _has_bad_records(self) -> bool:
        return self._cursor is not None and bool(self._cursor.bad_records)

    def _report_bad_records(self) -> None:
        """Workers that read the same data meet the same record, and that is one fault."""
        assert self._cursor is not None
        mine, self._cursor.bad_records = self._cursor.bad_records, []
        everyones = self.peers.exchange([(one.record, one.epoch, one.batch) for one in mine])
        counts: collections.Counter[Any] = functools.reduce(operator.or_, map(collections.Counter, everyones))
        with self._lending_the_weights(True):
            for record, epoch, batch in counts.elements():
                fault = Fault(self.clock.step + 1, (), record=BadRecord(*record), epoch=epoch, batch=batch)
                self._hooks.call("after_fault", self._context, fault)

    def _follow(self, plan: Plan, feed: Feed, *, has_news: bool) -> Advance:
        if self.stopping.halted:
            return Advance()
        stretch = self._next_stretch(plan, feed.position)
        if stretch.batches == 0:
            return Advance(out_of_data=True)
        if not self._parts.program.is_built:
            self._build_late()
        with self._lending_the_weights(stretch.due and self._anyone_surrounds_input):
            self._before_input(stretch, feed)
        if self._parts.progress is not None and self._parts.progress.follow_recompile():
            stretch = self._next_stretch(plan, feed.position)
        flat = None
        if stretch.due or (self._longest == 1 and not self._loops_for(plan)) or feed.iterator is None:
            flat = self.executor.pull(feed)
            if flat is None:
                return Advance(out_of_data=True)
        keys: tuple[Key, ...] = ()
        if stretch.due:
            with self._lending_the_weights(True):
                keys = self._before_step()
        started = time.monotonic()
        ran = self._run_stretch(feed, stretch, flat, keys, has_news=has_news)
        if self._is_free:
            self._pace.note(ran.batches, time.monotonic() - started)
            if ran.is_quiet:
                self._standing = plan.after(ran.batches)
        hooks_run, fault = stretch.due or bool(ran.failures), None
        with self._lending_the_weights(hooks_run, after_a_fault=bool(ran.failures)):
            if ran.batches and self._listener is not None:
                self._listener.after_stretch(feed.position - 1, self.executor.results)
            rollbacks = self.executor.rollbacks
            for failure in ran.failures:
                if self.executor.rollbacks != rollbacks:
                    break  # The others have failed on weights that are gone.
                fault = self._fault(failure, feed.position)
                with self._showing(failure):
                    self._close_step(plan.deadline, fault, feed, failure.later)
            if stretch.due and not ran.failures:
                self._close_step(plan.deadline, None, feed)
        return Advance(ran.batches, out_of_data=ran.batches == 0, fault=fault, hooks_ran=hooks_run)

    def _lending_the_weights(
        self, hooks_run: bool, *, after_a_fault: bool = False
    ) -> contextlib.AbstractContextManager[None]:
        progress, listens = self._parts.progress, self._listener is not None and not self._listener.only_shows
        if progress and (hooks_run or listens):
            return progress.with_the_steps_weights(for_a_replay=after_a_fault)
        return contextlib.nullcontext()

    def _plan(self, feed: Feed) -> tuple[Plan, bool]:
        """Returns the plan for the next stretch, and whether this worker has news for the next barrier."""
        own_length = 0
        if self._is_free and self._free_data is not None:
            own_length = self._pace.length(self._free_data.left_in_all_epochs)
        deadline = self._hooks.deadline(self.clock.highest_possible_step)
        mine = Plan(deadline, feed.left, own_length=own_length, has_bad_records=self._has_bad_records)
        standing, self._standing = self._standing, None
        if standing is not None:
            stretch = self._next_stretch(standing, feed.position)
            if stretch.batches and not stretch.due:
                return standing, self._sync.has_news(mine, standing)
        return self._sync.after_turn(mine, stage="about to take a step"), False

    def _loops_for(self, plan: Plan) -> bool:
        """A step that has just been compiled anew has shown nothing of its pace or its shapes."""
        return plan.own_length > 0 and not self._parts.program.adapter.settings.eager and self.executor.suits_a_loop

    def _next_stretch(self, plan: Plan, position: int) -> scheduler.Stretch:
        longest = self._longest
        if self._loops_for(plan) and plan.own_length > longest and position % longest == 0:
            # It still ends where a group of `steps_per_execution` does.
            longest, position = plan.own_length - plan.own_length % longest, 0

        def schedule(calls: int) -> scheduler.Stretch:
            return scheduler.next_stretch(
                calls=calls,
                calls_per_step=self.clock.calls_per_step,
                deadline=plan.deadline,
                batch=position,
                batches_left=plan.batches_left,
                longest=longest,
            )

        # The exact count can cost a read of the device. It matters when a hook seems due, and where workers must
        # all come to the same.
        stretch = schedule(self.clock.calls)
        if stretch.due or self.peers.size > 1:
            return schedule(self.clock.exact_calls)
        return stretch

    def _build_late(self) -> None:
        """Builds a step that had to wait for its first batch."""
        self._parts.program.build()
        self._sync.watch_variables()
        if self._parts.progress is not None:
            self._parts.progress.take_in_late_variables()
        self._parts.reader.check_what_had_to_wait()

    def _before_input(self, stretch: scheduler.Stretch, feed: Feed) -> None:
        """Gives a turn to the listener, and to the hooks that want to see the wait for the batch."""
        opens_hooks = stretch.due and self._anyone_surrounds_input
        if opens_hooks:
            self._hooks.open(self._context, self.clock.step + 1, before_input=True)
        if self._listener is not None:
            self._listener.before_stretch(feed.position)
        if opens_hooks or self._anyone_listens:
            self._sync.after_turn(in_step=True)

    def _before_step(self) -> tuple[Key, ...]:
        """Gives the hooks that are due their turn, and returns what any worker wants of the step."""
        requests = self._hooks.open(self._context, self.clock.step + 1)
        self.stopping.put_off_until_step_ends()
        keys = {key for key in self._parts.reader.keys_of(requests) if key.needs_step}
        return self._sync.after_turn(Plan(keys=tuple(sorted(keys))), in_step=True).keys

    def _run_stretch(
        self, feed: Feed, stretch: scheduler.Stretch, flat: Flat | None, keys: tuple[Key, ...], *, has_news: bool
    ) -> StretchResult:
        """Runs the batch `flat`, or else the stretch from the feed's iterator, and counts the batches used."""
        checks = self._requests.checks
        if self.executor.batch is None:
            self._parts.program.align_optimizers()
            self._parts.program.check_the_slots_again()
        self.executor.begin_step()
        if flat is not None:
            ran = self.executor.run_batch(flat, keys, checks)
        else:
            ran = self.executor.run_stretch(feed, stretch.batches, checks, end_soon=has_news)
        uncounted = ran.batches - ran.counted
        standing = (self._unless_let_through(failure, feed.position + uncounted, keys) for failure in ran.failures)
        ran = ran._replace(failures=tuple(filter(None, standing)))
        feed.advance(uncounted, ran_out=ran.ran_out)
        self.executor.end_step()
        if self._parts.progress is not None and ran.batches:
            self._parts.progress.note_batch()
        self._parts.monitor.note_step()
        return ran

    @contextlib.contextmanager
    def _showing(self, failure: Failure) -> Iterator[None]:
        self.executor.failed_batch = failure.batch
        try:
            yield
        finally:
            self.executor.failed_batch = None

    def _unless_let_through(self, failure: Failure, position: int, keys: tuple[Key, ...]) -> Failure | None:
        """Applies an undone batch after all, if hooks only observe, or if one excuses its spike."""
        if not failure.status.symptoms:
            return failure
        checks, fault = self._requests.checks, self._fault(failure, position)
        with self._showing(failure):
            if not self._requests.refuse:
                self._hooks.call("after_fault", self._context, fault)
                self._sync.after_turn(in_step=True)
                checks = checks._replace(numerics=False)
            elif fault.spikes and self.peers.anyone(any(excuses(fault) for excuses in self._requests.excuses)):
                checks = checks._replace(spikes=None)
            else:
                return failure
        # This batch has failed a check, so it is none to compare a later one with.
        last_batch, good_batch = self.executor.batch, self.executor.applied_batch
        failures = self.executor.run_batch(failure.batch, keys, checks).failures
        self.executor.batch, self.executor.applied_batch = last_batch, good_batch
        return failure._replace(status=failures[0].status) if failures else None

    def _fault(self, failure: Failure, position: int) -> Fault:
        """`position` is that in the epoch after the stretch."""
        status, batch = failure.status, position - 1 - failure.later
        epoch = 0 if self._cursor is None else self._cursor.epoch
        if status.symptoms:
            return Fault(self.clock.step + 1, status.symptoms, spikes=status.spikes, epoch=epoch, batch=batch)
        # The batch has been applied, and may be one of several in its step.
        step = (self.clock.exact_calls - 1 - failure.later) // self.clock.calls_per_step + 1
        return Fault(step, (), self._requests.fetches_behind(status.nan_keys), epoch=epoch, batch=batch)

    def _close_step(self, deadline: int | None, fault: Fault | None, feed: Feed, later: int = 0) -> None:
        """`later` batches have been used after the one with the fault."""
        done = deadline is not None and self.clock.step >= deadline
        if done or fault is not None:
            self.stopping.step_ended(self.clock.step)
        step = self.clock.step if fault is not None else 0
        try:
            self._hooks.close(self._context, self._parts.reader.read, fault, step_done=done)
        except Exception:
            if fault is not None and fault.symptoms and self.peers.size == 1:
                # Nobody has chosen to skip the batch, so a restart must come to it again.
                feed.advance(-1 - later, failed=True)
                self.executor.batch = None
            raise
        if fault is not None and self.clock.step < step:
            self._parts.writers.go_back_to(self.clock.step)


def longest_stretch(adapter: StepAdapter) -> int:
    if adapter.settings.eager or adapter.mode == "predict":
        return 1
    return adapter.settings.steps_per_execution
