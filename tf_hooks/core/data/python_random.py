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


def is_generator(thing: object) -> bool:
    """Returns whether it is one of Python's or NumPy's whose state can be saved."""
    return isinstance(thing, GENERATORS) and not isinstance(thing, random.SystemRandom)


def _with_the_globals(own: Mapping[str, Any] | None) -> dict[str, Any]:
    found = {"python": random, "numpy": np.random, "tensorflow": graphs.generator_of_op_seeds(), **(own or {})}
    return {name: generator for name, generator in found.items() if generator is not None}


def get_state(own: Mapping[str, Any] | None = None) -> RandomState:
    """Returns that of the global generators, and of more by their names."""
    return {name: _read(generator) for name, generator in _with_the_globals(own).items()}


def set_state(state: RandomState, own: Mapping[str, Any] | None = None, leave: Collection[str] = ()) -> None:
    for name, generator in _with_the_globals(own).items():
        if name in state and name not in leave:
            # The script may have another kind of generator now.
            with contextlib.suppress(LookupError, TypeError, ValueError):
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
        self._generators = {f"generator {index}": one for index, one in enumerate(filter(is_generator, generators))}
        self._permutations = {f"permutation {index}": one for index, one in enumerate(permutations)}
        self._attributes: dict[str, Any] = getattr(owner, "__dict__", {})
        self._at_first = dict(self._numbers())

    def _numbers(self) -> Mapping[str, object]:
        return {name: value for name, value in list(self._attributes.items()) if type(value) in (int, float, bool)}

    def _all_generators(self) -> dict[str, Any]:
        attributes = {f".{name}": value for name, value in list(self._attributes.items()) if is_generator(value)}
        return {**self._generators, **attributes}

    def get(self) -> RandomState:
        state = get_state(self._all_generators())
        state.update({name: [np.array(one, np.min_scalar_type(-len(one)))] for name, one in self._permutations.items()})
        # A number that stays as the script has set it is the script's to change.
        moved = {name: value for name, value in self._numbers().items() if value != self._at_first.get(name)}
        return {**state, **{f".{name}": [value] for name, value in moved.items()}}

    def set(self, state: RandomState) -> None:
        set_state(state, self._all_generators())
        for key, saved in state.items():
            if key in self._permutations and len(self._permutations[key]) == len(saved[0]):
                self._permutations[key][:] = saved[0].tolist()
            elif key.startswith(".") and key[1:] in self._numbers():
                self._attributes[key[1:]] = saved[0]
