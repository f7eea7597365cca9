"""Rounds of messages between workers. With one worker, each call returns at once."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import tensorflow as tf

from tf_hooks.common import codec
from tf_hooks.core.api.activity import Doing
from tf_hooks.core.workers import messages
from tf_hooks.core.workers.messages import Alarm, Mailbox, WorkerError

#: JSON values and arrays.
Payload: TypeAlias = Any

BETWEEN_STEPS = "between two steps"
_POLL_SECS = 1.0
_LAST_WORD_SECS = 10.0
# A longer message goes through a collective op, and the round holds only its length.
_LONGEST_MESSAGE = 2**18


class Rounds:
    """In a round, each worker says one thing and hears all.

    Each sends its message to the first worker, which sends back one digest of all. So a round takes a number of
    messages in proportion to the workers.

    A hook on one worker may need something of the others, such as their part of a checkpoint. It asks for that
    service in place of its next statement, and the others answer from wherever they wait.

    Args:
        mailbox: None for a worker that is alone.
        alarm: Returns what has gone wrong on another worker, once that is known.
        name: That of the run, such as "evaluate". Workers that meet in a round must be in runs of one name.
    """

    def __init__(
        self, mailbox: Mailbox | None = None, alarm: Callable[[], Alarm | None] = lambda: None, name: str = ""
    ) -> None:
        self.rank, self.size = (0, 1) if mailbox is None else (mailbox.rank, mailbox.size)
        self._shared = mailbox
        self._alarm = alarm
        self._name = name
        self._services: dict[str, Callable[..., Payload]] = {}

    @property
    def _mailbox(self) -> Mailbox:
        assert self._shared is not None
        return self._shared

    @property
    def names(self) -> list[str]:
        """Those of the workers of a cluster, by rank."""
        return self._mailbox.names

    def offer(self, name: str, service: Callable[..., Payload]) -> None:
        """Makes a function one that any worker can `call`."""
        self._services[name] = service

    def exchange(self, value: Payload = None, stage: str = BETWEEN_STEPS) -> list[Payload]:
        """Returns every worker's `value`, by rank. All must be at the same `stage` of their run."""
        if self.size == 1:
            return [value]
        while True:
            heard = self._gather({"value": value, "at": f"{stage} of {self._name}"})
            if not self._serve(heard):
                self._require_one_place([message["at"] for message in heard])
                return [message["value"] for message in heard]

    def anyone(self, claim: bool) -> bool:
        """Returns whether any worker makes the claim."""
        return any(self.exchange(bool(claim)))

    def call(self, service: str, *arguments: Hashable) -> list[Payload]:
        """Runs a service on every worker, and returns their results by rank."""
        if self.size == 1:
            return [self._services[service](*arguments)]
        request = (service, *arguments)
        return self._serve(self._gather({"request": request}))[request]

    def raise_if_alarmed(self) -> None:
        """Raises what has gone wrong on another worker. A run that is being abandoned is left where it is."""
        alarm = self._alarm()
        if alarm is not None and alarm.status is None:
            raise WorkerError(alarm.reason)

    # After an error.

    def announce(self, error: BaseException) -> None:
        """Tells those who wait in a round that this worker is leaving."""
        if self.size > 1 and not isinstance(error, WorkerError):
            text = codec.dumps({"error": messages.failed(self._mailbox, error).reason})
            self._mailbox.put(_key(self._mailbox.next_round(), self.rank), _digest([text]) if self.rank == 0 else text)

    def leave_word(self, topic: str, value: Payload = None) -> None:
        """Leaves a last message, and waits for nobody."""
        self._mailbox.put(f"{topic}/{self.rank}", codec.dumps(value))

    def last_words(self, topic: str, wait_secs: float = _LAST_WORD_SECS) -> list[Payload] | None:
        """Returns what each worker gave `leave_word`; None if one is gone, or stuck."""
        deadline = time.monotonic() + wait_secs
        words: list[Payload] = []
        while len(words) < self.size:
            try:
                text = self._mailbox.get(f"{topic}/{len(words)}", _POLL_SECS)
            except tf.errors.OpError:
                return None
            alarm = self._alarm()
            if text is not None:
                words.append(codec.loads(text))
            elif time.monotonic() > deadline or (alarm is not None and alarm.is_gone):
                return None
        return words

    # Rounds.

    def _serve(self, heard: list[dict[str, Payload]]) -> dict[tuple[Hashable, ...], list[Payload]]:
        """Does what any worker has asked for, each thing once, and returns all workers' results."""
        results = {}
        for message in heard:
            request = message.get("request")
            if request is not None and request not in results:
                service, *arguments = request
                results[request] = self.exchange(self._services[service](*arguments))
        return results

    def _require_one_place(self, places: list[str]) -> None:
        for rank, place in enumerate(places):
            if place != places[0]:
                raise WorkerError(
                    f"The workers have gone different ways: {self.names[0]} is {places[0]}, and {self.names[rank]} is "
                    f"{place}. Give all the same epochs and validation, and call evaluate and predict on all. For "
                    "an evaluation on the chief alone, use InMemoryEvaluatorHook or session.evaluate."
                )

    def _gather(self, mine: dict[str, Payload]) -> list[dict[str, Payload]]:
        with Doing("workers"):
            text = codec.dumps(mine)
            texts = self._swap(text if len(text) <= _LONGEST_MESSAGE else codec.dumps({"length": len(text)}))
            decoded = {distinct: dict(codec.loads(distinct)) for distinct in set(texts)}
            heard = [decoded[one] for one in texts]
            for message in heard:
                if "error" in message:
                    raise WorkerError(message["error"])
            for rank, message in enumerate(heard):
                if "length" in message:
                    sent = self._mailbox.broadcast(text.encode() if rank == self.rank else None, message["length"])
                    heard[rank] = mine if rank == self.rank else dict(codec.loads(sent.decode()))
        heard[self.rank] = mine
        return heard

    def _swap(self, text: str) -> list[str]:
        """Returns every worker's text."""
        number = self._mailbox.next_round()
        if self.rank != 0:
            self._mailbox.put(_key(number, self.rank), text)
            common, exceptions = json.loads(self._wait_for(_key(number, 0)))
            return [exceptions.get(str(rank), common) for rank in range(self.size)]
        texts = [text, *(self._wait_for(_key(number, rank)) for rank in range(1, self.size))]
        self._mailbox.put(_key(number, 0), _digest(texts))
        # Whoever has spoken in this round has read the one before. Deleting a key deletes all under it.
        self._mailbox.delete(_key(number - 1))
        return texts

    def _wait_for(self, key: str) -> str:
        # A live worker may take any time, for instance to evaluate.
        while True:
            try:
                text = self._mailbox.get(key, _POLL_SECS)
            except tf.errors.OpError as error:
                self.raise_if_alarmed()
                raise WorkerError(messages.gone(self._mailbox, 0).reason) from error
            if text is not None:
                return text
            self.raise_if_alarmed()


def _digest(texts: list[str]) -> str:
    """Most workers say the same, and that is said once."""
    common = texts[-1]
    return json.dumps([common, {rank: text for rank, text in enumerate(texts) if text != common}])


def _key(round_number: int, *rank: int) -> str:
    return "/".join(map(str, ("round", round_number, *rank)))
