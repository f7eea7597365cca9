"""One exporter's folder of numbered exports, each of them whole or absent."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Callable
from typing import Any

from tf_hooks.common.format_versions import check_version
from tf_hooks.storage import files

VERSION = 1
_RECORD = "tf_hooks_export.json"
_MOST_RECORD_BYTES = 2**20
_STAGING = ".tf_hooks-staging-"
_STAGING_OF = _STAGING + "of-"
# What readers take for the sign of a whole export: TensorFlow Serving the graph, and we the record.
_MOVED_LAST = ("saved_model.pb", "saved_model.pbtxt", _RECORD)


class ExportFolder:
    """Where a folder cannot be renamed, an export comes and goes file by file.

    Its record then waits in a staging folder that is named after it. That marks what an interruption left as ours.
    """

    def __init__(self, path: str) -> None:
        self._path = path

    def records(self) -> dict[int, Any]:
        """Returns the step, the metrics and the digest of their data for each whole export of ours, by its number."""
        found = {}
        for name in filter(str.isdecimal, files.names_in(self._path)):
            if files.is_folder(files.join(self._path, name)):
                path = files.join(self._path, name, _RECORD)
                content = files.read_if_there(path, _MOST_RECORD_BYTES)
                with contextlib.suppress(ValueError):
                    record = json.loads(content or b"")
                    check_version(record["version"], VERSION, path)
                    found[int(name)] = record
        return found

    def add(self, write: Callable[[str], None], step: int, metrics: dict[str, float], data: str) -> str:
        """Has `write` fill an empty folder, publishes that, and returns its path."""
        # TensorFlow Serving takes the highest number, and Estimator used the time.
        taken = [int(name) for name in files.names_in(self._path) if name.isdecimal()]
        path, staging = self._paths(max(int(time.time()), max(taken, default=0) + 1))

        def write_afresh() -> None:
            files.remove(staging)
            files.make_folder(staging)
            write(staging)
            record = {"version": VERSION, "step": step, "metrics": metrics, "data": data}
            files.write(files.join(staging, _RECORD), json.dumps(record).encode())
            for name in _files_under(staging):
                files.sync(files.join(staging, name))

        try:
            files.retried(f"write the export {path}", write_afresh)
            _publish(staging, path)
        except BaseException:
            with contextlib.suppress(OSError):
                self.clear_leftovers()
            raise
        return path

    def delete(self, number: int) -> None:
        path, staging = self._paths(number)
        if not _moved_whole(path, staging):
            files.make_folder(staging)
            files.rename(files.join(path, _RECORD), files.join(staging, _RECORD))
            files.remove(path)
        files.remove(staging)

    def clear_leftovers(self) -> None:
        """Removes what an interrupted `add` or `delete` left."""
        for name in files.names_in(self._path):
            if not name.startswith(_STAGING):
                continue
            staging, path = files.join(self._path, name), files.join(self._path, name.removeprefix(_STAGING_OF))
            if files.exists(files.join(staging, _RECORD)) and not files.exists(files.join(path, _RECORD)):
                files.remove(path)
            files.remove(staging)

    def _paths(self, number: int) -> tuple[str, str]:
        return files.join(self._path, str(number)), files.join(self._path, f"{_STAGING_OF}{number}")


def _files_under(folder: str) -> list[str]:
    """Returns relative paths. `gfile.walk` would pass over a folder that it fails to list."""
    found = []
    for name in files.names_in(folder):
        if files.is_folder(files.join(folder, name)):
            found += [f"{name}/{inner}" for inner in _files_under(files.join(folder, name))]
        else:
            found.append(name)
    return found


def _moved_whole(folder: str, target: str) -> bool:
    """Renames a folder where that can be done. An object store cannot, even when it is mounted like a disk."""
    if not files.is_local(folder):
        return False
    with contextlib.suppress(OSError):
        os.rename(folder, target)
    return not files.exists(folder)


def _publish(staging: str, path: str) -> None:
    if _moved_whole(staging, path):
        files.retried(f"publish {path}", lambda: files.sync(os.path.dirname(path)))
        return
    names = _files_under(staging)
    for name in [name for name in names if name not in _MOVED_LAST] + [name for name in _MOVED_LAST if name in names]:
        files.make_folder(os.path.dirname(files.join(path, name)))
        files.rename(files.join(staging, name), files.join(path, name))
    files.remove(staging)
