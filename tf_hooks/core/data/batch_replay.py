"""Reading past batches that a run has used already."""

from __future__ import annotations

import enum
import itertools
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_hooks.common import log
from tf_hooks.common.formatting import duration
from tf_hooks.core.api import activity
from tf_hooks.core.api.values import Nest
from tf_hooks.core.data import bad_records, digests
from tf_hooks.core.data.training_input import Shares
from tf_hooks.core.tf_internals import saveable_iterators

_LONGEST_CHUNK, _CHUNK_SECS = 256, 0.2
_FIRST_LINE_SECS, _LINE_SECS = 2.0, 60.0


class Likeness(enum.IntEnum):
    """How a replay's batches compare with those that were marked."""

    SAME = 0
    #: Some tensor of each batch is the same, as the labels are under another augmentation.
    PARTLY = 1
    OTHER = 2


class ReplayOutcome(NamedTuple):
    #: The batches of the pass that the iterator is past.
    reached: int
    likeness: Likeness
    #: The batch at which it stopped, since it was not alike.
    unlike: Nest | None = None


class ReplayLog:
    """Says how far a replay has come, ever more seldom, and tells the watchdog that the run is getting on."""

    def __init__(self, first: int, last: int) -> None:
        self._first, self._last = first, last
        self._activity = activity.of_this_thread()
        self.started = time.monotonic()
        self._next_line_secs = _FIRST_LINE_SECS

    def note(self, reached: int) -> None:
        """Any thread may call it."""
        if self._activity is not None:
            self._activity.note_progress()
        secs = time.monotonic() - self.started
        if secs >= self._next_line_secs and self._first < reached < self._last:
            self._next_line_secs = secs + min(secs, _LINE_SECS)
            left = duration(secs * (self._last - reached) / (reached - self._first))
            log.info(f"Replaying the data: {reached:,} of {self._last:,} batches are done, and about {left} is left.")


class BatchReplay:
    """Each worker reads its own pipeline, with no collective op.

    Args:
        iterator: Is past `first` batches of its pass.
        first: Those.
        mark_of: Returns a batch's digests, as they were taken for the marks.
        errors: How many bad records the run has passed over on the way.
    """

    def __init__(
        self, iterator: Iterator[Nest], first: int, mark_of: Callable[[Nest], list[int]], errors: int = 0
    ) -> None:
        self._errors_left = errors
        self._local, self._shares = saveable_iterators.local_part(iterator)
        self._reached, self._mark_of = first, mark_of
        self._chunk = 1
        self._skip_in_graph: Callable[..., tf.Tensor] | None = None

    def to(
        self, last: int, marks: Mapping[int, Sequence[int]], tolerated: Likeness, limit_secs: float | None
    ) -> ReplayOutcome:
        """Stops early at a batch that is less alike than `tolerated`, or when the time is up."""
        progress, worst = ReplayLog(self._reached, last), Likeness.SAME
        deadline = progress.started + (math.inf if limit_secs is None else limit_secs)
        marked = [count for count in sorted(marks) if self._reached < count <= last]
        telling = varying(marks.values())
        for count in [*marked, last + 1]:
            while self._reached < count - 1:
                if time.monotonic() >= deadline:
                    return ReplayOutcome(self._reached, worst)
                self._skip(min(self._chunk, count - 1 - self._reached))
                progress.note(self._reached)
            if count <= last:
                batch, likeness = self._compare(marks[count], telling)
                worst = max(worst, likeness)
                if likeness > tolerated:
                    return ReplayOutcome(self._reached, worst, batch)
                self._reached += 1
                progress.note(self._reached)
        return ReplayOutcome(self._reached, worst)

    def _skip(self, batches: int) -> None:
        """A worker's share may end before the others' do, so an end is for the marks to tell."""
        started, count = time.monotonic(), batches * (self._shares or 1)
        if batches < 16 or self._errors_left or not hasattr(self._local, "get_next_as_optional"):
            for _ in range(batches):
                self._next_shares()
        else:
            if self._skip_in_graph is None:
                # TensorFlow warns when one piece of code is traced often, unless each trace is asked for by name.
                function = tf.function(_skip_in_graph, autograph=False)
                self._skip_in_graph = function.get_concrete_function(self._local, tf.TensorSpec((), tf.int32))
            self._skip_in_graph(self._local, tf.constant(count))
        self._reached += batches
        is_quick = time.monotonic() - started < _CHUNK_SECS
        self._chunk = min(2 * self._chunk, _LONGEST_CHUNK) if is_quick else max(1, self._chunk // 2)

    def _next_shares(self) -> list[Nest]:
        while True:
            try:
                return list(itertools.islice(self._local, self._shares or 1))
            except tf.errors.OpError as error:
                if not self._errors_left or not bad_records.caused_by_data(error):
                    raise
                self._errors_left -= 1

    def _compare(self, expected: Sequence[int], telling: list[int]) -> tuple[Nest | None, Likeness]:
        shares = self._next_shares()
        batch = Shares(shares) if self._shares else next(iter(shares), None)
        found = self._mark_of(batch) if shares else []
        pairs = list(itertools.zip_longest(found, expected, fillvalue=digests.NOTHING))
        if all(one == other for one, other in pairs):
            return batch, Likeness.SAME
        is_partly_the_same = any(pairs[index][0] == pairs[index][1] for index in telling)
        return batch, Likeness.PARTLY if is_partly_the_same else Likeness.OTHER


def varying(marks: Collection[Sequence[int]]) -> list[int]:
    """Returns the indices of the tensors that can tell one batch from another."""
    columns = enumerate(zip(*marks, strict=False))
    return [index for index, column in columns if len(set(column)) > 1 or len(marks) == 1]


def _skip_in_graph(iterator: tf.data.Iterator, count: tf.Tensor) -> tf.Tensor:
    def body(done: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        found = iterator.get_next_as_optional().has_value()
        return done + tf.cast(found, tf.int32), found

    return tf.while_loop(lambda done, found: found & (done < count), body, (tf.constant(0), tf.constant(True)))[0]
