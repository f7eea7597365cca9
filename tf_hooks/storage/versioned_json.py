"""Reads the small JSON files beside a job's checkpoints, each an object with a `version`."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable
from typing import Any, TypeVar

from tf_hooks.common.format_versions import check_version
from tf_hooks.storage import files

_T = TypeVar("_T")


def read(path: str, version: int, most_bytes: int, parse: Callable[[dict[str, Any]], _T]) -> _T | None:
    """Returns None for a file that is missing or damaged. One from a later release raises."""
    content = files.read_if_there(path, most_bytes)
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        fields = json.loads(content or b"")
        check_version(fields["version"], version, path)
        return parse(fields)
    return None
