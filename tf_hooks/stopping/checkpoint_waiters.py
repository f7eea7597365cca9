"""Hooks that wait for another task's checkpoints."""

from __future__ import annotations

import time

from tf_hooks.checkpoints.model_folders import latest_step
from tf_hooks.cluster import run_config
from tf_hooks.cluster.run_config import RunConfig
from tf_hooks.common import checks, log
from tf_hooks.core.api.finite_state import FiniteCheck
from tf_hooks.core.api.session import Session
from tf_hooks.frontends.hook import Hook
from tf_hooks.stopping.limits import StepLimit, StopAtStepHook
from tf_hooks.storage import urls
from tf_hooks.storage.outages import Outage

_WAITER_POLL_SECS = 0.5


def _wait_for_checkpoint(
    session: Session, model_dir: str, step: int, poll_secs: float, timeout_secs: float | None
) -> None:
    started, slept, shown = time.monotonic(), 0.0, object()
    outage = Outage(model_dir, "The wait for a checkpoint goes on.")
    while not session.interrupted:
        found = outage.outlast(lambda: latest_step(model_dir))
        if found is not None and found >= step:
            return
        waited = max(slept, time.monotonic() - started)
        state = "it has none" if found is None else f"its latest is at {found}"
        if timeout_secs is not None and waited >= timeout_secs:
            raise TimeoutError(
                f"Waited timeout_secs={timeout_secs:g} for a checkpoint at step {step} in {model_dir}; {state}. "
                "Check that the chief is running and saves there."
            )
        if found != shown:
            shown = found
            log.info(f"Waiting for a checkpoint at step {step} in {model_dir}; {state}.")
        pause = poll_secs if timeout_secs is None else min(poll_secs, timeout_secs - waited)
        with session.monitor.doing("hooks", f"a pause until {model_dir} has a checkpoint at step {step}"):
            time.sleep(pause)
        slept += pause


class StopAtCheckpointStepHook(StepLimit):
    """Trains to a step, and then holds `fit` until the chief has saved it. It is for the other tasks.

    ```python
    tf_hooks.StopAtCheckpointStepHook("runs/a", last_step=1000, timeout_secs=3600)
    ```

    Args:
        model_dir: The chief's folder.
        last_step: The global step to stop on. A checkpoint of a later one will do too.
        wait_after_file_check_secs: The time between two looks at the folder.
        timeout_secs: How long to wait. None sets no limit.

    Raises:
        TimeoutError: At the end of the run, after `timeout_secs`.
    """

    # Last, and in `end`: a worker that slept any earlier would hold up the save that it waits for.
    run_order = 60

    def __init__(
        self,
        model_dir: checks.PathLike,
        last_step: int,
        wait_after_file_check_secs: float = 30,
        *,
        timeout_secs: float | None = None,
    ) -> None:
        super().__init__(last_step=checks.integer("last_step", last_step, minimum=0))
        self._model_dir = urls.checked("model_dir", model_dir)
        self._poll_secs = checks.number("wait_after_file_check_secs", wait_after_file_check_secs)
        self._timeout_secs = checks.optional_number("timeout_secs", timeout_secs)

    def after_create_session(self, session: Session, coord: Session) -> None:
        if session.config.is_chief:
            log.warn(
                "StopAtCheckpointStepHook runs on the chief, which would wait for itself if it saved nothing. "
                "Use make_stop_at_checkpoint_step_hook, which gives the chief a StopAtStepHook."
            )
        super().after_create_session(session, coord)
        self._finite = FiniteCheck()
        self._finite.accept(session.state)

    def end(self, session: Session) -> None:
        if session.global_step < self._last_step:
            return
        problem = self._finite.problem(session.state, session.progress.snapshot().values)
        if problem is not None:
            log.event(f"Not waiting for a checkpoint, which the chief will not save: {problem}.")
        else:
            _wait_for_checkpoint(session, self._model_dir, self._last_step, self._poll_secs, self._timeout_secs)


def make_stop_at_checkpoint_step_hook(
    config: RunConfig, last_step: int, wait_after_file_check_secs: float = 30
) -> Hook:
    """Returns a `StopAtStepHook` on the chief, and a `StopAtCheckpointStepHook` on any other task.

    ```python
    hook = tf_hooks.make_stop_at_checkpoint_step_hook(tf_hooks.RunConfig("runs/a"), last_step=3)
    model.fit(x, y, callbacks=[hook])
    ```

    Args:
        config: The job's role and `model_dir`.
        last_step: The global step to stop on.
        wait_after_file_check_secs: The time between two looks at the folder.

    Raises:
        ValueError: If a task other than the chief has no `model_dir`.
    """
    config = run_config.resolve(config)
    checks.number("wait_after_file_check_secs", wait_after_file_check_secs)
    if config.is_chief:
        hook: Hook = StopAtStepHook(last_step=checks.integer("last_step", last_step, minimum=0))
    else:
        model_dir = run_config.model_dir_of(config, "make_stop_at_checkpoint_step_hook")
        hook = StopAtCheckpointStepHook(model_dir, last_step, wait_after_file_check_secs)
    hook.use_config(config)
    return hook


class GlobalStepWaiterHook(Hook):
    """Holds `fit` back until another job's checkpoints reach a step.

    Workers that train together share one step, so they cannot wait for one another.

    ```python
    model.fit(x, y, callbacks=[tf_hooks.GlobalStepWaiterHook(0, model_dir="runs/leader")])
    ```

    Args:
        wait_until_step: The step.
        model_dir: The other job's folder; by default the config's `model_dir`.

    Raises:
        ValueError: As the run starts, if there is no folder, or it could not reach the step without this worker.
    """

    # Before resume and warm start, which may want the very checkpoint that it waits for.
    run_order = -10
    training_only = True

    def __init__(self, wait_until_step: int, *, model_dir: checks.PathLike | None = None) -> None:
        super().__init__()
        self._step = checks.integer("wait_until_step", wait_until_step, minimum=0)
        self._model_dir = urls.optional("model_dir", model_dir)

    def initialize_state(self, session: Session) -> None:
        if session.global_step >= self._step:
            return
        model_dir = self._model_dir or run_config.model_dir_of(session.config, "GlobalStepWaiterHook without model_dir")
        own_folder = model_dir == session.config.model_dir and (latest_step(model_dir) or 0) < self._step
        if own_folder and session.num_workers > 1:
            raise ValueError(
                f"GlobalStepWaiterHook would wait for ever: {model_dir} cannot reach step {self._step} without this "
                "worker. Remove the hook, or pass another job's model_dir."
            )
        _wait_for_checkpoint(session, model_dir, self._step, _WAITER_POLL_SECS, None)
