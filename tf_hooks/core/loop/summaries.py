"""The event files of one run: one for each folder, since TensorBoard follows only the newest file there."""

from __future__ import annotations

import os
import time

from tf_hooks.common import events, files
from tf_hooks.core.api.monitor import ScalarListener


class EventWriters:
    """`publish` gets the scalars in any event that a hook has made itself."""

    def __init__(self, publish: ScalarListener) -> None:
        self._publish = publish
        self._writers: dict[str, events.EventWriter] = {}
        self._start_time = time.time()
        self._first_step: int | None = None

    def train_from(self, step: int) -> None:
        """Makes readers drop what earlier runs wrote about the steps after this one."""
        self._first_step = step

    def of(self, directory: str) -> events.EventWriter:
        key = os.path.realpath(directory) if files.is_local(directory) else directory.rstrip("/")
        if key not in self._writers:
            self._writers[key] = events.EventWriter(directory, self._first_step, self._start_time, self._publish)
        return self._writers[key]

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()
        self._first_step = None
