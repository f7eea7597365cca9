"""One exporter's folder of numbered exports, each of them whole or absent."""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
from collections.abc import Callable
from typing import Any

from tf_hooks.common.format_versions import check_version
from tf_hooks.storage import files
from tf_hooks.storage.commit import Committer, Group
from tf_hooks.storage.outages import Outage

VERSION = 1
_RECORD = "tf_hooks_export.json"
_MOST_RECORD_BYTES = 2**20
# What readers take for the sign of a whole export: TensorFlow Serving the graph, and we the record.
_MARKS = ("saved_model.pb", "saved_model.pbtxt", _RECORD)
#: Where releases up to 0.2 staged an export, or the record of one that they were deleting.
_OLD_STAGING = re.compile(r"\.tf_hooks-staging-(?:of-([0-9]+)|[0-9a-f]+)")


class ExportFolder:
    """Each method waits for a store that is down."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._outage = Outage(path, "The export waits until it is back.")

    def records(self) -> dict[int, Any]:
        """Returns the step, the metrics and the digest of their data for each whole export of ours, by its number."""
        return self._outage.outlast(self._read_records)

    def _read_records(self) -> dict[int, Any]:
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
        taken = [int(name) for name in self._outage.outlast(lambda: files.names_in(self._path)) if name.isdecimal()]
        number = str(max(int(time.time()), max(taken, default=0) + 1))
        path = files.join(self._path, number)

        def write_all(staging: str) -> None:
            folder = os.path.join(staging, number)
            os.mkdir(folder)
            write(folder)
            record = {"version": VERSION, "step": step, "metrics": metrics, "data": data}
            files.write(os.path.join(folder, _RECORD), json.dumps(record).encode())

        committer = Committer(self._path)
        with contextlib.closing(committer), committer.staged(f"write the export {path}", write_all) as staging:
            group = _group(staging, number)
            self._outage.outlast(lambda: committer.commit(staging, group))
        return path

    def delete(self, number: int) -> None:
        group = self._outage.outlast(lambda: _group(self._path, str(number)))
        with contextlib.closing(Committer(self._path)) as committer:
            self._outage.outlast(lambda: committer.drop([group] if group else []))

    def clear_leftovers(self) -> None:
        """Finishes or undoes an interrupted `add` or `delete`."""
        self._outage.outlast(self._clear_leftovers)

    def _clear_leftovers(self) -> None:
        entries = files.names_in(self._path)
        if entries:
            Committer(self._path).recover(entries)
        for old in filter(None, map(_OLD_STAGING.fullmatch, entries)):
            staging, path = files.join(self._path, old[0]), files.join(self._path, old[1] or old[0])
            if files.exists(files.join(staging, _RECORD)) and not files.exists(files.join(path, _RECORD)):
                files.remove_folder(path)
            files.remove_folder(staging)


def _group(parent: str, number: str) -> Group:
    names = list(files.sizes_under(files.join(parent, number)))
    return [f"{number}/{name}" for name in sorted(names, key=lambda name: name in _MARKS and 1 + _MARKS.index(name))]
