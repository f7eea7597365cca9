"""Makes the iterators of the training data, tells it of its epochs, and notes the state that each pass starts from."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import tensorflow as tf

from tf_hooks.common import threads
from tf_hooks.core.api import activity
from tf_hooks.core.api.values import Nest
from tf_hooks.core.data import digests
from tf_hooks.core.data.data_sources import IndexedSource
from tf_hooks.core.data.input_state import InputTracker
from tf_hooks.core.data.position import InputState, Pass
from tf_hooks.core.data.training_input import Input
from tf_hooks.core.tf_internals import saveable_iterators
from tf_hooks.core.tf_internals.sharding import Sharding

# Dropping an iterator can wait for tf.data's autotuner, which sleeps for as long as the iterator has lived, up to this.
_LONGEST_DROP_SECS = 60.0
_MOST_MARKS = 32


class SharedBatches(Protocol):
    """The workers, where each takes its rows of batches that all must make alike. All call these together."""

    def from_the_chief(self, value: Any) -> Any: ...

    def watched(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        """Returns the dataset with whatever `compare_first_batches` needs."""

    def compare_first_batches(self) -> None: ...


class PassReader:
    """
    Args:
        source: The data.
        sharding: How it is divided.
        not_held: Returns those of some variables that no other part of a checkpoint holds.

    Attributes:
        current: The pass that is under way. It has no `iterator` in a resumed run that has nothing to read.
        tracker: Is there once the run is known to be saved or shared.
        saves_iterators: Whether iterators are to be of a kind that can be saved.
    """

    def __init__(self, source: Input, sharding: Sharding, not_held: Callable[[Sequence[Any]], Sequence[Any]]) -> None:
        self.input, self.sharding, self._not_held = source, sharding, not_held
        self.iterator: Iterator[Nest] | None = None
        self.current: Pass | None = None
        self.iterators_made = 0
        self.edges = 0
        self.tracker: InputTracker | None = None
        self.saves_iterators = False
        self.shared: SharedBatches | None = None
        #: Whether this process has made every batch of the present pass.
        self.is_read_from_the_start = False
        self._mark_every = 1
        #: Is closed when the pass is over.
        self.of_this_pass = contextlib.ExitStack()

    def track(self) -> InputTracker | None:
        """A shuffle that is being read cannot be looked into, so this has no effect in the middle of a pass."""
        if self.tracker is None and self.iterator is None:
            self.tracker = InputTracker(self.input, self._not_held(self.input.pipeline.only_read_variables))
        return self.tracker

    def state(self) -> InputState:
        return InputState(edges=self.edges) if self.tracker is None else self.tracker.state(self.edges)

    # Passes.

    def new_pass(self) -> None:
        self.end_pass()
        seeds = None if self.tracker is None else self.tracker.prepare_a_pass(self.shared)
        dataset = self.dataset()
        self.open(Pass(self.state(), self.sharding, seeds), dataset)
        self.iterators_made += 1

    def dataset(self) -> Iterable[Nest]:
        """Returns what a pass reads."""
        if self.tracker is None:
            return self.input.dataset
        return self.tracker.source.dataset(None if self.shared is None else self.shared.watched)

    def open(self, current: Pass, dataset: Iterable[Nest], *, saveable_iterator: bool = False) -> None:
        self.drop_iterator()
        self.current, self._mark_every = current, max(1, current.consumed // _MOST_MARKS)
        self.is_read_from_the_start = True
        self.iterator = (
            saveable_iterators.iterator_of(dataset) if self.saves_iterators or saveable_iterator else iter(dataset)
        )

    def begin_reading(self) -> None:
        """Comes just before the first batch. Callbacks may have had a turn since the iterator was made."""
        assert self.current is not None
        if self.tracker is not None:
            self.tracker.begin_reading(self.shared)
        self.current.start = dataclasses.replace(self.state(), seed_counts=self.current.start.seed_counts)

    def note_batch(self, batch: Sequence[tf.Tensor] | None) -> None:
        """Takes the last one that a step has used. Ever fewer are marked, so that the marks cover the whole pass."""
        current = self.current
        if current is None or batch is None or self.tracker is None:
            return
        self.tracker.forget_batches_before(current.made)
        if current.consumed < next(reversed(current.marks), 0) + self._mark_every:
            return
        current.marks[current.consumed] = digests.of_batch(batch)
        if len(current.marks) > _MOST_MARKS:
            current.marks, self._mark_every = dict(list(current.marks.items())[::2]), 2 * self._mark_every

    def go_on_after_an_error(self) -> int:
        """Opens a pass over indexed data again, since an error ends its generator. Returns the index that failed."""
        current, tracker = self.current, self.tracker
        assert current is not None and tracker is not None and isinstance(tracker.source, IndexedSource)
        self.drop_iterator()
        tracker.source.drop_workers()
        now = tracker.get_python()
        tracker.set_python(current.start.python)
        tracker.source.fix_the_order()
        tracker.set_python(now)
        start = current.consumed + len(current.bad_records)
        self.open(current, tracker.source.from_batch(start, self.of_this_pass))
        return tracker.source.index_at(start - 1)

    def end_pass(self, *, was_whole: bool = False) -> None:
        self.drop_iterator()
        self.of_this_pass.close()
        if self.tracker is not None and self.current is not None and self.current.consumed:
            self.tracker.note_pass(self.current, was_whole=was_whole, was_read_here=self.is_read_from_the_start)
        self.current, self.is_read_from_the_start = None, False

    def drop_iterator(self) -> None:
        with activity.Doing("input"), activity.excused(_LONGEST_DROP_SECS):
            self.iterator = None

    def drop_iterator_aside(self) -> None:
        """Returns at once. The process waits for the drop when it ends, since it could crash in the middle of one."""
        last_reference = [self.iterator]
        self.iterator = None
        dropping = threads.start("dropping an iterator", last_reference.clear)
        atexit.register(dropping.join, _LONGEST_DROP_SECS)

    def close(self) -> None:
        self.shared = None
        self.end_pass()
        self.end_epoch()
        if self.tracker is not None:
            self.tracker.close()

    # Epochs.

    def begin_epoch(self) -> None:
        if self.edges % 2 == 0:
            self._cross_an_edge(self.shared)

    def end_epoch(self) -> None:
        if self.edges % 2:
            self._cross_an_edge(self.shared)

    def pass_edges(self, edges: int) -> None:
        """Has the input begin and end its epochs as it did in an earlier run, without giving a batch."""
        while self.edges < edges:
            self._cross_an_edge(None)

    def _cross_an_edge(self, shared: SharedBatches | None) -> None:
        tell_input = self.input.end_epoch if self.edges % 2 else self.input.begin_epoch
        self.edges += 1
        with contextlib.nullcontext() if self.tracker is None else self.tracker.at_an_edge(self.edges - 1, shared):
            tell_input()
