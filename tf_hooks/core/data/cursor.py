"""The position in the training data."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tf_hooks.common import log
from tf_hooks.core.api.faults import Fault
from tf_hooks.core.api.values import Nest
from tf_hooks.core.data import bad_records, digests
from tf_hooks.core.data.pass_reader import PassReader
from tf_hooks.core.data.position import EpochPosition, Position
from tf_hooks.core.data.training_input import Input
from tf_hooks.core.state.training_state import TrainingState
from tf_hooks.core.tf_internals import batch_barrier, coordination, sharding

# In a cluster, hooks hear of bad records only after the next step, so a worker with nothing else must give up itself.
_MOST_BAD_IN_A_ROW = 1000


class DataCursor:
    """Walks through the epochs as Keras would, down to how many iterators it makes."""

    def __init__(self, source: Input, state: TrainingState, epoch: int, epochs: int) -> None:
        self.input = source
        strategy = state.subject.strategy
        sizes = coordination.rank_and_size(strategy)[1], int(strategy.num_replicas_in_sync)
        self.reader = PassReader(source, sharding.sharding_of(source.pipeline, *sizes), state.not_held)
        self.epoch, self.epochs = epoch, epochs
        #: Batches done in this epoch, and whether it has begun.
        self.position = 0
        self.in_epoch = False
        #: The batches of all steps so far, and those that made none, as when the guard has skipped them.
        self.used = 0
        #: Whether the iterator has been asked for one more batch than steps have used.
        self.has_read_ahead = False
        #: Where a resume is taking it, until it is there.
        self.destination: Position | None = None
        self._peeked: Nest | None = None
        #: Whether to pass over the errors that records cause, and those that hooks have yet to hear of, with no step.
        self.catches_bad_records = False
        self.bad_records: list[Fault] = []
        #: Those of this pass.
        self._damaged_files: set[str | None] = set()

    # Giving batches.

    @property
    def consumed(self) -> int:
        """The batches that steps have used of the present pass."""
        return 0 if self.reader.current is None else self.reader.current.consumed

    @property
    def num_batches(self) -> int | None:
        """Those of a pass. Workers that each read a part go on until all have run out, whatever the whole has."""
        current, whole = self.reader.current, self.reader.sharding
        is_resharded = current is not None and current.old_shards is not None
        return None if is_resharded or (whole.workers > 1 and whole.by != "batch") else self.input.num_batches

    @property
    def left(self) -> int | None:
        """The batches left in this epoch, if that is known."""
        if self.has_run_out:
            return 0
        limits = [(self.input.steps_per_epoch, self.position), (self.num_batches, self.consumed)]
        return min((max(0, limit - count) for limit, count in limits if limit), default=None)

    @property
    def left_in_all_epochs(self) -> int | None:
        per_epoch = self.input.steps_per_epoch or self.input.num_batches
        if not per_epoch:
            return None
        return max(0, (self.epochs - self.epoch) * per_epoch - self.position)

    @property
    def has_run_out(self) -> bool:
        """Whether the iterator has been found at its end."""
        return self.reader.current is not None and self.reader.current.has_ended

    @property
    def is_at_the_end(self) -> bool:
        """Whether no epoch has a batch left."""
        return self.epoch >= self.epochs or (self.epoch == self.epochs - 1 and self.in_epoch and self.left == 0)

    @property
    def iterator(self) -> tf.data.Iterator | None:
        """The iterator, if a graph can take the next batch from it."""
        iterator = self.reader.iterator
        # The host takes the first where that shows whether every worker has data, or is to be a generator's mark.
        takes_the_first = batch_barrier.is_shared(iterator) or (
            self.input.kind == "python" and self.reader.tracker is not None
        )
        if self._peeked is not None or (self.consumed == 0 and takes_the_first):
            return None
        return iterator if hasattr(iterator, "get_next_as_optional") else None

    def peek(self) -> Nest | None:
        """Returns the batch that `pull` will; None at the end of the data, and for a worker alone at a bad record."""
        reader, is_alone = self.reader, self.reader.sharding.workers == 1
        if self._peeked is None and not self.has_run_out and not (is_alone and self.bad_records):
            assert reader.iterator is not None and reader.current is not None
            self.has_read_ahead = True
            try:
                self._peeked = batch_barrier.next_batch(
                    reader.iterator, all_need_one=self.consumed == 0, passes_over=self.passes_over
                )
            except tf.errors.OpError as error:
                if is_alone and self.passes_over(error):
                    return None
                raise
            if self._peeked is None:
                reader.current.has_ended, self.has_read_ahead = True, False
            elif self.consumed == 0 and reader.shared is not None:
                reader.shared.compare_first_batches()
        return self._peeked

    def passes_over(self, error: tf.errors.OpError) -> bool:
        """Takes what the iterator has raised. Returns whether a record was to blame, and the next may be asked for."""
        current, is_alone = self.reader.current, self.reader.sharding.workers == 1
        if not self.catches_bad_records or current is None:
            return False
        can_jump = is_alone and self.input.indexed is not None and self.reader.tracker is not None
        if not current.bad_records:
            self._damaged_files.clear()
        record = bad_records.behind(error, self.input, self._damaged_files, can_jump=can_jump)
        is_flood = current.bad_records[-_MOST_BAD_IN_A_ROW:].count(current.consumed) == _MOST_BAD_IN_A_ROW
        if record is None or (not is_alone and (is_flood or record.ends_the_input)):
            return False
        current.bad_records.append(current.consumed)
        self.has_read_ahead = True
        if can_jump:
            record = record._replace(error=f"{record.error}, in item {self.reader.go_on_after_an_error()}")
        self._damaged_files.add(record.file)
        self.bad_records.append(Fault(0, (), record=record, epoch=self.epoch, batch=self.position))
        return True

    def put_back(self, batch: Nest) -> None:
        """Makes a batch that has been taken from the iterator the next."""
        self._peeked, self.has_read_ahead = batch, True

    def pull(self) -> Nest | None:
        batch = self.peek()
        self._peeked = None
        return batch

    def advance(self, batches: int, *, ran_out: bool = False, failed: bool = False) -> None:
        """Counts batches that steps have used, after which the iterator may have ended or raised."""
        assert self.reader.current is not None
        self.position += batches
        self.used += batches
        self.reader.current.consumed += batches
        self.reader.current.has_ended = ran_out
        self.has_read_ahead = failed or self.reader.current.bad_records[-1:] == [self.consumed]

    # Epochs.

    @property
    def goes_on_with_its_pass(self) -> bool:
        """Whether the next batch comes from the present iterator, if there is one."""
        walk = self.input.walk
        return self.in_epoch or walk == "epochs of one pass" or bool(self.input.steps_per_epoch and walk == "epochs")

    def begin_epoch(self) -> None:
        reader = self.reader
        reader.begin_epoch()
        if self.input.walk == "epochs, each anew" and reader.iterators_made == 0:
            self._make_a_spare_iterator()
        if reader.current is None or not self.goes_on_with_its_pass:
            reader.new_pass()
        if self.consumed == 0:
            reader.begin_reading()
        self.in_epoch = True

    def end_epoch(self, *, early: bool = False) -> None:
        """With `early`, a callback has ended it."""
        steps, batches = self.input.steps_per_epoch, self.num_batches
        if steps and self.position < steps and not early:
            log.warn(
                f"Your input ran out of data after {self.position} of {steps} steps in this epoch. "
                "Use .repeat() on the dataset, or lower steps_per_epoch."
            )
        has_run_out, is_used_up = self.has_run_out, bool(batches and self.consumed >= batches and not early)
        if has_run_out or is_used_up:
            self.reader.end_pass(was_whole=True)
        if has_run_out and self.input.walk == "epochs of one pass":
            self.epochs = self.epoch + 1
        elif is_used_up and not has_run_out and self.input.walk == "epochs":
            self._make_a_spare_iterator()
        self.reader.end_epoch()
        self.epoch += 1
        self.position, self.in_epoch = 0, False

    def _make_a_spare_iterator(self) -> None:
        """Keras may never read it. It moves a shuffle of a dataset on all the same."""
        if self.input.kind == "dataset":
            self.reader.new_pass()

    def close(self) -> None:
        # An iterator holds threads and buffers, and can be slow to drop. So none is left for the garbage collector to
        # find in a later run.
        self._peeked = self.destination = None
        self.reader.close()

    # Saving and resuming.

    def go_to_epoch(self, epoch: int, position: int = 0, *, in_epoch: bool = False) -> None:
        self.epoch, self.position, self.in_epoch = epoch, position, in_epoch

    @property
    def place(self) -> EpochPosition:
        source = self.input
        lengths = source.steps_per_epoch, source.num_batches, source.batch_size
        return EpochPosition(self.epoch, self.position, self.in_epoch, source.walk, *lengths)

    def saved_position(self, last_batch: Sequence[tf.Tensor] | None) -> Position:
        """Shares nothing that the cursor will change."""
        if self.destination is not None:
            current = self.destination.current and dataclasses.replace(self.destination.current)
            return dataclasses.replace(self.destination, place=self.place, current=current)
        reader, tracker, current = self.reader, self.reader.tracker, self.reader.current
        if current is not None:
            passed = [count for count in current.bad_records if count < current.consumed]
            current = dataclasses.replace(current, marks=dict(current.marks), bad_records=passed)
            if last_batch and current.consumed:
                current.marks[current.consumed] = digests.of_batch(last_batch)
        position = Position(self.place, reader.state(), current, reader.iterators_made, self.used)
        if tracker is None:
            return position
        if current is not None and reader.iterator is not None:
            current.before_last_batch = tracker.forget_batches_before(current.made)
        return dataclasses.replace(
            position,
            is_tracked=True,
            seeds=tracker.source.shuffles.seeds,
            filled_from=tracker.filled_from(current),
            random_at_edges=dict(tracker.random_at_edges),
            permutations=tracker.permutations,
            read_variables=tracker.read_variables(),
        )
