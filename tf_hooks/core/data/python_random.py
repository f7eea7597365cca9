"""The random state that Python code draws from, as arrays and numbers."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_hooks.core.tf_internals import graphs

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
#: By "python", "numpy" and "tensorflow", any of which may be missing. An attribute of the data has a dot first.
RandomState = dict[str, list[Any]]


def _globals() -> dict[str, Any]:
    found = {"python": random, "numpy": np.random, "tensorflow": graphs.generator_of_op_seeds()}
    return {name: generator for name, generator in found.items() if generator is not None}


def get_state() -> RandomState:
    return {name: _read(generator) for name, generator in _globals().items()}


def set_state(state: RandomState, leave: Collection[str] = ()) -> None:
    for name, generator in _globals().items():
        if name in state and name not in leave:
            _write(generator, state[name])


def of_python(saved: tuple[Any, ...]) -> list[Any]:
    """Takes what `random.getstate` gives."""
    version, words, gaussian = saved
    return [version, np.array(words, np.uint32), gaussian]


def _read(generator: Any) -> list[Any]:
    if isinstance(generator, np.random.Generator):
        return [generator.bit_generator.state]
    if hasattr(generator, "getstate"):
        return of_python(generator.getstate())
    return [generator.get_state(legacy=False)]


def _write(generator: Any, state: list[Any]) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state[0]
    elif hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(state[1].tolist()), state[2]))
    else:
        generator.set_state(state[0])


def changed(earlier: RandomState, now: RandomState) -> RandomState:
    """Returns the part of an earlier state that is no longer so."""
    return {name: state for name, state in earlier.items() if not _is_same(state, now.get(name))}


def _is_same(first: list[Any], second: list[Any] | None) -> bool:
    return second is not None and all(map(np.array_equal, tf.nest.flatten(first), tf.nest.flatten(second)))


class PythonState:
    """The global generators, and what the code that makes batches keeps.

    Args:
        owner: An object whose attributes may be generators and counters.
        generators: Any others that the code draws from.
        permutations: Lists or arrays of indices that it may shuffle in place.
    """

    def __init__(self, owner: object = None, generators: Iterable[Any] = (), permutations: Iterable[Any] = ()) -> None:
        own = [one for one in generators if not isinstance(one, random.SystemRandom)]
        self._generators = {f"generator {index}": one for index, one in enumerate(own)}
        self._permutations = {f"permutation {index}": one for index, one in enumerate(permutations)}
        self._attributes: dict[str, Any] = getattr(owner, "__dict__", {})
        self._at_first = dict(self._numbers())

    def _numbers(self) -> Mapping[str, object]:
        return {name: value for name, value in list(self._attributes.items()) if type(value) in (int, float, bool)}

    def get(self) -> RandomState:
        state = {**get_state(), **{name: _read(one) for name, one in self._generators.items()}}
        state.update({name: [np.array(one, np.min_scalar_type(-len(one)))] for name, one in self._permutations.items()})
        for name, value in list(self._attributes.items()):
            if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
                state[f".{name}"] = _read(value)
        # A number that stays as the script has set it is the script's to change.
        moved = {name: value for name, value in self._numbers().items() if value != self._at_first.get(name)}
        return {**state, **{f".{name}": [value] for name, value in moved.items()}}

    def set(self, state: RandomState) -> None:
        set_state(state)
        for key, saved in state.items():
            present = self._attributes.get(key[1:]) if key.startswith(".") else self._generators.get(key)
            if isinstance(present, GENERATORS):
                # The script may have another kind of generator now.
                with contextlib.suppress(LookupError, TypeError, ValueError):
                    _write(present, saved)
            elif key in self._permutations and len(self._permutations[key]) == len(saved[0]):
                self._permutations[key][:] = saved[0].tolist()
            elif type(present) in (int, float, bool):
                self._attributes[key[1:]] = saved[0]
