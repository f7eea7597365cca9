"""`WatchdogHook`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence

from tf_hooks.cluster.run_config import RESTART_EXIT_STATUS
from tf_hooks.common import checks, exit_timer, log, stacks
from tf_hooks.core.api.monitor import StallLimits, current_monitor
from tf_hooks.frontends.hook import Hook
from tf_hooks.status import first_batch

_START_TIMEOUT_SECS = checks.Default(3600)
_LOGGING_SECS = 60.0
# What ends each hook's watch for its first run. It is kept apart, so that a hook can be copied.
_early_watches: weakref.WeakKeyDictionary[object, Callable[[], None]] = weakref.WeakKeyDictionary()


class WatchdogHook(Hook):
    """Ends a job that has stopped making progress, so that it can be started again.

    It says where the run is, logs the stacks of all threads, lets a `CheckpointSaverHook` save the last whole step,
    and exits with the config's `restart_exit_status`, 75 by default. In a cluster, all workers do, and one watchdog is
    enough. The steps of an evaluation count as progress, and the end of a pass over the data gets a minute more. The
    status reads "stalled" after half the limit at the latest.

    Keras reads the first batches before it calls any callback. The hook covers that only in its first run, and only if
    it was made on the thread that trains.

    ```python
    model.fit(x, y, callbacks=[tf_hooks.WatchdogHook(timeout_secs=300), tf_hooks.CheckpointSaverHook("runs/a", 600)])
    ```

    Args:
        timeout_secs: How long the run may go without finishing a step.
        start_timeout_secs: The same before its first step, and while it traces, saves or exports. By default it is an
            hour, or `timeout_secs` if that is more.
        on_stall: "exit", or "warn" to log once for each stall and leave the run alone.

    Raises:
        ValueError: If a timeout is not above 0, or `on_stall` is neither of those.
    """

    # First, since another hook's `begin` can hang.
    run_order = -30

    def __init__(
        self,
        timeout_secs: float = 600,
        *,
        start_timeout_secs: float = _START_TIMEOUT_SECS,
        on_stall: str = "exit",
    ) -> None:
        super().__init__()
        self._timeout_secs = checks.positive("timeout_secs", timeout_secs)
        self._start_timeout_secs = checks.positive("start_timeout_secs", start_timeout_secs)
        if isinstance(start_timeout_secs, checks.Default):
            self._start_timeout_secs = max(self._start_timeout_secs, self._timeout_secs)
        self._exits = checks.one_of("on_stall", on_stall, ("exit", "warn")) == "exit"
        on_stall_before_the_run = functools.partial(_stall_before_the_run, self._start_timeout_secs, exits=self._exits)
        _early_watches[self] = first_batch.watch(self, self._start_timeout_secs, on_stall_before_the_run)

    def begin(self) -> None:
        _early_watches.pop(self, lambda: None)()
        current_monitor().limit_stalls(StallLimits(self._timeout_secs, self._start_timeout_secs, self._exits))


def _stall_before_the_run(limit_secs: float, hooks: Sequence[object], *, exits: bool) -> None:
    configs = (hook.given_config() for hook in hooks if isinstance(hook, Hook))
    status = next((config.restart_exit_status for config in configs if config is not None), RESTART_EXIT_STATUS)
    if exits:
        exit_timer.arm(_stall_before_the_run, _LOGGING_SECS, status)
    log.event(
        f"The run has stalled: it is in the input or in building the model, before its first batch "
        f"(start_timeout_secs={limit_secs:g}).\n{stacks.of_all_threads()}"
    )
    if exits:
        exit_timer.exit_now(status)
