"""Finds the owner of something that does not point to its owner."""

from __future__ import annotations

import gc
from collections.abc import Iterable
from typing import Any


def instances_of(classes: Iterable[type]) -> list[Any]:
    """Returns each instance in this process. It goes through all objects, which is slow."""
    kinds = _with_subclasses(classes)
    # The collector does not list the objects that `gc.freeze` has set aside.
    gc.unfreeze()
    return [thing for thing in gc.get_objects() if id(type(thing)) in kinds]


def _with_subclasses(classes: Iterable[type]) -> set[int]:
    return {found for kind in classes for found in (id(kind), *_with_subclasses(kind.__subclasses__()))}
