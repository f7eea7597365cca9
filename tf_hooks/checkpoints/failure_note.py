"""Tells the next run at which step this one has failed."""

from __future__ import annotations

import contextlib
import json
import re
from typing import Any, NamedTuple

import tensorflow as tf

from tf_hooks.common import log
from tf_hooks.core.api.finite_state import NotFiniteError
from tf_hooks.core.api.monitor import StallError
from tf_hooks.storage import files, versioned_json

NAME = ".tf_hooks-failure"
VERSION, _MOST_BYTES = 1, 1000
_OF_THE_DATA = ("InvalidArgumentError", "DataLossError")
_OF_THE_NUMBERS = ("NanLossDuringTrainingError", "NumericsError", NotFiniteError.__name__)
_OF_ANOTHER_WORKER = re.compile(r"\S+ failed with (\w+)")


class Failure(NamedTuple):
    step: int
    #: The error's type.
    kind: str

    def repeats(self, earlier: Failure | None) -> bool:
        if earlier is None or self.kind != earlier.kind:
            return False
        # Such weights are found only when they are looked at, as they are by the save before the earlier failure.
        return self.step == earlier.step or (self.kind == NotFiniteError.__name__ and self.step == earlier.step - 1)


def of(error: BaseException, step: int) -> Failure | None:
    """Returns None for what may pass by itself: trouble with a store, a machine or a network, and a signal."""
    kind = type(error).__name__
    if kind == "WorkerError":
        found = _OF_ANOTHER_WORKER.match(log.first_line(error))
        return Failure(step, found[1]) if found and found[1] in (*_OF_THE_DATA, *_OF_THE_NUMBERS) else None
    if isinstance(error, tf.errors.OpError):
        return Failure(step, kind) if kind in _OF_THE_DATA else None
    is_lasting = kind in _OF_THE_NUMBERS or isinstance(
        error, (ArithmeticError, AssertionError, LookupError, TypeError, ValueError)
    )
    return Failure(step, kind) if is_lasting and not isinstance(error, (OSError, StallError)) else None


def read(directory: str) -> Failure | None:
    def parse(fields: dict[str, Any]) -> Failure:
        return Failure(int(fields["step"]), str(fields["kind"]))

    return versioned_json.read(files.join(directory, NAME), VERSION, _MOST_BYTES, parse)


def write(directory: str, failure: Failure) -> None:
    """Its own failure must not hide the run's."""
    with contextlib.suppress(OSError):
        files.write(files.join(directory, NAME), json.dumps({"version": VERSION, **failure._asdict()}).encode())
