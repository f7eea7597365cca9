"""Takes a run up from a snapshot: the variables at once, and the rest when all workers have agreed on it."""

from __future__ import annotations

from typing import Any, NamedTuple

from tf_hooks.common import log
from tf_hooks.core.api.state import KINDS, DataPosition, MismatchError, Snapshot, Value
from tf_hooks.core.loop import recompiling
from tf_hooks.core.loop.saving import Saved, per_replica_names
from tf_hooks.core.loop.team import Team
from tf_hooks.core.state import followers, randomness, seeking, settings, snapshots
from tf_hooks.core.state.bookmarks import Bookmark
from tf_hooks.core.step.adapter import Counter

# Stands for a function in a message.
_GIVEN = "given"


class Resume(NamedTuple):
    snapshot: Snapshot
    data_position: DataPosition
    replay_secs: float
    #: Whether the model and the optimizer stay as they are.
    keep_variables: bool
    #: What the script has changed since the snapshot's run started.
    changes: list[settings.Change]


class Resumer:
    def __init__(self, run: Saved, script: settings.Script, team: Team) -> None:
        self._run, self._state = run, run.program.state
        self._team, self._peers = team, team.peers
        self._script = script
        self._resume: Resume | None = None
        #: For each entry that has been assigned, its name in the snapshot.
        self._pairs: dict[str, str] = {}
        #: The global random generators that the input uses, from a thread of its own and ahead of the steps.
        self.drawn_from_by_the_input: set[str] = set()

    def close(self) -> None:
        self._resume = None

    def begin(self, resume: Resume) -> None:
        """Puts the variables and the step in place on this worker."""
        self._put_in_place(resume, is_final="recompiled_settings" not in resume.snapshot.progress)
        self._resume = resume
        if resume.changes:
            changes = settings.describe(resume.changes)
            log.event(f"The script has changed since the checkpoint, and the script's values are used: {changes}.")

    def _put_in_place(self, resume: Resume, *, is_final: bool) -> None:
        self._run.program.build_for(resume.snapshot)
        self._pairs = {}
        self._assign_variables(resume, is_final=is_final)
        if not resume.keep_variables:
            self._count_on_from(resume.snapshot)

    def _assign_variables(self, resume: Resume, *, is_final: bool = True) -> None:
        """Assigns those that are not in place yet. Unless `is_final`, a callback may yet change the model."""
        state, snapshot, is_built = self._state, resume.snapshot, self._run.program.is_built
        match = snapshots.match(state, snapshot, ["metric"] if resume.keep_variables else KINDS)
        # Until the step has made all of its variables, any of the snapshot's may only seem to be left over.
        pairs = match.checked() if is_built and is_final else match.pairs
        if not snapshots.has_settings(snapshot):
            settings.warn_of_doubtful_rates(state, snapshot, pairs)
        set_anew = settings.set_anew(state, resume.changes)
        pairs = {name: saved for name, saved in pairs.items() if name not in set_anew}
        new = {name: saved for name, saved in pairs.items() if self._pairs.get(name) != saved}
        snapshots.assign(state, snapshot, new)
        if is_built and is_final and snapshot.step > 0:
            slots = [name for name in sorted(set_anew) if state.entries[name].kind == "optimizer"]
            fresh = list(dict.fromkeys([*match.fresh, *slots]))
            snapshots.start_afresh(state, fresh)
            followers.catch_up(state, self._run.program.followers, fresh)
        self._pairs = pairs

    def _count_on_from(self, snapshot: Snapshot) -> None:
        """The step never rescales, though an update may now take another number of batches."""
        counter = self._run.clock.counter
        if counter is not None:
            _recount(counter, snapshot)
        self._run.clock.start_at(snapshot.step)

    def settle(self) -> bool:
        """Has all workers take up the chief's variables, position and hook state. Returns whether there were any."""
        resume = self._resume
        if self._peers.size > 1:
            self._check_what_the_workers_found()
            resume = self._follow_chief()
        if resume is None:
            return False
        progress = resume.snapshot.progress
        if progress["static_shapes"] is not None:
            self._run.stepper.use_static_shapes([progress["static_shapes"], *progress.get("more_static_shapes", ())])
        self._run.program.spike_memory.write(progress.get("spikes"))
        self._run.hooks.set_state(progress["callbacks"], by_class_alone=not snapshots.has_settings(resume.snapshot))
        if "recompiled_settings" in progress and not resume.keep_variables:
            self._follow_recompile()
        self._take_up_the_data(resume)
        if self._run.program.is_built:
            self._resume = None
        return True

    def _follow_recompile(self) -> None:
        """The callback that had compiled the model anew has had its chance to do so again."""
        recompiling.follow(self._run, self._team)
        if self._resume is not None:
            settings.warn_of_a_lost_recompile(self._state, self._script, self._resume.snapshot, self._resume.changes)
            try:
                self._put_in_place(self._resume, is_final=True)
            except MismatchError as error:
                raise MismatchError(f"The checkpoint is of a model that a callback had changed:\n{error}") from None
        if self._peers.size > 1:
            self._follow_chief()

    def _take_up_the_data(self, resume: Resume) -> None:
        program, progress = self._run.program, resume.snapshot.progress
        own = self._own_progress(progress)
        bookmark = Bookmark.from_saved((own or progress)["data"])
        if own is None:
            # An iterator fits only the pipeline that it came from, and each strategy makes its own.
            bookmark.iterator = None
        can_compare = program.is_built and (own is not None or self._peers.rank == self._team.chief)
        way = seeking.Way(
            resume.data_position,
            resume.snapshot.step,
            resume.replay_secs,
            self._peers.anyone,
            flatten=program.layout.flatten if can_compare else None,
            script_changed=bool(resume.changes),
        )
        random_state = (own or {}).get("random", {})
        if resume.keep_variables or (own is None and "random" in progress):
            random_state = randomness.get_state()
        self.drawn_from_by_the_input = seeking.seek(self._run.cursor, bookmark, way)
        randomness.set_state(random_state, leave=self.drawn_from_by_the_input)

    def _own_progress(self, progress: dict[str, Any]) -> dict[str, Any] | None:
        """Returns this worker's position and random state; None if the snapshot is from other devices."""
        workers = progress.get("workers", [progress])
        replicas = self._state.subject.strategy.num_replicas_in_sync
        if len(workers) != self._peers.size or progress.get("replicas", replicas) != replicas:
            return None
        return dict(workers[self._peers.rank])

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

    def _follow_chief(self) -> Resume | None:
        """Gives every worker the chief's step and variables, and returns the rest of what the chief resumes."""
        self._team.share_variables()
        names = [*per_replica_names(self._state), *self._state.vocabulary_names]
        message = None
        if self._peers.rank == self._team.chief and self._resume is not None:
            message = self._message(self._resume, names)
        step, message = self._peers.exchange([self._run.clock.step, message])[self._team.chief]
        self._run.clock.start_at(step)
        resume = None
        if message is not None:
            saved, progress, data_position, replay_secs, keep_variables, changes = message
            self._assign_own_parts(dict(zip(names, saved, strict=True)))
            if data_position == _GIVEN:
                data_position = self._own_data_function()
            resume = Resume(Snapshot(step, {}, {}, progress), data_position, replay_secs, keep_variables, changes)
        self._team.refresh()
        return resume

    def _message(self, resume: Resume, names: list[str]) -> list[Any]:
        saved = [resume.snapshot.values.get(self._pairs.get(name, "")) for name in names]
        data_position = _GIVEN if callable(resume.data_position) else resume.data_position
        return [
            saved,
            resume.snapshot.progress,
            data_position,
            resume.replay_secs,
            resume.keep_variables,
            resume.changes,
        ]

    def _assign_own_parts(self, saved: dict[str, list[Value] | None]) -> None:
        for name, values in saved.items():
            if values is not None:
                self._state.restore({name: snapshots.for_this_worker(self._state, name, values)})

    def _own_data_function(self) -> DataPosition:
        if self._resume is None or not callable(self._resume.data_position):
            raise ValueError(
                "The chief's data_position is a function, and this worker has none. "
                "Give every task the same CheckpointSaverHook, on the same folder."
            )
        return self._resume.data_position

    def take_in_late_variables(self) -> None:
        if self._resume is not None:
            self._assign_variables(self._resume)
        if self._peers.size > 1:
            self._follow_chief()
        self._resume = None


def _recount(counter: Counter, snapshot: Snapshot) -> None:
    """Makes an optimizer's count of batches stand for the updates that it had made."""
    before, now = snapshot.progress.get("calls_per_step"), counter.calls_per_step
    if before is None:
        # In format 1 the optimizer has counted every step.
        if counter.read() // now != snapshot.step:
            counter.write(snapshot.step * now)
    elif before and before != now and snapshot.progress["optimizer_counts"]:
        counter.write(counter.read() // before * now)
