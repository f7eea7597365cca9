"""Saved iterators. They hold training records, so each has a file of its own that only its owner can read."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping

import numpy as np

from tf_hooks.storage import files

_PREFIX = ".tf_hooks-iterator-"
_NAME = re.compile(r"[0-9a-f]+-[0-9a-f]+")


def write(directory: str, iterators: Mapping[str, np.ndarray | None]) -> None:
    """No file needs a temporary name, since it is complete before a checkpoint names it."""
    for name, content in iterators.items():
        if content is not None:
            files.write(files.join(directory, _PREFIX + name), content.tobytes(), private=True)


def read(directory: str, names: Iterable[str]) -> dict[str, np.ndarray | None]:
    """One that is missing, or that is another user's, is None."""
    found: dict[str, np.ndarray | None] = {}
    for name in filter(_NAME.fullmatch, names):
        path = files.join(directory, _PREFIX + name)
        may_be_read = not files.is_local(path) or os.access(path, os.R_OK)
        content = files.read_if_there(path) if may_be_read else None
        found[name] = None if content is None else np.frombuffer(content, np.uint8)
    return found


def names_among(entries: Iterable[str]) -> set[str]:
    return {entry.removeprefix(_PREFIX) for entry in entries if entry.startswith(_PREFIX)}


def entries_of(names: Iterable[str]) -> list[str]:
    return [_PREFIX + name for name in sorted(names)]
