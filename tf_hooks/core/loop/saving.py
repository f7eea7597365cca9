"""Takes snapshots of a run: on request, and after an error."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from tf_hooks.common import codec
from tf_hooks.core.api import values
from tf_hooks.core.api.state import Snapshot, Value, Values
from tf_hooks.core.loop.dispatch import HookSet
from tf_hooks.core.state import randomness
from tf_hooks.core.state.bookmarks import Bookmark, Bookmarker
from tf_hooks.core.state.cursor import DataCursor
from tf_hooks.core.state.settings import Script
from tf_hooks.core.state.training_state import TrainingState
from tf_hooks.core.step.clock import StepClock
from tf_hooks.core.step.program import StepProgram
from tf_hooks.core.step.stepper import Stepper
from tf_hooks.core.workers.agreement import Agreement


class Saved(NamedTuple):
    """The parts of a run that have something to save."""

    program: StepProgram
    stepper: Stepper
    clock: StepClock
    cursor: DataCursor
    hooks: HookSet


class _Part(NamedTuple):
    """What one worker adds to a snapshot."""

    #: For each per-replica entry, in the order of the state.
    values: list[list[Value]]
    data: dict[str, Any]
    random: randomness.RandomState


def per_replica_names(state: TrainingState) -> list[str]:
    """Returns those that every worker has. Keras makes its global seed only where it is first used."""
    return [name for name, entry in state.entries.items() if entry.per_replica and name != "seeds/global"]


class Snapshotter:
    def __init__(self, run: Saved, script: Script, peers: Agreement) -> None:
        self._run, self._state = run, run.program.state
        self._script = script
        self._peers = peers
        self._bookmarker = Bookmarker(run.cursor)
        self._last_whole: Snapshot | None = None
        self._raw_weights: Values = {}
        self._has_failed = False
        peers.offer("own part", self._own_part)

    def close(self) -> None:
        self._last_whole, self._raw_weights = None, {}

    def save_instead(self, raw_weights: Values) -> None:
        self._raw_weights = raw_weights

    def snapshot(self, method: str) -> Snapshot:
        snapshot = self._of_this_worker(method if self._peers.size == 1 else "replay")
        if self._peers.size > 1:
            self._join_workers(snapshot, self._peers.call("own part", method))
        # It will outlast steps, which would then need room on the device for a second copy of what they write.
        snapshot.values = {name: list(map(values.on_the_host, parts)) for name, parts in snapshot.values.items()}
        return snapshot

    def _of_this_worker(self, method: str) -> Snapshot:
        program, clock = self._run.program, self._run.clock
        try:
            # Hooks go on changing their state while a snapshot is kept or written.
            callbacks = codec.copied(self._run.hooks.get_state())
        except TypeError as error:
            raise TypeError(f"A hook's get_state returned what a checkpoint cannot hold. {error}") from None
        shapes = self._run.stepper.static_shapes
        progress = {
            "data": self._bookmark(method),
            "callbacks": callbacks,
            "static_shapes": shapes[0] if shapes else None,
            "more_static_shapes": shapes[1:],
            "has_all_variables": program.is_built,
            "random": randomness.get_state(),
            "replicas": int(self._state.subject.strategy.num_replicas_in_sync),
            "calls_per_step": clock.calls_per_step,
            "optimizer_counts": clock.counter is not None,
            "settings": self._script.settings,
            "spikes": program.spike_memory.read(),
        }
        if program.was_rebuilt:
            progress["recompiled_settings"] = self._script.current()
        kinds: dict[str, str] = {name: entry.kind for name, entry in self._state.entries.items()}
        now = {**self._state.snapshot(), **self._raw_weights}
        return Snapshot(clock.step, now, kinds, progress, self._state.frozen_names())

    def _bookmark(self, method: str) -> dict[str, Any]:
        self._run.cursor.reader.expect_saves(method)
        return self._bookmarker.take(method, self._run.stepper.batch).as_saved()

    def _own_part(self, method: str) -> _Part:
        own_values = [self._state.entries[name].read() for name in per_replica_names(self._state)]
        return _Part(own_values, self._bookmark(method), randomness.get_state())

    def _join_workers(self, snapshot: Snapshot, sent: list[Any]) -> None:
        parts = [_Part(*part) for part in sent]
        for index, name in enumerate(per_replica_names(self._state)):
            snapshot.values[name] = [value for part in parts for value in part.values[index]]
        snapshot.progress["workers"] = [{"data": part.data, "random": part.random} for part in parts]

    # After an error.

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        self._last_whole = self._of_this_worker("replay")
        yield
        self._last_whole = None

    @contextlib.contextmanager
    def kept_for_a_rescue(self) -> Iterator[None]:
        before = self._last_whole
        self._last_whole = before or self._of_this_worker("replay")
        try:
            yield
        finally:
            self._last_whole = before

    def note_failure(self) -> None:
        """Works out what can still be saved, and tells the other workers. Only the first call counts."""
        if self._has_failed:
            return
        self._has_failed = True
        if self._last_whole is None and not self._run.stepper.is_in_step and not self._state.is_disturbed:
            # The error may be that of a get_state.
            with contextlib.suppress(Exception):
                self._last_whole = self._of_this_worker("replay")
        if self._peers.size == 1:
            return
        whole = self._last_whole
        if whole is None:
            self._peers.leave_word("whole", None)
            return
        if self._run.cursor.reader.saves_iterators:
            self._add_iterator(whole, "auto")
        own_values = [whole.values[name] for name in per_replica_names(self._state)]
        own_part = _Part(own_values, whole.progress["data"], whole.progress["random"])
        self._peers.leave_word("whole", [_place(whole), own_part])

    def last_whole_step(self, method: str) -> Snapshot | None:
        whole = self._last_whole
        if whole is None:
            return None
        if self._peers.size == 1:
            self._add_iterator(whole, method)
            return whole
        words = self._peers.last_words("whole")
        if words is None or any(word is None or word[0] != _place(whole) for word in words):
            return None
        self._join_workers(whole, [part for _, part in words])
        return whole

    def _add_iterator(self, snapshot: Snapshot, method: str) -> None:
        bookmark = Bookmark.from_saved(snapshot.progress["data"])
        snapshot.progress["data"] = self._bookmarker.with_iterator(bookmark, method).as_saved()


def _place(snapshot: Snapshot) -> list[Any]:
    """Returns where in the run a snapshot is, which must be the same on all workers."""
    data = snapshot.progress["data"]
    return [snapshot.step, data["epoch"], data["batch"], data["in_epoch"]]
