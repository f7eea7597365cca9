"""The file systems that TensorFlow knows, such as `gs://`. Only this file of its folder needs TensorFlow for files."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Iterator, Sequence

import tensorflow as tf

from tf_hooks.common import log
from tf_hooks.storage.backend import FileInfo, RefusedError, Storage

gfile = tf.io.gfile


@contextlib.contextmanager
def _as_os_errors(path: str) -> Iterator[None]:
    """An error's type says little: `gfile.listdir` reports any trouble with a folder as "not found"."""
    try:
        try:
            yield
        except tf.errors.NotFoundError:
            if gfile.exists(path):
                raise
            raise FileNotFoundError(f"There is no file {path}") from None
    except (tf.errors.PermissionDeniedError, tf.errors.UnauthenticatedError) as error:
        raise RefusedError(log.first_line(error)) from None
    except tf.errors.OpError as error:
        raise OSError(log.first_line(error)) from None


class GFileStorage(Storage):
    def info(self, path: str) -> FileInfo:
        with _as_os_errors(path):
            status = gfile.stat(path)
        return FileInfo(status.length, status.is_directory, f"{status.length} {status.mtime_nsec}")

    def entries(self, folder: str) -> list[str]:
        with _as_os_errors(folder):
            return [name.strip("/") for name in gfile.listdir(folder)]

    def read(self, path: str, start: int, length: int | None) -> bytes:
        with _as_os_errors(path), gfile.GFile(path, "rb") as file:
            # TensorFlow allocates all that it is asked for.
            left = file.size() - start
            if left <= 0:
                return b""
            file.seek(start)
            return bytes(file.read(left if length is None else min(left, length)))

    def write(self, path: str, content: bytes, *, private: bool = False) -> None:
        self.make_folder(posixpath.dirname(path))
        # `ram://` would append to a file that is there.
        if path.startswith("ram://"):
            self.remove([path])
        with _as_os_errors(path), gfile.GFile(path, "wb") as file:
            file.write(content)

    def upload(self, local_path: str, path: str, *, exclusive: bool = False) -> None:
        self.make_folder(posixpath.dirname(path))
        with _as_os_errors(local_path):
            gfile.copy(local_path, path, overwrite=True)

    def copy(self, source: str, target: str, size: int) -> FileInfo:
        self.upload(source, target)
        return self.info(target)

    def remove(self, paths: Sequence[str]) -> None:
        for path in paths:
            with contextlib.suppress(FileNotFoundError), _as_os_errors(path):
                gfile.remove(path)

    def make_folder(self, folder: str) -> None:
        with _as_os_errors(folder):
            gfile.makedirs(folder)

    def remove_empty_folders(self, folder: str) -> None:
        with contextlib.suppress(OSError), _as_os_errors(folder):
            if not any(self.files_under(folder)):
                gfile.rmtree(folder)
