"""Durable writes on any file system that `tf.io.gfile` knows."""

from __future__ import annotations

import contextlib
import os
import re
import uuid

import tensorflow as tf

gfile = tf.io.gfile


def is_local(path: str) -> bool:
    return "://" not in path


def join(*parts: str) -> str:
    return str(gfile.join(*parts))


def names_in(directory: str) -> list[str]:
    """Returns the sorted entries of a folder, and none if it is missing."""
    try:
        return sorted(name.strip("/") for name in gfile.listdir(directory))
    except (tf.errors.NotFoundError, tf.errors.FailedPreconditionError):
        return []


def sync(path: str) -> None:
    """Flushes a local file or folder to the disk."""
    if is_local(path) and os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def read(path: str, limit: int = -1) -> bytes:
    with gfile.GFile(path, "rb") as file:
        return bytes(file.read(limit))


def write_atomically(path: str, content: bytes) -> None:
    """Replaces `path` so that a reader sees the old content or the new, and never a part."""
    temporary = f"{path}.tmp-{uuid.uuid4().hex[:8]}"
    try:
        with gfile.GFile(temporary, "wb") as file:
            file.write(content)
        sync(temporary)
        gfile.rename(temporary, path, overwrite=True)
    except BaseException:
        remove(temporary)
        raise


def is_temporary(entry: str, name: str) -> bool:
    """Returns whether `entry` is a name under which `write_atomically` writes the file `name`."""
    return bool(re.fullmatch(re.escape(name) + r"\.tmp-[0-9a-f]{8}", entry))


def publish_folder(staging: str, path: str) -> None:
    """Gives a folder its final name: in one step on a local disk, and file by file where folders are only names."""
    inside = [join(folder, name) for folder, _, names in gfile.walk(staging) for name in names]
    for file in inside:
        sync(file)
        if not is_local(path):
            gfile.makedirs(os.path.dirname(target := path + file.removeprefix(staging)))
            gfile.rename(file, target)
    os.rename(staging, path) if is_local(path) else remove(staging)


def remove(path: str) -> None:
    """Removes a file or a whole folder, if it is there."""
    with contextlib.suppress(tf.errors.NotFoundError):
        if gfile.isdir(path):
            gfile.rmtree(path)
        else:
            gfile.remove(path)
