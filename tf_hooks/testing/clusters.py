"""Runs a function as every task of a local cluster."""

from __future__ import annotations

import collections
import dataclasses
import inspect
import json
import os
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tf_hooks.cluster.launcher import LocalCluster
from tf_hooks.common import codec

_TASK_PROGRAM = os.path.join(os.path.dirname(__file__), "_task.py")


@dataclasses.dataclass(frozen=True)
class TaskResult:
    """How one task ended.

    Attributes:
        value: What the function returned.
        traceback: What it raised, if it did.
        status: The exit status as a shell gives it: 137 after SIGKILL.
        output: What the process printed.
    """

    value: Any
    traceback: str | None
    status: int | None
    output: str


def run_cluster(
    function: Callable[..., Any],
    args: Sequence[Any] = (),
    *,
    workers: int = 2,
    ps: int = 0,
    evaluator: bool = False,
    timeout_secs: float = 120,
    check: bool = True,
    environment: Mapping[str, str] | None = None,
) -> dict[str, TaskResult]:
    """Calls a function in a process for each task of a cluster on 127.0.0.1. It needs POSIX.

    Args:
        function: It must be at the top of a module, and return JSON values and arrays.
        args: Its arguments, also JSON values and arrays.
        workers: The tasks that train, the chief included.
        ps: The parameter servers. With any, the chief is one more task, and only it and the evaluator get past
            `make_strategy`.
        evaluator: Whether to add an evaluator task.
        timeout_secs: After this long, all tasks are killed.
        check: Whether a task that fails is an error.
        environment: More variables for the tasks.

    Returns:
        How each task ended, by names such as `chief-0` and `worker-0`.

    Raises:
        TimeoutError: With each task's output, after all have been killed.
        AssertionError: With the tracebacks, if `check` is set and a task failed.
        ValueError: If other processes could not find the function.
    """
    if "." in getattr(function, "__qualname__", ".") or function.__name__ == "<lambda>":
        raise ValueError(
            f"function must be defined at the top of a module, for other processes to find. Received: {function!r}."
        )
    lines: dict[str, list[str]] = collections.defaultdict(list)
    with tempfile.TemporaryDirectory(dir=os.environ.get("TEST_TMPDIR")) as folder:
        job = {
            "path": [os.path.abspath(entry) for entry in sys.path],
            "module": function.__module__,
            "file": inspect.getfile(function),
            "function": function.__name__,
            "args": codec.dumps(list(args)),
        }
        with open(os.path.join(folder, "job.json"), "w") as file:
            json.dump(job, file)
        with LocalCluster(
            [sys.executable, "-c", f"import runpy; runpy.run_path({_TASK_PROGRAM!r}, run_name='__main__')", folder],
            workers,
            ps=ps,
            evaluator=evaluator,
            on_line=lambda name, line: lines[name].append(line),
            environment=environment,
        ) as cluster:
            ended = cluster.wait(timeout_secs)
            statuses = cluster.statuses()
        results = {name: _result(folder, name, status, lines[name]) for name, status in statuses.items()}
    story = "\n".join(
        f"--- {name}, status {r.status}\n{r.output[-4000:]}\n{r.traceback or ''}" for name, r in results.items()
    )
    if not ended:
        raise TimeoutError(f"The cluster was still running after timeout_secs={timeout_secs:g}.\n{story}")
    if check and any(statuses.values()):
        raise AssertionError(f"A task failed.\n{story}")
    return results


def _result(folder: str, name: str, status: int | None, lines: list[str]) -> TaskResult:
    path, outcome = os.path.join(folder, f"{name}.json"), {}
    if os.path.exists(path):
        with open(path) as file:
            outcome = codec.loads(file.read())
    return TaskResult(outcome.get("value"), outcome.get("traceback"), status, "\n".join(lines))
