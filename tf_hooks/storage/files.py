"""Files on any storage. A failing call is retried, and then raises `StorageError`. No local path imports TensorFlow."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import io
import os
import posixpath
import re
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO, TypeVar

from tf_hooks.common import log
from tf_hooks.storage import local, scratch, urls
from tf_hooks.storage.backend import Abilities, FileInfo, RefusedError, Storage, StorageError
from tf_hooks.storage.urls import is_local

T = TypeVar("T")
_BACK_OFF_SECS = (0.1, 0.4, 1.5)
_PART_BYTES, _PARTS_AT_ONCE, _BUFFER_BYTES = 2**25, 8, 2**16


def storage_of(path: str) -> Storage:
    """A scheme that both know goes to TensorFlow, unless that would have to be imported."""
    scheme = urls.scheme_of(path)
    if not scheme:
        return local.LocalStorage()
    if urls.is_tensorflows(scheme) and ("tensorflow" in sys.modules or urls.missing_driver(scheme)):
        from tf_hooks.storage.gfile import GFileStorage

        return GFileStorage()
    if scheme in ("s3", "s3a"):
        from tf_hooks.storage.s3 import S3Storage

        return S3Storage(path)
    from tf_hooks.storage.fsspec_storage import FsspecStorage

    return FsspecStorage(path)


def is_failure(error: BaseException | None) -> bool:
    """Returns whether a file system may have raised this, through Python or through an op of TensorFlow's."""
    errors = getattr(sys.modules.get("tensorflow"), "errors", None)
    return isinstance(error, OSError) or (errors is not None and isinstance(error, errors.OpError))


def retried(action: str, call: Callable[[], T], answers: tuple[type[OSError], ...] = ()) -> T:
    """Returns what `call` does, trying it a few times.

    Args:
        action: Completes "Could not", as in "read runs/a".
        call: One try.
        answers: Errors that are no failures, and are raised as they are.
    """
    pauses = list(_BACK_OFF_SECS)
    while True:
        try:
            return call()
        except RefusedError as error:
            if str(error).startswith("Could not"):
                raise
            advice = "Check that the bucket exists, and that the credentials are right and give access to it"
            raise RefusedError(f"Could not {action}: {log.first_line(error)}. {advice}.") from None
        except Exception as error:
            # A `StorageError` is that of a call inside this one, which has had its tries.
            if isinstance(error, (StorageError, *answers)) or not is_failure(error):
                raise
            if not pauses:
                raise StorageError(
                    f"Could not {action}: {log.first_line(error)}. Check the disk or the store, and try again."
                ) from error
        time.sleep(pauses.pop(0))


def _unless_missing(action: str, call: Callable[[], T]) -> T | None:
    with contextlib.suppress(FileNotFoundError):
        return retried(action, call, (FileNotFoundError,))
    return None


def join(folder: str, *names: str) -> str:
    return os.path.join(folder, *names) if is_local(folder) else posixpath.join(folder, *names)


def abilities(folder: str) -> Abilities:
    """Ask only of a folder that is to be written to. On a disk, this makes it."""
    return retried(f"write to {folder}", lambda: storage_of(folder).abilities(folder))


def require_access(folder: str) -> None:
    """Raises if a store lacks the bucket or refuses the key. A store that is down is left to whoever needs it."""

    def look() -> None:
        try:
            storage_of(folder).entries(folder)
        except OSError as error:
            if isinstance(error, RefusedError):
                raise

    if not is_local(folder):
        retried(f"list {folder}", look)


# Reading.


def info(path: str) -> FileInfo | None:
    return _unless_missing(f"look at {path}", lambda: storage_of(path).info(path))


def exists(path: str) -> bool:
    return info(path) is not None


def is_folder(path: str) -> bool:
    found = info(path)
    return found is not None and found.is_folder


def size(path: str) -> int | None:
    """Returns a file's length, or None if it is missing."""
    found = info(path)
    return None if found is None else found.size


def names_in(folder: str) -> list[str]:
    """Returns the sorted entries of a folder, and none if there is no such folder."""
    return sorted(_unless_missing(f"list {folder}", lambda: storage_of(folder).entries(folder)) or ())


def sizes_under(folder: str) -> dict[str, int]:
    """Returns the files at any depth, by their relative paths, in order."""
    return dict(_unless_missing(f"list {folder}", lambda: sorted(storage_of(folder).files_under(folder))) or ())


def read_if_there(path: str, limit: int | None = None, *, start: int = 0) -> bytes | None:
    return _unless_missing(f"read {path}", lambda: storage_of(path).read(path, start, limit))


def read(path: str, limit: int | None = None, *, start: int = 0) -> bytes:
    content = read_if_there(path, limit, start=start)
    if content is None:
        raise FileNotFoundError(f"There is no file {path}.")
    return content


class _RangeReader(io.RawIOBase):
    def __init__(self, path: str) -> None:
        self._path, self._position = path, 0

    @functools.cached_property
    def _size(self) -> int:
        return size(self._path) or 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = self._size if whence == os.SEEK_END else self._position * (whence == os.SEEK_CUR)
        if origin + offset < 0:
            raise OSError(f"A position before the start of {self._path}")
        self._position = origin + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        content = read(self._path, len(buffer), start=self._position)
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def opened(path: str) -> BinaryIO:
    """Returns a file to read and seek in. A store is asked only for the parts that are read."""
    return open(path, "rb") if is_local(path) else io.BufferedReader(_RangeReader(path), _BUFFER_BYTES)


def download(path: str, local_path: str, ranges: Iterable[tuple[int, int]] | None = None) -> None:
    """Copies a file, or only the ranges (start, length), which get the same places in the copy."""
    if ranges is None:
        # At least one part is asked for, so that a missing file is noticed.
        ranges = [(0, size(path) or 1)]
    parts = [
        (offset, min(_PART_BYTES, start + length - offset))
        for start, length in ranges
        for offset in range(start, start + length, _PART_BYTES)
    ]

    def fetch(part: tuple[int, int]) -> None:
        content = read(path, part[1], start=part[0])
        with open(local_path, "r+b") as file:
            file.seek(part[0])
            file.write(content)

    open(local_path, "ab").close()
    if len(parts) == 1:
        fetch(parts[0])
    else:
        with concurrent.futures.ThreadPoolExecutor(_PARTS_AT_ONCE) as pool:
            list(pool.map(fetch, parts))


@contextlib.contextmanager
def local_copy(path: str) -> Iterator[str]:
    """Yields the path of a local file with the same content."""
    if is_local(path):
        yield path
        return
    with scratch.folder() as folder:
        download(path, os.path.join(folder, "copy"))
        yield os.path.join(folder, "copy")


# Writing.


def make_folder(folder: str) -> None:
    retried(f"make the folder {folder}", lambda: storage_of(folder).make_folder(folder))


def write(path: str, content: bytes, *, private: bool = False) -> None:
    """See `Storage.write` for `private`."""
    retried(f"write {path}", lambda: storage_of(path).write(path, content, private=private))


def upload(local_path: str, path: str, *, exclusive: bool = False) -> None:
    attempt = functools.partial(storage_of(path).upload, local_path, path, exclusive=exclusive)
    retried(f"write {path}", attempt, (FileExistsError,) if exclusive else ())


def copy(source: str, target: str, size: int) -> FileInfo:
    """Copies a file of `size` bytes inside one storage, and describes the copy."""
    return retried(f"copy {source} to {target}", lambda: storage_of(source).copy(source, target, size))


def rename(source: str, target: str) -> None:
    """Renames a file or a folder on a disk, if it is there. A network disk can do that and report a failure."""
    _unless_missing(f"rename {source} to {target}", lambda: os.replace(source, target))


def move(source: str, target: str) -> None:
    """Moves a file, if it is there, in place of any that has the name."""
    if abilities(os.path.dirname(target) or ".").rename:
        rename(source, target)
        return
    found = info(source)
    if found is not None:
        copy(source, target, found.size)
        remove(source)


def write_atomically(path: str, content: bytes) -> None:
    """Replaces `path` so that a reader sees the old content or the new, and never a part."""
    if not abilities(os.path.dirname(path) or ".").rename:
        write(path, content)
        return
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


def append(path: str, content: bytes) -> None:
    """For a small file with one writer, since a store has to be given all of it again."""
    if abilities(os.path.dirname(path)).append:
        make_folder(os.path.dirname(path))
        with open(path, "ab") as file:
            file.write(content)
    else:
        write(path, (read_if_there(path) or b"") + content)


def remove(*paths: str) -> None:
    """Removes those of the files that exist, in their order or all at once. They are in one storage."""
    if paths:
        retried(f"remove {paths[0]}", lambda: storage_of(paths[0]).remove(paths))


def remove_folder(folder: str) -> None:
    """Removes a folder with all that is in it."""
    remove(*(join(folder, name) for name in sizes_under(folder)))
    remove_empty_folders(folder)


def remove_empty_folders(folder: str) -> None:
    retried(f"remove {folder}", lambda: storage_of(folder).remove_empty_folders(folder))


def abort_uploads(paths: Sequence[str]) -> None:
    for path in paths:
        retried(f"abort the upload of {path}", functools.partial(storage_of(path).abort_uploads, path))


def discard(path: str) -> None:
    """Tries once to remove a file that a failed write left, without hiding the error of that write."""
    with contextlib.suppress(OSError):
        storage_of(path).remove([path])
