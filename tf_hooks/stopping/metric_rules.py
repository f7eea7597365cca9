"""The rules by which the results of evaluations stop a run."""

from __future__ import annotations

import math
import os
from collections.abc import Callable

from tf_hooks.cluster import run_config
from tf_hooks.cluster.run_config import RunConfig
from tf_hooks.common import checks, log
from tf_hooks.evaluation.eval_results import eval_dir_in
from tf_hooks.storage import event_files, files, urls
from tf_hooks.storage.backend import RefusedError, StorageError
from tf_hooks.storage.outages import Impatience, NoAnswerError

#: The sign of the change that a rule looks for.
RISE, FALL = 1, -1
#: One metric's results, each after its step.
Series = list[tuple[int, float]]
#: Returns the reason to stop, if there is one.
Judge = Callable[[Series], str | None]


class MetricRule:
    """Judges one metric's history on the present data. That is on disk, and so outlives a restart."""

    def __init__(
        self, config: RunConfig, metric_name: str, eval_dir: checks.PathLike | None, min_steps: int, judge: Judge
    ) -> None:
        if not isinstance(metric_name, str):
            raise TypeError(f"metric_name must be a name such as 'loss'. Received: metric_name={metric_name!r}.")
        self._directory = urls.optional("eval_dir", eval_dir) or eval_dir_in(
            run_config.model_dir_of(run_config.resolve(config), "Early stopping without eval_dir")
        )
        self._metric, self._judge = metric_name, judge
        self._min_steps = checks.integer("min_steps", min_steps, minimum=0)
        self._first_step = 0
        self._impatience, self._is_waiting = Impatience(self._directory), False
        self._sizes: list[tuple[str, int | None]] = []
        self._verdict: str | None = None
        self._may_be_the_wrong_folder = eval_dir is None

    def begin(self, data_step: int) -> None:
        """Takes the step at which the job has last gone on to other training data. Results up to it do not count."""
        self._first_step, self._sizes, self._verdict = data_step and data_step + 1, [], None

    def _warn_of_named_evaluators(self) -> None:
        named = [name for name in files.names_in(os.path.dirname(self._directory)) if name.startswith("eval_")]
        if named:
            self._may_be_the_wrong_folder = False
            log.warn(
                f"Early stopping reads {self._directory}, which has no results, while an evaluator with a name writes "
                f"to {named[0]} beside it. To stop on those results, pass that folder as eval_dir."
            )

    def __call__(self) -> str | None:
        """A store that is down is no reason to stop."""
        try:
            verdict = self._impatience.call(self._look)
        except StorageError as error:
            may_pass = isinstance(error, NoAnswerError) or not files.is_local(self._directory)
            if isinstance(error, RefusedError) or not may_pass:
                raise
            if not self._is_waiting:
                log.event(f"Early stopping will look again later: {log.first_line(error)}.")
            self._sizes, self._is_waiting = [], True
            return None
        self._is_waiting = False
        return verdict

    def _look(self) -> str | None:
        sizes = [(name, files.size(files.join(self._directory, name))) for name in files.names_in(self._directory)]
        if not sizes and self._may_be_the_wrong_folder:
            self._warn_of_named_evaluators()
        if sizes != self._sizes:
            self._verdict = self._judge(self._read_series())
            self._sizes = sizes
        return self._verdict

    def _read_series(self) -> Series:
        by_step = event_files.read_scalars(self._directory, only_comparable=True)
        names = {name for metrics in by_step.values() for name in metrics}
        if names and self._metric not in names:
            raise ValueError(
                f"metric_name={self._metric!r} is not among the results in {self._directory}: {sorted(names)}."
            )
        return [
            (step, metrics[self._metric])
            for step, metrics in by_step.items()
            if step >= max(self._min_steps, self._first_step) and self._metric in metrics
        ]


def crossed(metric: str, sign: int, threshold: float, min_delta: float) -> Judge:
    threshold, min_delta = checks.number("threshold", threshold, -math.inf), checks.number("min_delta", min_delta)

    def judge(series: Series) -> str | None:
        for step, value in series:
            if sign * (value - threshold) > min_delta:
                return f"{metric} was {value:.5g} at step {step}, {'above' if sign > 0 else 'below'} {threshold:g}"
        return None

    return judge


def stalled(metric: str, sign: int, patience: int, min_delta: float) -> Judge:
    min_delta = checks.number("min_delta", min_delta)

    def judge(series: Series) -> str | None:
        if not series:
            return None
        best, best_step = math.nan, series[0][0]
        for step, value in series:
            if not math.isnan(value) and (math.isnan(best) or sign * (value - best) > min_delta):
                best, best_step = value, step
            if step - best_step >= patience:
                change = "increase" if sign > 0 else "decrease"
                return f"no {change} in {metric} for {step - best_step} steps, since {best:.5g} at step {best_step}"
        return None

    return judge
