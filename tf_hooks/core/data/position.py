"""A position in the data, as a checkpoint holds it.

A *pass* is the life of one iterator. Its batches follow from the state of the input at its start. So a position is
that state and a count of the batches since. A saved iterator is only a later start, from which fewer are to be read.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from tf_hooks.core.data.python_random import RandomState
from tf_hooks.core.tf_internals.seed_generators import Seeds
from tf_hooks.core.tf_internals.sharding import Sharding


@dataclasses.dataclass
class EpochPosition:
    """Where a run is in its epochs, which is the same on all workers."""

    epoch: int
    batch: int
    in_epoch: bool
    walk: str
    steps_per_epoch: int | None
    num_batches: int | None
    batch_size: int | None

    @property
    def is_at_the_end_of_an_epoch(self) -> bool:
        return self.in_epoch and self.batch == (self.steps_per_epoch or self.num_batches)


@dataclasses.dataclass
class InputState:
    """All that the batches depend on and no iterator holds."""

    #: How many numbers the generator of each shuffle has given.
    seed_counts: list[int] = dataclasses.field(default_factory=list)
    #: Those that making a batch changes, such as the seed of an augmentation layer.
    variables: list[np.ndarray] = dataclasses.field(default_factory=list)
    #: Only for an input with Python code.
    python: RandomState = dataclasses.field(default_factory=dict)
    #: How many beginnings and ends of epochs the input has been told of.
    edges: int = 0


@dataclasses.dataclass
class CacheFilling:
    """What lies before a cache in memory runs once in each process, and must start from the same state in each."""

    #: The state at the start of the pass that filled the caches.
    start: InputState | None = None
    #: Whether this process has yet to do so.
    is_due: bool = False
    #: Whether the caches have turned out never to be read to their end.
    is_futile: bool = False


@dataclasses.dataclass
class SavedIterator:
    """An iterator holds records, so its bytes are kept apart from the checkpoint, under `name`."""

    name: str
    consumed: int
    state: InputState
    #: False if the input has more state than that, such as that of a `tf.random` op.
    is_whole: bool = True


@dataclasses.dataclass
class OldShards:
    """The first part of a pass that other workers or replicas have read."""

    sharding: Sharding
    consumed: int
    #: By worker, as they were at the start of the pass.
    seeds: list[list[Seeds]]
    seed_counts: list[list[int]]


@dataclasses.dataclass
class Pass:
    start: InputState
    sharding: Sharding
    #: Those of each shuffle. None where they were not known.
    seeds: list[Seeds] | None = None
    #: The batches that steps have used, and whether there has turned out to be no other.
    consumed: int = 0
    has_ended: bool = False
    #: The digests of a few of those, by the count that each made, with which a replay checks itself.
    marks: dict[int, list[int]] = dataclasses.field(default_factory=dict)
    iterator: SavedIterator | None = None
    #: For indexed data: the state of its Python code before it made the last batch used.
    before_last_batch: RandomState | None = None
    old_shards: OldShards | None = None
    #: For each error of a record that has been passed over, the batches that had been used by then.
    bad_records: list[int] = dataclasses.field(default_factory=list)

    @property
    def made(self) -> int:
        """The batches up to the last that was used, with those that failed."""
        return self.consumed + sum(count < self.consumed for count in self.bad_records)


@dataclasses.dataclass
class Position:
    """That of one worker."""

    place: EpochPosition
    now: InputState
    current: Pass | None
    iterators_made: int
    #: The cursor's `used`, if that is known.
    used: int | None = None
    #: False where the state of the input was not known. Making as many iterators again then comes closest to it.
    is_tracked: bool = False
    #: Those of each shuffle; None where they were not known.
    seeds: list[Seeds] | None = None
    #: The state in which the input filled its caches in memory, which a new process has to fill again.
    filled_from: InputState | None = None
    #: The state of Python code before each edge of an epoch at which it drew, as to shuffle.
    random_at_edges: dict[int, RandomState] = dataclasses.field(default_factory=dict)
    #: By attribute, the indices that Python code had shuffled before the run.
    permutations: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    #: For each small variable that the input only reads, the script's value and the present one.
    read_variables: list[list[np.ndarray]] = dataclasses.field(default_factory=list)
