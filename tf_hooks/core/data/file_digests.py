"""Tells which strings of some data are paths, and stands the content of their files in for them."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from tf_hooks.core.data import digests
from tf_hooks.storage import files

#: Up to this many files are all looked at. Of more, some are, and the rest go by their names.
_ALL_FILES, _SOME_FILES = 10_000, 1000
_REMOTE_FILES = 32
_STRINGS_TRIED = 8
_LONGEST_PATH = 4096
_LOGS = (".log", ".out", ".err")
#: A folder with this in it holds a run, whose files are no data.
_MARK_OF_A_RUN = ".tf_hooks-owner"


class FileDigests:
    """
    Attributes:
        count: The files that have been named so far.
        are_all_there: Whether all that were looked at exist.
    """

    def __init__(self) -> None:
        self.count = 0
        self.are_all_there = True
        #: The folders that the data names, each with whether a list of names has led into it.
        self._folders: dict[str, bool] = {}
        self._patterns: list[str] = []

    def look_under(self, strings: Iterable[str]) -> None:
        """Takes in single strings, of which some may be folders or patterns."""
        for string in strings:
            if len(string.strip("./")) > 0 and _may_be_a_path(string) and files.is_local(string):
                if os.path.isdir(string):
                    self._folders.setdefault(string, False)
                elif "*" in string and os.path.isdir(os.path.dirname(string)):
                    self._patterns.append(string)

    def is_a_folder(self, string: str) -> bool:
        return string in self._folders or string in self._patterns

    def of_column(self, column: Any) -> np.ndarray | None:
        """Returns a hash for each row if the rows are paths, or names in one of the folders; else None."""
        if len(column.shape) != 1 or not len(column) or getattr(column.dtype, "kind", "") not in "OSU":
            return None
        tried = [column[int(index)] for index in np.linspace(0, len(column) - 1, min(len(column), _STRINGS_TRIED))]
        if not all(isinstance(one, (str, bytes)) and _may_be_a_path(os.fsdecode(one)) for one in tried):
            return None
        for folder in ("", *self._folders):
            if 2 * sum(digests.is_file(os.path.join(folder, os.fsdecode(one))) for one in tried) >= len(tried):
                if folder:
                    self._folders[folder] = True
                return self._of_paths([os.path.join(folder, os.fsdecode(one)) for one in column])
        return None

    def of_unused_folders(self) -> list[str]:
        """Returns a digest of each pattern, and of each folder that no list of names has led into."""
        listed = [_listing(folder) for folder, is_used in self._folders.items() if not is_used]
        listed += [(sorted(filter(os.path.isfile, glob.glob(pattern))), []) for pattern in self._patterns]
        of_files = [digests.of_hashes(np.sort(self._of_paths(paths))) for paths, _ in listed if paths]
        return of_files + [digests.of_text(*subfolders) for _, subfolders in listed if subfolders]

    def _of_paths(self, paths: list[str]) -> np.ndarray:
        self.count += len(paths)
        most = _ALL_FILES if files.is_local(paths[0]) else _REMOTE_FILES
        if len(paths) <= most:
            hashes = looked_at = digests.of_files(paths)
        else:
            start = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071
            hashes = digests.of_rows(np.array([path[start:] for path in paths], object)).copy()
            # Chosen by their names, so that the same ones are in any order of the list.
            chosen = np.argsort(hashes)[: min(most, _SOME_FILES)]
            looked_at = digests.of_files([paths[index] for index in chosen])
            hashes[chosen] ^= looked_at
        self.are_all_there &= bool((looked_at != digests.NOTHING).all())
        return hashes


def _may_be_a_path(string: str) -> bool:
    return 0 < len(string) < _LONGEST_PATH and string.isprintable()


def _listing(folder: str) -> tuple[list[str], list[str]]:
    """Returns its files. Of too many, it returns the first and the last, and the subfolders seen on the way."""
    first, seen = _first_files(folder, reverse=False)
    if len(first) <= _ALL_FILES:
        return _without_logs(first), []
    # A new day's folder sorts last.
    last, more = _first_files(folder, reverse=True)
    if not last:
        return [], []
    return _without_logs(sorted({*first, *last})), sorted(os.path.relpath(path, folder) for path in {*seen, *more})


def _first_files(folder: str, *, reverse: bool) -> tuple[list[str], list[str]]:
    found: list[str] = []
    subfolders: list[str] = []
    for parent, folders, names in os.walk(folder):
        if _MARK_OF_A_RUN in names:
            return [], []
        folders[:] = sorted((name for name in folders if not name.startswith((".", "__"))), reverse=reverse)
        subfolders += [os.path.join(parent, name) for name in folders]
        found += [os.path.join(parent, name) for name in sorted(names) if not name.startswith(".")]
        if len(found) > _ALL_FILES:
            break
    return found, subfolders


def _without_logs(paths: list[str]) -> list[str]:
    return [path for path in paths if not path.endswith(_LOGS)] or paths
