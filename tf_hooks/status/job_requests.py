"""`request_save` and `request_stop`: a file in the job's folder, which the chief reads with each status."""

from __future__ import annotations

import json
import time
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from tf_hooks.common import checks
from tf_hooks.status import status_format
from tf_hooks.status.status_format import StatusRecord
from tf_hooks.status.status_reader import read_status
from tf_hooks.storage import files, urls, versioned_json

_NAME = ".tf_hooks-request"
VERSION, _MOST_BYTES = 1, 1000
# The job has this many of its intervals, and this much more time, to take a request.
_INTERVALS, _SLACK_SECS = 3, 5.0
_POLL_SECS, _REMOTE_POLL_SECS = 0.1, 1.0


class Request(NamedTuple):
    id: str
    #: "save" or "stop".
    kind: str
    #: When the run began that it is for. No other takes it.
    run: float


def read(directory: str) -> Request | None:
    def parse(fields: dict[str, Any]) -> Request:
        return Request(str(fields["id"]), str(fields["kind"]), float(fields["run"]))

    return versioned_json.read(files.join(directory, _NAME), VERSION, _MOST_BYTES, parse)


def request_save(model_dir: checks.PathLike) -> int:
    """Has a running job write a checkpoint after its present step. Call it from any process or machine.

    ```python
    # Needs a running job.
    step = tf_hooks.request_save("runs/a")
    ```

    Args:
        model_dir: The folder of the job's `StatusHook`.

    Returns:
        The checkpoint's step, once it is durable.

    Raises:
        FileNotFoundError: If the folder has no status.
        ValueError: If the job is not running, or has no saver.
        TimeoutError: If it has not taken the request in three of its status intervals. That is then withdrawn.
        RuntimeError: If it stalls or fails after it has taken the request.
    """

    def is_saved(record: StatusRecord) -> bool:
        return bool(record.checkpoint and record.request and record.checkpoint["time"] >= record.request["time"])

    record = _ask(urls.checked("model_dir", model_dir), "save", is_saved)
    assert record.checkpoint is not None
    return int(record.checkpoint["step"])


def request_stop(model_dir: checks.PathLike) -> int:
    """Has a running job save and stop after its present step. A later start of the job trains on.

    `fit` returns, and `stop_reason` says why. If the script goes on to another `fit` of that model, it exits there with
    status 0.

    ```python
    # Needs a running job.
    step = tf_hooks.request_stop("runs/a")
    ```

    Args:
        model_dir: The folder of the job's `StatusHook`.

    Returns:
        The step at which it has stopped, once it has.

    Raises:
        FileNotFoundError: If the folder has no status.
        ValueError: If the job is not running.
        TimeoutError: If it has not taken the request in three of its status intervals. That is then withdrawn.
        RuntimeError: If it stalls or fails after it has taken the request.
    """
    return _ask(urls.checked("model_dir", model_dir), "stop", lambda record: record.state == "finished").step


def _ask(directory: str, kind: str, is_done: Callable[[StatusRecord], bool]) -> StatusRecord:
    """Returns the chief's first record that shows the request done."""
    status = read_status(directory)
    if status["state"] not in ("running", "stalled"):
        raise ValueError(f"No job is running in {directory}, so nothing was asked. It is {status['state']!r}.")
    chief = _chief_in(directory)
    request, path = Request(uuid.uuid4().hex, kind, chief.started), files.join(directory, _NAME)
    secs = _INTERVALS * chief.every_secs + _SLACK_SECS

    def is_answered(record: StatusRecord) -> bool:
        return record.request is not None and record.request["id"] == request.id

    files.write_atomically(path, json.dumps({"version": VERSION, **request._asdict()}).encode())
    try:
        record = _wait(directory, chief.started, secs, is_answered)
    finally:
        if read(directory) == request:
            files.remove(path)
    if record is None:
        raise TimeoutError(
            f"Nobody has taken the request to {kind}, so it is withdrawn. The run in {directory} has ended, or does "
            "not answer. See `tf-hooks status`."
        )
    if record.request is not None and record.request["refusal"]:
        raise ValueError(f"The job in {directory} cannot {kind}: {record.request['refusal']}.")
    while (record := _wait(directory, chief.started, secs, is_done)) is None:
        status, latest = read_status(directory), _chief_in(directory)
        state = status["state"] if latest.started == chief.started else "restarted"
        if state != "running" and not (latest.started == chief.started and is_done(latest)):
            raise RuntimeError(
                f"The job in {directory} has taken the request to {kind}, and is now {state!r}. {status['reason']}"
            )
    return record


def _chief_in(directory: str) -> StatusRecord:
    path = files.join(directory, status_format.name_of("", is_chief=True))
    return status_format.parse(files.read(path, status_format.MOST_BYTES), path)


def _wait(directory: str, run: float, secs: float, condition: Callable[[StatusRecord], bool]) -> StatusRecord | None:
    deadline = time.monotonic() + secs
    while True:
        is_last_look, record = time.monotonic() > deadline, _chief_in(directory)
        if record.started == run and condition(record):
            return record
        if is_last_look or record.started != run or record.state in status_format.ENDINGS:
            return None
        time.sleep(_POLL_SECS if files.is_local(directory) else _REMOTE_POLL_SECS)
