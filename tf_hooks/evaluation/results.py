"""Evaluation results, kept as TensorBoard scalars."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tf_hooks.common import checks, events, files, log


def eval_dir_in(model_dir: str, name: str | None = None) -> str:
    return files.join(model_dir, f"eval_{name}" if name else "eval")


def read_eval_metrics(eval_dir: checks.PathLike) -> dict[int, dict[str, float]]:
    """Returns the scalar results in a folder by step, in order; nothing if it does not exist yet.

    ```python
    model.fit(x, y, callbacks=[tf_hooks.InMemoryEvaluatorHook((x, y), output_dir="runs/a/eval")])
    print(tf_hooks.read_eval_metrics("runs/a/eval")[0]["loss"])
    ```
    """
    return events.read_scalars(checks.path("eval_dir", eval_dir))


class ResultWriter:
    """Logs results, and writes them to `directory` if there is one.

    With `resumed_at`, results of later steps there are from a run that was lost, and readers drop them.
    """

    def __init__(self, directory: str | None, name: str | None, resumed_at: int | None = None) -> None:
        self._label = f"evaluation {name}" if name else "evaluation"
        self._writer = None if directory is None else events.EventWriter(directory, resumed_at)

    def write(self, step: int, metrics: Mapping[str, Any]) -> None:
        scalars = {name: value for name, value in metrics.items() if isinstance(value, float)}
        log.info(
            f"step {step}: {self._label}: " + ", ".join(f"{name} = {value:.5g}" for name, value in scalars.items())
        )
        if self._writer is not None:
            self._writer.write_values(step, [v for name, x in scalars.items() for v in events.summary_values(name, x)])

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None
