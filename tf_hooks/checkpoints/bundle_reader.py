"""Reads any TensorFlow checkpoint, and tells damage in its files from trouble with the store."""

from __future__ import annotations

import contextlib
import math
import os
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tf_hooks.checkpoints.bundle_index import FOOTER_BYTES, BundleIndex
from tf_hooks.checkpoints.bundle_mirror import BundleMirror
from tf_hooks.checkpoints.stored_rows import StoredRows
from tf_hooks.common import log, varints
from tf_hooks.storage import files, scratch

T = TypeVar("T")
INDEX = ".index"
#: The last bytes of an index, and of a checkpoint in TensorFlow's first format.
TABLE_MAGIC = bytes.fromhex("57fb808b247547db")
#: How the name of a sharded checkpoint in that format ends. TensorFlow reads it as a pattern.
ANY_SHARD = re.compile(r"-\?{5}-of-([0-9]{5})$")
_MOST_INDEX_BYTES = 2**28
_LARGE = 2**22
# A wrong checksum, a file that is too short, and the untyped error of a table that cannot be parsed.
_SIGNS_OF_DAMAGE = (tf.errors.DataLossError, tf.errors.OutOfRangeError, tf.errors.OpError)


class DamageError(ValueError):
    """The store gave us a checkpoint's files, and they are wrong."""


class BundleReader:
    """The tensors of one checkpoint.

    TensorFlow's own reader reports a store that is down as lost data. So the index is parsed from a copy in
    memory, where a failure can only be damage, and the verdict on a tensor is that of an op, which keeps the
    store's error as it is.

    Args:
        prefix: The checkpoint.
        scratch_folder: Where to copy what is read, for a store that TensorFlow does not know.

    Raises:
        DamageError: Also from each method.
        StorageError: Also from each method.
        FileNotFoundError: If there is no such checkpoint, or no longer.
    """

    def __init__(self, prefix: str, scratch_folder: str | None = None) -> None:
        self._prefix = prefix
        #: What TensorFlow is given.
        self._readable = prefix if scratch_folder is None else os.path.join(scratch_folder, os.path.basename(prefix))
        self._direct: Any = None
        self._mirror: BundleMirror | None = None
        index = files.read_if_there(prefix + INDEX, _MOST_INDEX_BYTES + 1)
        if index is not None and len(index) > _MOST_INDEX_BYTES:
            raise DamageError(f"{prefix}{INDEX} is over the limit of {_MOST_INDEX_BYTES:,} bytes")
        self._index = index
        table = _open_first_format(prefix, self._readable) if index is None else _open_index(prefix, index)
        if index is not None and scratch_folder is not None:
            self._readable = os.path.join(scratch_folder, "copy")
            files.write(self._readable + INDEX, index)
            self._mirror = BundleMirror(prefix, index, self._readable)
        self.shapes: dict[str, list[int]] = table.get_variable_to_shape_map()
        self.dtypes: dict[str, tf.DType] = table.get_variable_to_dtype_map()

    def read(self, key: str) -> Any:
        """Returns one of many tensors that are wanted one by one. A large one is read-only."""
        # The op opens the index anew on each call, and get_tensor holds two copies of what it reads.
        if self._mirror is None and math.prod(self.shapes[key]) < _LARGE:
            with contextlib.suppress(Exception):
                self._direct = self._direct or tf.compat.v1.train.NewCheckpointReader(self._readable)
                return self._direct.get_tensor(key)
        return self.read_all([key])[0]

    def read_all(self, keys: Sequence[str]) -> list[Any]:
        """Returns read-only values, each checked against its checksum."""
        for key in keys:
            if key not in self.shapes:
                raise DamageError(f"its index lacks {key}")
        return self._judged(lambda: self._restore(keys))

    def read_in_pieces(self, key: str) -> Any:
        """Checks a table against its checksums, and returns it as `InPieces`; whole if it is not stored by rows."""
        stored = None if self._index is None else StoredRows(self._prefix, BundleIndex(self._index), key)
        if stored is None or not stored.is_stored_by_rows:
            return self.read(key)
        self._judged(stored.check)
        return stored

    def _judged(self, read: Callable[[], T]) -> T:
        def attempt() -> T:
            try:
                return read()
            except (tf.errors.NotFoundError, FileNotFoundError):
                if self._index is not None:
                    self._check_that_no_file_is_missing()
                raise

        return _judged(self._prefix, attempt)

    def _restore(self, keys: Sequence[str]) -> list[Any]:
        if self._mirror is not None:
            self._mirror.fetch(keys)
        with tf.device("CPU:0"):
            tensors = tf.raw_ops.RestoreV2(
                prefix=self._readable,
                tensor_names=list(keys),
                shape_and_slices=[""] * len(keys),
                dtypes=[self.dtypes[key] for key in keys],
            )
        return [np.asarray(tensor)[()] for tensor in tensors]

    def _check_that_no_file_is_missing(self) -> None:
        folder, name = os.path.split(self._prefix)
        names = files.names_in(folder or ".")
        if name + INDEX not in names:
            if files.exists(self._prefix + INDEX):
                return
            raise DamageError("it was deleted while it was being read")
        shards = [entry for entry in names if re.fullmatch(re.escape(name) + r"\.data-[0-9]+-of-[0-9]+", entry)]
        if not shards or len(shards) < int(shards[0].rpartition("-")[2]):
            raise DamageError("a data file is missing")


def _judged(prefix: str, read: Callable[[], T]) -> T:
    """Returns what `read` does. A sign of damage counts once a second reading has shown it too."""

    def attempt() -> T:
        for _ in range(2):
            try:
                return read()
            except tf.errors.OpError as error:
                if type(error) not in _SIGNS_OF_DAMAGE:
                    raise
                sign = error
        raise DamageError(re.sub(r"\{\{.*?\}\} | \[Op:.*", "", log.first_line(sign))) from sign

    return files.retried(f"read {prefix}", attempt)


def files_of_first_format(path: str) -> list[str]:
    """Returns the files that a checkpoint with no index consists of."""
    sharded = ANY_SHARD.search(path)
    if sharded is None:
        return [path]
    return [f"{path[: sharded.start()]}-{shard:05d}-of-{sharded[1]}" for shard in range(int(sharded[1]))]


def as_pattern(path: str) -> str:
    """Returns the name of a whole checkpoint in the first format, given that of one shard."""
    return re.sub(r"-[0-9]{5}(-of-[0-9]{5})$", r"-?????\1", path)


def ends_like_a_table(path: str) -> bool:
    """Returns whether a file is an index, or a checkpoint in the first format."""
    size = files.size(path) or 0
    return size >= len(TABLE_MAGIC) and files.read(path, start=size - len(TABLE_MAGIC)) == TABLE_MAGIC


def _open_first_format(path: str, readable: str) -> Any:
    """Opens a checkpoint with no index: one file, or a pattern for its shards."""
    parts = files_of_first_format(path)
    missing = [part for part in parts if not files.exists(part)]
    if missing == parts:
        raise FileNotFoundError(f"There is no checkpoint {path}.")
    if missing:
        raise DamageError(f"its shard {os.path.basename(missing[0])} is missing")
    if readable != path:
        for part, copy in zip(parts, files_of_first_format(readable), strict=True):
            files.download(part, copy)
    return _judged(path, lambda: tf.compat.v1.train.NewCheckpointReader(readable))


def _open_index(prefix: str, index: bytes) -> Any:
    _check_footer(index)
    copy = f"ram://tf_hooks-{uuid.uuid4().hex}/copy"

    def write_afresh() -> None:
        # `files.write` would make a folder, which this file system never frees.
        files.discard(copy + INDEX)
        with tf.io.gfile.GFile(copy + INDEX, "wb") as file:
            file.write(index)

    try:
        files.retried(f"read {prefix}", write_afresh)
        return _judged(prefix, lambda: tf.compat.v1.train.NewCheckpointReader(copy))
    except DamageError as error:
        raise DamageError("its index is corrupt") from error
    finally:
        files.discard(copy + INDEX)


def _check_footer(table: bytes) -> None:
    """The footer alone has no checksum, and TensorFlow allocates whatever size it gives for a block."""
    if len(table) < FOOTER_BYTES or not table.endswith(TABLE_MAGIC):
        raise DamageError("its index is cut short or overwritten")
    # The offset and size of an unused block, and then of the index block.
    try:
        (_, _, offset, size), _ = varints.read(table[-FOOTER_BYTES : -len(TABLE_MAGIC)], 0, 4)
    except IndexError:
        offset = size = len(table)
    if offset + size > len(table) - FOOTER_BYTES:
        raise DamageError("the footer of its index points outside the file")


@contextlib.contextmanager
def open_bundle(prefix: str) -> Iterator[BundleReader]:
    """Yields a reader, also where TensorFlow would take a `[` or `*` in the folder's name for a pattern."""
    if not files.storage_of(prefix).tensorflow_reads:
        with scratch.folder() as folder:
            yield BundleReader(prefix, folder)
    elif files.is_local(prefix) and re.search(r"[*?\[\\]", os.path.dirname(prefix)) and os.name == "posix":
        with scratch.folder() as folder:
            os.symlink(os.path.abspath(os.path.dirname(prefix)), os.path.join(folder, "folder"))
            yield BundleReader(os.path.join(folder, "folder", os.path.basename(prefix)))
    else:
        yield BundleReader(prefix)
