"""Takes snapshots of a run: on request, and after an error."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tf_hooks.common import codec, dataclass_dicts
from tf_hooks.core.api.state import Ending, Snapshot, Value, Values
from tf_hooks.core.data import python_random
from tf_hooks.core.data.position import Position
from tf_hooks.core.data.saved_iterators import IteratorSaver
from tf_hooks.core.resume.saved_parts import SavedParts
from tf_hooks.core.resume.saved_progress import FolderHistory, SavedProgress
from tf_hooks.core.resume.script_settings import ScriptSettings
from tf_hooks.core.state.training_state import TrainingState
from tf_hooks.core.workers.rounds import Rounds

#: Stands for a way to keep the position, and says to name no saved iterator at all.
_NO_ITERATOR = "no iterator"


class _WorkerState(NamedTuple):
    """What one worker adds to a snapshot."""

    #: For each per-replica entry, in the order of the state.
    values: list[list[Value]]
    position: dict[str, Any]
    random: python_random.RandomState
    iterators: dict[str, np.ndarray | None]


class _RestartPoint(NamedTuple):
    """The run at a time from which a restart can go on."""

    snapshot: Snapshot
    part: _WorkerState
    #: The iterators made, and the batches used of the last.
    read: tuple[int, int]


def per_replica_names(state: TrainingState) -> list[str]:
    """Returns those that every worker has. Keras makes its global seed only where it is first used."""
    return [name for name, entry in state.entries.items() if entry.per_replica and name != "seeds/global"]


class Snapshotter:
    """
    Args:
        run: The parts of the run.
        script: Its settings.
        peers: The workers.
        describe: Returns what a checkpoint says of the run as a whole, given how that has ended.
    """

    def __init__(
        self, run: SavedParts, script: ScriptSettings, peers: Rounds, describe: Callable[[Ending], FolderHistory]
    ) -> None:
        self._run, self._state = run, run.program.state
        self._script, self._describe = script, describe
        self._peers = peers
        self._iterators = IteratorSaver(run.cursor)
        self._last_whole: _RestartPoint | None = None
        self._raw_weights: Values = {}
        self._steps_own: Values = {}
        self._has_failed = False
        peers.offer("own part", self._own_part)

    def close(self) -> None:
        self._last_whole, self._raw_weights, self._steps_own = None, {}, {}

    def save_instead(self, raw_weights: Values) -> None:
        self._raw_weights = raw_weights

    def snapshot(self, method: str, ending: Ending) -> Snapshot:
        if ending == "finished" and method != "iterator":
            method = _NO_ITERATOR
        snapshot = self._joined(self._common_part(ending), self._peers.call("own part", method))
        snapshot.values = self._state.with_written_ones_on_the_host(snapshot.values)
        return snapshot

    def _common_part(self, ending: Ending) -> Snapshot:
        program, clock = self._run.program, self._run.clock
        program.streams.follow_the_global_seed()
        try:
            # Hooks go on changing their state while a snapshot is kept or written.
            callbacks = codec.copied(self._run.hooks.get_state())
        except TypeError as error:
            raise TypeError(f"A hook's get_state returned what a checkpoint cannot hold. {error}") from None
        progress = SavedProgress(
            callbacks=callbacks,
            static_shapes=list(self._run.executor.static_shapes),
            has_all_variables=program.is_built,
            replicas=int(self._state.subject.strategy.num_replicas_in_sync),
            calls_per_step=clock.calls_per_step,
            optimizer_counts=clock.counter is not None,
            settings=self._script.settings,
            recompiled_settings=self._script.current() if program.was_rebuilt else None,
            spikes=program.spike_memory.read(),
            history=self._describe(ending),
        )
        kinds: dict[str, str] = {name: entry.kind for name, entry in self._state.entries.items()}
        now = {**self._state.snapshot(), **self._raw_weights}
        return Snapshot(clock.step, now, kinds, progress.as_dict(), self._state.frozen_names(), ending=ending)

    def _own_part(self, method: str) -> _WorkerState:
        self._run.program.streams.follow_the_global_seed()
        serialized = self._iterators.save(method)
        position = self._run.cursor.saved_position(self._run.executor.batch)
        iterators: dict[str, np.ndarray | None] = {}
        if position.current is not None and method == _NO_ITERATOR:
            position.current.iterator = None
        elif position.current is not None and position.current.iterator is not None:
            iterators[position.current.iterator.name] = serialized and serialized.content
        own_values = [self._state.entries[name].read() for name in per_replica_names(self._state)]
        random = python_random.get_state(self._state.generators)
        return _WorkerState(own_values, dataclass_dicts.as_saved(position), random, iterators)

    def _joined(self, snapshot: Snapshot, sent: list[Any]) -> Snapshot:
        parts = [_WorkerState(*part) for part in sent]
        for index, name in enumerate(per_replica_names(self._state) if len(parts) > 1 else ()):
            snapshot.values[name] = [value for part in parts for value in part.values[index]]
        snapshot.progress["workers"] = [{"position": part.position, "random": part.random} for part in parts]
        snapshot.iterators = {name: content for part in parts for name, content in part.iterators.items()}
        return snapshot

    # After an error.

    def _whole(self) -> _RestartPoint:
        snapshot, part = self._common_part("running"), self._own_part("replay")
        own = {name: parts for name, parts in self._steps_own.items() if name in snapshot.values}
        snapshot.values.update({**own, **self._raw_weights})
        pairs = zip(per_replica_names(self._state), part.values, strict=True)
        return _RestartPoint(snapshot, part._replace(values=[own.get(name, now) for name, now in pairs]), self._read())

    @contextlib.contextmanager
    def with_the_steps_weights(self, *, for_a_replay: bool) -> Iterator[None]:
        """Has an error or a rescue in the block save the weights from before it. A callback may swap others in.

        Args:
            for_a_replay: Whether a step may run in the block, for which the device needs its memory.
        """
        self._steps_own = self._state.snapshot(["weight"])
        if for_a_replay:
            self._steps_own = self._state.with_written_ones_on_the_host(self._steps_own)
        yield
        self.forget_the_steps_weights()

    def forget_the_steps_weights(self) -> None:
        self._steps_own = {}

    def _read(self) -> tuple[int, int]:
        return self._run.cursor.reader.iterators_made, self._run.cursor.consumed

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        self._last_whole = self._whole()
        yield
        self._last_whole = None

    @contextlib.contextmanager
    def kept_for_a_rescue(self) -> Iterator[None]:
        before = self._last_whole
        self._last_whole = before or self._whole()
        try:
            yield
        finally:
            self._last_whole = before

    def note_failure(self) -> None:
        """Works out what can still be saved, and tells the other workers. Only the first call counts."""
        if self._has_failed:
            return
        self._has_failed = True
        if self._last_whole is None and not self._run.executor.is_in_step and not self._state.is_disturbed:
            # The error may be that of a get_state.
            with contextlib.suppress(Exception):
                self._last_whole = self._whole()
        if self._peers.size == 1:
            return
        whole = self._last_whole
        if whole is None:
            self._peers.leave_word("whole", None)
            return
        part = self._with_iterator(whole, "auto" if self._run.cursor.reader.saves_iterators else "replay")
        self._peers.leave_word("whole", [_place(whole), part])

    def last_whole_step(self, method: str) -> Snapshot | None:
        whole = self._last_whole
        if whole is None:
            return None
        if self._peers.size == 1:
            return self._joined(whole.snapshot, [self._with_iterator(whole, method)])
        words = self._peers.last_words("whole")
        if words is None or any(word is None or word[0] != _place(whole) for word in words):
            return None
        return self._joined(whole.snapshot, [part for _, part in words])

    def _with_iterator(self, whole: _RestartPoint, method: str) -> _WorkerState:
        """Where the iterator has moved or raised since, the position names the one that was saved before."""
        serialized = self._iterators.save(method) if whole.read == self._read() else None
        position, live = dataclass_dicts.from_saved(Position, whole.part.position), self._run.cursor.reader.current
        if serialized is None or position.current is None or live is None:
            return whole.part
        position.current.iterator = live.iterator
        return whole.part._replace(position=dataclass_dicts.as_saved(position), iterators=dict([serialized]))


def _place(whole: _RestartPoint) -> list[Any]:
    """Returns where in the run it is, which must be the same on all workers."""
    place = whole.part.position["place"]
    return [whole.snapshot.step, place["epoch"], place["batch"], place["in_epoch"]]
