"""The position in the training data, saved and restored."""

from __future__ import annotations

import random
import time
import zlib
from typing import Any

import numpy as np
import tensorflow as tf

from tf_hooks.common import log
from tf_hooks.core.agreement import Agreement
from tf_hooks.core.batches import BatchLayout
from tf_hooks.core.bridge import data

METHODS = ("auto", "iterator", "replay", "restart")
# Under "auto", an iterator is no longer saved once that has cost more than this.
_CHEAP_SECS, _CHEAP_BYTES = 0.5, 32 * 2**20
# Up to here, replaying arrays is quicker than asking.
_SHORT_REPLAY = 1000
_REPLAY_CHUNK = 200


class DataCursor:
    """Walks through the epochs as Keras would, down to how many iterators it makes: each moves a shuffle on."""

    def __init__(self, source: data.Input, epoch: int, epochs: int) -> None:
        self._input = source
        self.epoch = epoch
        self._epochs = epochs
        #: Batches done in this epoch, and whether it has begun.
        self.batch = 0
        self.in_epoch = False
        self.iterator: Any = None
        self._iterators_made = 0
        self._consumed = 0
        self._epochs_ended = 0
        self._epochs_ended_at_first_batch = 0
        self._input_open = False
        self._iterator_is_dear = False
        self._as_made: bytes | None = None
        #: Python's random state when the iterator was made, from which older versions of Keras shuffle a PyDataset.
        self._random_state: Any = None
        cardinality = source.dataset.cardinality
        endless = (cardinality() if callable(cardinality) else cardinality) == tf.data.INFINITE_CARDINALITY
        #: Whether `batches_left` is sure to be there.
        self.dependable = bool(endless or (source.num_batches and source.kind != "python"))

    def _new_iterator(self, random_state: Any = None) -> None:
        if self._as_made is not None:
            # A restored shuffle can draw a seed too many at its end. Its state when new puts the count back.
            data.deserialize_iterator(iter(self._input.dataset), np.frombuffer(self._as_made, np.uint8))
            self._as_made = None
        self.iterator = None
        if self._input.kind == "python":
            if random_state is not None:
                random.setstate(random_state)
            self._random_state = random.getstate()
        self.iterator = iter(self._input.dataset)
        self._iterators_made += 1
        self._consumed = 0

    def _open_input(self) -> None:
        if not self._input_open:
            self._input.begin_epoch()
            self._input_open = True

    def close(self) -> None:
        # An iterator holds threads and buffers. Dropping one can also block for as long as it has lived, up to a
        # minute, while tf.data's autotuner sleeps; so none is left for the garbage collector to find in a later run.
        self.iterator = None
        self._close_input()

    def _close_input(self) -> None:
        if self._input_open:
            self._input_open = False
            self._input.end_epoch()
            self._epochs_ended += 1

    def begin_epoch(self) -> None:
        self._open_input()
        if self.iterator is None or not (self.in_epoch or self._input.steps_per_epoch):
            self._new_iterator()
        if self._consumed == 0:
            self._epochs_ended_at_first_batch = self._epochs_ended
        self.in_epoch = True

    @property
    def batches_left(self) -> int | None:
        limits = [(self._input.steps_per_epoch, self.batch), (self._input.num_batches, self._consumed)]
        return min((max(0, limit - used) for limit, used in limits if limit), default=None)

    def advance(self, batches: int) -> None:
        self.batch += batches
        self._consumed += batches

    def end_epoch(self, *, ran_out: bool) -> None:
        """Moves on to the next epoch; `ran_out` says that the iterator has ended."""
        if self._input.steps_per_epoch and self.batch < self._input.steps_per_epoch:
            log.warn(
                f"Your input ran out of data after {self.batch} of {self._input.steps_per_epoch} steps in this epoch. "
                "Use .repeat() on the dataset, or lower steps_per_epoch."
            )
        if ran_out:
            self.iterator, self._consumed = None, 0
        elif self._input.num_batches and self._consumed >= self._input.num_batches:
            self._new_iterator()
        self._close_input()
        self.epoch, self.batch, self.in_epoch = self.epoch + 1, 0, False

    def get_state(self, method: str, last_batch: list[tf.Tensor] | None) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "batch": self.batch,
            "in_epoch": self.in_epoch,
            "finished": self.epoch >= self._epochs or (self.epoch == self._epochs - 1 and self.batches_left == 0),
            "lengths": [self._input.steps_per_epoch, self._input.num_batches],
            "has_iterator": self.iterator is not None,
            "iterators_made": self._iterators_made,
            "consumed": self._consumed,
            "epochs_ended": self._epochs_ended,
            "epochs_ended_at_first_batch": self._epochs_ended_at_first_batch if self._consumed else self._epochs_ended,
            "iterator": self._serialize(method),
            "random_state": self._random_state,
            "last_batch": _fingerprint(last_batch) if last_batch and self._consumed else None,
        }

    def with_iterator(self, state: dict[str, Any], method: str) -> dict[str, Any]:
        """Adds the iterator to an earlier state, if it has not moved since."""
        if (state["iterators_made"], state["consumed"]) != (self._iterators_made, self._consumed):
            return state
        return {**state, "iterator": self._serialize(method)}

    def _serialize(self, method: str) -> np.ndarray | None:
        if method not in ("auto", "iterator") or not self._consumed:
            return None
        short = self._input.kind == "arrays" and self._consumed <= _SHORT_REPLAY
        if method == "auto" and (self._iterator_is_dear or short):
            return None
        started = time.monotonic()
        state = None if self._input.kind == "python" else data.serialize_iterator(self.iterator)
        if state is None and method == "iterator" and not self._iterator_is_dear:
            log.warn("data_position='iterator' cannot save this input's iterator, so a resume will replay the data.")
        if state is None or len(state) > _CHEAP_BYTES or time.monotonic() - started > _CHEAP_SECS:
            self._iterator_is_dear = True
        return None if state is None else np.frombuffer(state, np.uint8)

    def set_state(
        self, state: dict[str, Any], method: str, replay_secs: float, layout: BatchLayout, peers: Agreement
    ) -> None:
        """Goes to a saved position, or says once why it cannot."""
        if state["epoch"] < self.epoch:
            return
        if list(state["lengths"]) != [self._input.steps_per_epoch, self._input.num_batches]:
            # Other data after a run that was over is a new piece of training, not a restart.
            self.epoch = self.epoch if state["finished"] else state["epoch"]
            if state["iterators_made"]:
                _cannot_restore(f"an epoch has another length now, so epoch {self.epoch + 1} starts from its beginning")
            return
        self.epoch = state["epoch"]
        if method == "restart":
            self.epoch += state["in_epoch"] and state["batch"] == (state["lengths"][0] or state["lengths"][1])
            return
        self.batch, self.in_epoch = state["batch"], state["in_epoch"]
        self._pass_epochs(state["epochs_ended_at_first_batch"])
        for _ in range(state["iterators_made"]):
            self._new_iterator(state.get("random_state"))
        if not state["has_iterator"]:
            self.iterator = None
        elif state["consumed"]:
            self._open_input()
            saved = state["iterator"] if method != "replay" else None
            self._as_made = None if saved is None else data.serialize_iterator(self.iterator)
            if saved is None or not data.deserialize_iterator(self.iterator, saved):
                self._replay(state, replay_secs, layout, peers)
            self._consumed, self._epochs_ended_at_first_batch = state["consumed"], self._epochs_ended
        self._pass_epochs(state["epochs_ended"])

    def _pass_epochs(self, ended: int) -> None:
        while self._epochs_ended < ended:
            self._open_input()
            self._close_input()

    def _replay(self, state: dict[str, Any], limit_secs: float, layout: BatchLayout, peers: Agreement) -> None:
        wanted, done, started = state["consumed"] - 1, 0, time.monotonic()
        skip = tf.function(_skip, autograph=False)
        while done < wanted:
            count = min(_REPLAY_CHUNK, wanted - done, 8 + done)
            skipped = int(skip(self.iterator, tf.constant(count)))
            done += skipped
            if skipped < count:
                return _cannot_restore(f"the data now ends after {done} of the {wanted + 1} batches already used")
            spent = time.monotonic() - started
            hopeless = spent > limit_secs / 10 and spent / done * wanted > 2 * limit_secs
            if done < wanted and any(peers.exchange(spent > limit_secs or hopeless)):
                return _cannot_restore(f"replaying {wanted + 1} batches takes more than replay_secs={limit_secs:g}")
        last = next(self.iterator, None)
        expected, found = state["last_batch"], None if last is None else _fingerprint(layout.flatten(last))
        # Shares can be compared only with those of the same worker under the same strategy.
        if peers.rank == 0 and expected and found and expected[0] == found[0] and expected[1] != found[1]:
            _cannot_restore(
                "the data comes in another order now. Seed its shuffle, or call keras.utils.set_random_seed"
            )
        return None


def _skip(iterator: Any, count: tf.Tensor) -> tf.Tensor:
    def body(done: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        found = iterator.get_next_as_optional().has_value()
        return done + tf.cast(found, tf.int32), found

    return tf.while_loop(lambda done, found: found & (done < count), body, (tf.constant(0), tf.constant(True)))[0]


def _fingerprint(flat: list[tf.Tensor]) -> list[Any]:
    shapes = repr([tensor.shape.as_list() for tensor in flat])
    return [shapes, zlib.crc32(tf.io.serialize_tensor(flat[0]).numpy())]


def _cannot_restore(why: str) -> None:
    log.warn(f"The position in the data cannot be restored: {why}. Training carries on.")
