"""The `Monitor` of a run: what other threads can see of it, and do with it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from types import FrameType
from typing import NamedTuple

from tf_hooks.cluster.run_config import RunConfig
from tf_hooks.common import checks, stacks, threads
from tf_hooks.core.api import monitor as monitor_api
from tf_hooks.core.api.activity import Doing, Kind, Sighting, Whereabouts
from tf_hooks.core.api.monitor import Glance, Monitor, ScalarListener, StallError, StallLimits
from tf_hooks.core.api.news import News
from tf_hooks.core.data.cursor import DataCursor
from tf_hooks.core.execution.batch_loop import Phase
from tf_hooks.core.execution.step_executor import InFlight, StepExecutor
from tf_hooks.core.run.dispatch import HookSet
from tf_hooks.core.run.progress import RunProgress
from tf_hooks.core.step.step_clock import StepClock
from tf_hooks.core.supervision import signal_listener
from tf_hooks.core.supervision.signals import Signals
from tf_hooks.core.supervision.supervisor import Supervisor
from tf_hooks.core.tf_internals import frames as tensorflow_frames
from tf_hooks.core.workers import messages
from tf_hooks.core.workers.messages import Alarm

#: A front end's reading of a stack, the innermost frame first: what its framework is doing there, if anything.
StackReader = Callable[[list[FrameType]], Sighting | None]
_KINDS: dict[Phase, Kind] = {Phase.STEP: "step", Phase.INPUT: "input", Phase.BARRIER: "collective"}
# Only then is the loop asked how far a stretch has come.
_LONG_STRETCH_SECS = 0.2
_DEVICE_SECS, _LOST_SERVER_SECS = 0.5, 4.0
_LONGEST_RESCUE_SECS = 24 * 3600


class Steps(NamedTuple):
    """The parts of a run that exist once its step is built. Only a training run has the last two."""

    executor: StepExecutor
    clock: StepClock
    cursor: DataCursor | None
    progress: RunProgress | None


class LiveMonitor(Monitor):
    """Other threads only read the run's parts through it, until the run is given up.

    Args:
        config: The run's.
        supervisor: That of the thread.
        hooks: The run's.
        signals: Those of the process.
        read_stack: The front end's.
    """

    def __init__(
        self, config: RunConfig, supervisor: Supervisor, hooks: HookSet, signals: Signals, read_stack: StackReader
    ) -> None:
        self.signals = signals
        self._config, self._supervisor, self._hooks, self._read_stack = config, supervisor, hooks, read_stack
        self._news = News()
        self._steps: Steps | None = None
        self._losses: dict[str, float] = {}
        self._reading: threading.Thread | None = None
        self._threads: list[threads.Repeating] = []
        self._closers: list[Callable[[BaseException | None], object]] = []
        self._listeners: list[ScalarListener] = []
        self._until_the_end = contextlib.ExitStack()
        self._is_inner = bool(supervisor.runs)

    # What the run does with it.

    @contextlib.contextmanager
    def watching(self, *, is_training: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            self._supervisor.runs.append(self)
            stack.callback(self._supervisor.runs.remove, self)
            stack.enter_context(monitor_api.as_current(self))
            if self._is_inner and not is_training:
                stack.enter_context(Doing("evaluation"))
            stack.enter_context(self._until_the_end)
            stack.push(lambda kind, error, traceback: self.close(error))
            yield

    def follow(self, steps: Steps) -> None:
        self._steps = steps

    def note_step(self) -> None:
        """Ends the start-up, unless this run is only an evaluation inside another."""
        if not self._supervisor.activity.has_stepped and (not self._is_inner or (self._steps and self._steps.cursor)):
            self._supervisor.activity.end_start_up()

    def hold_signals(self, numbers: Collection[int], grace_secs: float) -> None:
        """Holds them back until the run has been taken down, which can hang too."""
        self._until_the_end.enter_context(self.signals.held_back(numbers))
        if numbers and threading.current_thread() is threading.main_thread():
            self._until_the_end.enter_context(
                signal_listener.listening(grace_secs, numbers, self.signals, self._supervisor)
            )

    def part_from_the_workers(self) -> None:
        """Follows the last round of a run, or of the process."""
        if self._supervisor.link is not None:
            self._supervisor.link.part()

    # What the supervisor does with it.

    def step(self) -> int:
        steps = self._steps
        if steps is None:
            return 0
        return (steps.clock.calls + self._batches_in_flight()) // steps.clock.calls_per_step

    def _flight(self) -> InFlight | None:
        steps = self._steps
        return None if steps is None else steps.executor.in_flight

    def _batches_in_flight(self) -> int:
        flight = self._flight()
        if flight is None or self._supervisor.activity.secs_in_block < _LONG_STRETCH_SECS:
            return 0
        return flight.loop.place().done

    def look_closer(self, block: Sighting) -> Sighting:
        flight = self._flight()
        if flight is not None:
            place = flight.loop.place()
            if place.done:
                self.note_step()
                return Sighting(_KINDS[place.phase], mark=(flight.feed.position if flight.feed else 0, place.done))
            return block if place.phase is Phase.STEP else Sighting(_KINDS[place.phase])
        if block.kind not in ("hooks", "evaluation") or block.place:
            return block
        return self._in_the_users_code(block)

    def _in_the_users_code(self, block: Sighting) -> Sighting:
        """A callback's own call of Keras or TensorFlow sets no marks, so only the stack shows it."""
        frames = stacks.frames_of(self._supervisor.activity.thread_id)
        seen = self._read_stack(frames) or block
        hook, line = self._hooks.current, stacks.users_line(frames)
        place = seen.place or ("the code between two steps" if hook is None else hook.__class__.__name__)
        if line:
            place = f"{place} ({line})"
        if tensorflow_frames.is_tracing(frames):
            return Sighting("tracing", f"tracing for {place}")
        if tensorflow_frames.is_in_a_collective(frames):
            return Sighting("collective", f"a collective op of {place}")
        return seen._replace(place=place)

    def hurry(self) -> None:
        flight = self._flight()
        if flight is not None:
            flight.loop.end_soon()

    def is_in_a_stretch_of_its_own(self) -> bool:
        flight = self._flight()
        return flight is not None and flight.is_the_runs_own

    def hear_of_signal(self, number: int) -> None:
        self._supervisor.hear_of_signal(number)

    def hear_of_a_lost_server(self, reason: str) -> None:
        if self._steps is not None:
            self._steps.executor.begin_step()  # Nothing can be saved.
        self.abandon(f"{reason} {messages.RESTART}", self._config.restart_exit_status, _LOST_SERVER_SECS)

    def give_up(self, error: StallError) -> None:
        if self._steps is not None and self._steps.progress is not None:
            executor = self._steps.executor
            flight = executor.in_flight
            if flight is not None:
                place = flight.loop.halt_for_good()
                if place.phase is not Phase.STEP and flight.feed is not None:
                    executor.end_before_the_input(flight.feed, place.done)
            self._steps.progress.note_failure()
        self._hooks.fail(error, last=self._hooks.current)

    def close(self, error: BaseException | None) -> None:
        while self._threads:
            self._threads.pop().stop(wait=not isinstance(error, StallError))
        while self._closers:
            self._closers.pop(0)(error)
        self._steps = None

    # What hooks do with it.

    @property
    def config(self) -> RunConfig:
        return self._config

    @property
    def news(self) -> News:
        return self._news

    def every(self, secs: float, action: Callable[[], object], *, at_once: bool = False) -> None:
        name = getattr(checks.function("action", action), "__qualname__", "a hook's thread")
        self._threads.append(threads.Repeating(name, checks.positive("secs", secs), action, at_once=at_once))

    def at_close(self, action: Callable[[BaseException | None], object]) -> None:
        self._closers.append(checks.function("action", action))

    def holdup(self) -> Whereabouts:
        return self._supervisor.holdup(self._supervisor.here())

    def glance(self) -> Glance:
        seen = self._supervisor.look()
        here, seconds, steps = self._supervisor.whereabouts(seen), self._supervisor.activity.seconds(seen), self._steps
        if steps is None:
            return Glance(here, self._supervisor.holdup(here), 0, None, {}, seconds)
        in_stretches = min(seconds["steps"], steps.executor.seconds_of_input_in_stretches)
        seconds["steps"] -= in_stretches
        seconds["input"] += in_stretches
        per_step = steps.clock.calls_per_step
        steps_run = (steps.executor.batches_applied + self._batches_in_flight()) // per_step
        batches_left = None if steps.cursor is None else steps.cursor.left_in_all_epochs
        last_step = None if batches_left is None else (steps.clock.calls + batches_left) // per_step
        losses, workers = self._losses_of(steps), steps.executor.workers()
        return Glance(here, self._supervisor.holdup(here), steps_run, last_step, losses, seconds, workers)

    def _losses_of(self, steps: Steps) -> dict[str, float]:
        """A device that is busy or stuck gives no answer, and then the last one stands."""
        if self._reading is None or not self._reading.is_alive():
            self._reading = threads.start("losses", lambda: setattr(self, "_losses", steps.executor.losses()))
            self._reading.join(_DEVICE_SECS)
        return self._losses

    def doing(self, kind: Kind, place: str = "") -> contextlib.AbstractContextManager[None]:
        checks.one_of("kind", kind, ("hooks", "input", "save", "evaluation"))
        return Doing(kind, place)

    def note_progress(self) -> None:
        self._supervisor.activity.note_progress()

    def abandon(self, reason: str, status: int, within_secs: float) -> None:
        within_secs = min(checks.positive("within_secs", within_secs), _LONGEST_RESCUE_SECS)
        status = checks.integer("status", status, minimum=0)
        self._supervisor.abandon(Alarm(str(reason), status=status, within_secs=within_secs))

    def limit_stalls(self, limits: StallLimits) -> None:
        self._until_the_end.enter_context(self._supervisor.enforcing(limits, self._config.restart_exit_status))

    @property
    def stall_limits(self) -> list[StallLimits]:
        return self._supervisor.stall_limits()

    def listen_to_scalars(self, listener: ScalarListener) -> None:
        self._listeners.append(checks.function("listener", listener))

    @property
    def has_scalar_listeners(self) -> bool:
        return bool(self._listeners)

    def publish_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        if scalars:
            self._news.scalars = {**(self._news.scalars or {}), **scalars}
            for listener in self._listeners:
                listener(step, dict(scalars))
