"""The training data, with all that its order depends on."""

from __future__ import annotations

import atexit
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, Protocol

import numpy as np
import tensorflow as tf

from tf_hooks.common import threads
from tf_hooks.core.api import activity
from tf_hooks.core.api.session import Data
from tf_hooks.core.api.values import Nest
from tf_hooks.core.runtime import iterators, saveable
from tf_hooks.core.runtime.pipelines import Pipeline
from tf_hooks.core.state import randomness
from tf_hooks.core.state.randomness import RandomState

# Each takes 2.5 kB of every checkpoint.
_MOST_EDGES = 2000
# A larger variable that the input only reads is taken for data.
_LARGEST_DIAL = 2**16
# Dropping an iterator can wait for tf.data's autotuner, which sleeps for as long as the iterator has lived, up to this.
_LONGEST_DROP_SECS = 60.0

#: What the batches come from. Only "python" has state that TensorFlow cannot see.
Kind = Literal["dataset", "arrays", "python"]
#: When iterators are made, which matters since each can move a shuffle on:
#: - "epochs": as an epoch begins, unless `steps_per_epoch` is set, and again when the data has been used up.
#: - "epochs, each anew": one before all, and one as each epoch begins.
#: - "epochs of one pass": only one, and training ends with it.
#: - "stream": only one, and there are no epochs.
Walk = Literal["epochs", "epochs, each anew", "epochs of one pass", "stream"]


class Input(Protocol):
    """The training data, as a front end has prepared it."""

    #: A dataset, a distributed one, or any iterable of batches.
    dataset: Data
    kind: Kind
    walk: Walk
    steps_per_epoch: int | None
    num_batches: int | None
    batch_size: int | None
    endless: bool
    #: The user's own dataset, before it was distributed.
    pipeline: Pipeline

    def prepare(self, data: Data) -> Iterable[Nest]:
        """Does to other data what was done to `dataset`."""

    def begin_epoch(self) -> None: ...

    def end_epoch(self) -> None: ...


class Reader:
    """Makes an input's iterators and tells it of its epochs, and counts both: each can move a shuffle on."""

    def __init__(self, source: Input) -> None:
        self.input = source
        self.iterator: Iterator[Nest] | None = None
        self.iterators_made = 0
        self.epochs_ended = 0
        #: The global random state before each beginning or end of an epoch at which the input drew from it.
        self.random_at_edges: dict[int, RandomState] = {}
        #: Whether iterators are to be of a kind that can be saved.
        self.saves_iterators = False
        #: The variables that making a batch changes. The input runs ahead of the steps, so they belong to no step.
        self.variables: Sequence[tf.Variable] = ()
        #: Those that it only reads and a callback may set, such as the strength of a noise, with the script's values.
        self._dials: list[tuple[tf.Variable, np.ndarray]] = []
        self._is_open = False
        self._as_made: np.ndarray | None = None

    def expect_saves(self, method: object) -> None:
        if method in ("auto", "iterator") and self.input.kind == "dataset":
            self.saves_iterators = True

    def keep_variables(self, written: Sequence[tf.Variable], only_read: Sequence[tf.Variable]) -> None:
        self.variables = written
        self._dials = [(one, one.numpy()) for one in only_read if (one.shape.num_elements() or 0) <= _LARGEST_DIAL]

    def read_dials(self) -> list[list[np.ndarray]]:
        """Returns for each the script's value and the present one."""
        return [[np.asarray(script), np.asarray(variable.numpy())] for variable, script in self._dials]

    def assign_dials(self, saved: Sequence[Sequence[np.ndarray]]) -> None:
        """One that the script now starts from another value keeps that."""
        for (variable, script), (earlier_script, value) in zip(self._dials, saved, strict=False):
            if np.array_equal(script, earlier_script):
                variable.assign(value)

    @property
    def keeps_all_variables(self) -> bool:
        """Whether a bookmark holds every variable that making a batch changes."""
        return len(self.variables) == len(self.input.pipeline.written_variables)

    def read_variables(self) -> list[np.ndarray]:
        return [variable.numpy() for variable in self.variables]

    def assign_variables(self, saved: Sequence[np.ndarray]) -> None:
        if [np.shape(value) for value in saved] == [variable.shape for variable in self.variables]:
            for variable, value in zip(self.variables, saved, strict=True):
                variable.assign(value)

    # Iterators.

    def new_iterator(self) -> None:
        if self._as_made is not None:
            # A restored shuffle can draw a seed too many at its end. Its state when new puts the count back.
            iterators.deserialize(self._iterate(self.input.dataset), self._as_made)
            self._as_made = None
        self.drop_iterator()
        self.iterator = self._iterate(self.input.dataset)
        self.iterators_made += 1

    def drop_iterator(self) -> None:
        with activity.Doing("input"), activity.excused(_LONGEST_DROP_SECS):
            self.iterator = None

    def drop_iterator_aside(self) -> None:
        """Returns at once. The process waits for the drop when it ends, since it could crash in the middle of one."""
        last_reference = [self.iterator]
        self.iterator = None
        dropping = threads.start("dropping an iterator", last_reference.clear)
        atexit.register(dropping.join, _LONGEST_DROP_SECS)

    def go_on_with(self, data: Data) -> None:
        """Takes batches from other data for as long as the present iterator would have lasted."""
        self.drop_iterator()
        self.iterator = self._iterate(self.input.prepare(data))

    def prepare_to_load(self) -> None:
        """Is called while the iterator is new, if `load_iterator` may follow."""
        self._as_made = iterators.serialize(self.iterator, ignore_outside_state=True)

    def load_iterator(self, state: np.ndarray) -> bool:
        return iterators.deserialize(self.iterator, state)

    def _iterate(self, dataset: Iterable[Nest]) -> Iterator[Nest]:
        if self.saves_iterators:
            return saveable.iterator_of(dataset)
        return iter(dataset)

    # Epochs.

    def begin_epoch(self) -> None:
        if not self._is_open:
            self._cross_edge(2 * self.epochs_ended, self.input.begin_epoch)
            self._is_open = True

    def end_epoch(self) -> None:
        if self._is_open:
            self._is_open = False
            self._cross_edge(2 * self.epochs_ended + 1, self.input.end_epoch)
            self.epochs_ended += 1

    def pass_epochs(self, ended: int, random_at_edges: Mapping[int, RandomState]) -> None:
        """Has the input go through its epochs up to `ended` as it did in an earlier run, without giving a batch."""
        self.random_at_edges = dict(random_at_edges)
        while self.epochs_ended < ended:
            self.begin_epoch()
            self.end_epoch()

    def _cross_edge(self, edge: int, tell_input: Callable[[], None]) -> None:
        if self.input.kind != "python":
            tell_input()
            return
        randomness.set_state(self.random_at_edges.get(edge, {}))
        before = randomness.get_state()
        tell_input()
        drawn_from = randomness.drawn_from_since(before)
        if drawn_from and len(self.random_at_edges) < _MOST_EDGES:
            self.random_at_edges[edge] = drawn_from
