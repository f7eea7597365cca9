"""What to do while a store is down: wait for it, or go on without it."""

from __future__ import annotations

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from tf_hooks.common import log, threads
from tf_hooks.common.formatting import duration
from tf_hooks.storage import files
from tf_hooks.storage.backend import RefusedError, StorageError

T = TypeVar("T")
LONGEST_SECS = 3600.0
_FIRST_PAUSE_SECS, _LONGEST_PAUSE_SECS = 0.5, 10.0
_ANSWER_SECS, _REST_FACTOR = 3.0, 10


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


class NoAnswerError(StorageError):
    """A call was given up or not made, since the folder hangs or has just failed."""


class Impatience:
    """Lets the training thread use a folder for what a run can do without. One that fails or hangs costs it little."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._thread: threading.Thread | None = None
        self._next_try_at = 0.0

    def call(self, action: Callable[[], T]) -> T:
        """Waits for `action` for as long as the store answers other requests.

        Raises:
            StorageError: If the action fails.
            NoAnswerError: If it is stuck. Also at once, while it stays so, and for ten times as long as a failure took.
        """
        started = time.monotonic()
        if started < self._next_try_at or (self._thread is not None and self._thread.is_alive()):
            raise NoAnswerError(f"The store of {self._folder} has just failed")
        try:
            return self._while_it_answers(action)
        except StorageError:
            self._next_try_at = started + _REST_FACTOR * (time.monotonic() - started)
            raise

    def _while_it_answers(self, action: Callable[[], T]) -> T:
        outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

        def act() -> None:
            try:
                outcome.set_result(action())
            except BaseException as error:
                outcome.set_exception(error)

        thread = self._thread = threads.start("storage", act)
        while True:
            thread.join(_ANSWER_SECS)
            if not thread.is_alive():
                return outcome.result()
            if not self._answers() and thread.is_alive():
                raise NoAnswerError(f"The store of {self._folder} does not answer")

    def _answers(self) -> bool:
        answered = threading.Event()

        def ask() -> None:
            with contextlib.suppress(OSError):
                files.exists(self._folder)
                answered.set()

        threads.within(_ANSWER_SECS, "storage", ask)
        return answered.is_set()
