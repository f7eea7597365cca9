"""Files on any file system that `tf.io.gfile` knows. A failing call is retried, and then raises `StorageError`."""

from __future__ import annotations

import contextlib
import os
import re
import time
import uuid
from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

from tf_hooks.common import log

T = TypeVar("T")
_SMALL_BYTES = 2**24
gfile = tf.io.gfile

#: What a file system raises. The type says little: the client for GCS reports a failed DNS look-up as a failed
#: precondition, and `gfile.listdir` reports any trouble with a folder as "not found".
STORAGE_ERRORS = (tf.errors.OpError, OSError)
_BACK_OFF_SECS = (0.1, 0.4, 1.5)


class StorageError(OSError):
    """A storage call failed each time that it was tried. That says nothing about the files."""


def retried(action: str, call: Callable[[], T]) -> T:
    """Returns what `call` does, trying it a few times. `action` completes "Could not", as in "read runs/a"."""
    pauses = list(_BACK_OFF_SECS)
    while True:
        try:
            return call()
        except StorageError:
            raise  # A call inside this one has had its tries.
        except STORAGE_ERRORS as error:
            if not pauses:
                raise StorageError(
                    f"Could not {action}: {log.first_line(error)}. Check the disk or the store, and try again."
                ) from error
        time.sleep(pauses.pop(0))


def is_local(path: str) -> bool:
    return "://" not in path


def join(*parts: str) -> str:
    return str(gfile.join(*parts))


def exists(path: str) -> bool:
    def look() -> bool:
        if not is_local(path):
            return bool(gfile.exists(path))
        # TensorFlow takes any error of a local or mounted disk for a missing file.
        try:
            os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    return retried(f"look for {path}", look)


def _unless_missing(action: str, path: str, call: Callable[[], T]) -> T | None:
    """Like `retried`, but returns None where `path` is not found and a second look agrees."""

    def attempt() -> T | None:
        try:
            return call()
        except tf.errors.NotFoundError:
            if exists(path):
                raise
            return None

    return retried(f"{action} {path}", attempt)


def names_in(directory: str) -> list[str]:
    """Returns the sorted entries of a folder, and none if there is no such folder."""
    if is_local(directory) and os.path.isfile(directory):
        return []
    names = _unless_missing("list", directory, lambda: gfile.listdir(directory))
    return sorted(name.strip("/") for name in names or ())


def size(path: str) -> int | None:
    """Returns a file's length, or None if it is missing."""
    return _unless_missing("look at", path, lambda: int(gfile.stat(path).length))


def read_if_there(path: str, limit: int = -1) -> bytes | None:
    def read_once() -> bytes:
        with gfile.GFile(path, "rb") as file:
            # TensorFlow allocates all that it is asked for.
            return bytes(file.read(min(limit, file.size()) if limit > _SMALL_BYTES else limit))

    return _unless_missing("read", path, read_once)


def read(path: str, limit: int = -1) -> bytes:
    content = read_if_there(path, limit)
    if content is None:
        raise FileNotFoundError(f"There is no file {path}.")
    return content


def make_folder(path: str) -> None:
    retried(f"make the folder {path}", lambda: gfile.makedirs(path))


def rename(source: str, target: str) -> None:
    """Moves a file, in place of any that has the name."""

    def attempt() -> None:
        try:
            gfile.rename(source, target, overwrite=True)
        except tf.errors.NotFoundError:
            # A store can do the work and still report a failure. Then the next try finds no source.
            if exists(source) or not exists(target):
                raise

    retried(f"rename {source} to {target}", attempt)


def sync(path: str) -> None:
    """Flushes a local file or folder to the disk. If a file's flush fails, only writing it again mends that."""
    if is_local(path) and os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write(path: str, content: bytes) -> None:
    def attempt() -> None:
        with gfile.GFile(path, "wb") as file:
            file.write(content)
        sync(path)

    retried(f"write {path}", attempt)


def write_atomically(path: str, content: bytes) -> None:
    """Replaces `path` so that a reader sees the old content or the new, and never a part."""
    temporary = f"{path}.tmp-{uuid.uuid4().hex[:8]}"
    try:
        write(temporary, content)
        rename(temporary, path)
    except BaseException:
        discard(temporary)
        raise


def is_temporary(entry: str, name: str) -> bool:
    """Returns whether `entry` is a name under which `write_atomically` writes the file `name`."""
    return bool(re.fullmatch(re.escape(name) + r"\.tmp-[0-9a-f]{8}", entry))


def _remove_once(path: str) -> None:
    if gfile.isdir(path):
        gfile.rmtree(path)
    else:
        gfile.remove(path)


def is_folder(path: str) -> bool:
    # `gfile.isdir` answers no to any error.
    return bool(_unless_missing("look at", path, lambda: gfile.stat(path).is_directory))


def remove(path: str) -> None:
    """Removes a file or a whole folder, if it is there."""
    _unless_missing("remove", path, lambda: _remove_once(path))


def discard(path: str) -> None:
    """Tries once to remove what a failed write left, without hiding the error of that write."""
    with contextlib.suppress(*STORAGE_ERRORS):
        _remove_once(path)
