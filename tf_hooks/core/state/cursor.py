"""The position in the training data."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_hooks.common import log
from tf_hooks.core.api.values import Nest
from tf_hooks.core.runtime import gate
from tf_hooks.core.state import randomness
from tf_hooks.core.state.reader import Input, Reader


class Outset(NamedTuple):
    """How things stood when an iterator was first asked for a batch. A replay starts from there."""

    epochs_ended: int
    random: randomness.RandomState
    variables: list[np.ndarray]


class DataCursor:
    """Walks through the epochs as Keras would, down to how many iterators it makes."""

    def __init__(self, source: Input, epoch: int, epochs: int) -> None:
        self.input = source
        self.reader = Reader(source)
        self.epoch, self.epochs = epoch, epochs
        #: Batches done in this epoch, and whether it has begun.
        self.position = 0
        self.in_epoch = False
        #: Whether the batches that `left` promises are sure to be there.
        self.dependable = bool(source.endless or (source.num_batches and source.kind != "python"))
        #: Batches that steps have taken from the iterator, and whether it has been asked for one more.
        self.consumed = 0
        self.has_read_ahead = False
        self.outset = Outset(0, {}, [])
        #: How often a resume of this job has failed to get back to its position.
        self.times_lost = 0
        self._peeked: Nest | None = None
        self._ran_out = False

    # Giving batches.

    @property
    def left(self) -> int | None:
        """The batches left in this epoch, if that is known."""
        if self._ran_out:
            return 0
        # After a resume that lost its position, an epoch still has its number of steps.
        used = self.consumed if self.input.steps_per_epoch else max(self.consumed, self.position)
        limits = [(self.input.steps_per_epoch, self.position), (self.input.num_batches, used)]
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
        return self._ran_out

    @property
    def iterator(self) -> tf.data.Iterator | None:
        """The iterator, if a graph can take the next batch from it."""
        iterator = self.reader.iterator
        # In a cluster the host takes the first, which shows whether every worker has any data.
        if self._peeked is not None or (self.consumed == 0 and gate.is_shared(iterator)):
            return None
        return iterator if hasattr(iterator, "get_next_as_optional") else None

    def peek(self) -> Nest | None:
        """Returns the batch that `pull` will; None at the end of the data."""
        if self._peeked is None and not self._ran_out:
            assert self.reader.iterator is not None
            self.has_read_ahead = True
            self._peeked = gate.next_batch(self.reader.iterator, all_need_one=self.consumed == 0)
            if self._peeked is None:
                self._ran_out, self.has_read_ahead = True, False
        return self._peeked

    def pull(self) -> Nest | None:
        batch = self.peek()
        self._peeked = None
        return batch

    def advance(self, batches: int, *, ran_out: bool = False, failed: bool = False) -> None:
        """Counts batches that steps have used, after which the iterator may have ended or raised."""
        self.position += batches
        self.consumed += batches
        self._ran_out, self.has_read_ahead = ran_out, failed

    # Epochs.

    def begin_epoch(self) -> None:
        reader = self.reader
        reader.begin_epoch()
        is_anew = self.input.walk == "epochs, each anew"
        if is_anew and reader.iterators_made == 0:
            self._new_iterator()
        goes_on = self.input.walk == "epochs of one pass" or (self.input.steps_per_epoch and not is_anew)
        if reader.iterator is None or not (self.in_epoch or goes_on):
            self._new_iterator()
        if self.consumed == 0:
            self.outset = Outset(reader.epochs_ended, randomness.get_state(), reader.read_variables())
        self.in_epoch = True

    def end_epoch(self, *, early: bool = False) -> None:
        """With `early`, a callback has ended it."""
        steps, batches = self.input.steps_per_epoch, self.input.num_batches
        if steps and self.position < steps and not early:
            log.warn(
                f"Your input ran out of data after {self.position} of {steps} steps in this epoch. "
                "Use .repeat() on the dataset, or lower steps_per_epoch."
            )
        if self._ran_out:
            self.reader.drop_iterator()
            self.consumed, self._ran_out = 0, False
            if self.input.walk == "epochs of one pass":
                self.epochs = self.epoch + 1
        elif self.input.walk == "epochs" and batches and self.consumed >= batches and not early:
            self._new_iterator()
        self.reader.end_epoch()
        self.epoch += 1
        self.position, self.in_epoch = 0, False

    def close(self) -> None:
        # An iterator holds threads and buffers, and can be slow to drop. So none is left for the garbage collector to
        # find in a later run.
        self._peeked = None
        self.reader.drop_iterator()
        self.reader.end_epoch()

    def _new_iterator(self) -> None:
        self.reader.new_iterator()
        self.consumed = 0

    # Resuming.

    def go_to_epoch(self, epoch: int, position: int = 0, *, in_epoch: bool = False) -> None:
        self.epoch, self.position, self.in_epoch = epoch, position, in_epoch

    def count_as_read(self, consumed: int, outset: Outset, times_lost: int) -> None:
        """Follows a move of the reader's iterator past `consumed` batches."""
        self.consumed, self.outset, self.times_lost = consumed, outset, times_lost
