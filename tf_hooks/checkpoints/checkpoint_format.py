"""Our checkpoints: a snapshot as tensors in TensorFlow's format."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from typing import Any

import numpy as np
import tensorflow as tf

from tf_hooks.checkpoints.bundle_reader import BundleReader, open_bundle
from tf_hooks.common import codec
from tf_hooks.common.format_versions import check_version
from tf_hooks.core.api.pieces import InPieces
from tf_hooks.core.api.state import Snapshot, Values

VERSION = 3
DATA = ".data-00000-of-00001"
#: The endings of a checkpoint's data files. Where there are two, the second holds the frozen weights.
ONE_FILE, TWO_FILES = (DATA,), (".data-00000-of-00002", ".data-00001-of-00002")
#: A table that was split over parameter servers has one more for each of its pieces.
ANY_DATA = re.compile(r"\.data-[0-9]{5}-of-[0-9]{5}$")
STEP_KEY, META_KEY, FROZEN_END_KEY = "global_step", ".tf_hooks/meta", ".tf_hooks/frozen_end"
#: What reading raises for a checkpoint whose files are wrong: a `DamageError`, or the effects of a strange meta.
DAMAGE = (ValueError, LookupError, TypeError)


def tensor_key(name: str, replica: int = 0) -> str:
    if replica:
        return f".tf_hooks/replica_{replica}/{name}"
    return f".tf_hooks/{name}" if name == STEP_KEY else name


def tensors_of(snapshot: Snapshot, stamp: dict[str, Any], leave_out: Collection[str] = ()) -> dict[str, Any]:
    """Returns what a checkpoint holds, by key."""
    tensors: dict[str, Any] = {STEP_KEY: np.int64(snapshot.step)}
    tensors.update(by_key({name: replicas for name, replicas in snapshot.values.items() if name not in leave_out}))
    arrays: list[np.ndarray] = []
    meta = {
        "version": VERSION,
        "step": snapshot.step,
        "variables": {name: [snapshot.kinds[name], len(replicas)] for name, replicas in snapshot.values.items()},
        "progress": codec.split(snapshot.progress, arrays),
        "arrays": len(arrays),
        "ending": snapshot.ending,
        "iterators": list(snapshot.iterators),
        **stamp,
    }
    tensors.update({f".tf_hooks/array_{index}": array for index, array in enumerate(arrays)})
    # Written last, so that reading it is enough to notice a file that was cut short.
    tensors[META_KEY] = json.dumps(meta)
    return tensors


def by_key(values: Values) -> dict[str, Any]:
    return {tensor_key(name, index): value for name, replicas in values.items() for index, value in enumerate(replicas)}


def write(prefix: str, tensors: dict[str, Any]) -> None:
    """Writes an index and one data file; and one more for each piece of a value in pieces, as a slice of its tensor."""
    tables = {key: value for key, value in tensors.items() if isinstance(value, InPieces)}
    if not tables:
        _save(prefix, tensors)
        return
    parts = [f"{prefix}-0"]
    _save(parts[0], {key: value for key, value in tensors.items() if key not in tables})
    for key, table in tables.items():
        for first, rows in table.pieces():
            parts.append(f"{prefix}-{len(parts)}")
            _save(parts[-1], {key: rows}, f"{table.shape[0]} {table.shape[1]} {first},{len(rows)}:-")
    merge(parts, prefix)


def _save(prefix: str, tensors: dict[str, Any], shape_and_slice: str = "") -> None:
    with tf.device("CPU:0"):
        values = [tf.convert_to_tensor(value) for value in tensors.values()]
        tf.raw_ops.SaveV2(
            prefix=prefix, tensor_names=list(tensors), shape_and_slices=[shape_and_slice] * len(values), tensors=values
        )


def merge(parts: list[str], prefix: str) -> None:
    """Makes one checkpoint of several, whose data files are renamed."""
    with tf.device("CPU:0"):
        tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=parts, destination_prefix=prefix, delete_old_dirs=False)


def read_meta(reader: BundleReader, prefix: str) -> dict[str, Any]:
    meta: dict[str, Any] = json.loads(reader.read_all([META_KEY, *reader.shapes.keys() & {FROZEN_END_KEY}])[0])
    check_version(meta["version"], VERSION, prefix)
    return meta


def read(prefix: str, split_shapes: Collection[tuple[int, ...]] = ()) -> Snapshot:
    """Reads all of one of our checkpoints, which checks every tensor against its checksum.

    A tensor of one of the `split_shapes` is then left in the files, to be read in pieces.
    """
    with open_bundle(prefix) as reader:
        meta = read_meta(reader, prefix)
        replicas = {
            name: [tensor_key(name, index) for index in range(count)] for name, (_, count) in meta["variables"].items()
        }
        array_keys = [f".tf_hooks/array_{index}" for index in range(meta["arrays"])]
        keys = [STEP_KEY, *array_keys, *(key for its_keys in replicas.values() for key in its_keys)]
        tables = [key for key in keys[1 + len(array_keys) :] if tuple(reader.shapes.get(key, ())) in split_shapes]
        keys = [key for key in keys if key not in tables]
        tensors: dict[str, Any] = dict(zip(keys, map(np.asarray, reader.read_all(keys)), strict=True))
        tensors.update({key: reader.read_in_pieces(key) for key in tables})
    values = {name: [tensors[key] for key in its_keys] for name, its_keys in replicas.items()}
    # Hooks get these back as their state, and may write to them.
    arrays = [np.array(tensors[key]) for key in array_keys]
    kinds = {name: kind for name, (kind, _) in meta["variables"].items()}
    progress, iterators = codec.join(meta["progress"], arrays), dict.fromkeys(meta.get("iterators", ()))
    return Snapshot(
        int(tensors[STEP_KEY]), values, kinds, progress, iterators=iterators, ending=meta.get("ending", "running")
    )
