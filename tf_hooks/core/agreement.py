"""Decisions across workers. With one worker, each call returns at once."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_hooks.common import codec, log
from tf_hooks.core.bridge import coordination

_POLL_SECS = 2.0
_REMINDER_SECS = 60.0
_LAST_WORD_SECS = 10.0
# Every worker counts the same rounds, through all the runs of its process.
_rounds = itertools.count()


class WorkerError(RuntimeError):
    """Another worker has failed or is gone."""


class Agreement:
    """Rounds in which each worker says one thing and hears all.

    A hook on one worker may need something of the others, such as their part of a checkpoint. It asks in
    place of its next statement, and the others answer from wherever they wait. So no worker may enter a
    collective op after calling a hook without a round in between.
    """

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self.rank, self.size = coordination.rank_and_size(strategy)
        self.services: dict[str, Callable[..., Any]] = {}
        self._strategy = strategy
        self._round = 0

    def exchange(self, value: Any = None) -> list[Any]:
        """Returns every worker's `value`, by rank."""
        if self.size == 1:
            return [value]
        while True:
            messages = self._gather({"value": value})
            if not self._serve(messages):
                return [message["value"] for message in messages]

    def call(self, service: str, *arguments: Any) -> list[Any]:
        """Runs a service on every worker, and returns their results by rank."""
        if self.size == 1:
            return [self.services[service](*arguments)]
        request = (service, *arguments)
        return self._serve(self._gather({"request": request}))[request]

    def _serve(self, messages: list[Any]) -> dict[Any, list[Any]]:
        requests = dict.fromkeys(message["request"] for message in messages if "request" in message)
        return {request: self.exchange(self.services[request[0]](*request[1:])) for request in requests}

    def announce(self, error: BaseException) -> None:
        """Tells the others that this worker is leaving."""
        if self.size > 1 and not isinstance(error, WorkerError):
            with contextlib.suppress(tf.errors.OpError):
                self._post({"error": f"{type(error).__name__}: {error}"[:2000]})

    def leave_word(self, value: Any) -> None:
        """Follows an error, on every worker: leaves a last message, and waits for nobody."""
        with contextlib.suppress(tf.errors.OpError):
            self._post({"value": value})

    def last_words(self) -> list[Any] | None:
        """Returns what each worker gave `leave_word`; None if one is gone, or stuck in a step."""
        deadline, words = time.monotonic() + _LAST_WORD_SECS, []
        with contextlib.suppress(tf.errors.OpError):
            for rank in range(self.size):
                text = coordination.get(f"tf_hooks/{self._round}/{rank}", max(0.1, deadline - time.monotonic()))
                if text is None:
                    return None
                words.append(codec.loads(text).get("value"))
            return words
        return None

    def close(self) -> None:
        """Keeps the first worker, whose process holds the messages, until the rest have read the last round."""
        if self.size > 1:
            with contextlib.suppress(tf.errors.OpError, WorkerError):
                self._post({})
                for rank in range(1, self.size) if self.rank == 0 else ():
                    self._wait_for(rank)

    def _post(self, message: Any) -> None:
        self._round = next(_rounds)
        coordination.put(f"tf_hooks/{self._round}/{self.rank}", codec.dumps(message))

    def _gather(self, message: Any) -> list[Any]:
        try:
            self._post(message)
            messages = [message if rank == self.rank else self._wait_for(rank) for rank in range(self.size)]
            # Whoever speaks in this round has read the one before.
            coordination.delete(f"tf_hooks/{self._round - 1}/{self.rank}")
        except tf.errors.OpError as error:
            raise WorkerError(f"Lost contact with {self._name(0)}. Restart all tasks to resume.") from error
        for rank, received in enumerate(messages):
            if "error" in received:
                raise WorkerError(f"{self._name(rank)} failed with {received['error']}")
        return messages

    def _wait_for(self, rank: int) -> Any:
        # A live worker may take any time, for instance to evaluate.
        reminder = time.monotonic() + _REMINDER_SECS
        while (text := coordination.get(f"tf_hooks/{self._round}/{rank}", _POLL_SECS)) is None:
            if coordination.is_gone(self._name(rank)):
                raise WorkerError(f"{self._name(rank)} is gone. Restart all tasks to resume.")
            if time.monotonic() > reminder:
                reminder += _REMINDER_SECS
                log.info(f"Waiting for {self._name(rank)}, which is alive and busy.")
        return codec.loads(text)

    def _name(self, rank: int) -> str:
        return coordination.task_names(self._strategy)[rank]


def sum_over_workers(strategy: tf.distribute.Strategy, value: tf.Tensor) -> tf.Tensor:
    """Adds up one tensor per worker with a collective op, traced or eager."""
    local = len(strategy.extended.worker_devices)
    parts = strategy.experimental_distribute_values_from_function(
        lambda context: tf.zeros_like(value) if context.replica_id_in_sync_group % local else value
    )
    return tf.reshape(strategy.reduce("SUM", parts, axis=None), tf.shape(value))


def in_batch_order(by_worker: list[list[Any]]) -> list[Any]:
    """Puts each worker's per-replica parts in the order in which `tf.distribute` cut the batch."""
    return [part for parts in zip(*by_worker, strict=True) for part in parts]
