"""Reads the position and the ending from checkpoints of formats 1 and 2, which do not say what their data was."""

from __future__ import annotations

import os
import zlib
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_hooks.core.api.state import Snapshot
from tf_hooks.core.data import python_random, saved_iterators
from tf_hooks.core.data.position import EpochPosition, InputState, Pass, Position, SavedIterator
from tf_hooks.core.resume.fit_records import FitRecord, Limits
from tf_hooks.core.resume.run_identity import DATA, Differences
from tf_hooks.core.tf_internals import sharding
from tf_hooks.core.tf_internals.iterator_states import IteratorState
from tf_hooks.core.tf_internals.pipelines import Pipeline


def _place(bookmark: dict[str, Any]) -> EpochPosition:
    where = bookmark["epoch"], bookmark["batch"], bookmark["in_epoch"], bookmark.get("walk", "epochs")
    steps_per_epoch, num_batches = bookmark["lengths"]
    return EpochPosition(*where, steps_per_epoch, num_batches, bookmark.get("batch_size"))


def fit_of(snapshot: Snapshot) -> FitRecord:
    if "data" not in snapshot.progress:
        return FitRecord({}, Limits(0, 0), 0, snapshot.step, "running")
    bookmark = snapshot.progress["data"]
    epochs_done = bookmark["epoch"] + (bookmark["finished"] and bookmark["in_epoch"])
    ending = "finished" if bookmark["finished"] else "running"
    return FitRecord({}, Limits(0, epochs_done), 0, snapshot.step, ending, epochs_done)  # type: ignore[arg-type]


def differences_in_length(snapshot: Snapshot, now: EpochPosition) -> Differences:
    if "data" not in snapshot.progress:
        return {}
    then = _place(snapshot.progress["data"])
    lengths = [place.num_batches for place in (then, now)]
    if None in lengths or then.batch_size != now.batch_size or lengths[0] == lengths[1]:
        return {}
    return {DATA: f"the {DATA} has {lengths[1]} batches, and had {lengths[0]}"}


def positions_in(snapshot: Snapshot, pipeline: Pipeline) -> tuple[list[Position], dict[str, np.ndarray | None]]:
    """Returns each worker's, and the iterators that they name. Those formats held the iterators themselves."""
    progress = snapshot.progress
    bookmarks = [worker["data"] for worker in progress.get("workers", [progress])]
    old = sharding.sharding_of(pipeline, len(bookmarks), progress.get("replicas", len(bookmarks)))
    iterators: dict[str, np.ndarray | None] = {}
    return [_position(bookmark, old, iterators) for bookmark in bookmarks], iterators


def _position(bookmark: dict[str, Any], old: sharding.Sharding, iterators: dict[str, np.ndarray | None]) -> Position:
    python = bookmark.get("random_at_first_batch", {})
    if bookmark.get("random_state") is not None:
        python = {"python": python_random.of_python(bookmark["random_state"])}
    now = InputState([], bookmark.get("variables", []), {}, 2 * bookmark["epochs_ended"] + bookmark["in_epoch"])
    current, consumed = None, bookmark["consumed"]
    if bookmark["has_iterator"]:
        edges = min(now.edges, 2 * bookmark["epochs_ended_at_first_batch"] + 1)
        start = InputState([], bookmark.get("variables_at_first_batch", []), python, edges)
        current = Pass(start, old, None, consumed)
        if bookmark["last_batch"] is not None:
            current.marks[consumed] = [bookmark["last_batch"][1]]
        if bookmark["iterator"] is not None:
            name = saved_iterators.name_of(bookmark["iterator"], str(len(iterators)))
            iterators[name] = bookmark["iterator"]
            current.iterator = SavedIterator(name, consumed, now, bookmark.get("iterator_is_whole", True))
    return Position(
        _place(bookmark),
        now,
        current,
        bookmark["iterators_made"],
        random_at_edges=bookmark.get("random_at_edges", {}),
        read_variables=bookmark.get("dials", []),
    )


def mark_of(batch: Sequence[tf.Tensor]) -> list[int]:
    """Returns the digest that those formats took of the last batch."""
    return [zlib.crc32(tf.io.serialize_tensor(batch[0]).numpy())]


def names_only(iterator: np.ndarray, paths: Collection[bytes]) -> bool:
    """Returns whether a saved iterator is in files among `paths`, and has nothing that may be the path of another."""
    strings = set(IteratorState(iterator).strings())
    others = (os.fsdecode(string) for string in strings.difference(paths) if b"\0" not in string)
    return not strings.isdisjoint(paths) and not any("/" in other or os.path.exists(other) for other in others)
