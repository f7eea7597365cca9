"""Reads the progress of a snapshot, in any format. Formats 1 and 2 do not say what their data was."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_hooks.common.dataclass_dicts import from_saved
from tf_hooks.core.api.state import Ending, Snapshot
from tf_hooks.core.data import python_random, saved_iterators
from tf_hooks.core.data.position import EpochPosition, InputState, Pass, Position, SavedIterator
from tf_hooks.core.resume.fit_records import FitRecord, Limits
from tf_hooks.core.resume.run_identity import DATA, Differences, RunIdentity
from tf_hooks.core.resume.saved_progress import FolderHistory, SavedProgress, WorkerProgress
from tf_hooks.core.tf_internals import sharding
from tf_hooks.core.tf_internals.iterator_states import IteratorState
from tf_hooks.core.tf_internals.pipelines import Pipeline


def upgrade(snapshot: Snapshot, pipeline: Pipeline) -> tuple[SavedProgress, dict[str, np.ndarray | None]]:
    """Returns the progress as today's format has it, and the iterators that it names."""
    saved, iterators = snapshot.progress, dict(snapshot.iterators)
    replicas = saved.get("replicas", len(saved.get("workers", [saved])))
    if "data" in saved:
        workers = _old_workers(saved, replicas, pipeline, iterators)
        history = FolderHistory(None, [_old_fit(saved["data"], snapshot.step)])
    else:
        workers = [from_saved(WorkerProgress, worker) for worker in saved["workers"]]
        history = _history(saved, snapshot.step)
    first_shapes = saved["static_shapes"]
    progress = SavedProgress(
        callbacks=saved["callbacks"],
        static_shapes=[] if first_shapes is None else [first_shapes, *saved.get("more_static_shapes", ())],
        has_all_variables=saved.get("has_all_variables", True),
        replicas=replicas,
        calls_per_step=saved.get("calls_per_step"),
        optimizer_counts=saved.get("optimizer_counts", True),
        settings=saved.get("settings"),
        recompiled_settings=saved.get("recompiled_settings"),
        spikes=saved.get("spikes"),
        history=history,
        workers=workers,
    )
    return progress, iterators


def _history(saved: dict[str, Any], step: int) -> FolderHistory:
    if "fits" not in saved:
        # The snapshot was taken in the middle of a pass that nobody had kept track of.
        return FolderHistory(None, [FitRecord({}, Limits(0, 0), 0, step, "running")])
    fits = [from_saved(FitRecord, fit) for fit in json.loads(saved["fits"])]
    return FolderHistory(from_saved(RunIdentity, saved["identity"]), fits, saved["data_step"])


def _place(bookmark: dict[str, Any]) -> EpochPosition:
    where = bookmark["epoch"], bookmark["batch"], bookmark["in_epoch"], bookmark.get("walk", "epochs")
    steps_per_epoch, num_batches = bookmark["lengths"]
    return EpochPosition(*where, steps_per_epoch, num_batches, bookmark.get("batch_size"))


def _old_fit(bookmark: dict[str, Any], step: int) -> FitRecord:
    epochs_done = bookmark["epoch"] + (bookmark["finished"] and bookmark["in_epoch"])
    ending: Ending = "finished" if bookmark["finished"] else "running"
    return FitRecord({}, Limits(0, epochs_done), 0, step, ending, epochs_done)


def _old_workers(
    saved: dict[str, Any], replicas: int, pipeline: Pipeline, iterators: dict[str, np.ndarray | None]
) -> list[WorkerProgress]:
    """Those formats held the iterators themselves, which this adds to `iterators`."""
    workers = saved.get("workers", [saved])
    old = sharding.sharding_of(pipeline, len(workers), replicas)
    return [WorkerProgress(_position(worker["data"], old, iterators), worker.get("random", {})) for worker in workers]


def differences_in_length(then: EpochPosition, now: EpochPosition) -> Differences:
    """Is all that can be compared with a run that has no identity."""
    lengths = [place.num_batches for place in (then, now)]
    if None in lengths or then.batch_size != now.batch_size or lengths[0] == lengths[1]:
        return {}
    return {DATA: f"the {DATA} has {lengths[1]} batches, and had {lengths[0]}"}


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
