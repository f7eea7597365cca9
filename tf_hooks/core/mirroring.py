"""Carries what the chief assigns between steps, such as a learning rate, to every worker."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator

import keras
import tensorflow as tf

from tf_hooks.core import agreement
from tf_hooks.core.bridge import models
from tf_hooks.core.state import TrainingState

# Above this many values, a collective op is quicker than a message.
_LARGE = 2**16


class Mirror:
    """Variables go by their place in the state, since automatic names can differ between workers."""

    def __init__(self, state: TrainingState, peers: agreement.Agreement) -> None:
        self._entries = [entry for entry in state.entries.values() if entry.kind in ("weight", "optimizer")]
        self._strategy = state.model.distribute_strategy
        self._peers = peers
        self._assigned: set[int] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for index, entry in enumerate(self._entries):
                if isinstance(entry.variable, keras.Variable):
                    report = functools.partial(self._assigned.add, index)
                    stack.enter_context(models.reporting_assignments(entry.variable, report))
            yield

    @contextlib.contextmanager
    def not_watching(self) -> Iterator[None]:
        """Passes over what is assigned in the block, which every worker does for itself."""
        before = set(self._assigned)
        yield
        self._assigned.intersection_update(before)

    def mark_shared(self) -> None:
        """Counts every variable that the replicas share as assigned."""
        self._assigned.update(index for index, entry in enumerate(self._entries) if not entry.per_replica)

    def take_assigned(self) -> list[int]:
        assigned = sorted(self._assigned)
        self._assigned.clear()
        return assigned

    def spread(self, indices: Iterable[int], chief: int) -> None:
        """Gives every worker the chief's values. All workers call this with the same arguments."""
        mine = self._peers.rank == chief
        small = {}
        for index in sorted(indices):
            first = self._entries[index].copies[0]
            if first.dtype.is_floating and first.shape.num_elements() > _LARGE:
                # Adding -0.0 changes no bit of any value.
                part = first.read_value() if mine else -tf.zeros_like(first)
                self._assign(index, agreement.sum_over_workers(self._strategy, part))
            elif mine:
                small[index] = first.read_value()
        for index, value in self._peers.exchange(small)[chief].items():
            self._assign(index, value)

    def _assign(self, index: int, value: tf.Tensor) -> None:
        for copy in self._entries[index].copies:
            copy.assign(value)
