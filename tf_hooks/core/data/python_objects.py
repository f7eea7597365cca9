"""Looks through Python code that makes batches, for the data that it holds. It runs none of that code."""

from __future__ import annotations

import collections
import dataclasses
import datetime
import dis
import functools
import gc
import io
import itertools
import numbers
import os
import re
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_hooks.core.api.values import is_variable
from tf_hooks.core.data import python_random

_MOST_OBJECTS = 2000
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
#: What these hold is the user's code, which they call.
_WRAPPERS = (
    "tensorflow.python.ops.script_ops",
    "tensorflow.python.data.ops",
    "keras.src.trainers",
    "tf_keras.src.engine",
)
_DRAWS = re.compile(r"random|shuffle|permut|rng|^(rand\w*|choices?|sample|uniform|normal)$", re.IGNORECASE)
_NO_ARGUMENT = re.compile(r"seed|worker|queue|verbose|^__", re.IGNORECASE)
_ADDS = ("append", "extend", "add")
_ITERATORS = ("builtins", "itertools")


@dataclasses.dataclass
class Holdings:
    """What was found."""

    #: Arrays, and lists of numbers, strings or arrays as arrays.
    columns: list[Any] = dataclasses.field(default_factory=list)
    #: Single strings, any of which may be a path.
    strings: list[str] = dataclasses.field(default_factory=list)
    datasets: list[tf.data.Dataset] = dataclasses.field(default_factory=list)
    #: The numbers, dates and short names that the code reads and never sets, as text.
    arguments: list[str] = dataclasses.field(default_factory=list)
    #: Its random generators, and the lists of indices that it may shuffle in place.
    generators: list[Any] = dataclasses.field(default_factory=list)
    permutations: list[Any] = dataclasses.field(default_factory=list)
    #: Whether the code seems to draw random numbers, and whether it seems to count or to keep notes.
    draws: bool = False
    keeps_state: bool = False


def holdings_of(sources: Iterable[object]) -> Holdings:
    """Takes in what a source's attributes or arguments hold. Only where they hold no array, what its code names."""
    search = _DataSearch()
    search.run(sources)
    own = len(search.found.columns)
    while search.named:
        named, search.named = search.named, []
        search.run(named)
    search.found.columns = [column for column, name in search.columns[: own or None] if name not in search.logs]
    search.found.arguments = [text for text, name in search.arguments if name not in search.assigned]
    return search.found


def is_permutation(column: Any) -> bool:
    """Returns whether it holds each index below its length once, as the order of a shuffle does."""
    if isinstance(column, list) and all(isinstance(item, (int, np.integer)) for item in column):
        column = np.array(column)
    if not isinstance(column, np.ndarray) or column.ndim != 1 or len(column) < 2 or column.dtype.kind not in "iu":
        return False
    if column.min() != 0 or column.max() != len(column) - 1:
        return False
    return bool(np.bincount(column.astype(np.int64)).all())


def is_a_plain_object(thing: object) -> bool:
    """Returns whether no library has a part in its class."""
    modules = [sys.modules.get(base.__module__) for base in type(thing).__mro__[:-1]]
    paths = [getattr(module, "__file__", None) or "" for module in modules]
    is_built_in = any(base.__module__ in sys.stdlib_module_names for base in type(thing).__mro__[:-1])
    is_of_a_library = is_built_in or any(path.startswith(_LIBRARIES) for path in paths)
    return hasattr(thing, "__dict__") and hasattr(thing, "__weakref__") and not is_of_a_library


def is_shuffled(column: Any) -> bool:
    return is_permutation(column) and bool((np.diff(np.asarray(column, np.int64)) < 0).any())


class _DataSearch:
    def __init__(self) -> None:
        self.found = Holdings()
        #: Each with the name that it was found under.
        self.columns: list[tuple[Any, str]] = []
        #: The names of lists that the code adds to. Those are logs or caches.
        self.logs: set[str] = set()
        self.arguments: list[tuple[str, str]] = []
        #: The names that the code assigns to after its object has been made. Those are counters.
        self.assigned: set[str] = set()
        #: The closures and globals that the code names.
        self.named: list[Mapping[str, object]] = []
        self._seen: dict[int, object] = {}
        self._pending: collections.deque[tuple[str, Any]] = collections.deque()

    def run(self, sources: Iterable[object]) -> None:
        self._pending.extend(("", source) for source in sources)
        while self._pending and len(self._seen) < _MOST_OBJECTS:
            name, thing = self._pending.popleft()
            if _is_an_argument(name, thing):
                self.arguments.append((str(thing), name))
            if id(thing) not in self._seen and not isinstance(thing, (bool, int, float, type(None), types.ModuleType)):
                self._seen[id(thing)] = thing
                self._visit(name, thing)

    def _add(self, name: str, column: Any) -> None:
        self.columns.append((column, name))
        self.found.columns.append(column)

    def _visit(self, name: str, thing: Any) -> None:
        if is_permutation(thing):
            self.found.permutations.append(thing)
        if isinstance(thing, (str, os.PathLike)):
            self.found.strings.append(os.fsdecode(thing))
        elif isinstance(thing, io.IOBase):
            self._pending.append((name, getattr(thing, "name", None)))
        elif isinstance(thing, tf.data.Dataset):
            self.found.datasets.append(thing)
        elif isinstance(thing, python_random.GENERATORS):
            self.found.draws = True
            self.found.generators.append(thing)
        elif is_variable(thing):
            self.found.keeps_state = True
        elif _is_array(thing):
            self._add(name, thing)
        elif isinstance(thing, Mapping):
            self._visit_mapping(name, thing)
        elif isinstance(thing, (list, tuple, range)):
            self._visit_list(name, thing)
        else:
            self._visit_code(name, thing)

    def _visit_mapping(self, name: str, mapping: Mapping[Any, Any]) -> None:
        if len(mapping) > 100 and name:
            self._visit_list(name, list(mapping.values()))
        else:
            self._pending.extend((str(key), value) for key, value in mapping.items())

    def _visit_list(self, name: str, items: Any) -> None:
        if len(items) > 3 or (len(items) > 1 and isinstance(items[0], (str, os.PathLike))):
            columns = _columns_of(items)
            if columns:
                for column in columns:
                    self._add(name, column)
                return
        self._pending.extend((name, item) for item in items[:100])

    def _visit_code(self, name: str, thing: Any) -> None:
        if isinstance(thing, types.GeneratorType):
            self._visit_generator(thing)
        elif isinstance(thing, types.FunctionType):
            self._visit_function(thing)
        elif isinstance(thing, (types.MethodType, functools.partial)) or _is_a_builtin_iterator(thing):
            self._pending.extend((name, inner) for inner in gc.get_referents(thing) if not isinstance(inner, type))
        elif not isinstance(thing, type) and hasattr(thing, "__dict__"):
            self._visit_object(thing)

    def _visit_generator(self, generator: Any) -> None:
        """Its other locals may hold a batch that it has drawn at random."""
        if generator.gi_frame is None:
            return
        code, frame = generator.gi_code, generator.gi_frame
        known = frame.f_locals
        arguments = {name: known.get(name) for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]}
        self._pending.extend([*arguments.items(), ("", generator.gi_yieldfrom)])
        self.found.draws |= any(isinstance(value, python_random.GENERATORS) for value in known.values())
        self._read(code, {name: known.get(name) for name in code.co_freevars}, frame.f_globals)

    def _visit_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        # A cell is empty until its variable has been assigned.
        cells = [next(iter(gc.get_referents(cell)), None) for cell in function.__closure__ or ()]
        closure = dict(zip(code.co_freevars, cells, strict=True))
        if code.co_filename.startswith(_LIBRARIES):
            self._pending.extend(closure.items())
        else:
            self._pending.extend(("", default) for default in function.__defaults__ or ())
            self._read(code, closure, function.__globals__)

    def _read(self, code: types.CodeType, closure: dict[str, object], module: Mapping[str, object]) -> None:
        instructions = list(_instructions_in(code))
        names = [one.argval for one in instructions if isinstance(one.argval, str) and one.opname != "LOAD_CONST"]
        self.found.draws |= any(map(_DRAWS.search, names))
        stores = [one for one in instructions if one.opname in ("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF")]
        assigned = {one.argval for one in stores if one.opname != "STORE_DEREF" or one.argval in closure}
        self.found.keeps_state |= "next" in names or bool(assigned)
        if code.co_name != "__init__":
            self.assigned |= assigned
        pairs = itertools.pairwise(instructions)
        self.logs.update(str(owner.argval) for owner, method in pairs if method.argval in _ADDS)
        used = {one.argval: module.get(one.argval) for one in instructions if one.opname == "LOAD_GLOBAL"}
        self.named.append({**used, **closure})

    def _visit_object(self, thing: object) -> None:
        kind = type(thing)
        methods = [one for base in kind.__mro__ for one in vars(base).values() if isinstance(one, types.FunctionType)]
        own = [method for method in methods if not method.__code__.co_filename.startswith(_LIBRARIES)]
        if hasattr(kind, "train_step") or not (own or hasattr(kind, "__getitem__") or _is_a_wrapper(kind)):
            # A layer or an augmentation of some library.
            self.found.draws |= callable(thing)
            return
        self._pending.extend(vars(thing).items())
        self._pending.extend(("", method) for method in own)
        self.found.draws |= not own and not _is_a_wrapper(kind)


def _is_an_argument(name: str, thing: object) -> bool:
    """Data may move, so a path is none."""
    if isinstance(thing, bool) or _NO_ARGUMENT.search(name):
        return False
    if isinstance(thing, str):
        return "/" not in thing and thing.isprintable() and not os.path.exists(thing)
    return isinstance(thing, (numbers.Real, datetime.date))


def _is_a_wrapper(kind: type) -> bool:
    return kind.__module__.startswith(_WRAPPERS)


def _is_a_builtin_iterator(thing: object) -> bool:
    return type(thing).__module__ in _ITERATORS and hasattr(thing, "__next__")


def _instructions_in(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions_in(constant)


def _is_a_tensor_without_values(thing: object) -> bool:
    """Code that holds a model or a traced function holds many."""
    return isinstance(thing, tf.Tensor) and (tf.is_symbolic_tensor(thing) or thing.dtype in (tf.resource, tf.variant))


def _is_array(thing: object) -> bool:
    if isinstance(thing, type) or _is_a_tensor_without_values(thing) or not hasattr(type(thing), "__getitem__"):
        return False
    shape = getattr(thing, "shape", None)
    return isinstance(shape, (tuple, tf.TensorShape)) and len(shape) > 0


def _columns_of(items: Any) -> list[np.ndarray]:
    """Returns a list of like items as a column, and one of pairs as two; nothing for any other list."""
    first = items[0]
    if isinstance(first, (tuple, list)) and len(first) <= 3:
        if not all(isinstance(item, (tuple, list)) and len(item) == len(first) for item in items):
            return []
        return [column for part in zip(*items, strict=True) for column in _columns_of(part)]
    if isinstance(first, (str, os.PathLike)):
        return [np.array(list(map(str, items)), object)]
    if isinstance(first, (int, float, np.number)) and all(isinstance(item, (int, float, np.number)) for item in items):
        return [np.array(items)]
    if isinstance(first, (np.ndarray, list, tf.Tensor)) and not any(map(_is_a_tensor_without_values, items)):
        arrays = (np.asarray(item) if isinstance(item, tf.Tensor) else item for item in items)
        return [np.fromiter(arrays, object, len(items))]
    return []
