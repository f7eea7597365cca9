"""How far a training run has got, as something to save, restore and return to."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from tf_hooks.common import codec, log
from tf_hooks.core.api.state import Progress, Snapshot, Value, Values
from tf_hooks.core.loop.dispatch import HookSet
from tf_hooks.core.loop.requests import StandingRequests
from tf_hooks.core.loop.team import Team
from tf_hooks.core.state import snapshots
from tf_hooks.core.state.cursor import DataCursor, Way
from tf_hooks.core.step.clock import StepClock
from tf_hooks.core.step.program import StepProgram
from tf_hooks.core.step.stepper import Stepper

#: For each per-replica entry, in the order of the state, the values of one worker or of all.
_OwnValues = list[list[Value]]


class _Held(NamedTuple):
    values: Values
    calls: int
    epoch: int


class _Resume(NamedTuple):
    """A snapshot whose variables are in place, and whose progress is yet to be taken up."""

    snapshot: Snapshot
    #: For each name in the state, its name in the snapshot.
    pairs: dict[str, str]
    data_position: str
    replay_secs: float


class RunProgress(Progress):
    """The variables, the position in the data and the hooks' state of one training run.

    Args:
        program: The step, with its variables.
        stepper: What runs it.
        clock: The global step.
        cursor: The position in the data.
        hooks: Those whose state is saved.
        requests: Says whether anyone saves after an error.
        team: The workers.
    """

    def __init__(
        self,
        program: StepProgram,
        stepper: Stepper,
        clock: StepClock,
        cursor: DataCursor,
        hooks: HookSet,
        requests: StandingRequests,
        team: Team,
    ) -> None:
        self._program, self._state = program, program.state
        self._stepper = stepper
        self._clock = clock
        self._cursor = cursor
        self._hooks = hooks
        self._requests = requests
        self._team, self._peers = team, team.peers
        self._held: dict[str, _Held] = {}
        self._resume: _Resume | None = None
        self._resumed = False
        self._settled = False
        self._last_whole: Snapshot | None = None
        self._peers.offer("own values", self._own_values)
        self._peers.offer("hold", self._hold)
        self._peers.offer("return_to", self._return_to)

    @property
    def resumed(self) -> bool:
        return self._resumed

    @resumed.setter
    def resumed(self, resumed: bool) -> None:
        self._resumed = resumed

    @property
    def between_epochs(self) -> bool:
        return not self._cursor.in_epoch and self._stepper.batch is not None

    @property
    def has_all_variables(self) -> bool:
        return self._program.is_built

    @property
    def can_snapshot_alone(self) -> bool:
        """Whether `snapshot` would give a whole step now, after an error, with no help from other workers."""
        return not self._stepper.is_in_step and self._peers.size == 1

    @property
    def memo(self) -> dict[str, Any]:
        return self._state.subject.memo

    def close(self) -> None:
        """Lets go of the snapshots and the data now, since a hook may keep its session for any time."""
        self._held.clear()
        self._last_whole = self._resume = None
        self._cursor.close()

    # Saving.

    def snapshot(self, data_position: str = "replay") -> Snapshot:
        snapshot = self._of_this_worker(data_position)
        if self._peers.size > 1:
            self._join_workers(snapshot, self._peers.call("own values"))
        return snapshot

    def _of_this_worker(self, data_position: str) -> Snapshot:
        try:
            # Hooks go on changing their state while a snapshot is kept or written.
            callbacks = codec.copied(self._hooks.get_state())
        except TypeError as error:
            raise TypeError(f"A hook's get_state returned what a checkpoint cannot hold. {error}") from None
        shapes = self._stepper.static_shapes
        progress = {
            "data": self._cursor.get_state(data_position, self._stepper.batch),
            "callbacks": callbacks,
            "static_shapes": shapes[0] if shapes else None,
            "more_static_shapes": shapes[1:],
            "has_all_variables": self.has_all_variables,
        }
        kinds: dict[str, str] = {name: entry.kind for name, entry in self._state.entries.items()}
        return Snapshot(self._clock.step, self._state.snapshot(), kinds, progress)

    def _per_replica_names(self) -> list[str]:
        return [name for name, entry in self._state.entries.items() if entry.per_replica and name != "seeds/global"]

    def _own_values(self) -> _OwnValues:
        return [self._state.entries[name].read() for name in self._per_replica_names()]

    def _join_workers(self, snapshot: Snapshot, by_worker: list[_OwnValues]) -> None:
        for index, name in enumerate(self._per_replica_names()):
            snapshot.values[name] = [value for worker in by_worker for value in worker[index]]

    # Saving after an error.

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Makes an error in the block save the run as it was before, so that a restart does the whole block."""
        if self._requests.saves:
            self._last_whole = self._of_this_worker("replay")
        yield
        self._last_whole = None

    def note_failure(self) -> None:
        """Works out what can still be saved after an error, and tells the other workers."""
        if not self._requests.saves:
            return
        if self._last_whole is None and not self._stepper.is_in_step:
            # The error may be that of a get_state.
            with contextlib.suppress(Exception):
                self._last_whole = self._of_this_worker("replay")
        if self._peers.size == 1:
            return
        whole = self._last_whole
        if whole is None:
            self._peers.leave_word(None)
        else:
            self._peers.leave_word([_place(whole), [whole.values[name] for name in self._per_replica_names()]])

    def last_whole_step(self, data_position: str = "replay") -> Snapshot | None:
        whole = self._last_whole
        if whole is None:
            return None
        if self._peers.size > 1:
            words = self._peers.last_words()
            if words is None or any(word is None or word[0] != _place(whole) for word in words):
                return None
            self._join_workers(whole, [own_values for _, own_values in words])
        whole.progress["data"] = self._cursor.with_iterator(whole.progress["data"], data_position)
        return whole

    # Resuming.

    def restore(self, snapshot: Snapshot, data_position: str = "auto", replay_secs: float = 300) -> None:
        if self._settled:
            raise RuntimeError("restore came too late: the run has taken its place. Call it from initialize_state.")
        if self.has_all_variables:
            pairs = self._program.restore(snapshot)
        else:
            pairs = snapshots.match(self._state, snapshot).pairs
            snapshots.assign(self._state, snapshot, pairs)
        self.set_step(snapshot.step, keep_optimizer=True)
        self._resume = _Resume(snapshot, pairs, data_position, replay_secs)
        self._resumed = True

    def set_step(self, step: int, *, keep_optimizer: bool = False) -> None:
        if self._settled and self._peers.size > 1:
            raise RuntimeError("set_step came too late to reach the other workers. Call it from initialize_state.")
        counter = self._clock.counter
        if counter is None:
            self._clock.set(step)
        elif not keep_optimizer:
            counter.write(step * counter.calls_per_step)
        self._clock.reread()

    def settle(self) -> None:
        """Ends `initialize_state`: all workers take up the chief's variables, position and hook state."""
        resume = self._resume
        if self._peers.size > 1:
            self._check_what_the_workers_found()
            resume = self._follow_chief()
        self._settled = True
        if self.has_all_variables:
            self._resume = None
        if resume is None:
            return
        self._resumed = True
        progress = resume.snapshot.progress
        if progress["static_shapes"] is not None:
            self._stepper.use_static_shapes([progress["static_shapes"], *progress.get("more_static_shapes", ())])
        self._hooks.set_state(progress["callbacks"])
        # The saved batch is the chief's share.
        can_compare = self._peers.rank == self._team.chief and self.has_all_variables
        flatten = self._program.layout.flatten if can_compare else None
        self._cursor.set_state(
            progress["data"], Way(resume.data_position, resume.replay_secs, self._peers.anyone, flatten)
        )

    def _check_what_the_workers_found(self) -> None:
        steps = self._peers.exchange(None if self._resume is None else self._resume.snapshot.step)
        chiefs, mine = steps[self._team.chief], steps[self._peers.rank]
        if chiefs is None and any(step is not None for step in steps):
            raise ValueError(
                f"The workers found checkpoints at steps {steps}, and the chief found none. "
                "Give all tasks the same folder, and the chief a CheckpointSaverHook."
            )
        if mine not in (None, chiefs):
            log.warn(f"The workers found checkpoints at steps {steps}. All go on from the chief's.")

    def _follow_chief(self) -> _Resume | None:
        """Gives every worker the chief's step and variables, and returns the rest of what the chief resumes."""
        self._team.share_variables()
        message = None
        if self._peers.rank == self._team.chief and self._resume is not None:
            snapshot, pairs, data_position, replay_secs = self._resume
            saved = [snapshot.values.get(pairs.get(name, "")) for name in self._per_replica_names()]
            message = [saved, snapshot.progress, data_position, replay_secs]
        step, message = self._peers.exchange([self._clock.step, message])[self._team.chief]
        if self._clock.counter is None:
            self._clock.set(step)
        self._clock.reread()
        resume = None
        if message is not None:
            saved, progress, data_position, replay_secs = message
            for name, values in zip(self._per_replica_names(), saved, strict=True):
                if values is not None:
                    self._state.restore({name: snapshots.for_this_worker(self._state, name, values)})
            resume = _Resume(Snapshot(step, {}, {}, progress), {}, data_position, replay_secs)
        self._team.refresh()
        return resume

    def take_in_late_variables(self) -> None:
        """Follows the first trace of a step that had to wait for a batch. All workers call this together."""
        if self._resume is not None:
            snapshot, earlier = self._resume.snapshot, self._resume.pairs
            pairs = snapshots.match(self._state, snapshot).checked()
            late = {name: saved for name, saved in pairs.items() if earlier.get(name) != saved}
            snapshots.assign(self._state, snapshot, late)
            self._resume = self._resume._replace(pairs=pairs)
        if self._peers.size > 1:
            self._follow_chief()
        self._resume = None
        for held in self._held.values():
            held.values.update({**self._state.snapshot(), **held.values})

    # Rolling back.

    def hold(self, tag: str) -> None:
        self._peers.call("hold", tag)

    def return_to(self, tag: str) -> None:
        if tag not in self._held:
            raise RuntimeError(f"Nothing is held under {tag!r}. Call hold first, and return_to while the run lasts.")
        self._peers.call("return_to", tag)

    def _hold(self, tag: str) -> None:
        self._held[tag] = _Held(self._state.snapshot(), self._clock.exact_calls, self._cursor.epoch)

    def _return_to(self, tag: str) -> None:
        held = self._held[tag]
        # The learning rate is a setting: whoever lowered it since, perhaps because of the fault, meant it.
        self._state.restore({name: value for name, value in held.values.items() if not name.endswith("/learning_rate")})
        self._team.refresh()
        if held.epoch != self._cursor.epoch:
            self._state.subject.reset_metrics()
        self._clock.set(held.calls)
        self._hooks.forget_deadlines()
        self._stepper.forget_steps_after(self._clock.step)


def _place(snapshot: Snapshot) -> list[Any]:
    """Returns where in the run a snapshot is, which must be the same on all workers."""
    data = snapshot.progress["data"]
    return [snapshot.step, data["epoch"], data["batch"], data["in_epoch"]]
