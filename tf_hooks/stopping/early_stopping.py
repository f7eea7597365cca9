"""Early stopping, on a function or on evaluation results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tf_hooks.cluster import run_config
from tf_hooks.cluster.run_config import RunConfig
from tf_hooks.common import checks
from tf_hooks.core.api import cadence
from tf_hooks.core.api.cadence import Timed
from tf_hooks.core.api.hook_base import RunContext, RunValues
from tf_hooks.core.api.session import Session
from tf_hooks.frontends.hook import Hook
from tf_hooks.stopping import metric_rules
from tf_hooks.stopping.limits import STOP_ORDER

_EVERY_SECS = checks.Default(60)


class EarlyStoppingHook(Timed, Hook):
    """Asks a function on the chief; agreement carries its answer to the other workers."""

    run_order = STOP_ORDER
    training_only = True

    def __init__(self, config: RunConfig, should_stop_fn: Callable[[], Any], timer: cadence.SecondOrStepTimer) -> None:
        super().__init__(timer if config.is_chief else None)
        self._should_stop = should_stop_fn
        self.use_config(config)

    def begin(self) -> None:
        super().begin()
        self._stopped = False

    def after_create_session(self, session: Session, coord: Session) -> None:
        if isinstance(self._should_stop, metric_rules.MetricRule):
            self._should_stop.begin(session.progress.data_step)
        # A job that stopped here before takes no further step, unless its reason is gone.
        if self._stopped and self._timer is not None:
            self._ask(session)

    def after_run(self, run_context: RunContext, run_values: RunValues) -> None:
        self._triggered(run_context.step)
        self._ask(run_context.session)

    def _ask(self, session: Session) -> None:
        answer = self._should_stop()
        self._stopped = bool(answer)
        if answer:
            session.progress.finish()
            session.request_stop(answer if isinstance(answer, str) else "should_stop_fn returned True")

    def get_state(self) -> dict[str, Any]:
        return {**super().get_state(), "stopped": self._stopped}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._stopped = state["stopped"]


def make_early_stopping_hook(
    config: RunConfig,
    should_stop_fn: Callable[[], Any],
    run_every_secs: float | None = _EVERY_SECS,
    run_every_steps: int | None = None,
) -> Hook:
    """Makes a hook that stops all workers when a function of yours says so.

    ```python
    hook = tf_hooks.make_early_stopping_hook(tf_hooks.RunConfig(), lambda: os.path.exists("STOP"))
    model.fit(x, y, callbacks=[hook])
    ```

    Args:
        config: The job's role.
        should_stop_fn: Is called on the chief, and returns True, or text that gives the reason, to stop.
        run_every_secs: The time between two calls; 60 by default.
        run_every_steps: The steps between two calls, in place of `run_every_secs`.

    Returns:
        The hook, for every task.

    Raises:
        ValueError: If both cadences are given.
    """
    timer = cadence.timer_from(run_every_steps=run_every_steps, run_every_secs=run_every_secs)
    return EarlyStoppingHook(run_config.resolve(config), checks.function("should_stop_fn", should_stop_fn), timer)


def stop_if_higher_hook(
    config: RunConfig,
    metric_name: str,
    threshold: float,
    eval_dir: checks.PathLike | None = None,
    min_steps: int = 0,
    run_every_secs: float | None = _EVERY_SECS,
    run_every_steps: int | None = None,
    *,
    min_delta: float = 0.0,
) -> Hook:
    """Makes a hook that stops once a result of an evaluation is above a threshold.

    ```python
    tf_hooks.stop_if_higher_hook(tf_hooks.RunConfig("runs/a"), "accuracy", 0.99)
    ```

    Args:
        config: The job's role and `model_dir`.
        metric_name: The name of a result, such as "loss".
        threshold: The value to pass.
        eval_dir: The folder of the results; by default `eval` in the config's `model_dir`.
        min_steps: Results from before this step do not count.
        run_every_secs: The time between two looks at the results; 60 by default.
        run_every_steps: The steps between two looks, in place of `run_every_secs`.
        min_delta: How far the result must pass the threshold.

    Returns:
        The hook, for every task.

    Raises:
        ValueError: If there is no folder to read, or both cadences are given. During the run, if no result has that
            name.
    """
    judge = metric_rules.crossed(metric_name, metric_rules.RISE, threshold, min_delta)
    rule = metric_rules.MetricRule(config, metric_name, eval_dir, min_steps, judge)
    return make_early_stopping_hook(config, rule, run_every_secs, run_every_steps)


def stop_if_lower_hook(
    config: RunConfig,
    metric_name: str,
    threshold: float,
    eval_dir: checks.PathLike | None = None,
    min_steps: int = 0,
    run_every_secs: float | None = _EVERY_SECS,
    run_every_steps: int | None = None,
    *,
    min_delta: float = 0.0,
) -> Hook:
    """Makes a hook that stops once a result of an evaluation is below a threshold.

    ```python
    tf_hooks.stop_if_lower_hook(tf_hooks.RunConfig("runs/a"), "loss", 0.01)
    ```

    Args:
        config: The job's role and `model_dir`.
        metric_name: The name of a result, such as "loss".
        threshold: The value to pass.
        eval_dir: The folder of the results; by default `eval` in the config's `model_dir`.
        min_steps: Results from before this step do not count.
        run_every_secs: The time between two looks at the results; 60 by default.
        run_every_steps: The steps between two looks, in place of `run_every_secs`.
        min_delta: How far the result must pass the threshold.

    Returns:
        The hook, for every task.

    Raises:
        ValueError: If there is no folder to read, or both cadences are given. During the run, if no result has that
            name.
    """
    judge = metric_rules.crossed(metric_name, metric_rules.FALL, threshold, min_delta)
    rule = metric_rules.MetricRule(config, metric_name, eval_dir, min_steps, judge)
    return make_early_stopping_hook(config, rule, run_every_secs, run_every_steps)


def stop_if_no_increase_hook(
    config: RunConfig,
    metric_name: str,
    max_steps_without_increase: int,
    eval_dir: checks.PathLike | None = None,
    min_steps: int = 0,
    run_every_secs: float | None = _EVERY_SECS,
    run_every_steps: int | None = None,
    *,
    min_delta: float = 0.0,
) -> Hook:
    """Makes a hook that stops once a result of the evaluations has ceased to rise.

    ```python
    tf_hooks.stop_if_no_increase_hook(tf_hooks.RunConfig("runs/a"), "accuracy", 1000, min_delta=0.001)
    ```

    Args:
        config: The job's role and `model_dir`.
        metric_name: The name of a result, such as "loss".
        max_steps_without_increase: How many steps may pass after the best result.
        eval_dir: The folder of the results; by default `eval` in the config's `model_dir`.
        min_steps: Results from before this step do not count.
        run_every_secs: The time between two looks at the results; 60 by default.
        run_every_steps: The steps between two looks, in place of `run_every_secs`.
        min_delta: A rise counts only if it is above this.

    Returns:
        The hook, for every task.

    Raises:
        ValueError: If there is no folder to read, or both cadences are given. During the run, if no result has that
            name.
    """
    patience = checks.integer("max_steps_without_increase", max_steps_without_increase)
    judge = metric_rules.stalled(metric_name, metric_rules.RISE, patience, min_delta)
    rule = metric_rules.MetricRule(config, metric_name, eval_dir, min_steps, judge)
    return make_early_stopping_hook(config, rule, run_every_secs, run_every_steps)


def stop_if_no_decrease_hook(
    config: RunConfig,
    metric_name: str,
    max_steps_without_decrease: int,
    eval_dir: checks.PathLike | None = None,
    min_steps: int = 0,
    run_every_secs: float | None = _EVERY_SECS,
    run_every_steps: int | None = None,
    *,
    min_delta: float = 0.0,
) -> Hook:
    """Makes a hook that stops once a result of the evaluations has ceased to fall.

    ```python
    tf_hooks.stop_if_no_decrease_hook(tf_hooks.RunConfig("runs/a"), "loss", 1000)
    ```

    Args:
        config: The job's role and `model_dir`.
        metric_name: The name of a result, such as "loss".
        max_steps_without_decrease: How many steps may pass after the best result.
        eval_dir: The folder of the results; by default `eval` in the config's `model_dir`.
        min_steps: Results from before this step do not count.
        run_every_secs: The time between two looks at the results; 60 by default.
        run_every_steps: The steps between two looks, in place of `run_every_secs`.
        min_delta: A fall counts only if it is above this.

    Returns:
        The hook, for every task.

    Raises:
        ValueError: If there is no folder to read, or both cadences are given. During the run, if no result has that
            name.
    """
    patience = checks.integer("max_steps_without_decrease", max_steps_without_decrease)
    judge = metric_rules.stalled(metric_name, metric_rules.FALL, patience, min_delta)
    rule = metric_rules.MetricRule(config, metric_name, eval_dir, min_steps, judge)
    return make_early_stopping_hook(config, rule, run_every_secs, run_every_steps)
