"""Each kind of data, with its own way to give the same batches again and to begin in their middle."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable

import numpy as np
import tensorflow as tf

from tf_hooks.core.api.values import Nest
from tf_hooks.core.data import python_objects
from tf_hooks.core.data.python_random import PythonState, RandomState
from tf_hooks.core.data.shuffles import Shuffles
from tf_hooks.core.data.training_input import Indexed, Input
from tf_hooks.core.tf_internals import sharding
from tf_hooks.core.tf_internals.array_pipelines import ArrayPipeline
from tf_hooks.core.tf_internals.pipelines import Pipeline
from tf_hooks.core.tf_internals.seed_generators import UNSEEDED, Seeds


class DataSource:
    """Any `tf.data` pipeline. An iterable of Python's is one with no stages."""

    def __init__(self, source: Input) -> None:
        self._input = source
        self._shuffled = source.pipeline
        self.shuffles = Shuffles.of(self._shuffled)
        self._distributed: tuple[object, Iterable[Nest]] | None = None

    def seeds_for_a_pass(self, earlier: list[Seeds] | None, *, is_shared: bool) -> list[Seeds] | None:
        """With `is_shared`, several workers must make the same batches."""
        return self.shuffles.completed(earlier, in_functions=is_shared)

    def use(
        self, seeds: list[Seeds] | None = None, row_order: np.ndarray | None = None, *, deterministic: bool = False
    ) -> bool:
        return self.shuffles.use(self._shuffled.dataset, seeds, row_order, deterministic=deterministic)

    def whole(self) -> tf.data.Dataset:
        """Returns the dataset in use, before it is distributed."""
        return self._input.pipeline.dataset if self.shuffles.copy is None else self.shuffles.copy

    def dataset(self, watched: Callable[[tf.data.Dataset], tf.data.Dataset] | None = None) -> Iterable[Nest]:
        """Returns what a pass reads. `watched` adds stages at its end."""
        if self._input.pipeline.dataset is None:
            return self._input.dataset
        if self._distributed is None or self._distributed[0] is not self.shuffles.copy:
            whole = self.whole() if watched is None else watched(self.whole())
            is_the_users = whole is self._input.pipeline.dataset
            self._distributed = self.shuffles.copy, self._input.dataset if is_the_users else self.distributed(whole)
        return self._distributed[1]

    def distributed(self, dataset: tf.data.Dataset) -> Iterable[Nest]:
        return sharding.distributed_like(self._input.dataset, dataset)

    @property
    def can_jump(self) -> bool:
        return False

    def from_batch(self, start: int, cleanup: contextlib.ExitStack) -> Iterable[Nest]:
        """Returns a pass without its first batches, at no cost for those. `cleanup` is closed when it is over."""
        raise NotImplementedError


class ArraySource(DataSource):
    """Only the pipeline of the indices is looked into and copied, so the arrays may be of any size."""

    def __init__(self, source: Input, arrays: ArrayPipeline) -> None:
        self._input, self._arrays = source, arrays
        self._shuffled = Pipeline(arrays.indices)
        self.shuffles = Shuffles(self._shuffled)
        self._distributed = None
        self._row_order: np.ndarray | None = None

    def seeds_for_a_pass(self, earlier: list[Seeds] | None, *, is_shared: bool) -> list[Seeds] | None:
        """The shuffle lies in a function, and so needs other seeds for each pass."""
        return self.shuffles.completed([UNSEEDED] * len(self.shuffles.seeds or ()), in_functions=True)

    def use(
        self, seeds: list[Seeds] | None = None, row_order: np.ndarray | None = None, *, deterministic: bool = False
    ) -> bool:
        if row_order is not None:
            self._row_order, self._distributed = row_order, None
        return super().use(seeds)

    def whole(self, start: int = 0) -> tf.data.Dataset:
        if self.shuffles.copy is None and self._row_order is None and not start:
            return self._input.pipeline.dataset
        indices = (self._arrays.indices if self.shuffles.copy is None else self.shuffles.copy).skip(start)
        if self._row_order is not None:
            order = tf.constant(self._row_order)
            indices = indices.map(lambda batch: tf.gather(order, batch))
        return self._arrays.with_indices(indices)

    @property
    def can_jump(self) -> bool:
        return True

    def from_batch(self, start: int, cleanup: contextlib.ExitStack) -> Iterable[Nest]:
        return self.distributed(self.whole(start))


class IndexedSource(DataSource):
    """Its code runs ahead of the steps, so its state is noted after each batch."""

    def __init__(self, source: Input, indexed: Indexed, python: PythonState, cleanup: contextlib.ExitStack) -> None:
        super().__init__(source)
        self._indexed, self._python = indexed, python
        #: By the batches made so far in this pass.
        self._states: dict[int, RandomState] = {}
        self._made = 0
        self._order: list[int] | None = None
        cleanup.enter_context(indexed.reporting(self._note_batch))

    def _note_batch(self) -> None:
        self._made += 1
        self._states[self._made] = self._python.get()

    def count_from(self, made: int) -> None:
        self._made, self._states = made, {made: self._python.get()}

    def state_after(self, made: int) -> RandomState | None:
        """Forgets those before."""
        for earlier in [count for count in list(self._states) if count < made]:
            del self._states[earlier]
        return self._states.get(made)

    def without_workers(self) -> contextlib.AbstractContextManager[None]:
        return self._indexed.without_workers()

    def fix_the_order(self) -> None:
        """Is called in the state that the pass started from."""
        self._order = self._indexed.order()

    def drop_workers(self) -> None:
        self._indexed.drop_workers()

    def index_at(self, place: int) -> int:
        return place if self._order is None else self._order[place]

    @property
    def can_jump(self) -> bool:
        return True

    def from_batch(self, start: int, cleanup: contextlib.ExitStack) -> Iterable[Nest]:
        before = self._python.get()
        dataset = cleanup.enter_context(self._indexed.batches(self._order, start, self._note_batch))
        # Keras reads a batch or two of any data that it is given.
        self._python.set(before)
        self.count_from(start)
        return dataset


def source_of(source: Input, python: PythonState, cleanup: contextlib.ExitStack) -> DataSource:
    if source.indexed is not None:
        return IndexedSource(source, source.indexed, python, cleanup)
    arrays = ArrayPipeline.of(source.pipeline.dataset) if source.kind == "arrays" else None
    return DataSource(source) if arrays is None else ArraySource(source, arrays)


def permutations_in(owner: object) -> dict[str, np.ndarray]:
    """Returns the attributes that hold shuffled indices."""
    found = {name: one for name, one in getattr(owner, "__dict__", {}).items() if python_objects.is_shuffled(one)}
    return {name: np.array(one, np.min_scalar_type(-len(one))) for name, one in found.items()}


def set_permutations(owner: object, permutations: dict[str, np.ndarray]) -> None:
    for name, order in permutations.items():
        present = vars(owner).get(name, [])
        if python_objects.is_permutation(present) and len(present) == len(order):
            vars(owner)[name] = order.tolist() if isinstance(present, list) else order.astype(present.dtype)
