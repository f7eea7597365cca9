"""What rounds and heartbeats share: the mailbox, and the error for a worker that has failed."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import tensorflow as tf

from tf_hooks.common import log

RESTART = "Restart all tasks to resume."


class WorkerError(RuntimeError):
    """Another worker has failed or is gone, or the workers have gone different ways."""


class Alarm(NamedTuple):
    """Why the workers cannot go on together."""

    reason: str
    #: Whether a process is dead or frozen.
    is_gone: bool = False
    #: If the run is being abandoned: the status with which every worker exits, and the time that it has to save.
    status: int | None = None
    within_secs: float = 0.0


class Mailbox(Protocol):
    """A store of texts by key that all workers reach. `get` raises `tf.errors.OpError` once it is gone."""

    rank: int
    size: int
    names: list[str]

    def next_round(self) -> int: ...

    def put(self, key: str, value: str) -> None: ...

    def get(self, key: str, timeout_secs: float) -> str | None: ...

    def delete(self, key: str) -> None:
        """Deletes the keys under it too."""

    def broadcast(self, content: bytes | None, length: int) -> bytes:
        """Returns the content that one worker gives, without the store. All workers call this together."""

    def is_gone(self, rank: int) -> bool: ...


def gone(mailbox: Mailbox, rank: int) -> Alarm:
    name = mailbox.names[rank]
    return Alarm(f"{name} is gone: its process has ended, is frozen or cannot be reached. {RESTART}", is_gone=True)


def failed(mailbox: Mailbox, error: BaseException) -> Alarm:
    """Returns what the others are to hear of this worker's error."""
    if isinstance(error, WorkerError):
        return Alarm(str(error))
    said = log.first_line(error) if isinstance(error, tf.errors.OpError) else str(error)
    return Alarm(f"{mailbox.names[mailbox.rank]} failed with {type(error).__name__}: {said}"[:2000])
