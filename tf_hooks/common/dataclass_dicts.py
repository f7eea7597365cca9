"""Dataclasses as the dicts that a checkpoint or a message holds."""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from typing import Any, TypeVar

T = TypeVar("T")


def as_saved(value: Any) -> Any:
    """Converts a dataclass, and those in its fields and in their lists. It copies no array."""
    if dataclasses.is_dataclass(value):
        return {field.name: as_saved(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, list):
        return list(map(as_saved, value))
    return value


def from_saved(kind: type[T], saved: Any) -> T:
    """Undoes `as_saved`."""
    return typing.cast(T, _converted(kind, saved))


def _converted(kind: Any, saved: Any) -> Any:
    if saved is None:
        return None
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return kind(**{name: _converted(_types_in(kind)[name], value) for name, value in saved.items()})
    if isinstance(kind, types.UnionType):
        return _converted(typing.get_args(kind)[0], saved)
    if typing.get_origin(kind) is list:
        return [_converted(typing.get_args(kind)[0], item) for item in saved]
    return saved


_types_in = functools.cache(typing.get_type_hints)
