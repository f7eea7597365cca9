"""Reads and sets the state of an input: the counts of its shuffles, its variables, and what its Python code keeps."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from tf_hooks.core.data import data_sources, python_objects, python_random
from tf_hooks.core.data.data_identity import DataIdentity, identify
from tf_hooks.core.data.position import InputState, Pass
from tf_hooks.core.data.python_random import PythonState, RandomState
from tf_hooks.core.data.shuffles import write_counts
from tf_hooks.core.data.training_input import Input
from tf_hooks.core.tf_internals.seed_generators import SeedGenerator, Seeds

# Each takes 2.5 kB of every checkpoint.
_MOST_EDGES = 2000
# A larger variable that the input only reads is taken for data.
_LARGEST_READ_VARIABLE = 2**16
_LONGEST_PERMUTATION = 2**21


class _ChiefBroadcast(Protocol):
    def from_the_chief(self, value: Any) -> Any: ...


def _python_state_of(source: Input) -> PythonState:
    """An object that is told of its epochs shuffles there, and can do so again. A function has no such edges."""
    if source.kind == "python":
        return PythonState(source.given, python_objects.holdings_of([source.given]).generators)
    code = python_objects.holdings_of(source.pipeline.python_functions())
    may_be_shuffled = [one for one in code.permutations if code.draws and len(one) <= _LONGEST_PERMUTATION]
    return PythonState(None, code.generators, [one for one in may_be_shuffled if _is_writable(one)])


def _is_writable(indices: list[int] | np.ndarray) -> bool:
    return isinstance(indices, list) or indices.flags.writeable


class InputTracker:
    """
    Attributes:
        own: What the data is, as the script has made it.
        earlier_seeds: Those of the run that this one resumes.
        generators: Those of the old shards that the present pass reads, if it does.
        random_at_edges: The state of Python code before each edge of an epoch at which it drew.
    """

    def __init__(self, source: Input, read_variables: Sequence[Any]) -> None:
        self._input, pipeline = source, source.pipeline
        self._cleanup = contextlib.ExitStack()
        self._has_python = source.kind == "python" or pipeline.usage.calls_python
        self._python = _python_state_of(source)
        self.source = data_sources.source_of(source, self._python, self._cleanup)
        self.permutations = data_sources.permutations_in(source.given) if source.kind == "python" else {}
        self.earlier_seeds: list[Seeds] | None = None
        self.generators: list[SeedGenerator] = []
        self.random_at_edges: dict[int, RandomState] = {}
        self._variables = pipeline.written_variables
        cached = set(map(id, pipeline.cached_variables))
        self._cached = [*self.source.shuffles.cached, *(id(variable) in cached for variable in self._variables)]
        self.filling = self.source.shuffles.filling
        # Those that a callback may set, such as the strength of a noise, with the script's values.
        small = [one for one in read_variables if (one.shape.num_elements() or 0) <= _LARGEST_READ_VARIABLE]
        self._read_variables = [(variable, np.asarray(variable.numpy())) for variable in small]
        self.own = identify(source.given, source.first_batch)

    def close(self) -> None:
        self._cleanup.close()

    # The order of the rows.

    @property
    def in_use(self) -> DataIdentity:
        """What the data is, with its rows in the order that they are read in."""
        other = self.source.shuffles.rows_ordered_as or self.own
        return dataclasses.replace(self.own, row_order=other.row_order, ranks=other.ranks)

    def take_the_row_order_of(self, other: DataIdentity) -> bool:
        """Returns whether it could, as it can where the same rows have been shuffled or listed otherwise."""
        if self.in_use.has_the_row_order_of(other):
            return True
        order = self.own.rows_in_the_order_of(other)
        if order is None or not self.source.use(row_order=order):
            return False
        self.source.shuffles.rows_ordered_as = other
        return True

    # The state.

    def _generators(self) -> list[SeedGenerator]:
        return [*self.source.shuffles.generators, *self.generators]

    def state(self, edges: int = 0) -> InputState:
        counts = [generator.read() for generator in self._generators()]
        return InputState(
            counts, [np.asarray(variable.numpy()) for variable in self._variables], self.get_python(), edges
        )

    def restore(self, state: InputState) -> None:
        """Passes over what is of another pipeline."""
        own = len(self.source.shuffles.generators)
        write_counts(self.source.shuffles.generators, state.seed_counts[:own])
        write_counts(self.generators, state.seed_counts[own:])
        if [np.shape(value) for value in state.variables] == [variable.shape for variable in self._variables]:
            for variable, value in zip(self._variables, state.variables, strict=True):
                variable.assign(value)
        self._python.set(state.python)

    def get_python(self) -> RandomState:
        return self._python.get() if self._has_python else {}

    def set_python(self, state: RandomState) -> None:
        self._python.set(state)

    def set_permutations(self, permutations: dict[str, np.ndarray]) -> None:
        if self._input.kind == "python" and permutations:
            data_sources.set_permutations(self._input.given, permutations)
            self.permutations = permutations

    # Variables that the input only reads.

    def read_variables(self) -> list[list[np.ndarray]]:
        return [[script, np.asarray(variable.numpy())] for variable, script in self._read_variables]

    def assign_read_variables(self, saved: Sequence[Sequence[np.ndarray]]) -> None:
        """One that the script now starts from another value keeps that."""
        for (variable, script), (earlier_script, value) in zip(self._read_variables, saved, strict=False):
            if np.array_equal(script, earlier_script):
                variable.assign(value)

    # Passes.

    def prepare_a_pass(self, shared: _ChiefBroadcast | None) -> list[Seeds] | None:
        """Returns the seeds that it will have."""
        shuffles = self.source.shuffles
        self.generators = []
        self.refill()
        seeds = self.source.seeds_for_a_pass(self.earlier_seeds, is_shared=shared is not None)
        self.earlier_seeds = None
        if shared is not None:
            seeds, counts = shared.from_the_chief([seeds, shuffles.read_counts()])
            shuffles.write_counts(counts)
        self.source.use(seeds, deterministic=shared is not None)
        return shuffles.seeds

    def begin_reading(self, shared: _ChiefBroadcast | None) -> None:
        self._take_the_chiefs_python(shared)
        if isinstance(self.source, data_sources.IndexedSource):
            self.source.count_from(0)

    def _take_the_chiefs_python(self, shared: _ChiefBroadcast | None) -> None:
        if shared is not None and self._has_python:
            self._python.set(shared.from_the_chief(self._python.get()))

    def forget_batches_before(self, consumed: int) -> RandomState | None:
        """Returns the state in which indexed data made the last batch used."""
        return self.source.state_after(consumed - 1) if isinstance(self.source, data_sources.IndexedSource) else None

    @contextlib.contextmanager
    def at_an_edge(self, edge: int, shared: _ChiefBroadcast | None) -> Iterator[None]:
        """The input is told of an epoch in the block. If it did that in an earlier run, it draws the same."""
        if self._input.kind != "python":
            yield
            return
        self._take_the_chiefs_python(shared)
        self._python.set(self.random_at_edges.get(edge, {}))
        before = self._python.get()
        yield
        drawn_from = python_random.changed(before, self._python.get())
        if drawn_from and len(self.random_at_edges) < _MOST_EDGES:
            self.random_at_edges[edge] = drawn_from

    # Caches.

    def _before_caches(self, state: InputState) -> list[bytes]:
        own = len(self.source.shuffles.generators)
        pairs = zip([*state.seed_counts[:own], *state.variables], self._cached, strict=False)
        return [np.asarray(value).tobytes() for value, is_cached in pairs if is_cached]

    def _fills_anew(self, current: Pass) -> bool:
        return any(self._cached) and self._before_caches(self.state()) != self._before_caches(current.start)

    def _is_another_filling(self, current: Pass) -> bool:
        start = self.filling.start
        return start is not None and self._before_caches(start) != self._before_caches(current.start)

    def note_pass(self, ended: Pass, *, was_whole: bool, was_read_here: bool) -> None:
        if self._fills_anew(ended):
            filling = self.filling
            filling.is_futile |= self._is_another_filling(ended)
            filling.start = ended.start if was_whole and not filling.is_futile else None
            filling.is_due = not was_read_here

    def filled_from(self, current: Pass | None) -> InputState | None:
        if current is not None and self._is_another_filling(current) and self._fills_anew(current):
            return None
        return self.filling.start

    def refill(self) -> None:
        """Sets back what lies before the caches, if this process has yet to fill them."""
        start = self.filling.start
        if start is None or not self.filling.is_due:
            return
        now, own = self.state(), len(self.source.shuffles.generators)
        present, earlier = [*now.seed_counts[:own], *now.variables], [*start.seed_counts[:own], *start.variables]
        if len(earlier) == len(present):
            mixed: list[Any] = [
                old if is_cached else new for new, old, is_cached in zip(present, earlier, self._cached, strict=True)
            ]
            self.restore(InputState(mixed[:own], mixed[own:]))
