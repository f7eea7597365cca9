"""Early stopping, on a function or on evaluation results."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import Any

from tf_hooks.cluster import run_config
from tf_hooks.cluster.run_config import RunConfig
from tf_hooks.common import checks, files, log
from tf_hooks.core.api import cadence
from tf_hooks.core.api.cadence import Timed
from tf_hooks.core.api.hook import RunContext, RunValues
from tf_hooks.core.api.session import Session
from tf_hooks.evaluation.results import eval_dir_in, read_eval_metrics
from tf_hooks.frontends.hook import Hook
from tf_hooks.stopping.limits import STOP_ORDER

_EVERY_SECS = checks.Default(60)
Series = list[tuple[int, float]]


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


class _MetricRule:
    """Judges one metric's whole history, which is on disk and so outlives a restart."""

    def __init__(
        self, config: RunConfig, metric_name: str, eval_dir: Any, min_steps: int, judge: Callable[[Series], str | None]
    ) -> None:
        if not isinstance(metric_name, str):
            raise TypeError(f"metric_name must be a name such as 'loss'. Received: metric_name={metric_name!r}.")
        self._directory = checks.optional_path("eval_dir", eval_dir) or eval_dir_in(
            run_config.model_dir_of(run_config.resolve(config), "Early stopping without eval_dir")
        )
        self._metric, self._judge = metric_name, judge
        self._min_steps = checks.integer("min_steps", min_steps, minimum=0)
        self._sizes: list[tuple[str, int | None]] = []
        self._verdict: str | None = None
        self._may_be_the_wrong_folder = eval_dir is None

    def _warn_of_named_evaluators(self) -> None:
        named = [name for name in files.names_in(os.path.dirname(self._directory)) if name.startswith("eval_")]
        if named:
            self._may_be_the_wrong_folder = False
            log.warn(
                f"Early stopping reads {self._directory}, which has no results, while an evaluator with a name writes "
                f"to {named[0]} beside it. To stop on those results, pass that folder as eval_dir."
            )

    def __call__(self) -> str | None:
        sizes = [(name, files.size(files.join(self._directory, name))) for name in files.names_in(self._directory)]
        if not sizes and self._may_be_the_wrong_folder:
            self._warn_of_named_evaluators()
        if sizes != self._sizes:
            results = read_eval_metrics(self._directory)
            names = {name for metrics in results.values() for name in metrics}
            if names and self._metric not in names:
                raise ValueError(
                    f"metric_name={self._metric!r} is not among the results in {self._directory}: {sorted(names)}."
                )
            series = [
                (step, m[self._metric]) for step, m in results.items() if step >= self._min_steps and self._metric in m
            ]
            self._sizes, self._verdict = sizes, self._judge(series)
        return self._verdict


def _crossed(metric: str, sign: int, threshold: float, min_delta: float) -> Callable[[Series], str | None]:
    threshold, min_delta = checks.number("threshold", threshold, -math.inf), checks.number("min_delta", min_delta)

    def judge(series: Series) -> str | None:
        for step, value in series:
            if sign * (value - threshold) > min_delta:
                return f"{metric} was {value:.5g} at step {step}, {'above' if sign > 0 else 'below'} {threshold:g}"
        return None

    return judge


def _stalled(metric: str, sign: int, patience: int, min_delta: float) -> Callable[[Series], str | None]:
    min_delta = checks.number("min_delta", min_delta)

    def judge(series: Series) -> str | None:
        best, best_step = math.nan, series[0][0] if series else 0
        for step, value in series:
            if not math.isnan(value) and (math.isnan(best) or sign * (value - best) > min_delta):
                best, best_step = value, step
            if step - best_step >= patience:
                change = "increase" if sign > 0 else "decrease"
                return f"no {change} in {metric} for {step - best_step} steps, since {best:.5g} at step {best_step}"
        return None

    return judge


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
    rule = _MetricRule(config, metric_name, eval_dir, min_steps, _crossed(metric_name, 1, threshold, min_delta))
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
    rule = _MetricRule(config, metric_name, eval_dir, min_steps, _crossed(metric_name, -1, threshold, min_delta))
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
    rule = _MetricRule(config, metric_name, eval_dir, min_steps, _stalled(metric_name, 1, patience, min_delta))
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
    rule = _MetricRule(config, metric_name, eval_dir, min_steps, _stalled(metric_name, -1, patience, min_delta))
    return make_early_stopping_hook(config, rule, run_every_secs, run_every_steps)
