"""What the commands share: JSON, and progress on a terminal."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Collection, Iterator
from typing import Any, TypeVar

from tf_hooks.common.formatting import strict_json

T = TypeVar("T")
_QUIET_SECS = 1.0


def print_json(value: Any) -> None:
    print(json.dumps(strict_json(value), indent=2))


def progress(items: Collection[T], what: str) -> Iterator[T]:
    """Yields the items, and counts them on stderr if that is a terminal and they take a while."""
    shown, last = False, time.monotonic()
    for done, item in enumerate(items):
        if sys.stderr.isatty() and time.monotonic() - last > _QUIET_SECS:
            print(f"\r{what} {done} of {len(items)}", end="", file=sys.stderr, flush=True)
            shown, last = True, time.monotonic() - 0.9 * _QUIET_SECS
        yield item
    if shown:
        print("\r\033[K", end="", file=sys.stderr, flush=True)
