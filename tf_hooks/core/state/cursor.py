"""The position in the training data, saved and restored."""

from __future__ import annotations

import itertools
import random
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from tf_hooks.common import log
from tf_hooks.core.api.values import Nest
from tf_hooks.core.runtime import iterators

# Under "auto", an iterator is no longer saved once that has cost more than this.
_CHEAP_SECS, _CHEAP_BYTES = 0.5, 32 * 2**20
# Up to here, replaying arrays is quicker than asking.
_SHORT_REPLAY = 1000
_REPLAY_CHUNK = 200


class Input(Protocol):
    """The training data, as a front end has prepared it."""

    dataset: Iterable[Nest]
    #: What the batches come from. Only "python" has state that TensorFlow cannot see.
    kind: Literal["dataset", "arrays", "python"]
    #: "epochs" of a set length, or one "stream". A position in the one means nothing in the other.
    walk: Literal["epochs", "stream"]
    steps_per_epoch: int | None
    num_batches: int | None
    endless: bool

    def begin_epoch(self) -> None: ...

    def end_epoch(self) -> None: ...


class Way(NamedTuple):
    """How to get back to a saved position."""

    #: One of `DATA_POSITIONS`.
    method: str
    replay_secs: float
    #: Returns whether its argument is true on any worker.
    anyone: Callable[[bool], bool]
    #: Turns a batch into tensors, to compare with the saved ones. None where those were another worker's.
    flatten: Callable[[Nest], list[tf.Tensor]] | None


class DataCursor:
    """Walks through the epochs as Keras would, down to how many iterators it makes: each moves a shuffle on."""

    def __init__(self, source: Input, epoch: int, epochs: int) -> None:
        self._input = source
        self._epochs = epochs
        self.epoch = epoch
        #: Batches done in this epoch, and whether it has begun.
        self.position = 0
        self.in_epoch = False
        #: Whether the batches that `left` promises are sure to be there.
        self.dependable = bool(source.endless or (source.num_batches and source.kind != "python"))
        self._iterator: Iterator[Nest] | None = None
        self._iterators_made = 0
        #: Batches that steps have taken from the iterator, and whether it has been asked for one more.
        self._consumed = 0
        self._read_ahead = False
        self._peeked: Nest | None = None
        self._ran_out = False
        self._epochs_ended = 0
        self._epochs_ended_at_first_batch = 0
        self._input_open = False
        self._iterator_is_dear = False
        self._as_made: bytes | None = None
        #: Python's random state when the iterator was made, from which older versions of Keras shuffle a PyDataset.
        self._random_state: tuple[Any, ...] | None = None

    # Giving batches.

    @property
    def left(self) -> int | None:
        """The batches left in this epoch, if that is known."""
        if self._ran_out:
            return 0
        limits = [(self._input.steps_per_epoch, self.position), (self._input.num_batches, self._consumed)]
        return min((max(0, limit - used) for limit, used in limits if limit), default=None)

    @property
    def iterator(self) -> tf.data.Iterator | None:
        """The iterator, if a graph can take the next batch from it."""
        if self._peeked is None and hasattr(self._iterator, "get_next_as_optional"):
            return self._iterator
        return None

    def peek(self) -> Nest | None:
        """Returns the batch that `pull` will; None at the end of the data."""
        if self._peeked is None and not self._ran_out:
            assert self._iterator is not None
            self._read_ahead = True
            self._peeked = next(self._iterator, None)
            if self._peeked is None:
                self._ran_out, self._read_ahead = True, False
        return self._peeked

    def pull(self) -> Nest | None:
        batch = self.peek()
        self._peeked = None
        return batch

    def advance(self, batches: int, *, ran_out: bool = False, failed: bool = False) -> None:
        """Counts batches that steps have used, after which the iterator may have ended or raised."""
        self.position += batches
        self._consumed += batches
        self._ran_out, self._read_ahead = ran_out, failed

    # Epochs.

    def begin_epoch(self) -> None:
        self._open_input()
        if self._iterator is None or not (self.in_epoch or self._input.steps_per_epoch):
            self._new_iterator()
        if self._consumed == 0:
            self._epochs_ended_at_first_batch = self._epochs_ended
        self.in_epoch = True

    def end_epoch(self) -> None:
        steps, batches = self._input.steps_per_epoch, self._input.num_batches
        if steps and self.position < steps:
            log.warn(
                f"Your input ran out of data after {self.position} of {steps} steps in this epoch. "
                "Use .repeat() on the dataset, or lower steps_per_epoch."
            )
        if self._ran_out:
            self._iterator, self._consumed, self._ran_out = None, 0, False
        elif batches and self._consumed >= batches:
            self._new_iterator()
        self._close_input()
        self.epoch += 1
        self.position, self.in_epoch = 0, False

    def close(self) -> None:
        # An iterator holds threads and buffers. Dropping one can also block for as long as it has lived, up to a
        # minute, while tf.data's autotuner sleeps; so none is left for the garbage collector to find in a later run.
        self._iterator = self._peeked = None
        self._close_input()

    def _new_iterator(self, random_state: tuple[Any, ...] | None = None) -> None:
        if self._as_made is not None:
            # A restored shuffle can draw a seed too many at its end. Its state when new puts the count back.
            iterators.deserialize(iter(self._input.dataset), np.frombuffer(self._as_made, np.uint8))
            self._as_made = None
        self._iterator = None
        if self._input.kind == "python":
            if random_state is not None:
                random.setstate(random_state)
            self._random_state = random.getstate()
        self._iterator = iter(self._input.dataset)
        self._iterators_made += 1
        self._consumed = 0

    def _open_input(self) -> None:
        if not self._input_open:
            self._input.begin_epoch()
            self._input_open = True

    def _close_input(self) -> None:
        if self._input_open:
            self._input_open = False
            self._input.end_epoch()
            self._epochs_ended += 1

    def _pass_epochs(self, ended: int) -> None:
        while self._epochs_ended < ended:
            self._open_input()
            self._close_input()

    # Saving the position.

    def get_state(self, method: str, last_batch: list[tf.Tensor] | None) -> dict[str, Any]:
        started = self._consumed > 0
        in_last_epoch = self.epoch == self._epochs - 1
        return {
            "walk": self._input.walk,
            "epoch": self.epoch,
            "batch": self.position,
            "in_epoch": self.in_epoch,
            "finished": self.epoch >= self._epochs or (in_last_epoch and self.left == 0),
            "lengths": self._lengths(),
            "has_iterator": self._iterator is not None,
            "iterators_made": self._iterators_made,
            "consumed": self._consumed,
            "epochs_ended": self._epochs_ended,
            "epochs_ended_at_first_batch": self._epochs_ended_at_first_batch if started else self._epochs_ended,
            "iterator": self._serialize(method),
            "random_state": self._random_state,
            "last_batch": _fingerprint(last_batch) if last_batch and started else None,
        }

    def with_iterator(self, state: dict[str, Any], method: str) -> dict[str, Any]:
        """Adds the iterator to an earlier state, if it has not moved since."""
        if (state["iterators_made"], state["consumed"]) != (self._iterators_made, self._consumed):
            return state
        return {**state, "iterator": self._serialize(method)}

    def _lengths(self) -> list[int | None]:
        return [self._input.steps_per_epoch, self._input.num_batches]

    def _serialize(self, method: str) -> np.ndarray | None:
        if method not in ("auto", "iterator") or not self._consumed or self._read_ahead:
            return None
        short = self._input.kind == "arrays" and self._consumed <= _SHORT_REPLAY
        if method == "auto" and (self._iterator_is_dear or short):
            return None
        started = time.monotonic()
        state = None
        if self._input.kind != "python":
            state = iterators.serialize(self._iterator)
        if state is None:
            if method == "iterator" and not self._iterator_is_dear:
                log.warn(
                    "data_position='iterator' cannot save this input's iterator, so a resume will replay the data."
                )
            self._iterator_is_dear = True
            return None
        if len(state) > _CHEAP_BYTES or time.monotonic() - started > _CHEAP_SECS:
            self._iterator_is_dear = True
        return np.frombuffer(state, np.uint8)

    # Going back to it.

    def set_state(self, state: dict[str, Any], way: Way) -> None:
        """Goes to a saved position, or says once why it cannot."""
        if state.get("walk", "epochs") != self._input.walk:
            log.info("The checkpoint is from another kind of loop, so the data starts from its beginning.")
        elif state["epoch"] < self.epoch:
            pass  # The user has chosen a later initial_epoch.
        elif self._input.walk == "epochs" and list(state["lengths"]) != self._lengths():
            self._start_other_data(state)
        elif way.method == "restart":
            self._start_the_epoch_again(state)
        else:
            self._go_to(state, way)

    def _start_other_data(self, state: dict[str, Any]) -> None:
        # Other data after a run that was over is a new piece of training, not a restart.
        if not state["finished"]:
            self.epoch = state["epoch"]
        if state["iterators_made"]:
            _cannot_restore(f"an epoch has another length now, so epoch {self.epoch + 1} starts from its beginning")

    def _start_the_epoch_again(self, state: dict[str, Any]) -> None:
        steps_per_epoch, num_batches = state["lengths"]
        self.epoch = state["epoch"]
        if self._input.walk == "epochs" and state["in_epoch"] and state["batch"] == (steps_per_epoch or num_batches):
            self.epoch += 1

    def _go_to(self, state: dict[str, Any], way: Way) -> None:
        self.epoch, self.position, self.in_epoch = state["epoch"], state["batch"], state["in_epoch"]
        self._pass_epochs(state["epochs_ended_at_first_batch"])
        for _ in range(state["iterators_made"]):
            self._new_iterator(state.get("random_state"))
        if not state["has_iterator"]:
            self._iterator = None
        elif state["consumed"]:
            self._open_input()
            if way.method == "replay" or not self._deserialize(state["iterator"]):
                self._replay(state, way)
            self._consumed = state["consumed"]
            self._epochs_ended_at_first_batch = self._epochs_ended
        self._pass_epochs(state["epochs_ended"])

    def _deserialize(self, saved: np.ndarray | None) -> bool:
        if saved is None:
            return False
        self._as_made = iterators.serialize(self._iterator)
        return iterators.deserialize(self._iterator, saved)

    def _replay(self, state: dict[str, Any], way: Way) -> None:
        assert self._iterator is not None
        problem = _skip_batches(self._iterator, state["consumed"] - 1, way)
        if problem is not None:
            _cannot_restore(problem)
            return
        last, expected = next(self._iterator, None), state["last_batch"]
        if last is None or expected is None or way.flatten is None:
            return
        shapes, checksum = _fingerprint(way.flatten(last))
        # Other shapes mean another strategy, whose shares cannot be compared.
        if shapes == expected[0] and checksum != expected[1]:
            _cannot_restore(
                "the data comes in another order now. Seed its shuffle, or call keras.utils.set_random_seed"
            )


def _skip_batches(iterator: Iterator[Nest], wanted: int, way: Way) -> str | None:
    """Returns why it gave up, if it did."""
    skip_in_graph = tf.function(_skip_in_graph, autograph=False)
    done, started = 0, time.monotonic()
    while done < wanted:
        count = min(_REPLAY_CHUNK, wanted - done, 8 + done)
        if hasattr(iterator, "get_next_as_optional"):
            skipped = int(skip_in_graph(iterator, tf.constant(count)))
        else:
            skipped = sum(1 for _ in itertools.islice(iterator, count))
        done += skipped
        if skipped < count:
            return f"the data now ends after {done} of the {wanted + 1} batches already used"
        spent = time.monotonic() - started
        hopeless = spent > way.replay_secs / 10 and spent / done * wanted > 2 * way.replay_secs
        if done < wanted and way.anyone(spent > way.replay_secs or hopeless):
            return f"replaying {wanted + 1} batches takes more than replay_secs={way.replay_secs:g}"
    return None


def _skip_in_graph(iterator: tf.data.Iterator, count: tf.Tensor) -> tf.Tensor:
    def body(done: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        found = iterator.get_next_as_optional().has_value()
        return done + tf.cast(found, tf.int32), found

    return tf.while_loop(lambda done, found: found & (done < count), body, (tf.constant(0), tf.constant(True)))[0]


def _fingerprint(flat: list[tf.Tensor]) -> list[Any]:
    shapes = repr([tensor.shape.as_list() for tensor in flat])
    return [shapes, zlib.crc32(tf.io.serialize_tensor(flat[0]).numpy())]


def _cannot_restore(why: str) -> None:
    log.warn(f"The position in the data cannot be restored: {why}. Training carries on.")
