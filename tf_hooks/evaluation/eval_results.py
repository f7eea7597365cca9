"""Evaluation results, kept as TensorBoard scalars."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from tf_hooks.common import checks, log
from tf_hooks.core.api.monitor import Monitor
from tf_hooks.core.api.news import EvaluationNews
from tf_hooks.core.api.session import ResultsOnData
from tf_hooks.storage import event_files, files, urls


def eval_dir_in(model_dir: str, name: str | None = None) -> str:
    return files.join(model_dir, folder_of(name))


def folder_of(name: str | None) -> str:
    return f"eval_{name}" if name else "eval"


def read_eval_metrics(eval_dir: checks.PathLike) -> dict[int, dict[str, float]]:
    """Reads the results that evaluators have written to a folder.

    ```python
    model.fit(x, y, callbacks=[tf_hooks.InMemoryEvaluatorHook((x, y), output_dir="runs/a/eval")])
    print(tf_hooks.read_eval_metrics("runs/a/eval")[0]["loss"])
    ```

    Args:
        eval_dir: The folder, such as `eval` in a job's `model_dir`.

    Returns:
        The scalar results by name, for each step in order. It is empty if the folder does not exist yet.
    """
    return event_files.read_scalars(urls.checked("eval_dir", eval_dir))


def log_line(name: str | None, step: int, metrics: Mapping[str, Any]) -> None:
    """Logs the results of the evaluation called `name`."""
    label = f"evaluation {name}" if name else "evaluation"
    values = ", ".join(f"{metric} = {value:.5g}" for metric, value in _scalars(metrics).items())
    log.info(f"step {step}: {label}: {values}")


def write(writer: event_files.EventWriter, step: int, metrics: Mapping[str, Any]) -> None:
    scalars, data = _scalars(metrics), data_of(metrics)
    about = {"summary_description": data and f"Evaluation data: {data}"}
    values = [event_files.Summary.Value(tag=tag, simple_value=value, metadata=about) for tag, value in scalars.items()]
    writer.write_values(step, values)
    # Another task's hooks may stop on these.
    writer.flush()


def data_of(metrics: Mapping[str, Any]) -> str:
    """Returns the digest of the data that some results are on; empty if that is not known."""
    return metrics.data if isinstance(metrics, ResultsOnData) else ""


def as_news(step: int, metrics: Mapping[str, Any]) -> EvaluationNews:
    """Returns the "evaluation" that a status shows."""
    return {"step": step, "time": time.time(), "metrics": _scalars(metrics)}


def publish(monitor: Monitor, name: str | None, step: int, metrics: Mapping[str, Any]) -> None:
    """Tells the run's other hooks. A tracker has no folders, so each name starts with that of the results' folder."""
    monitor.news.evaluation = as_news(step, metrics)
    monitor.publish_scalars(step, {f"{folder_of(name)}/{metric}": value for metric, value in _scalars(metrics).items()})


def _scalars(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {metric: value for metric, value in metrics.items() if isinstance(value, float)}
