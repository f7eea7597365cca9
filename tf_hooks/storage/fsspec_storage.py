"""Any storage that fsspec has a driver for."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import posixpath
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import fsspec

from tf_hooks.common import log
from tf_hooks.storage import urls
from tf_hooks.storage.backend import FileInfo, RefusedError, Storage

#: These have real folders, and show a file while it is being written.
_FILE_SERVERS = ("arrow_hdfs", "ftp", "hdfs", "local", "sftp", "smb", "ssh", "webhdfs")
_CONDITIONAL_WRITES = ("gcs", "gs", "memory", "s3", "s3a")
_STAMPS = ("ETag", "etag", "generation", "mtime", "created", "modify")
_RANGE_NOT_SATISFIABLE = 416


@functools.lru_cache(32)
def _driver(scheme: str, options: str, process_and_settings: object) -> Any:
    """A driver holds its connections, and the endpoint and keys that were in force when it was made."""
    driver = fsspec.filesystem(scheme, skip_instance_cache=True, **json.loads(options))
    if hasattr(driver, "retries"):
        # Each call is retried as a whole too. This is for one part of a large upload.
        driver.retries = 2
    return driver


class FsspecStorage(Storage):
    """The storage of one URL, and of those beside it."""

    tensorflow_reads = False

    def __init__(self, url: str) -> None:
        self._url, self._scheme = url, urls.scheme_of(url)

    @functools.cached_property
    def _fs(self) -> Any:
        variables = sorted(item for item in os.environ.items() if item[0].startswith(("AWS_", "AZURE_", "GOOGLE_")))
        settings = repr((os.getpid(), variables, fsspec.config.conf.get(self._scheme)))
        return _driver(self._scheme, json.dumps(self._options()), settings)

    def _options(self) -> dict[str, Any]:
        of_the_url = fsspec.get_filesystem_class(self._scheme)._get_kwargs_from_urls(urls.with_secrets(self._url))
        return {**of_the_url, "use_listings_cache": False}

    def _address(self, path: str) -> str:
        return str(self._fs._strip_protocol(urls.with_secrets(path)))

    @contextlib.contextmanager
    def _as_os_errors(self) -> Iterator[None]:
        """A driver's own error is not chained, since a traceback would show the keys in it."""
        try:
            yield
        except Exception as error:
            raise self._kind_of(error)(log.first_line(error)) from None

    def _kind_of(self, error: Exception) -> type[OSError]:
        if isinstance(error, PermissionError) or getattr(error, "status", None) in (401, 403):
            return RefusedError
        if isinstance(error, NotImplementedError):
            return RefusedError
        return next((kind for kind in (FileNotFoundError, FileExistsError) if isinstance(error, kind)), OSError)

    def _described(self, info: dict[str, Any]) -> FileInfo:
        stamp = next((info[key] for key in _STAMPS if info.get(key)), "")
        return FileInfo(info.get("size") or 0, info["type"] == "directory", f"{info.get('size')} {stamp}")

    def info(self, path: str) -> FileInfo:
        with self._as_os_errors():
            return self._described(self._fs.info(self._address(path)))

    def entries(self, folder: str) -> list[str]:
        with self._as_os_errors():
            address = self._address(folder).rstrip("/")
            paths = [path.rstrip("/") for path in self._fs.ls(address, detail=False)]
        return [posixpath.basename(path) for path in paths if path != address]

    def read(self, path: str, start: int, length: int | None) -> bytes:
        with self._as_os_errors():
            try:
                end = None if length is None else start + length
                content = bytes(self._fs.cat_file(self._address(path), start=start, end=end))
            except Exception as error:
                if self._status_of(error) == _RANGE_NOT_SATISFIABLE:
                    return b""
                raise
        # A web server may ignore the range, and send the whole file.
        is_whole = start and self._scheme.startswith("http") and len(content) == self.info(path).size
        return content[start:end] if is_whole else content[:length]

    def _status_of(self, error: Exception) -> int | None:
        return getattr(error, "status", None) or getattr(error, "code", None)

    def write(self, path: str, content: bytes, *, private: bool = False) -> None:
        with self._creating(path, False) as (address, _):
            self._fs.pipe_file(address, content)

    def upload(self, local_path: str, path: str, *, exclusive: bool = False) -> None:
        with self._creating(path, exclusive) as (address, options):
            self._fs.put_file(local_path, address, **options)

    def copy(self, source: str, target: str, size: int) -> FileInfo:
        with self._creating(target, False) as (address, _):
            if self._scheme in _FILE_SERVERS:
                self._fs.pipe_file(address, self._fs.cat_file(self._address(source)))
            else:
                self._fs.cp_file(self._address(source), address)
        return self.info(target)

    @contextlib.contextmanager
    def _creating(self, path: str, exclusive: bool) -> Iterator[tuple[str, dict[str, str]]]:
        """Yields where to write and with which options, so that the file appears whole."""
        with self._as_os_errors():
            address = self._address(path)
            if self._scheme in _FILE_SERVERS:
                self._fs.makedirs(posixpath.dirname(address), exist_ok=True)
                temporary = f"{address}.tmp-{uuid.uuid4().hex[:8]}"
                yield temporary, {}
                self._fs.mv(temporary, address)
            else:
                yield address, {"mode": "create"} if exclusive and self._scheme in _CONDITIONAL_WRITES else {}

    def remove(self, paths: Sequence[str]) -> None:
        for path in paths:
            with contextlib.suppress(FileNotFoundError), self._as_os_errors():
                self._fs.rm_file(self._address(path))

    def remove_empty_folders(self, folder: str) -> None:
        if self._scheme in _FILE_SERVERS:
            with contextlib.suppress(OSError), self._as_os_errors():
                for inner, _, _ in self._fs.walk(self._address(folder), topdown=False):
                    self._fs.rmdir(inner)
