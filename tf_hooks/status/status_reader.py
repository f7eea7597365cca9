"""`read_status`: one answer from the status files of all tasks."""

from __future__ import annotations

import re
import time
from typing import Any, NamedTuple

from tf_hooks.common import checks, log
from tf_hooks.common.formatting import duration, strict_json
from tf_hooks.status import processes, status_format
from tf_hooks.status.status_format import StatusRecord
from tf_hooks.storage import files, urls

WELL = ("running", "finished")
# A task is silent once it has missed this many writes, and this much more time has passed.
_MISSED_WRITES, _SLACK_SECS = 3, 5.0
# The first line that `listing.point_at` writes. Its reader, `listing.pointer_in`, would import TensorFlow.
_LATEST_CHECKPOINT = re.compile(rb'model_checkpoint_path: "(\w+\.ckpt-(\d+))"')


class _TaskStatus(NamedTuple):
    record: StatusRecord
    #: How it is now, which for a task that has gone silent is not what its record says.
    state: str
    reason: str


def read_status(model_dir: checks.PathLike) -> dict[str, Any]:
    """Returns how a job is doing, as `tf-hooks status --json` prints it. It imports no TensorFlow.

    ```python
    model.fit(x, y, callbacks=[tf_hooks.StatusHook("runs/a")])
    status = tf_hooks.read_status("runs/a")
    assert (status["state"], status["step"], status["restarts"]) == ("finished", 4, 0)
    ```

    Args:
        model_dir: The folder of the job's `StatusHook`.

    Returns:
        A dict with these keys. Times are in seconds since 1970, a number that is not finite is text such as "nan", and
        what is not known is None.

            - `state`: "running", "stalled", "finished", "interrupted", "failed" or "gone". `reason` says why.
            - `step`, `last_step`, `steps_per_sec`, `seconds_left`: the pace, over the last six writes.
            - `loss`, `losses`: the last step's loss, and its losses by name.
            - `metrics`: up to 20 of the latest training summaries.
            - `checkpoint`, `evaluation`, `last_fault`: the `step` and `time` of the latest, with its `path`, `metrics`
              or `symptoms`.
            - `faults`, `restarts`: counts over the whole job. A run is a restart if it resumes, or if the one before
              did not finish. One that starts at step 0 after a finished one resets the counts and the times.
            - `tasks`: for each its `name`, `state`, `reason`, `step`, `place`, `last_seen_secs` and `own_share`.
              `slowest` names one. A worker of parameter servers does not decide the job's state.
            - `seconds`: the chief's time over all runs, by "steps", "repeated steps", "start-up", "input", "saves",
              "evaluation", "hooks", "other workers" and "down". `goodput` is the share of "steps".
            - `runs`: the last 20, each with `started`, `ended`, `first_step`, `step`, `state` and `reason`.

    Raises:
        FileNotFoundError: If the folder has no status.
        ValueError: If the chief's file is damaged.
    """
    directory = urls.checked("model_dir", model_dir)
    main, *others = _records_in(directory)
    now = time.time()
    chief = _judged(main, now)
    if chief.state == "gone":
        _add_a_later_checkpoint(main, directory)
    tasks = [chief]
    for record in others:
        task = _judged(record, now)
        # A task that had ended before the chief's run began belongs to an earlier run.
        if record.time >= main.started or task.state == "running":
            tasks.append(task)
    trainers = [task for task in tasks if not task.record.task.startswith("evaluator")]
    deciding = chief
    if chief.state == "running":
        deciding = next((task for task in trainers if task.state not in WELL), chief)
    evaluations = [record.evaluation for record in (main, *others) if record.evaluation is not None]
    total_secs = sum(main.seconds.values())
    status = {
        "state": deciding.state,
        "reason": deciding.reason,
        "step": main.step,
        "last_step": main.last_step,
        "steps_per_sec": main.steps_per_sec,
        "seconds_left": main.seconds_left if deciding.state == "running" else None,
        "loss": main.losses.get("loss"),
        "losses": main.losses,
        "metrics": main.metrics,
        "checkpoint": main.checkpoint,
        "evaluation": max(evaluations, key=lambda evaluation: evaluation["time"], default=None),
        "faults": main.faults,
        "last_fault": main.last_fault,
        "restarts": main.restarts,
        "tasks": [*(_described(task, now) for task in tasks), *_workers_of(chief, now)],
        "slowest": _slowest(trainers) or next((one["name"] for one in main.workers if one["state"] != "running"), None),
        "seconds": main.seconds,
        "goodput": main.seconds.get("steps", 0.0) / total_secs if total_secs else None,
        "runs": main.runs,
    }
    return dict(strict_json(status))


def _add_a_later_checkpoint(record: StatusRecord, directory: str) -> None:
    """A job can be killed between a save and its next status."""
    found = _LATEST_CHECKPOINT.match(files.read_if_there(files.join(directory, "checkpoint"), 100) or b"")
    if found and (record.checkpoint is None or int(found[2]) > record.checkpoint["step"]):
        step, path = int(found[2]), files.join(directory, found[1].decode())
        record.checkpoint, record.step = {"step": step, "time": record.time, "path": path}, max(record.step, step)


def _records_in(directory: str) -> list[StatusRecord]:
    """Returns the chief's first, and passes over another's that is damaged."""
    found = []
    for path, content in status_format.contents_in(directory).items():
        try:
            found.append(status_format.parse(content, path))
        except ValueError as error:
            if path.endswith(status_format.name_of("", is_chief=True)):
                raise
            log.warn(str(error))
    if not found:
        raise FileNotFoundError(
            f"{directory} holds no status. Give the model_dir of a job that has standard_hooks or a StatusHook, and "
            "wait until that has called fit."
        )
    return sorted(found, key=lambda record: (not record.is_chief, len(record.task), record.task))


def _judged(record: StatusRecord, now: float) -> _TaskStatus:
    as_written = _TaskStatus(record, record.state, record.reason)
    if record.state in status_format.ENDINGS:
        return as_written
    who, silent_secs = record.task or "The job", max(0.0, now - record.time)
    is_alive = processes.is_alive(record.machine, record.pid)
    last_seen = f"It was last in {record.place}, after step {record.step}, {duration(silent_secs)} ago."
    if is_alive is False:
        reason = f"{who} has ended without a word, as after SIGKILL or when memory runs out. {last_seen}"
        return _TaskStatus(record, "gone", reason)
    if silent_secs < _MISSED_WRITES * record.every_secs + _SLACK_SECS:
        return as_written
    if is_alive:
        reason = f"{who} has a process, which is frozen or cannot write its status. {last_seen}"
        return _TaskStatus(record, "stalled", reason)
    return _TaskStatus(record, "gone", f"{who} gives no sign of life. {last_seen}")


def _described(task: _TaskStatus, now: float) -> dict[str, Any]:
    record = task.record
    return {
        "name": record.task or "chief",
        "state": task.state,
        "reason": task.reason,
        "step": record.step,
        "place": record.place,
        "last_seen_secs": max(0.0, now - record.time),
        "own_share": record.own_share,
    }


def _workers_of(chief: _TaskStatus, now: float) -> list[dict[str, Any]]:
    """Those of parameter servers end with their chief, and none of them decides the job's state."""
    has_ended = chief.state in (*status_format.ENDINGS, "gone")
    return [
        {
            "name": worker["name"],
            "state": chief.state if has_ended and worker["state"] in ("running", "slow") else worker["state"],
            "reason": worker["reason"],
            "step": worker["steps"],
            "place": "",
            "last_seen_secs": max(0.0, now - chief.record.time) + worker["idle_secs"],
            "own_share": 0.0,
        }
        for worker in chief.record.workers
    ]


def _slowest(trainers: list[_TaskStatus]) -> str | None:
    """Returns the task for which the others wait most. One that has gone silent is the slowest of all."""
    if len(trainers) < 2:
        return None
    stalled = {task.record.stalled_task for task in trainers}

    def slowness(task: _TaskStatus) -> tuple[bool, bool, float]:
        is_silent = task.state != task.record.state
        return is_silent, task.record.task in stalled, task.record.own_share

    return max(trainers, key=slowness).record.task
