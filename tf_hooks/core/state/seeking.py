"""Going back to a bookmark."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tf_hooks.common import log
from tf_hooks.core.api.state import DataPosition
from tf_hooks.core.api.values import Nest
from tf_hooks.core.state import randomness, skipping
from tf_hooks.core.state.bookmarks import Bookmark
from tf_hooks.core.state.cursor import DataCursor, Outset

# How long to replay for the same noise, where a saved iterator has the right records with other noise.
_REPLAY_FOR_NOISE_SECS = 3.0
_GOLDEN_RATIO = 0.618034


class Way(NamedTuple):
    """How to get back."""

    method: DataPosition
    #: The steps done.
    step: int
    replay_secs: float
    #: Returns whether its argument is true on any worker. All must go the same way, since a batch can take them all.
    anyone: Callable[[bool], bool]
    #: Turns a batch into tensors, to compare with the saved ones. None where those were another worker's.
    flatten: Callable[[Nest], list[tf.Tensor]] | None
    #: Whether the script's settings differ from the checkpoint's.
    script_changed: bool = False


class _Replay(enum.Enum):
    ARRIVED = enum.auto()
    OTHER_BATCH = enum.auto()
    TOO_LONG = enum.auto()
    DATA_ENDED = enum.auto()


def seek(cursor: DataCursor, bookmark: Bookmark, way: Way) -> set[str]:
    """Moves a new cursor to a bookmark, or says once why it cannot.

    Returns:
        The global random generators that a replay has drawn from, and so has left as the input needs them.
    """
    source = cursor.input
    cursor.reader.expect_saves(way.method)
    cursor.reader.assign_dials(bookmark.dials)
    if bookmark.walk != source.walk and "stream" in (bookmark.walk, source.walk):
        log.info("The checkpoint is from another kind of loop, so the data starts from its beginning.")
        return set()
    if bookmark.walk != source.walk:
        bookmark = _in_another_walk(bookmark, cursor)
    if bookmark.epoch < cursor.epoch:
        return set()  # The user has chosen a later initial_epoch.
    if bookmark.batch_size and source.batch_size and bookmark.batch_size != source.batch_size:
        bookmark = _in_other_batches(bookmark, cursor)
    if source.walk != "stream" and list(bookmark.lengths) != [source.steps_per_epoch, source.num_batches]:
        _start_other_data(cursor, bookmark, way)
    elif way.method == "restart":
        is_done = source.walk != "stream" and _is_at_the_end_of_an_epoch(bookmark)
        cursor.go_to_epoch(bookmark.epoch + is_done)
    else:
        return _Seeker(cursor, bookmark, way).go()
    return set()


def _is_at_the_end_of_an_epoch(bookmark: Bookmark) -> bool:
    steps_per_epoch, num_batches = bookmark.lengths
    return bookmark.in_epoch and bookmark.batch == (steps_per_epoch or num_batches)


def _in_another_walk(bookmark: Bookmark, cursor: DataCursor) -> Bookmark:
    """Returns the same batch of the same epoch, if that is as long. The two Kerases shuffle in their own ways."""
    source, (old_steps, old_batches) = cursor.input, bookmark.lengths
    if (old_steps or old_batches) != (source.steps_per_epoch or source.num_batches):
        return bookmark
    consumed = bookmark.batch
    if old_steps and source.steps_per_epoch and source.walk != "epochs, each anew":
        consumed = bookmark.consumed % (source.num_batches or bookmark.consumed + 1)
    lengths = [source.steps_per_epoch, source.num_batches]
    return dataclasses.replace(bookmark, consumed=consumed, lengths=lengths, iterator=None, last_batch=None)


def _in_other_batches(bookmark: Bookmark, cursor: DataCursor) -> Bookmark:
    """Returns the place of the same row, or of one just before it, where a batch has another size."""
    source, (old_steps, old_batches) = cursor.input, bookmark.lengths
    assert bookmark.batch_size and source.batch_size
    consumed = bookmark.consumed * bookmark.batch_size // source.batch_size
    if source.num_batches and (consumed > source.num_batches or bookmark.consumed == old_batches):
        consumed = source.num_batches
    if bool(old_steps) != bool(source.steps_per_epoch):
        return bookmark
    batch = consumed if bookmark.in_epoch else 0
    if old_steps and source.steps_per_epoch:
        batch = bookmark.batch * source.steps_per_epoch // old_steps
    lengths = [source.steps_per_epoch, source.num_batches]
    return dataclasses.replace(
        bookmark, consumed=consumed, batch=batch, lengths=lengths, iterator=None, last_batch=None
    )


def _start_other_data(cursor: DataCursor, bookmark: Bookmark, way: Way) -> None:
    if not bookmark.finished:
        cursor.go_to_epoch(bookmark.epoch)
    elif way.script_changed:
        cursor.go_to_epoch(bookmark.epoch + bookmark.in_epoch)
    # Otherwise it is other data after a run that was over: a new piece of training, from its first epoch.
    if bookmark.iterators_made and cursor.epoch < cursor.epochs:
        _cannot_restore(f"an epoch has another length now, so epoch {cursor.epoch + 1} starts from its beginning")


class _Seeker:
    """Does to the input all that the saved run had done, by the quickest means that gives the same batches."""

    def __init__(self, cursor: DataCursor, bookmark: Bookmark, way: Way) -> None:
        self._cursor, self._reader = cursor, cursor.reader
        self._bookmark = bookmark
        self._way = way
        #: The batches that the iterator is past.
        self._consumed = 0
        self._is_lost = False
        self._drawn_from: set[str] = set()

    def go(self) -> set[str]:
        bookmark, reader = self._bookmark, self._reader
        self._cursor.go_to_epoch(bookmark.epoch, bookmark.batch, in_epoch=bookmark.in_epoch)
        reader.pass_epochs(bookmark.epochs_ended_at_first_batch, bookmark.random_at_edges)
        for _ in range(bookmark.iterators_made):
            reader.new_iterator()
        if not bookmark.has_iterator:
            reader.drop_iterator()
        is_under_way = bookmark.has_iterator and bookmark.consumed > 0
        if is_under_way:
            reader.begin_epoch()
        randomness.set_state(bookmark.random_at_first_batch)
        reader.assign_variables(bookmark.variables)
        if is_under_way:
            self._move_iterator()
        outset = Outset(reader.epochs_ended, bookmark.random_at_first_batch, bookmark.variables_at_first_batch)
        self._cursor.count_as_read(self._consumed, outset, bookmark.times_lost + self._is_lost)
        where_the_input_is = randomness.get_state()
        reader.pass_epochs(bookmark.epochs_ended, bookmark.random_at_edges)
        randomness.set_state(where_the_input_is)
        return self._drawn_from

    def _move_iterator(self) -> None:
        bookmark, way = self._bookmark, self._way
        self._consumed = bookmark.consumed
        if callable(way.method):
            self._reader.go_on_with(way.method(way.step))
            return
        fits = bookmark.outline in (None, self._cursor.input.pipeline.outline)
        has_iterator = not way.anyone(way.method == "replay" or bookmark.iterator is None or not fits)
        if has_iterator:
            self._reader.prepare_to_load()
        if has_iterator and way.anyone(not bookmark.iterator_is_whole):
            self._replay_for_the_same_noise()
        elif not (has_iterator and self._load_iterator()):
            self._report(*self._replay(way.replay_secs, must_go_far=True))

    def _load_iterator(self) -> bool:
        assert self._bookmark.iterator is not None
        self._reader.assign_variables(self._bookmark.variables)
        return not self._way.anyone(not self._reader.load_iterator(self._bookmark.iterator))

    def _replay_for_the_same_noise(self) -> None:
        """Tries that for a short time, and falls back on the saved iterator."""
        outcome, done = self._replay(min(self._way.replay_secs, _REPLAY_FOR_NOISE_SECS), must_go_far=False)
        if outcome is _Replay.ARRIVED or outcome is _Replay.DATA_ENDED or not self._load_iterator():
            self._report(outcome, done)
            return
        self._drawn_from = set()
        source = self._cursor.input
        is_exact = source.kind == "arrays" and outcome is _Replay.TOO_LONG
        if is_exact or self._cause_has_been_named():
            log.info("The data goes on with the right records. What it draws at random is drawn anew.")
        elif outcome is _Replay.TOO_LONG:
            log.warn(
                "The data goes on with the right records. If the Python code in its pipeline draws random numbers or "
                "keeps state, that starts anew. For the same bits, draw with tf.random.stateless_* ops."
            )
        else:
            log.warn(
                "The data goes on with the right records, but comes in another order or with other noise than without "
                "the restart. For the same bits, call keras.utils.set_random_seed at the start of the script."
            )

    def _cause_has_been_named(self) -> bool:
        """Returns whether the input has state of which the first save warns."""
        pipeline = self._cursor.input.pipeline
        return bool(pipeline.usage.random_ops) or not self._reader.keeps_all_variables

    def _replay(self, limit_secs: float, *, must_go_far: bool) -> tuple[_Replay, int]:
        """Returns how it went, and the batches that it has got past.

        Args:
            limit_secs: The longest time to spend.
            must_go_far: Whether training will go on from wherever the replay gives up.
        """
        bookmark, iterator = self._bookmark, self._reader.iterator
        assert iterator is not None
        # Each time that the position is lost it gives up at another point, so that not the same records come back.
        share = (0.1 + bookmark.times_lost * _GOLDEN_RATIO) % 1 if must_go_far else 0.1

        def gives_up(done: int, secs: float) -> bool:
            is_hopeless = secs >= share * limit_secs and secs / done * bookmark.consumed > 2 * limit_secs
            return self._way.anyone(is_hopeless or secs >= limit_secs)

        self._reader.assign_variables(bookmark.variables_at_first_batch)
        before = randomness.get_state()
        done, has_ended = skipping.skip(iterator, bookmark.consumed - 1, gives_up)
        if has_ended:
            return _Replay.DATA_ENDED, done
        if done < bookmark.consumed - 1:
            return _Replay.TOO_LONG, done
        is_another = self._way.anyone(self._differs_from_the_saved(next(iterator, None)))
        self._drawn_from = set(randomness.drawn_from_since(before))
        return _Replay.OTHER_BATCH if is_another else _Replay.ARRIVED, bookmark.consumed

    def _differs_from_the_saved(self, batch: Nest | None) -> bool:
        expected = self._bookmark.last_batch
        if batch is None or expected is None or self._way.flatten is None:
            return False
        shapes, checksum = skipping.fingerprint(self._way.flatten(batch))
        # Other shapes mean another strategy, whose shares cannot be compared.
        return bool(shapes == expected[0] and checksum != expected[1])

    def _report(self, outcome: _Replay, done: int) -> None:
        wanted = self._bookmark.consumed
        if outcome is _Replay.DATA_ENDED:
            _cannot_restore(f"the data now ends after {done} of the {wanted} batches already used")
        elif outcome is _Replay.OTHER_BATCH and not self._cause_has_been_named():
            _cannot_restore(
                "the data comes in another order now, or with other noise. If it is shuffled, seed that or call "
                "keras.utils.set_random_seed"
            )
        elif outcome is _Replay.TOO_LONG:
            self._consumed, self._is_lost = done, True
            _cannot_restore(
                f"replaying {wanted} batches takes more than replay_secs={self._way.replay_secs:g}, so the data will "
                f"repeat from batch {done}. Give data_position a function that skips ahead, or raise replay_secs"
            )


def _cannot_restore(why: str) -> None:
    log.warn(f"The position in the data cannot be restored: {why}. Training carries on.")
