"""The training data, as a front end hands it to the core."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple, Protocol

from tf_hooks.core.api.session import Data
from tf_hooks.core.api.values import Nest
from tf_hooks.core.tf_internals.pipelines import Pipeline

#: What the batches come from. Only "python" has state that TensorFlow cannot see.
Kind = Literal["dataset", "arrays", "python"]
#: When iterators are made, which matters since each can move a shuffle on:
#: - "epochs": as an epoch begins, unless `steps_per_epoch` is set, and again when the data has been used up.
#: - "epochs, each anew": one before all, and one as each epoch begins.
#: - "epochs of one pass": only one, and training ends with it.
#: - "stream": only one, and there are no epochs.
Walk = Literal["epochs", "epochs, each anew", "epochs of one pass", "stream"]
#: Is called after each batch has been made, on the thread that made it.
BatchListener = Callable[[], None]


class Shares(NamedTuple):
    """A batch that has been cut up for the local replicas already, on the host."""

    by_replica: Sequence[Nest]


class Indexed(Protocol):
    """Data that gives any batch by its index, as a `PyDataset` does."""

    def reporting(self, listener: BatchListener) -> AbstractContextManager[None]:
        """Tells of the batches of the input's own dataset."""

    def without_workers(self) -> AbstractContextManager[None]:
        """Keeps the beginning of an epoch from starting threads or processes that make batches ahead."""

    def drop_workers(self) -> None:
        """Ends those of the input's own dataset after an error, and forgets the batches that they have made ahead."""

    def order(self) -> list[int] | None:
        """Returns the indices of a pass that began now, and draws what that would; None if there is no end to them."""

    def batches(
        self, order: list[int] | None, start: int, listener: BatchListener
    ) -> AbstractContextManager[Iterable[Nest]]:
        """Yields a dataset like the input's own, with the batches of `order` from `start` on."""


class Input(Protocol):
    #: What the user has given: a dataset, a tuple of arrays, or any iterable of batches.
    given: Data
    #: What the steps read: a dataset, a distributed one, or any iterable of batches.
    dataset: Data
    #: That of `dataset`.
    pipeline: Pipeline
    kind: Kind
    walk: Walk
    steps_per_epoch: int | None
    num_batches: int | None
    batch_size: int | None
    endless: bool
    indexed: Indexed | None

    def prepare(self, data: Data) -> Iterable[Nest]:
        """Does to other data what was done to `dataset`."""

    def first_batch(self) -> Nest | None:
        """Returns that of Python code, if it can be had with no effect on those that follow."""

    def begin_epoch(self) -> None: ...

    def end_epoch(self) -> None: ...
