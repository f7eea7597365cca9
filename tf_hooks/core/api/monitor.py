"""`Monitor`: a run as it looks from another thread, also while the training thread is stuck."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from tf_hooks.cluster.run_config import RunConfig
from tf_hooks.core.api.activity import Kind, Whereabouts
from tf_hooks.core.api.news import News

#: Takes a global step and numbers by name.
ScalarListener = Callable[[int, dict[str, float]], None]


class StallError(RuntimeError):
    """What `on_error` gets, on another thread, when a run that is stuck is given up. The process then exits."""


@dataclasses.dataclass(frozen=True, eq=False)
class StallLimits:
    """How long a run may go without progress.

    Attributes:
        timeout_secs: The limit once it has finished a step.
        start_timeout_secs: The limit before that, and while it traces or saves.
        exits: Whether a stall ends the process. Otherwise it is only logged.
    """

    timeout_secs: float
    start_timeout_secs: float
    exits: bool


class WorkerReport(NamedTuple):
    """How a worker of parameter servers is doing, as the chief sees it."""

    name: str
    #: "running", "slow", "stalled" or "gone".
    state: str
    reason: str
    #: The steps that it has run, and the time since the last.
    steps: int
    idle_secs: float


class Glance(NamedTuple):
    """How a run is doing.

    Attributes:
        here: Where this task is.
        holdup: Where the task is that this one waits for; else the same as `here`.
        steps_run: The steps that this run has taken, with those that a rollback has undone.
        last_step: The step on which its epochs will end, if that is known.
        losses: Those of the last step, by name.
        seconds: Its time so far, by "steps", "start-up", "input", "saves", "evaluation", "hooks" and "other workers".
        workers: On parameter servers, the `name`, `state`, `reason`, `steps` and `idle_secs` of each worker.
    """

    here: Whereabouts
    holdup: Whereabouts
    steps_run: int
    last_step: int | None
    losses: dict[str, float]
    seconds: dict[str, float]
    workers: Sequence[WorkerReport] = ()


class Monitor(Protocol):
    """Watches one run, from before `begin` until it has been taken down. `current_monitor` returns it.

    ```python
    class SayWhere(tf_hooks.Hook):
        def begin(self):
            monitor = tf_hooks.current_monitor()
            monitor.every(30, lambda: print(monitor.holdup()))


    model.fit(x, y, callbacks=[SayWhere()])
    ```
    """

    @property
    def config(self) -> RunConfig:
        """The same as `Session.config`."""

    @property
    def news(self) -> News:
        """JSON values that hooks leave for one another, such as the last "checkpoint" and "evaluation"."""

    def every(self, secs: float, action: Callable[[], object], *, at_once: bool = False) -> None:
        """Calls a function on a thread of its own, for as long as the run lasts.

        Args:
            secs: The time between two calls.
            action: The function. An error in it is only logged.
            at_once: Whether the first call comes without that wait.
        """

    def at_close(self, action: Callable[[BaseException | None], object]) -> None:
        """Calls a function when the run has been taken down.

        Args:
            action: Gets the error that has ended the run, or None.
        """

    def holdup(self) -> Whereabouts:
        """Returns where this task is, or the one that it waits for. Any thread may call it."""

    def glance(self) -> Glance:
        """Returns that and the run's figures. Any thread may call it."""

    def doing(self, kind: Kind, place: str = "") -> contextlib.AbstractContextManager[None]:
        """In a `with` block, says what the training thread is doing.

        Args:
            kind: "save", "evaluation", "input" or "hooks". The account of time goes by it.
            place: Words for the status and the log.
        """

    def note_progress(self) -> None:
        """Says that long work between two steps is getting further, and is no stall."""

    def limit_stalls(self, limits: StallLimits) -> None:
        """Has a stall logged with the stacks, or the run abandoned, as `WatchdogHook` does.

        Args:
            limits: They hold until the run ends.
        """

    @property
    def stall_limits(self) -> list[StallLimits]:
        """Those in force."""

    def abandon(self, reason: str, status: int, within_secs: float) -> None:
        """Ends the process, and those of the other workers. Call it from a thread other than the one that trains.

        It logs the stacks and calls `on_error`, where a saver saves the last whole step.

        Args:
            reason: Words for the log and the status.
            status: The exit status.
            within_secs: It exits after this long, even if `on_error` is not done.
        """

    def listen_to_scalars(self, listener: ScalarListener) -> None:
        """Passes on the scalars that any hook writes.

        Args:
            listener: Gets the global step, and a dict of floats by name.
        """

    @property
    def has_scalar_listeners(self) -> bool:
        """Whether scalars have somewhere to go without a folder."""

    def publish_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        """Gives scalars to those listeners. `Session.write_summary` does so by itself.

        Args:
            step: The global step.
            scalars: Floats by name.
        """


class _OpenRuns(threading.local):
    def __init__(self) -> None:
        self.monitors: list[Monitor] = []


_open = _OpenRuns()


@contextlib.contextmanager
def as_current(monitor: Monitor) -> Iterator[None]:
    monitors = _open.monitors
    monitors.append(monitor)
    try:
        yield
    finally:
        monitors.remove(monitor)


def current_monitor() -> Monitor:
    """Returns the `Monitor` of the run that this thread has opened last. Call it from `begin`, and keep it.

    ```python
    def make_samples(epoch, logs):
        for _ in range(3):
            tf_hooks.current_monitor().note_progress()


    model.fit(x, y, callbacks=[tf_hooks.WatchdogHook(), keras.callbacks.LambdaCallback(on_epoch_end=make_samples)])
    ```

    Raises:
        RuntimeError: If this thread is in no run with a hook.
    """
    if not _open.monitors:
        raise RuntimeError("There is no run to monitor. Call current_monitor from a hook or a callback beside one.")
    return _open.monitors[-1]
