"""Rounds of messages between workers. With one worker, each call returns at once."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeAlias

import tensorflow as tf

from tf_hooks.common import codec, log

#: JSON values and arrays.
Payload: TypeAlias = Any

_POLL_SECS = 2.0
_REMINDER_SECS = 60.0
_LAST_WORD_SECS = 10.0


class WorkerError(RuntimeError):
    """Another worker has failed or is gone."""


class Mailbox(Protocol):
    """A store of texts by key that all workers reach. Its calls raise `tf.errors.OpError` once it is gone."""

    rank: int
    size: int

    def next_round(self) -> int: ...

    def put(self, key: str, value: str) -> None: ...

    def get(self, key: str, timeout_secs: float) -> str | None: ...

    def delete(self, key: str) -> None: ...

    def name_of(self, rank: int) -> str: ...

    def is_gone(self, rank: int) -> bool: ...


class Agreement:
    """In a round, each worker says one thing and hears all.

    A hook on one worker may need something of the others, such as their part of a checkpoint. It asks for that
    service in place of its next statement, and the others answer from wherever they wait.
    """

    def __init__(self, mailbox: Mailbox) -> None:
        self.rank, self.size = mailbox.rank, mailbox.size
        self._mailbox = mailbox
        self._services: dict[str, Callable[..., Payload]] = {}
        self._round = 0

    def offer(self, name: str, service: Callable[..., Payload]) -> None:
        """Makes a function one that any worker can `call`."""
        self._services[name] = service

    def exchange(self, value: Payload = None) -> list[Payload]:
        """Returns every worker's `value`, by rank."""
        if self.size == 1:
            return [value]
        while True:
            messages = self._gather({"value": value})
            if not self._serve(messages):
                return [message["value"] for message in messages]

    def anyone(self, claim: bool) -> bool:
        """Returns whether any worker makes the claim."""
        return any(self.exchange(bool(claim)))

    def call(self, service: str, *arguments: Hashable) -> list[Payload]:
        """Runs a service on every worker, and returns their results by rank."""
        if self.size == 1:
            return [self._services[service](*arguments)]
        request = (service, *arguments)
        return self._serve(self._gather({"request": request}))[request]

    def announce(self, error: BaseException) -> None:
        """Tells the others that this worker is leaving."""
        if self.size > 1 and not isinstance(error, WorkerError):
            with contextlib.suppress(tf.errors.OpError):
                self._post({"error": f"{type(error).__name__}: {error}"[:2000]})

    def leave_word(self, value: Payload) -> None:
        """Follows an error, on every worker: leaves a last message, and waits for nobody."""
        with contextlib.suppress(tf.errors.OpError):
            self._post({"value": value})

    def last_words(self) -> list[Payload] | None:
        """Returns what each worker gave `leave_word`; None if one is gone, or stuck in a step."""
        deadline, words = time.monotonic() + _LAST_WORD_SECS, []
        for rank in range(self.size):
            try:
                text = self._mailbox.get(_key(self._round, rank), max(0.1, deadline - time.monotonic()))
            except tf.errors.OpError:
                return None
            if text is None:
                return None
            words.append(codec.loads(text).get("value"))
        return words

    def close(self) -> None:
        """Keeps the first worker, whose process holds the messages, until the rest have read the last round."""
        if self.size == 1:
            return
        with contextlib.suppress(tf.errors.OpError, WorkerError):
            self._post({})
            if self.rank == 0:
                for rank in range(1, self.size):
                    self._wait_for(rank)

    def _serve(self, messages: list[dict[str, Payload]]) -> dict[tuple[Hashable, ...], list[Payload]]:
        """Does what any worker has asked for, each thing once, and returns all workers' results."""
        results = {}
        for message in messages:
            request = message.get("request")
            if request is not None and request not in results:
                service, *arguments = request
                results[request] = self.exchange(self._services[service](*arguments))
        return results

    def _post(self, message: dict[str, Payload]) -> None:
        text = codec.dumps(message)
        self._round = self._mailbox.next_round()
        self._mailbox.put(_key(self._round, self.rank), text)

    def _gather(self, mine: dict[str, Payload]) -> list[dict[str, Payload]]:
        try:
            self._post(mine)
            messages = [mine if rank == self.rank else self._wait_for(rank) for rank in range(self.size)]
            # Whoever speaks in this round has read the one before.
            self._mailbox.delete(_key(self._round - 1, self.rank))
        except tf.errors.OpError as error:
            raise WorkerError(f"Lost contact with {self._mailbox.name_of(0)}. Restart all tasks to resume.") from error
        for rank, message in enumerate(messages):
            if "error" in message:
                raise WorkerError(f"{self._mailbox.name_of(rank)} failed with {message['error']}")
        return messages

    def _wait_for(self, rank: int) -> dict[str, Payload]:
        # A live worker may take any time, for instance to evaluate.
        reminder = time.monotonic() + _REMINDER_SECS
        while True:
            text = self._mailbox.get(_key(self._round, rank), _POLL_SECS)
            if text is not None:
                return dict(codec.loads(text))
            if self._mailbox.is_gone(rank):
                raise WorkerError(f"{self._mailbox.name_of(rank)} is gone. Restart all tasks to resume.")
            if time.monotonic() > reminder:
                reminder += _REMINDER_SECS
                log.info(f"Waiting for {self._mailbox.name_of(rank)}, which is alive and busy.")


def _key(round_number: int, rank: int) -> str:
    return f"tf_hooks/{round_number}/{rank}"
