"""Carries what the chief assigns between steps, such as a learning rate, to every worker."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator

import tensorflow as tf

from tf_hooks.core.state.training_state import INCLUDED, TrainingState
from tf_hooks.core.workers import collectives
from tf_hooks.core.workers.rounds import Rounds

# Above this many values, a collective op is quicker than a message.
_LARGE = 2**16


class AssignmentBroadcast:
    """Variables go by their place among those watched, since automatic names can differ between workers."""

    def __init__(self, state: TrainingState, peers: Rounds, chief: int) -> None:
        self._state = state
        self._peers = peers
        self._chief = chief
        self._names: list[str] = []
        self._assigned: set[int] = set()
        self._patches = contextlib.ExitStack()

    def watch(self) -> None:
        """Starts to watch the weights and optimizer variables that are new since the last call."""
        known = set(self._names)
        for name, entry in self._state.entries.items():
            is_everywhere = not name.startswith(INCLUDED)
            if entry.kind in ("weight", "optimizer", "state") and is_everywhere and name not in known:
                report = functools.partial(self._assigned.add, len(self._names))
                self._patches.enter_context(self._state.subject.reporting_assignments(entry.variable, report))
                self._names.append(name)

    def close(self) -> None:
        self._patches.close()
        self._names.clear()
        self._assigned.clear()

    @contextlib.contextmanager
    def not_watching(self) -> Iterator[None]:
        """Passes over what is assigned in the block, which every worker does for itself."""
        before = set(self._assigned)
        yield
        self._assigned.intersection_update(before)

    def mark_shared(self) -> None:
        """Counts every variable that the replicas share as assigned."""
        for place, name in enumerate(self._names):
            if not self._state.entries[name].per_replica:
                self._assigned.add(place)

    @property
    def has_news(self) -> bool:
        return bool(self._assigned)

    def take_assigned(self) -> list[int]:
        assigned = sorted(self._assigned)
        self._assigned.clear()
        return assigned

    def spread(self, places: Iterable[int]) -> None:
        """Gives every worker the chief's values. All workers call this with the same places."""
        is_chief = self._peers.rank == self._chief
        small = {}
        for place in sorted(places):
            entry = self._state.entries[self._names[place]]
            first = entry.copies[0]
            if first.dtype.is_floating and first.shape.num_elements() > _LARGE:
                # Adding -0.0 changes no bit of any value.
                part = first.read_value() if is_chief else -tf.zeros_like(first)
                entry.assign([collectives.sum_over_workers(self._state.subject.strategy, part)])
            elif is_chief:
                small[place] = first.read_value()
        for place, value in self._peers.exchange(small)[self._chief].items():
            self._state.entries[self._names[place]].assign([value])
