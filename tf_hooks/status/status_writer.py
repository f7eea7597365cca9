"""Writes one task's status file."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from tf_hooks.cluster import run_config
from tf_hooks.cluster.run_config import RunConfig
from tf_hooks.common import log, threads
from tf_hooks.common.format_versions import FormatVersionError
from tf_hooks.core.api.monitor import StallError
from tf_hooks.status import processes, status_format
from tf_hooks.status.status_format import StatusRecord
from tf_hooks.storage import files
from tf_hooks.storage.best_effort import BestEffort

_LAST_WRITE_SECS = 10.0


class StatusFile:
    """Its methods touch storage, so they are for a thread other than the one that trains; `close` starts its own.

    Args:
        directory: The job's folder.
        config: This task's.
        every_secs: How often `write` will be called.
    """

    def __init__(self, directory: str, config: RunConfig, every_secs: float) -> None:
        self.every_secs = every_secs
        self.started = time.time()
        self._task, self._is_chief = run_config.task_name(config), bool(config.is_chief)
        self.directory, self._name = directory, status_format.name_of(self._task, self._is_chief)
        self._path = files.join(directory, self._name)
        self._best_effort = BestEffort(f"the status to {directory}")
        self._writing = threading.Lock()
        self._is_closed = False

    def record(self, **fields: Any) -> StatusRecord:
        machine, now = processes.this_machine(), time.time()
        return StatusRecord(
            self._task, self._is_chief, machine, os.getpid(), self.started, now, self.every_secs, **fields
        )

    def take_over(self) -> StatusRecord | None:
        """Returns what this task's last run wrote, and removes what a kill has left of a write."""
        for name in files.names_in(self.directory):
            if files.is_temporary(name, self._name):
                files.discard(files.join(self.directory, name))
        content = files.read_if_there(self._path, status_format.MOST_BYTES)
        with contextlib.suppress(ValueError, FormatVersionError):
            return status_format.parse(content or b"", self._path)
        return None

    def write(self, make: Callable[[], StatusRecord], *, is_last: bool = False) -> None:
        with self._writing, self._best_effort:
            if not self._is_closed:
                self._is_closed = is_last
                content = make().as_bytes()
                if files.is_local(self.directory):
                    files.make_folder(self.directory)
                files.write_atomically(self._path, content)

    def close(self, make: Callable[[], StatusRecord]) -> None:
        threads.within(_LAST_WRITE_SECS, "status", lambda: self.write(make, is_last=True))


def ending_of(error: BaseException) -> tuple[str, str]:
    """Returns the state and the reason."""
    if isinstance(error, StallError):
        return "failed", log.first_line(error) + "."
    if isinstance(error, KeyboardInterrupt):
        return "interrupted", "SIGINT has ended it."
    if isinstance(error, SystemExit):
        for number in signal.Signals:
            if error.code == 128 + number:
                return "interrupted", f"{number.name} has ended it."
    return "failed", f"{type(error).__name__}: {log.first_line(error)}."
