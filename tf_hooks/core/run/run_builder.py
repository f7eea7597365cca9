"""Puts a run together from its parts, and takes it down again however it ends."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_hooks.cluster import run_config, strategies
from tf_hooks.cluster.run_config import RunConfig
from tf_hooks.common import exit_status, log
from tf_hooks.core.api.hook_base import HookBase
from tf_hooks.core.data.cursor import DataCursor
from tf_hooks.core.execution.coordinator_executor import CoordinatorExecutor
from tf_hooks.core.execution.step_executor import StepExecutor
from tf_hooks.core.execution.step_program import StepProgram
from tf_hooks.core.resume.saved_parts import SavedParts, Stateful
from tf_hooks.core.run import worker_sync as worker_sync
from tf_hooks.core.run.dispatch import HookSet
from tf_hooks.core.run.evaluations import Evaluator
from tf_hooks.core.run.event_writers import EventWriters
from tf_hooks.core.run.fetch_reader import FetchReader
from tf_hooks.core.run.live_monitor import LiveMonitor, StackReader, Steps
from tf_hooks.core.run.live_session import LiveSession, RunParts
from tf_hooks.core.run.progress import Arguments, RunProgress
from tf_hooks.core.run.run import Run, StretchListener, longest_stretch
from tf_hooks.core.run.standing_requests import StandingRequests
from tf_hooks.core.run.stop_state import StopState
from tf_hooks.core.state.subject import Memo
from tf_hooks.core.step.step_clock import StepClock
from tf_hooks.core.supervision import supervisor as supervisors
from tf_hooks.core.supervision.signals import Signals
from tf_hooks.core.tf_internals import errors, private_names, server_strategy
from tf_hooks.core.workers import messages, shard_checks
from tf_hooks.core.workers.rounds import Rounds


@dataclasses.dataclass(frozen=True)
class RunSetup:
    """What a front end brings to a run."""

    program: StepProgram
    hooks: Sequence[HookBase]
    evaluator: Evaluator
    #: A training run has a position in its data.
    cursor: DataCursor | None = None
    #: Any other run has a function that returns the global step.
    global_step: Callable[[], int] = int
    #: Whether the script has prepared for several workers.
    expects_workers: bool = False
    #: For errors, as in "evaluate".
    name: str = "training"
    #: By default that of the hooks, the strategy or the environment.
    config: RunConfig | None = None
    #: Those of the run around this one.
    signals: Signals | None = None
    #: What else has state to save.
    stateful: Sequence[Stateful] = ()
    #: The one among them that the front end returns, such as a `History`.
    result: Stateful | None = None
    arguments: Arguments = dataclasses.field(default_factory=Arguments)
    listener: StretchListener | None = None
    #: Whether the front end does nothing between two stretches of training but ask for the next.
    is_free_between_stretches: bool = False
    #: Stands in for the subject's `metric_results`.
    metrics: Callable[[], dict[str, Any]] | None = None
    #: Is called before each line of the log.
    end_line: Callable[[], None] = lambda: None
    read_stack: StackReader = lambda frames: None


@contextlib.contextmanager
def open_run(setup: RunSetup) -> Iterator[Run]:
    """Begins the hooks and builds the step. On any error, tells the other workers and the hooks."""
    private_names.check_tensorflow()
    adapter = setup.program.adapter
    hooks = HookSet(setup.hooks, adapter.subject.model, longest_stretch(adapter), setup.stateful)
    if setup.cursor is None:
        hooks.refuse_training_only(setup.name)
    config = setup.config or hooks.config() or strategies.config_of(adapter.subject.strategy)
    task = run_config.task_name(config)
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(log.context(task, setup.end_line))
        supervisor = cleanup.enter_context(supervisors.shared(task))
        monitor = LiveMonitor(config, supervisor, hooks, setup.signals or Signals(), setup.read_stack)
        cleanup.enter_context(monitor.watching(is_training=setup.cursor is not None))
        link = cleanup.enter_context(supervisor.linked(adapter.subject.strategy))
        peers = Rounds(None if link is None else link.mailbox, supervisor.alarm, setup.name)
        watch = adapter.subject.strategy.watch if server_strategy.has_servers(adapter.subject.strategy) else None
        if watch is not None:
            cleanup.enter_context(watch.telling(monitor))
        parts = progress = None
        try:
            hooks.begin()
            chief = worker_sync.find_chief(peers, config.is_chief)
            if setup.cursor is not None and peers.size == 1 and watch is None:
                strategies.check_alone(config, expects_workers=setup.expects_workers)
            if setup.cursor is not None:
                shard_checks.require_a_first_batch(peers, setup.program.knows_its_batches)
            setup.program.build()
            parts = _assemble(setup, hooks, monitor, peers, chief)
            progress = parts.progress
            for part in (parts.writers, parts.sync, parts.stopping, progress):
                if part is not None:
                    cleanup.callback(part.close)
            monitor.follow(Steps(parts.executor, parts.clock, setup.cursor, progress))
            session = LiveSession(parts, setup.evaluator)
            yield Run(parts, session, cleanup, setup.listener, setup.cursor, is_free=setup.is_free_between_stretches)
            if link is not None and supervisor.is_last_on_the_link:
                link.part()
        except BaseException as raised:
            cause = None if link is None else link.cause_of(raised)
            lost_server = None if watch is None else watch.loss_behind(raised)
            if lost_server is not None:
                cause = messages.WorkerError(f"{lost_server} {messages.RESTART}")
                if parts is not None:
                    parts.executor.begin_step()  # Nothing can be saved.
            error = cause or raised
            peers.announce(error)
            if link is not None and supervisor.is_last_on_the_link:
                link.tell_of(error)
            if progress is not None:
                progress.note_failure()
            hooks.fail(error)
            if monitor.news.will_fail_again:
                errors.add_sentence(error, exit_status.FUTILE)
                exit_status.use_if_uncaught(error, exit_status.RESTART_IS_FUTILE)
            if link is not None and setup.cursor is not None:
                # A cluster's error must come in time, however long tf.data takes.
                cleanup.callback(setup.cursor.reader.drop_iterator_aside)
            _explain_a_stale_lock(error)
            alarm = supervisor.alarm()
            if lost_server is not None or (alarm is not None and alarm.is_gone):
                exit_status.use_if_uncaught(error, config.restart_exit_status)
            if error is not raised:
                raise error from raised
            raise


def _explain_a_stale_lock(error: BaseException) -> None:
    if not isinstance(error, tf.errors.AlreadyExistsError):
        return
    lock = re.search(r"lockfile already exists \('([^']+)'\)", error.message)
    if lock is not None:
        message = (
            f"The input's cache is locked by {lock[1]}, which a job leaves behind if it is killed in its first epoch. "
            "Unless another job is filling that cache, remove the file and start again."
        )
        raise tf.errors.AlreadyExistsError(None, None, message) from error


def _assemble(setup: RunSetup, hooks: HookSet, monitor: LiveMonitor, peers: Rounds, chief: int) -> RunParts:
    program, subject = setup.program, setup.program.adapter.subject
    if setup.cursor is None:
        clock = StepClock(None, Memo())
        global_step: Callable[[], int] = functools.cache(setup.global_step)
    else:
        clock = StepClock(program.adapter.counter(program.state, program.applied_optimizers), subject.memo)
        global_step = lambda: clock.step  # noqa: E731
    is_on_workers = setup.cursor is not None and server_strategy.has_servers(subject.strategy)
    executor = (CoordinatorExecutor if is_on_workers else StepExecutor)(program, clock, peers)
    reader = FetchReader(program, executor, clock, peers, global_step, setup.metrics or subject.metric_results)
    requests = StandingRequests()
    stopping = StopState(monitor.signals)
    sync = worker_sync.WorkerSync(peers, chief, stopping, program)
    progress = None
    if setup.cursor is not None:
        saved = SavedParts(program, executor, clock, setup.cursor, hooks, setup.result)
        progress = RunProgress(saved, hooks, setup.arguments, requests, stopping, sync)
    writers = EventWriters(monitor)
    return RunParts(
        monitor.config, program, hooks, clock, executor, reader, requests, stopping, sync, writers, monitor, progress
    )
