"""The event files of one run: one for each folder, since TensorBoard follows only the newest file there."""

from __future__ import annotations

import time

from tf_hooks.core.api.monitor import Monitor
from tf_hooks.storage import event_files, urls


class EventWriters:
    """Each is flushed on a timer, by a thread of the `monitor`'s."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._writers: dict[str, event_files.EventWriter] = {}
        self._start_time = time.time()
        self._first_step: int | None = None
        # A run that is given up does not get to `close`.
        monitor.at_close(lambda error: self.flush())

    def train_from(self, step: int) -> None:
        """Makes readers drop what earlier runs wrote about the steps after this one."""
        self._first_step = step

    def go_back_to(self, step: int) -> None:
        """Does the same for this run's own steps, after a rollback."""
        for writer in self._writers.values():
            writer.go_back_to(step)

    def of(self, directory: str) -> event_files.EventWriter:
        key = urls.canonical(directory)
        if key not in self._writers:
            writer = event_files.EventWriter(
                directory, self._first_step, self._start_time, self._monitor.publish_scalars
            )
            self._writers[key] = writer
            self._monitor.every(writer.flush_secs, writer.flush)
        return self._writers[key]

    def flush(self, *, wait: bool = True) -> None:
        for writer in list(self._writers.values()):
            writer.flush(wait=wait)

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()
        self._first_step = None
