"""The status file of one task. Reading one imports no TensorFlow."""

from __future__ import annotations

import dataclasses
import json
import re
from typing import Any

from tf_hooks.common.format_versions import check_version
from tf_hooks.common.formatting import strict_json
from tf_hooks.storage import files

VERSION = 2
ENDINGS = ("finished", "interrupted", "failed")
STATES = ("running", "stalled", *ENDINGS)
_NAME = re.compile(r"tf_hooks_status(\.[^/\\]+-[0-9]+)?\.json")
MOST_BYTES = 2**20
_OF_A_WORKER = {"name": str, "state": str, "reason": str, "steps": int, "idle_secs": float}


@dataclasses.dataclass
class StatusRecord:
    """Times are seconds since 1970."""

    #: Such as `worker-1`; empty where the process is alone.
    task: str
    is_chief: bool
    #: Where a process id means the same process.
    machine: str
    pid: int
    #: When this run began, when this was written, and how often that is done.
    started: float
    time: float
    every_secs: float
    state: str = "running"
    reason: str = ""
    step: int = 0
    #: Words for where the task is.
    place: str = ""
    #: The recent share of its time in which the others would have to wait for it: input, hooks, saves, evaluation.
    own_share: float = 0.0
    #: The task that has stalled, if this one has or waits for it.
    stalled_task: str = ""
    last_step: int | None = None
    steps_per_sec: float | None = None
    seconds_left: float | None = None
    losses: dict[str, float] = dataclasses.field(default_factory=dict)
    checkpoint: dict[str, Any] | None = None
    evaluation: dict[str, Any] | None = None
    #: The latest summaries of training, but for the losses.
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    #: The "id" of the last request that this run has read, the "time" of that, and any "refusal".
    request: dict[str, Any] | None = None
    #: On parameter servers, the workers, which write no file: "name", "state", "reason", "steps" and "idle_secs".
    workers: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    # The rest is of the whole job, over all its runs.
    faults: int = 0
    last_fault: dict[str, Any] | None = None
    restarts: int = 0
    highest_step: int = 0
    seconds: dict[str, float] = dataclasses.field(default_factory=dict)
    #: The latest runs, with this one last: "started", "ended", "first_step", "step", "state" and "reason".
    runs: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def as_bytes(self) -> bytes:
        return json.dumps(strict_json({"version": VERSION, **dataclasses.asdict(self)})).encode()


def name_of(task: str, is_chief: bool) -> str:
    if is_chief:
        return "tf_hooks_status.json"
    return f"tf_hooks_status.{re.sub(r'[^A-Za-z0-9_-]', '_', task or 'worker-0')}.json"


def parse(content: bytes, path: str) -> StatusRecord:
    """Raises `ValueError` for a file that is not ours, and `FormatVersionError` for one of a later release."""
    try:
        fields = json.loads(content)
        check_version(fields.pop("version"), VERSION, path)
        record = StatusRecord(**fields)
        _check(record)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"{path} is damaged, or is no status file. A running job writes it anew; otherwise, remove it."
        ) from error
    return record


def _check(record: StatusRecord) -> None:
    """Makes numbers of the "nan" and "inf" that JSON holds as text, and raises for a value of a wrong type."""
    if record.state not in STATES or not all(isinstance(text, str) for text in (record.task, record.reason)):
        raise ValueError(record.state)
    for name in ("started", "time", "every_secs", "own_share"):
        setattr(record, name, float(getattr(record, name)))
    for name in ("pid", "step", "faults", "restarts", "highest_step"):
        setattr(record, name, int(getattr(record, name)))
    record.workers = [{name: kind(one[name]) for name, kind in _OF_A_WORKER.items()} for one in record.workers]
    record.losses = _floats(record.losses)
    record.metrics = _floats(record.metrics)
    record.seconds = _floats(record.seconds)
    if record.evaluation is not None:
        record.evaluation["metrics"] = _floats(record.evaluation["metrics"])


def _floats(numbers: dict[str, Any]) -> dict[str, float]:
    return {name: float(number) for name, number in numbers.items()}


def contents_in(directory: str) -> dict[str, bytes]:
    """Returns the status files of a folder by path; none if there is no such folder."""
    paths = [files.join(directory, name) for name in files.names_in(directory) if _NAME.fullmatch(name)]
    return {path: files.read(path, MOST_BYTES) for path in paths}
