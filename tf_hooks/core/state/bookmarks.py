"""A position in the data, as a checkpoint holds it."""

from __future__ import annotations

import dataclasses
import time
from typing import Any

import numpy as np
import tensorflow as tf

from tf_hooks.common import log
from tf_hooks.core.api.activity import Doing
from tf_hooks.core.runtime import iterators
from tf_hooks.core.state import randomness, skipping
from tf_hooks.core.state.cursor import DataCursor
from tf_hooks.core.state.randomness import RandomState

# Up to this many batches a replay is quick, so "auto" saves only an iterator that is cheap.
_SHORT_REPLAY = 1000
_CHEAP_SECS, _CHEAP_BYTES = 0.5, 32 * 2**20
# "auto" saves none that is larger, such as one with a whole `cache()` in it.
_MOST_BYTES = 2**30
_TRIES_AT_REST = 50


@dataclasses.dataclass
class Bookmark:
    """The fields with a default are those that format 1 may lack."""

    epoch: int
    batch: int
    in_epoch: bool
    finished: bool
    #: `steps_per_epoch`, and the batches in the data.
    lengths: list[int | None]
    has_iterator: bool
    iterators_made: int
    consumed: int
    epochs_ended: int
    epochs_ended_at_first_batch: int
    #: The fingerprint of the last batch used.
    last_batch: list[Any] | None
    iterator: np.ndarray | None
    #: False if the input has state beside the iterator and `variables`, such as that of a random op.
    iterator_is_whole: bool = True
    walk: str = "epochs"
    batch_size: int | None = None
    outline: str | None = None
    times_lost: int = 0
    variables: list[np.ndarray] = dataclasses.field(default_factory=list)
    dials: list[list[np.ndarray]] = dataclasses.field(default_factory=list)
    variables_at_first_batch: list[np.ndarray] = dataclasses.field(default_factory=list)
    random_at_first_batch: RandomState = dataclasses.field(default_factory=dict)
    random_at_edges: dict[int, RandomState] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Bookmark:
        fields = dict(saved)
        of_format_1 = fields.pop("random_state", None)
        if of_format_1 is not None:
            fields["random_at_first_batch"] = randomness.of_python(of_format_1)
        return cls(**fields)

    def as_saved(self) -> dict[str, Any]:
        return dict(vars(self))


class Bookmarker:
    """Takes the bookmarks of one cursor, and learns what its iterator costs to save."""

    def __init__(self, cursor: DataCursor) -> None:
        self._cursor, self._reader, self._input = cursor, cursor.reader, cursor.input
        self._has_outside_state = self._is_dear = self._is_too_large = False
        #: Reading an iterator's state waits for any batch that it is making, and so hangs if that does.
        self._is_reading = False

    def take(self, method: str, last_batch: list[tf.Tensor] | None) -> Bookmark:
        cursor, reader = self._cursor, self._reader
        started = cursor.consumed > 0
        is_at_the_end = cursor.epoch == cursor.epochs - 1 and cursor.left == 0
        bookmark = Bookmark(
            epoch=cursor.epoch,
            batch=cursor.position,
            in_epoch=cursor.in_epoch,
            finished=cursor.epoch >= cursor.epochs or is_at_the_end,
            lengths=[self._input.steps_per_epoch, self._input.num_batches],
            has_iterator=reader.iterator is not None,
            iterators_made=reader.iterators_made,
            consumed=cursor.consumed,
            epochs_ended=reader.epochs_ended,
            epochs_ended_at_first_batch=cursor.outset.epochs_ended if started else reader.epochs_ended,
            last_batch=skipping.fingerprint(last_batch) if last_batch and started else None,
            iterator=None,
            walk=self._input.walk,
            batch_size=self._input.batch_size,
            outline=self._input.pipeline.outline,
            times_lost=cursor.times_lost,
            variables=reader.read_variables(),
            dials=reader.read_dials(),
            variables_at_first_batch=cursor.outset.variables,
            random_at_first_batch=cursor.outset.random,
            random_at_edges=dict(reader.random_at_edges),
        )
        return self.with_iterator(bookmark, method)

    def with_iterator(self, bookmark: Bookmark, method: str) -> Bookmark:
        """Adds the iterator, if `method` wants it and it has not moved since the bookmark was taken."""
        has_moved = (bookmark.iterators_made, bookmark.consumed) != (self._reader.iterators_made, self._cursor.consumed)
        if has_moved or self._cursor.has_read_ahead or not bookmark.consumed or not self._wants_iterator(method):
            return bookmark
        if self._is_reading:
            return bookmark
        self._is_reading = True
        with Doing("hooks", "the input, whose position is being saved"):
            state, variables, is_at_rest = self._read_iterator_and_variables()
        self._is_reading = False
        if state is None:
            if method == "iterator":
                log.warn("data_position='iterator' cannot save this input's iterator, so a resume will replay it.")
            return bookmark
        is_whole = not self._has_outside_state or (is_at_rest and self._has_only_variables_outside())
        return dataclasses.replace(bookmark, iterator=state, variables=variables, iterator_is_whole=is_whole)

    def _wants_iterator(self, method: str) -> bool:
        if method != "auto":
            return method == "iterator"
        is_quick_to_replay = self._cursor.consumed <= _SHORT_REPLAY or self._input.kind == "arrays"
        return not (self._is_too_large or (self._is_dear and is_quick_to_replay))

    def _read_iterator_and_variables(self) -> tuple[np.ndarray | None, list[np.ndarray], bool]:
        """The input changes both until its buffers are full. The last result says whether the two go together."""
        for _ in range(_TRIES_AT_REST):
            before, state, after = self._reader.read_variables(), self._serialize(), self._reader.read_variables()
            if all(map(np.array_equal, before, after)):
                return state, after, True
            if self._is_dear:
                break
        return state, after, False

    def _serialize(self) -> np.ndarray | None:
        if self._input.kind == "python":
            return None
        started, state = time.monotonic(), None
        if not self._has_outside_state:
            state = iterators.serialize(self._reader.iterator)
        if state is None:
            state = iterators.serialize(self._reader.iterator, ignore_outside_state=True)
            self._has_outside_state |= state is not None
        if state is not None:
            self._is_dear |= len(state) > _CHEAP_BYTES or time.monotonic() - started > _CHEAP_SECS
            self._is_too_large |= len(state) > _MOST_BYTES
        return state

    def _has_only_variables_outside(self) -> bool:
        pipeline = self._input.pipeline
        if not pipeline.stages or pipeline.usage.random_ops or pipeline.usage.calls_python:
            return False
        return not pipeline.usage.writes_to_tables and self._reader.keeps_all_variables
