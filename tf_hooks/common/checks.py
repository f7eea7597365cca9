"""Argument checks whose errors name the argument, the value and the remedy."""

from __future__ import annotations

import difflib
import math
import numbers
import os
from collections.abc import Iterable, Sequence
from typing import Any

PathLike = str | os.PathLike[str]


class Default(int):
    """An argument's default, told apart from the same number passed on purpose."""


def integer(name: str, value: Any, minimum: int = 1) -> int:
    """Returns `value` as an int of at least `minimum`."""
    whole = isinstance(value, numbers.Integral) or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not whole or value < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}. Received: {name}={value!r}.")
    return int(value)


def optional_integer(name: str, value: Any, minimum: int = 1) -> int | None:
    return None if value is None else integer(name, value, minimum)


def number(name: str, value: Any, minimum: float = 0.0) -> float:
    """Returns `value` as a float of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) >= minimum:
        bound = "" if minimum == -math.inf else f" of at least {minimum:g}"
        raise ValueError(f"{name} must be a number{bound}. Received: {name}={value!r}.")
    return float(value)


def optional_number(name: str, value: Any, minimum: float = 0.0) -> float | None:
    return None if value is None else number(name, value, minimum)


def positive(name: str, value: Any) -> float:
    """Returns `value` as a float above 0."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise ValueError(f"{name} must be a number above 0. Received: {name}={value!r}.")
    return float(value)


def one_of(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}. Received: {name}={value!r}.")
    return value


def exactly_one(**arguments: Any) -> None:
    if sum(value is not None for value in arguments.values()) != 1:
        received = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
        raise ValueError(f"Give exactly one of {' and '.join(arguments)}. Received: {received}.")


def function(name: str, value: Any, *, optional: bool = False) -> Any:
    if not callable(value) and not (optional and value is None):
        raise TypeError(f"{name} must be a function. Received: {name}={value!r}.")
    return value


def folder_name(name: str, value: Any) -> str:
    """Returns text that is safe as a single component of a path."""
    if not isinstance(value, str) or not value or value.startswith(".") or set(value) & set("/\\\0"):
        raise ValueError(
            f"{name} names a folder, so it must be text with no slash and no leading dot. Received: {name}={value!r}."
        )
    return value


def nearest(name: str, candidates: Iterable[str]) -> str:
    """Returns a sentence that offers the candidates closest to `name`."""
    known = sorted(set(candidates))
    close = difflib.get_close_matches(name, known, n=3, cutoff=0.5)
    if close:
        return f"Did you mean {' or '.join(map(repr, close))}?"
    if not known:
        return "There are none to choose from."
    return f"Choose from {', '.join(map(repr, known[:12]))}{', ...' if len(known) > 12 else ''}."
