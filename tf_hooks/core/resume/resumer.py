"""Takes a run up from a snapshot: the variables at once, and the rest when all workers have agreed on it."""

from __future__ import annotations

from typing import Any, NamedTuple

from tf_hooks.common import log
from tf_hooks.core.api.state import KINDS, DataPosition, MismatchError, Snapshot, Value
from tf_hooks.core.data import python_random
from tf_hooks.core.resume import position_conversions, recompile, script_settings, upgrade, vocabulary_remap
from tf_hooks.core.resume.data_resume import DataResume, DataResumeOptions
from tf_hooks.core.resume.fit_records import Action
from tf_hooks.core.resume.restart import ResumeOptions
from tf_hooks.core.resume.run_identity import DATA
from tf_hooks.core.resume.saved_parts import SavedParts, Workers
from tf_hooks.core.resume.saved_progress import SavedProgress
from tf_hooks.core.resume.snapshotter import per_replica_names
from tf_hooks.core.state import snapshot_matching, weight_initialized_slots
from tf_hooks.core.step.step_adapter import Counter

# Stands for a function in a message.
_GIVEN = "given"


class Resume(NamedTuple):
    snapshot: Snapshot
    progress: SavedProgress
    data_position: DataPosition
    replay_secs: float | None
    choice: ResumeOptions
    #: What the script has changed since the snapshot's run started.
    changes: list[script_settings.Change]


class Resumer:
    def __init__(self, run: SavedParts, script: script_settings.ScriptSettings, sync: Workers) -> None:
        self._run, self._state = run, run.program.state
        self._sync, self._peers = sync, sync.peers
        self._script = script
        self._resume: Resume | None = None
        #: For each entry that has been assigned, its name in the snapshot.
        self._pairs: dict[str, str] = {}
        self._data: DataResume | None = None
        #: The global random generators that the input uses, from a thread of its own and ahead of the steps.
        self.drawn_from_by_the_input: set[str] = set()

    def close(self) -> None:
        self._resume = self._data = None

    @property
    def has_a_position(self) -> bool:
        return self._data is not None

    def begin(self, resume: Resume) -> None:
        """Puts the variables and the step in place on this worker."""
        if DATA in resume.choice.differences and not resume.choice.keep_variables:
            self._run.program.build_for(resume.snapshot)
            resume = resume._replace(snapshot=vocabulary_remap.remapped(self._state, resume.snapshot))
        self._put_in_place(resume, is_final=resume.progress.recompiled_settings is None)
        self._resume = resume
        if resume.changes:
            changes = script_settings.describe(resume.changes)
            log.event(f"The script has changed since the checkpoint, and the script's values are used: {changes}.")

    def _put_in_place(self, resume: Resume, *, is_final: bool) -> None:
        self._run.program.build_for(resume.snapshot)
        self._pairs = {}
        self._assign_variables(resume, is_final=is_final)
        if not resume.choice.keep_variables:
            self._count_on_from(resume.snapshot.step, resume.progress)

    def _assign_variables(self, resume: Resume, *, is_final: bool = True) -> None:
        """Assigns those that are not in place yet. Unless `is_final`, a callback may yet change the model."""
        state, snapshot, is_built = self._state, resume.snapshot, self._run.program.is_built
        kinds = ["metric"] if resume.choice.keep_variables else list(KINDS)
        if resume.choice.action is Action.TRAIN_AGAIN:
            kinds.remove("metric")
        match = snapshot_matching.match(state, snapshot, kinds)
        # Until the step has made all of its variables, any of the snapshot's may only seem to be left over.
        pairs = match.checked() if is_built and is_final else match.pairs
        if resume.progress.settings is None:
            script_settings.warn_of_doubtful_rates(state, snapshot, pairs)
        set_anew = script_settings.set_anew(state, resume.changes)
        pairs = {name: saved for name, saved in pairs.items() if name not in set_anew}
        new = {name: saved for name, saved in pairs.items() if self._pairs.get(name) != saved}
        snapshot_matching.assign(state, snapshot, new)
        if "seed" in kinds:
            self._run.program.streams.take_up_format_2(snapshot)
        if is_built and is_final and snapshot.step > 0:
            slots = [name for name in sorted(set_anew) if state.entries[name].kind == "optimizer"]
            fresh = list(dict.fromkeys([*match.fresh, *slots]))
            snapshot_matching.start_afresh(state, fresh)
            weight_initialized_slots.catch_up(state, self._run.program.weight_initialized, fresh)
        self._pairs = pairs

    def _count_on_from(self, step: int, progress: SavedProgress) -> None:
        """The step never rescales, though an update may now take another number of batches."""
        counter = self._run.clock.counter
        if counter is not None:
            _recount(counter, step, progress)
        self._run.clock.start_at(step)

    def settle(self) -> bool:
        """Has all workers take up the chief's variables, position and hook state. Returns whether there were any."""
        resume = self._resume
        if self._peers.size > 1:
            self._check_what_the_workers_found()
            resume = self._follow_chief()
        if resume is None:
            return False
        if resume.choice.action is not Action.TRAIN_AGAIN:
            self._take_up_the_progress(resume)
        if self._run.program.is_built:
            self._resume = None
        return True

    def _take_up_the_progress(self, resume: Resume) -> None:
        progress, choice = resume.progress, resume.choice
        if progress.static_shapes:
            self._run.executor.use_static_shapes(progress.static_shapes)
        self._run.program.spike_memory.write(progress.spikes)
        self._run.hooks.set_state(
            progress.callbacks, by_class_alone=progress.settings is None, changed=choice.differences
        )
        if progress.recompiled_settings is not None and not choice.keep_variables:
            self._follow_recompile()
        if not choice.keep_variables and len(progress.workers) == self._peers.size:
            python_random.set_state(progress.workers[self._peers.rank].random, self._state.generators)
        self._take_up_the_place(resume)

    def _follow_recompile(self) -> None:
        """The callback that had compiled the model anew has had its chance to do so again."""
        recompile.follow(self._run, self._sync)
        if self._resume is not None:
            script_settings.require_the_recompile(
                self._state, self._script, self._resume.progress.recompiled_settings or {}, self._resume.changes
            )
            try:
                self._put_in_place(self._resume, is_final=True)
            except MismatchError as error:
                raise MismatchError(f"The checkpoint is of a model that a callback had changed:\n{error}") from None
        if self._peers.size > 1:
            self._follow_chief()

    def _take_up_the_place(self, resume: Resume) -> None:
        snapshot, cursor, choice = resume.snapshot, self._run.cursor, resume.choice
        progress, positions = resume.progress, [worker.position for worker in resume.progress.workers]
        walks = positions[0].place.walk, cursor.input.walk
        if walks[0] != walks[1] and "stream" in walks:
            log.info("The checkpoint is from another kind of loop, so the data starts from its beginning.")
            return
        if positions[0].place.epoch < cursor.epoch:
            return  # The user has chosen a later initial_epoch.
        if resume.data_position == "restart" or choice.action is Action.READ_NEW_DATA:
            positions = list(map(position_conversions.from_the_start, positions))
        position = position_conversions.for_this_worker(
            positions, self._peers.rank, cursor.reader.sharding, progress.replicas
        )
        saved = progress.history.identity.data if progress.history.identity else []
        way = DataResumeOptions(
            resume.data_position,
            snapshot.step,
            max(0, (position.used or 0) - snapshot.step * (progress.calls_per_step or 1)),
            resume.replay_secs,
            self._peers.anyone,
            self._flatten,
            snapshot.iterators,
            saved[self._peers.rank % len(saved)] if saved else None,
            choice.differences.get(DATA),
            warns=choice.action is Action.RESUME,
        )
        self._data = DataResume(cursor, position_conversions.for_this_script(position, cursor.place), way)

    def _flatten(self, batch: Any) -> list[Any]:
        return self._run.program.layout.flatten(batch)

    def take_up_the_data(self, *, will_train: bool) -> None:
        data, self._data = self._data, None
        if data is not None:
            data.go(will_train=will_train)
            self.drawn_from_by_the_input = data.drawn_from

    def _check_what_the_workers_found(self) -> None:
        steps = self._peers.exchange(None if self._resume is None else self._resume.snapshot.step)
        chiefs, mine = steps[self._sync.chief], steps[self._peers.rank]
        if chiefs is None and any(step is not None for step in steps):
            raise ValueError(
                f"The workers found checkpoints at steps {steps}, and the chief found none. "
                "Give all tasks the same folder, and the chief a CheckpointSaverHook."
            )
        if mine not in (None, chiefs):
            log.warn(f"The workers found checkpoints at steps {steps}. All go on from the chief's.")

    def _follow_chief(self) -> Resume | None:
        """Gives every worker the chief's step and variables, and returns the rest of what the chief resumes."""
        self._sync.share_variables()
        names = [*per_replica_names(self._state), *self._state.vocabulary_names]
        message = None
        if self._peers.rank == self._sync.chief and self._resume is not None:
            message = self._message(self._resume, names)
        step, message = self._peers.exchange([self._run.clock.step, message])[self._sync.chief]
        self._run.clock.start_at(step)
        resume = None
        if message is not None:
            saved, progress, iterators, data_position, replay_secs, (action, *choice), changes = message
            self._assign_own_parts(dict(zip(names, saved, strict=True)))
            if data_position == _GIVEN:
                data_position = self._own_data_function()
            snapshot = Snapshot(step, {}, {}, progress, iterators=iterators)
            saved_progress, snapshot.iterators = upgrade.upgrade(snapshot, self._run.cursor.input.pipeline)
            resume = Resume(
                snapshot, saved_progress, data_position, replay_secs, ResumeOptions(Action[action], *choice), changes
            )
        self._sync.refresh()
        return resume

    def _message(self, resume: Resume, names: list[str]) -> list[Any]:
        saved = [resume.snapshot.values.get(self._pairs.get(name, "")) for name in names]
        data_position = _GIVEN if callable(resume.data_position) else resume.data_position
        return [
            saved,
            resume.snapshot.progress,
            resume.snapshot.iterators,
            data_position,
            resume.replay_secs,
            (resume.choice.action.name, *resume.choice[1:]),
            resume.changes,
        ]

    def _assign_own_parts(self, saved: dict[str, list[Value] | None]) -> None:
        for name, values in saved.items():
            if values is not None:
                self._state.restore({name: snapshot_matching.for_this_worker(self._state, name, values)})

    def _own_data_function(self) -> DataPosition:
        if self._resume is None or not callable(self._resume.data_position):
            raise ValueError(
                "The chief's data_position is a function, and this worker has none. "
                "Give every task the same CheckpointSaverHook, on the same folder."
            )
        return self._resume.data_position

    def take_in_late_variables(self) -> None:
        if self._resume is not None:
            self._run.program.build_for(self._resume.snapshot)
            self._assign_variables(self._resume)
        if self._peers.size > 1:
            self._follow_chief()
        self._resume = None


def _recount(counter: Counter, step: int, progress: SavedProgress) -> None:
    """Makes an optimizer's count of batches stand for the updates that it had made."""
    before, now = progress.calls_per_step, counter.calls_per_step
    if before is None:
        if counter.read() // now != step:
            counter.write(step * now)
    elif before and before != now and progress.optimizer_counts:
        counter.write(counter.read() // before * now)
