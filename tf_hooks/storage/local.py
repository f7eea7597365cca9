"""A local or mounted disk."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

from tf_hooks.storage.backend import Abilities, FileInfo, Storage

PROBE_PREFIX = ".tf_hooks-probe-"
# How a file system says that it does not do such a thing at all.
_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV, errno.EINVAL, errno.EACCES)
_COPY_BYTES = 2**23


class LocalStorage(Storage):
    def abilities(self, folder: str) -> Abilities:
        return _tried_out(os.path.abspath(folder))

    def info(self, path: str) -> FileInfo:
        with _missing_under_a_file():
            status = os.stat(path)
        return FileInfo(status.st_size, stat.S_ISDIR(status.st_mode), f"{status.st_size} {status.st_mtime_ns}")

    def entries(self, folder: str) -> list[str]:
        with _missing_under_a_file():
            return os.listdir(folder)

    def files_under(self, folder: str) -> Iterator[tuple[str, int]]:
        """A link to a folder is not followed, since it may lead in a circle."""
        with _missing_under_a_file(), os.scandir(folder) as listing:
            entries = list(listing)
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                if entry.is_dir(follow_symlinks=False):
                    yield from ((f"{entry.name}/{path}", size) for path, size in self.files_under(entry.path))
                elif entry.is_file():
                    yield entry.name, entry.stat().st_size

    def read(self, path: str, start: int, length: int | None) -> bytes:
        with _missing_under_a_file(), open(path, "rb") as file:
            left = max(0, os.fstat(file.fileno()).st_size - start)
            file.seek(start)
            return file.read(left if length is None else min(left, length))

    def write(self, path: str, content: bytes, *, private: bool = False) -> None:
        with _created(path, 0o600 if private else 0o666) as file:
            file.write(content)

    def upload(self, local_path: str, path: str, *, exclusive: bool = False) -> None:
        self.make_folder(os.path.dirname(path) or ".")
        with open(local_path, "rb") as source, _created(path, 0o666) as file:
            shutil.copyfileobj(source, file, _COPY_BYTES)

    def copy(self, source: str, target: str, size: int) -> FileInfo:
        self.upload(source, target)
        return self.info(target)

    def remove(self, paths: Sequence[str]) -> None:
        for path in paths:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                os.remove(path)

    def make_folder(self, folder: str) -> None:
        os.makedirs(folder, exist_ok=True)

    def remove_empty_folders(self, folder: str) -> None:
        for inner, _, _ in os.walk(folder, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(inner)


def sync(path: str) -> None:
    """Flushes a file or a folder to the disk. If a file's flush fails, only writing it again mends that."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _missing_under_a_file() -> Iterator[None]:
    try:
        yield
    except NotADirectoryError as error:
        raise FileNotFoundError(*error.args) from None


@contextlib.contextmanager
def _created(path: str, mode: int) -> Iterator[BinaryIO]:
    opener = functools.partial(os.open, mode=mode)
    try:
        file = open(path, "wb", opener=opener)  # noqa: SIM115
    except PermissionError as error:
        # A mounted store may refuse to overwrite a file, and still let it be deleted.
        if error.errno != errno.EPERM or not os.path.isfile(path):
            raise
        os.remove(path)
        file = open(path, "wb", opener=opener)  # noqa: SIM115
    with file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@functools.lru_cache(1024)
def _tried_out(folder: str) -> Abilities:
    """No system call tells what a mount can do."""
    trial = os.path.join(folder, PROBE_PREFIX + uuid.uuid4().hex[:8])
    file = os.path.join(trial, "file")

    def add_a_byte(mode: str) -> None:
        with open(file, mode) as opened:
            opened.write(b".")

    try:
        os.makedirs(trial)
        add_a_byte("wb")
        return Abilities(
            append=_works(lambda: add_a_byte("ab")),
            link=_works(lambda: os.link(file, file + "-linked")),
            rename=_works(lambda: os.replace(file, file + "-renamed")),
            rename_folders=_works(lambda: os.rename(trial, trial + "-renamed")),
        )
    finally:
        for left in (trial, trial + "-renamed"):
            shutil.rmtree(left, ignore_errors=True)


def _works(action: Callable[[], object]) -> bool:
    try:
        action()
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return False
    return True
