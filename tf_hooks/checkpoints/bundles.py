"""One checkpoint in TensorFlow's format: reading any, and writing ours."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_hooks.common import codec, files
from tf_hooks.core.snapshots import Snapshot

VERSION = 1
INDEX, DATA = ".index", ".data-00000-of-00001"
STEP_KEY, META_KEY = "global_step", ".tf_hooks/meta"
#: What TensorFlow's reader, and ours on top of it, raise for a damaged file.
READ_ERRORS = (tf.errors.OpError, ValueError, IndexError, KeyError, RuntimeError, TypeError, OSError)
_LARGE = 2**22


class FormatVersionError(Exception):
    """A file comes from a later release. It is no `ValueError`, so that nothing takes it for damage."""


def check_version(found: Any, supported: int, path: str) -> None:
    if found > supported:
        raise FormatVersionError(
            f"{path} has format version {found}, and this release reads up to {supported}. Upgrade tf_hooks."
        )


class Reader:
    """The tensors of any TensorFlow checkpoint."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._reader = tf.compat.v1.train.NewCheckpointReader(prefix)
        self.shapes: dict[str, list[int]] = self._reader.get_variable_to_shape_map()
        self.dtypes: dict[str, tf.DType] = self._reader.get_variable_to_dtype_map()

    def read(self, key: str) -> Any:
        """Returns a tensor's value, checked against its checksum. A large one is read-only."""
        if math.prod(self.shapes[key]) < _LARGE:
            return self._reader.get_tensor(key)
        # The op opens the index again, but get_tensor holds two copies of what it reads.
        with tf.device("CPU:0"):
            return np.asarray(
                tf.raw_ops.RestoreV2(
                    prefix=self._prefix, tensor_names=[key], shape_and_slices=[""], dtypes=[self.dtypes[key]]
                )[0]
            )


@contextlib.contextmanager
def open_bundle(prefix: str) -> Iterator[Reader]:
    """Yields a reader, also where TensorFlow would take a `[` or `*` in the folder's name for a pattern."""
    if not (files.is_local(prefix) and re.search(r"[*?\[\\]", os.path.dirname(prefix))) or os.name != "posix":
        yield Reader(prefix)
        return
    with tempfile.TemporaryDirectory() as scratch:
        os.symlink(os.path.abspath(os.path.dirname(prefix)), os.path.join(scratch, "folder"))
        yield Reader(os.path.join(scratch, "folder", os.path.basename(prefix)))


def tensor_key(name: str, replica: int = 0) -> str:
    if replica:
        return f".tf_hooks/replica_{replica}/{name}"
    return f".tf_hooks/{name}" if name == STEP_KEY else name


def write(prefix: str, snapshot: Snapshot, stamp: dict[str, Any]) -> None:
    tensors: dict[str, Any] = {STEP_KEY: np.int64(snapshot.step)}
    for name, replicas in snapshot.values.items():
        tensors.update({tensor_key(name, index): value for index, value in enumerate(replicas)})
    arrays: list[np.ndarray] = []
    meta = {
        "version": VERSION,
        "step": snapshot.step,
        "variables": {name: [snapshot.kinds[name], len(replicas)] for name, replicas in snapshot.values.items()},
        "progress": codec.split(snapshot.progress, arrays),
        "arrays": len(arrays),
        **stamp,
    }
    tensors.update({f".tf_hooks/array_{index}": array for index, array in enumerate(arrays)})
    # Written last, so that reading it is enough to notice a file that was cut short.
    tensors[META_KEY] = json.dumps(meta)
    with tf.device("CPU:0"):
        values = [tf.convert_to_tensor(value) for value in tensors.values()]
        tf.raw_ops.SaveV2(
            prefix=prefix, tensor_names=list(tensors), shape_and_slices=[""] * len(values), tensors=values
        )
    files.sync(prefix + DATA)
    files.sync(prefix + INDEX)


def read_meta(reader: Reader, prefix: str) -> dict[str, Any]:
    meta: dict[str, Any] = json.loads(reader.read(META_KEY))
    check_version(meta["version"], VERSION, prefix)
    return meta


def read(prefix: str) -> Snapshot:
    """Reads all of one of our checkpoints, which checks every tensor against its checksum."""
    with open_bundle(prefix) as reader:
        meta = read_meta(reader, prefix)
        values = {
            name: [np.asarray(reader.read(tensor_key(name, index))) for index in range(count)]
            for name, (_, count) in meta["variables"].items()
        }
        arrays = [reader.read(f".tf_hooks/array_{index}") for index in range(meta["arrays"])]
        step = int(reader.read(STEP_KEY))
    kinds = {name: kind for name, (kind, _) in meta["variables"].items()}
    return Snapshot(step, values, kinds, codec.join(meta["progress"], arrays))
