"""Waits for an object store that is down to come back."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

from tf_hooks.common import log
from tf_hooks.common.formatting import duration
from tf_hooks.storage import files
from tf_hooks.storage.backend import RefusedError, StorageError

T = TypeVar("T")
LONGEST_SECS = 3600.0
_FIRST_PAUSE_SECS, _LONGEST_PAUSE_SECS = 0.5, 10.0


class Outage:
    """The present outage of one folder's store, if it has one.

    Args:
        folder: The folder.
        meanwhile: A sentence for the log, on what happens until the store is back.
    """

    def __init__(self, folder: str, meanwhile: str) -> None:
        self._folder, self._meanwhile = folder, meanwhile
        #: Any thread may ask.
        self.is_under_way = False
        #: The time that all outages so far have taken.
        self.secs = 0.0
        self._is_given_up = False

    def give_up(self) -> None:
        """Has `outlast` raise at the next failure. Any thread may call it."""
        self._is_given_up = True

    def outlast(self, call: Callable[[], T]) -> T:
        """Repeats a call that the store fails, for up to an hour. A disk's error and a refusal are raised at once."""
        started, pause_secs, slept_secs = time.monotonic(), _FIRST_PAUSE_SECS, 0.0
        try:
            while True:
                try:
                    result = call()
                except StorageError as error:
                    is_too_long = max(slept_secs, time.monotonic() - started) > LONGEST_SECS
                    if is_too_long or self._is_given_up or isinstance(error, RefusedError) or not self._is_in_a_store():
                        raise
                    if not self.is_under_way:
                        self.is_under_way = True
                        cause = log.first_line(error.__cause__ or error)
                        log.event(f"The store of {self._folder} is failing: {cause}. {self._meanwhile}")
                    time.sleep(pause_secs)
                    slept_secs, pause_secs = slept_secs + pause_secs, min(_LONGEST_PAUSE_SECS, 2 * pause_secs)
                    continue
                if self.is_under_way:
                    log.event(f"The store of {self._folder} is back after {duration(time.monotonic() - started)}.")
                return result
        finally:
            self.secs += (time.monotonic() - started) * self.is_under_way
            self.is_under_way = False

    def _is_in_a_store(self) -> bool:
        return not files.abilities(self._folder).is_a_disk
