"""The plain attributes of a callback that change during a run."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_hooks.core.data import digests, python_objects

_SEQUENCES = (list, tuple, collections.deque)
_DTYPE = "tf_hooks dtype"
#: In a saved state, a digest of the value that each attribute had at first.
_AT_FIRST = ""
#: By the id of a callback, for as long as it lives.
_at_first: dict[int, dict[str, str | None]] = {}


class _NotPlainError(Exception):
    pass


class PlainAttributes:
    """Numbers, strings and arrays, and lists and dicts of those. Make it once the callback has reset them for a run.

    One that stays as the script has set it is not saved, and so is the script's to change. So is one that the script
    now starts from another value.

    Args:
        owner: The callback.
        state_key: The name of this state in a checkpoint.
        wanted: Takes an attribute's name and value, and returns whether to save it.
        judges_by: The data on which the callback compares results, if it does.
    """

    def __init__(
        self, owner: object, state_key: str, wanted: Callable[[str, object], bool], judges_by: str | None = None
    ) -> None:
        self._attributes, self._wanted = vars(owner), wanted
        self.state_key, self.judges_by = state_key, judges_by
        if id(owner) not in _at_first:
            _at_first[id(owner)] = self._digests()
            weakref.finalize(owner, _at_first.pop, id(owner), None)
        self._at_first = _at_first[id(owner)]

    def of_helpers(self) -> list[PlainAttributes]:
        """Returns the same for each attribute that is an object of a class of the user's, such as a schedule."""
        helpers = {name: one for name, one in self._attributes.items() if python_objects.is_a_plain_object(one)}
        return [
            PlainAttributes(one, f"{self.state_key}/{name}", self._wanted, self.judges_by)
            for name, one in helpers.items()
        ]

    def _digests(self) -> dict[str, str | None]:
        found = {name: value for name, value in list(self._attributes.items()) if self._wanted(name, value)}
        return {name: _digest(value) for name, value in found.items()}

    def get_state(self) -> dict[str, Any]:
        changed = [name for name, digest in self._digests().items() if digest not in (None, self._at_first.get(name))]
        if not changed:
            return {}
        state = {name: _encoded(self._attributes[name]) for name in changed}
        return {**state, _AT_FIRST: {name: self._at_first.get(name) for name in changed}}

    def set_state(self, state: dict[str, Any]) -> None:
        at_first = state.get(_AT_FIRST, self._at_first)
        for name, saved in state.items():
            if name != _AT_FIRST and at_first.get(name) == self._at_first.get(name):
                self._assign(name, _decoded(saved))

    def _assign(self, name: str, value: object) -> None:
        """The script may hold the same list or dict."""
        present = self._attributes.get(name)
        if isinstance(present, (list, collections.deque)) and isinstance(value, list):
            present.clear()
            present.extend(value)
        elif isinstance(present, dict) and isinstance(value, dict):
            present.clear()
            dict.update(present, value) if type(present) is collections.Counter else present.update(value)
        else:
            self._attributes[name] = value


def is_scalar(value: object) -> bool:
    return value is None or isinstance(value, (bool, int, float, str, bytes, np.generic))


def _is_array(value: object) -> bool:
    if isinstance(value, tf.Tensor):
        return not tf.is_symbolic_tensor(value) and value.dtype.is_numeric
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"


def _converted(value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, Mapping) and all(map(is_scalar, value)):
        return {key: _converted(item, convert) for key, item in value.items()}
    if isinstance(value, _SEQUENCES) and not hasattr(value, "_fields"):
        items = [_converted(item, convert) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if is_scalar(value) or _is_array(value):
        return convert(value)
    raise _NotPlainError


def _digest(value: object) -> str | None:
    """Returns None for what is not plain."""
    try:
        return digests.of_text(_converted(value, lambda leaf: leaf if is_scalar(leaf) else digests.of_array(leaf)))
    except (_NotPlainError, RecursionError):
        return None


def _encoded(value: object) -> Any:
    def encode(leaf: Any) -> Any:
        leaf = leaf.numpy() if isinstance(leaf, tf.Tensor) else leaf
        # As a Python number it would compute with another precision.
        is_typed = isinstance(leaf, np.generic) and leaf.dtype.kind in "biuf"
        return {_DTYPE: leaf.dtype.name, "value": leaf.item()} if is_typed else leaf

    return _converted(value, encode)


def _decoded(saved: Any) -> Any:
    if isinstance(saved, dict):
        if _DTYPE in saved:
            return np.dtype(saved[_DTYPE]).type(saved["value"])
        return {key: _decoded(item) for key, item in saved.items()}
    return type(saved)(map(_decoded, saved)) if isinstance(saved, (list, tuple)) else saved
