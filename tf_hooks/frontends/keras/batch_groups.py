"""Tells Keras' callbacks of the batches in the groups that Keras would: `steps_per_execution` at a time."""

from __future__ import annotations

import contextlib
import math

from tf_hooks.core.api.values import Nest
from tf_hooks.core.data.cursor import DataCursor
from tf_hooks.frontends.keras.callback_side_effects import CallbackSideEffects
from tf_hooks.frontends.keras.flavors.shared import calls


class BatchGroups:
    """Hooks may cut a group into several stretches, and callbacks see nothing of that."""

    def __init__(self, call: calls.FitCall, cursor: DataCursor, side_effects: CallbackSideEffects) -> None:
        self._call = call
        self._cursor = cursor
        self._tell = side_effects.tell_callbacks
        self._size = call.steps_per_execution
        #: The first batch of the group that has begun and not ended.
        self._first: int | None = None
        #: Whether callbacks are being told of a group's end, or one of them has raised there.
        self.is_ending = False

    @property
    def only_shows(self) -> bool:
        return not self._call.has_batch_callbacks(but_for_the_bar=True)

    @property
    def is_open(self) -> bool:
        return self._first is not None

    def reopen(self, done_before: contextlib.AbstractContextManager[None]) -> None:
        """Begins once more the group that a resumed run was in."""
        if self._cursor.position % self._size and self._cursor.left != 0:
            with done_before:
                self.before_stretch(self._cursor.position)

    def before_stretch(self, first_batch: int) -> None:
        if self._first is None:
            self._first = first_batch - first_batch % self._size
            self._tell("on_train_batch_begin", self._first)

    def after_stretch(self, last_batch: int, results: Nest) -> None:
        if (last_batch + 1) % self._size == 0 or self._cursor.left == 0:
            # With only a progress bar to tell, a stretch can run through several groups.
            self._first = last_batch - last_batch % self._size
            self._end(results, is_stopped=False)

    def end_epoch(self, results: Nest, *, is_stopped: bool) -> None:
        """Ends a group that the data or a stop has cut short."""
        cursor = self._cursor
        if self._first == cursor.position:
            self._first = None  # Keras too begins a group before it finds that the data has ended.
            return
        if self._first is not None:
            self._end(results, is_stopped=is_stopped)
        following = math.ceil(cursor.position / self._size) * self._size
        limit = cursor.input.steps_per_epoch or cursor.input.num_batches or math.inf
        if cursor.has_run_out and not is_stopped and following < limit:
            self._tell("on_train_batch_begin", following)

    def _end(self, results: Nest, *, is_stopped: bool) -> None:
        assert self._first is not None
        first, self._first = self._first, None
        # Keras names the last batch of a full group, also where the data has fewer.
        number = first + self._size - 1
        if is_stopped or self._cursor.position == self._cursor.input.steps_per_epoch:
            number = self._cursor.position - 1
        self.is_ending = True
        self._tell("on_train_batch_end", self._call.number_of_a_group(first, number), results)
        self.is_ending = False
