"""Saves the iterator of a pass, where that is worth its cost."""

from __future__ import annotations

import time
import uuid
from typing import NamedTuple

import numpy as np

from tf_hooks.common import log
from tf_hooks.core.api.activity import Doing
from tf_hooks.core.data import digests, python_objects
from tf_hooks.core.data.cursor import DataCursor
from tf_hooks.core.data.position import InputState, SavedIterator
from tf_hooks.core.tf_internals import iterators
from tf_hooks.core.tf_internals.pipelines import Pipeline

# Up to this many batches a replay is quick, so "auto" saves only an iterator that is cheap.
_SHORT_REPLAY = 1000
_CHEAP_SECS, _CHEAP_BYTES = 0.5, 32 * 2**20
# "auto" saves none that is larger, such as one with a whole `cache()` in it.
_MOST_BYTES = 2**30
_TRIES_AT_REST = 50


class Serialized(NamedTuple):
    name: str
    content: np.ndarray


def name_of(content: np.ndarray, unique: str) -> str:
    """The name holds a checksum, by which a resume tells a file that is damaged."""
    return f"{unique}-{digests.of_hashes(content)}"


def is_intact(name: str, content: np.ndarray) -> bool:
    return name == name_of(content, name.partition("-")[0])


def needs_a_replay(pipeline: Pipeline) -> bool:
    """Returns whether a pipeline has state that no iterator holds, which only making the same batches brings back."""
    if pipeline.draws_in_order or pipeline.usage.writes_to_tables:
        return True
    code = python_objects.holdings_of(pipeline.python_functions(stateful_and_in_order=True))
    return code.draws or code.keeps_state


class IteratorSaver:
    """Learns what the iterator of one cursor costs to save."""

    def __init__(self, cursor: DataCursor) -> None:
        self._cursor, self._reader = cursor, cursor.reader
        self._is_dear = self._is_too_large = False
        #: Reading an iterator's state waits for any batch that it is making, and so hangs if that does.
        self._is_reading = False

    def save(self, method: str) -> Serialized | None:
        """Makes the iterator as it is now the latest saved one of the pass, if `method` wants that and it can be."""
        cursor, current = self._cursor, self._reader.current
        if current is None or not current.consumed or cursor.has_read_ahead or self._is_reading:
            return None
        if self._reader.iterator is None or cursor.destination is not None or not self._wants(method):
            return None
        self._is_reading = True
        with Doing("hooks", "the input, whose position is being saved"):
            content, state, is_at_rest = self._read_iterator_and_state()
        self._is_reading = False
        if content is None:
            if method == "iterator":
                log.warn("data_position='iterator' cannot save this input's iterator, so a resume will replay it.")
            return None
        is_whole = is_at_rest and not needs_a_replay(cursor.input.pipeline)
        if not is_whole and method == "auto" and current.iterator is not None and current.iterator.is_whole:
            return None
        current.iterator = SavedIterator(name_of(content, uuid.uuid4().hex[:8]), current.consumed, state, is_whole)
        return Serialized(current.iterator.name, content)

    def _wants(self, method: str) -> bool:
        tracker = self._reader.tracker
        if tracker is None or tracker.source.can_jump or method not in ("auto", "iterator"):
            return False
        if method == "iterator":
            return True
        is_quick_to_replay = self._cursor.consumed <= _SHORT_REPLAY and tracker.source.shuffles.is_repeatable
        return self._cursor.input.kind != "python" and not (
            self._is_too_large or (self._is_dear and is_quick_to_replay)
        )

    def _read_iterator_and_state(self) -> tuple[np.ndarray | None, InputState, bool]:
        """The input changes both until its buffers are full. The last result says whether the two go together."""
        for _ in range(_TRIES_AT_REST):
            before, content, after = self._reader.state(), self._serialize(), self._reader.state()
            is_at_rest = before.seed_counts == after.seed_counts
            is_at_rest &= all(map(np.array_equal, before.variables, after.variables))
            if is_at_rest or content is None or self._is_dear:
                break
        # Variables that a parallel map changes have no state to come back to.
        has_races = bool(self._cursor.input.pipeline.variables_written_in_parallel)
        return content, after, is_at_rest or has_races

    def _serialize(self) -> np.ndarray | None:
        started, content = time.monotonic(), iterators.serialize(self._reader.iterator)
        if content is not None:
            self._is_dear |= len(content) > _CHEAP_BYTES or time.monotonic() - started > _CHEAP_SECS
            self._is_too_large |= len(content) > _MOST_BYTES
        return content
