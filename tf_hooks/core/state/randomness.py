"""Python's and NumPy's global random state, as arrays and numbers."""

from __future__ import annotations

import random
from collections.abc import Collection
from typing import Any

import numpy as np
import tensorflow as tf

#: By "python" and "numpy". Either may be missing.
RandomState = dict[str, list[Any]]


def get_state() -> RandomState:
    state = of_python(random.getstate())
    numpy_state = np.random.get_state(legacy=False)
    state["numpy"] = [numpy_state]
    return state


def of_python(saved: tuple[Any, ...]) -> RandomState:
    """Takes what `random.getstate` gives."""
    version, words, gaussian = saved
    return {"python": [version, np.array(words, np.uint32), gaussian]}


def set_state(state: RandomState, leave: Collection[str] = ()) -> None:
    if "python" in state and "python" not in leave:
        version, words, gaussian = state["python"]
        random.setstate((version, tuple(words.tolist()), gaussian))
    if "numpy" in state and "numpy" not in leave:
        np.random.set_state(state["numpy"][0])


def drawn_from_since(earlier: RandomState) -> RandomState:
    """Returns the part of an earlier state that is no longer so."""
    now = get_state()
    return {name: state for name, state in earlier.items() if not _is_same(state, now[name])}


def _is_same(first: list[Any], second: list[Any]) -> bool:
    return all(map(np.array_equal, tf.nest.flatten(first), tf.nest.flatten(second)))
