"""The `Session` of a run: it passes each request on to the part that it is for."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

from tf_hooks.cluster.run_config import RunConfig
from tf_hooks.common import checks
from tf_hooks.core.api import fetches, signal_arguments as signal_names
from tf_hooks.core.api.activity import Doing
from tf_hooks.core.api.faults import Fault, SpikeRule, StepRecord
from tf_hooks.core.api.fetches import Fetch, Kind
from tf_hooks.core.api.hook_base import HookBase, StopReason
from tf_hooks.core.api.session import BatchFunction, Data, Results, Session
from tf_hooks.core.api.values import Foreign, Nest
from tf_hooks.core.execution.eager_replay import EagerReplayer
from tf_hooks.core.execution.step_executor import StepExecutor
from tf_hooks.core.execution.step_program import StepProgram
from tf_hooks.core.run.dispatch import HookSet
from tf_hooks.core.run.evaluations import Evaluation, Evaluator, IdentifyingEvaluator
from tf_hooks.core.run.event_writers import EventWriters
from tf_hooks.core.run.fetch_reader import FetchReader
from tf_hooks.core.run.live_monitor import LiveMonitor
from tf_hooks.core.run.progress import RunProgress
from tf_hooks.core.run.standing_requests import StandingRequests
from tf_hooks.core.run.stop_state import StopState
from tf_hooks.core.run.worker_sync import WorkerSync
from tf_hooks.core.state.training_state import TrainingState
from tf_hooks.core.step.step_clock import StepClock
from tf_hooks.storage import event_files, summary_values, urls

_CANNOT_WATCH = (Kind.NOTHING, Kind.GLOBAL_STEP, Kind.LEARNING_RATE, Kind.FEATURES, Kind.LABELS)


@dataclasses.dataclass(frozen=True)
class RunParts:
    """The parts of one run, each with one job."""

    config: RunConfig
    program: StepProgram
    hooks: HookSet
    clock: StepClock
    executor: StepExecutor
    reader: FetchReader
    requests: StandingRequests
    stopping: StopState
    sync: WorkerSync
    writers: EventWriters
    monitor: LiveMonitor
    #: Only a training run has progress.
    progress: RunProgress | None


class LiveSession(Session):
    def __init__(self, parts: RunParts, evaluator: Evaluator) -> None:
        self._parts = parts
        self._evaluator = IdentifyingEvaluator(evaluator)

    @property
    def model(self) -> Foreign:
        return self.state.model

    @property
    def config(self) -> RunConfig:
        return self._parts.config

    @property
    def step(self) -> int:
        return self._parts.clock.step

    @property
    def global_step(self) -> int:
        return self._parts.reader.global_step()

    @property
    def num_workers(self) -> int:
        return self._parts.sync.peers.size

    @property
    def state(self) -> TrainingState:
        return self._parts.program.state

    @property
    def progress(self) -> RunProgress:
        if self._parts.progress is None:
            raise ValueError("Only a training run has progress to save. Set training_only = True on this hook.")
        return self._parts.progress

    @property
    def replayer(self) -> EagerReplayer:
        return EagerReplayer(self._parts.program)

    @property
    def monitor(self) -> LiveMonitor:
        return self._parts.monitor

    def run(self, fetches: Nest, *, again: bool = False) -> Nest:
        return self._parts.reader.read(fetches, again=again)

    def check(self, wanted: Nest) -> None:
        self._parts.reader.check(wanted)

    def can_run(self, wanted: Nest) -> bool:
        return self._parts.reader.can_read(wanted)

    def request_stop(self, reason: str | None = None, *, by: object = None) -> None:
        if reason is not None:
            reason = str(reason)
        self._parts.stopping.ask(StopReason(by or self._parts.hooks.current, self.step, reason))

    def should_stop(self) -> bool:
        return self._parts.stopping.reason is not None

    @property
    def writes_summaries(self) -> bool:
        if self._parts.progress is not None and self._parts.progress.is_an_earlier_fit:
            return False
        return bool(self.config.is_chief or self.config.task_type == "evaluator")

    def write_summary(self, name: str, value: Any, *, kind: str | None = None, directory: str | None = None) -> None:
        directory = urls.optional("directory", directory) or self.config.model_dir
        if directory is None and not self._parts.monitor.has_scalar_listeners:
            raise ValueError(f"The summary {name!r} has no folder. Pass one, or a RunConfig with a model_dir.")
        if not self.writes_summaries:
            return
        written = summary_values.values_of(name, value, kind)
        self._parts.monitor.publish_scalars(self.global_step, summary_values.scalars_among(written))
        if directory is not None:
            self._parts.writers.of(directory).write_values(self.global_step, written)

    def event_writer(self, directory: checks.PathLike) -> event_files.EventWriter | None:
        if not self.writes_summaries:
            return None
        return self._parts.writers.of(urls.checked("directory", directory))

    def flush_summaries(self, *, wait: bool = True) -> None:
        self._parts.writers.flush(wait=wait)

    def evaluate(
        self,
        data: Data,
        steps: int | None = None,
        hooks: Iterable[object] = (),
        *,
        eval_fn: BatchFunction | None = None,
    ) -> Results | None:
        self._parts.program.find_state()
        own_hooks = [hook for hook in hooks if isinstance(hook, HookBase)]
        signals, progress = self._parts.stopping.signals, self._parts.progress
        evaluation = Evaluation(self.state, data, steps, own_hooks, self.config, self.global_step, signals, eval_fn)
        with Doing("evaluation"), contextlib.nullcontext() if progress is None else progress.kept_for_a_rescue():
            return self._evaluator(evaluation)

    def input_totals(self) -> tuple[int, float]:
        return self._parts.reader.input_totals()

    def last_batch(self, *, applied: bool = False) -> dict[int, Nest]:
        return self._parts.reader.last_batch(applied=applied)

    def watch_for_nan(self, fetch: Fetch) -> None:
        self.check(fetch)
        (key,) = self._parts.reader.keys_of([fetch])
        is_no_one_variable = key.kind is Kind.VARIABLE and not key.name
        if key.kind in _CANNOT_WATCH or is_no_one_variable or key == fetches.BUILT_IN["metrics/*"]:
            raise ValueError(f"Cannot watch {fetch!r} for NaN. Watch the loss, a metric, a layer, a weight or a tap.")
        if key.kind is Kind.METRIC:
            # Inside the graph, a metric is what the step returns under its name.
            key = key._replace(kind=Kind.RESULT)
        self._parts.requests.watch_for_nan(key, fetch)

    def check_numerics(self, *, refuse: bool) -> None:
        self._parts.requests.check_numerics(refuse=refuse)

    def catch_bad_records(self) -> None:
        self._parts.requests.catch_bad_records()

    def refuse_spikes(
        self,
        *,
        spike_sigmas: float | None = None,
        spike_window: int = 128,
        max_loss: float | None = None,
        max_gradient_norm: float | None = None,
        unless: Callable[[Fault], bool] | None = None,
    ) -> None:
        rule = SpikeRule.from_arguments(spike_sigmas, spike_window, max_loss, max_gradient_norm)
        self.check_numerics(refuse=True)
        if rule is None:
            return
        # The checks need this trace in any case, and it shows whether the step has the figures.
        catalog = self._parts.program.catalog()
        for figure in ("loss", "gradient_norm"):
            if catalog is not None and rule.fixed_limit(figure) < math.inf:
                try:
                    catalog.expand(fetches.BUILT_IN[figure])
                except ValueError as error:
                    raise ValueError(f"max_{figure} has nothing to limit. {error}") from None
        self._parts.requests.refuse_spikes(rule, checks.function("unless", unless, optional=True))

    @property
    def recent_steps(self) -> list[StepRecord]:
        return list(self._parts.executor.recent)

    def hold_signals(
        self, signals: Iterable[str | int] = signal_names.DEFAULT, grace_secs: float | None = signal_names.GRACE_SECS
    ) -> None:
        grace_secs = signal_names.grace_of("grace_secs", grace_secs)
        self._parts.requests.hold_signals(signal_names.numbers_of(signals), grace_secs)

    @property
    def interrupted(self) -> bool:
        return self._parts.stopping.interrupted
