"""How far a training run has got, as something to save, restore and return to."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from tf_hooks.common import dataclass_dicts
from tf_hooks.core.api import values
from tf_hooks.core.api.hook_base import RunDescription, StopReason
from tf_hooks.core.api.session import Data
from tf_hooks.core.api.state import Checkpoints, DataPosition, Ending, Progress, Snapshot, Values
from tf_hooks.core.api.values import Foreign, Nest
from tf_hooks.core.data import python_random
from tf_hooks.core.data.data_identity import identify
from tf_hooks.core.resume import recompile, restart, script_settings
from tf_hooks.core.resume.fit_records import Limits
from tf_hooks.core.resume.inexact_resume_warnings import InexactResumeWarnings
from tf_hooks.core.resume.restart import Restart, ResumeOptions
from tf_hooks.core.resume.resumer import Resume, Resumer
from tf_hooks.core.resume.rollback import Rollbacks
from tf_hooks.core.resume.run_identity import RunIdentity
from tf_hooks.core.resume.saved_parts import SavedParts
from tf_hooks.core.resume.saved_progress import FolderHistory
from tf_hooks.core.resume.snapshotter import Snapshotter
from tf_hooks.core.resume.upgrade import upgrade
from tf_hooks.core.run.dispatch import HookSet
from tf_hooks.core.run.standing_requests import StandingRequests
from tf_hooks.core.run.stop_state import StopState
from tf_hooks.core.run.worker_sync import WorkerSync
from tf_hooks.core.state.subject import Setting
from tf_hooks.core.tf_internals import graphs
from tf_hooks.core.workers import shard_checks


@dataclasses.dataclass(frozen=True)
class Arguments:
    """What a front end has been given beside the training data."""

    #: Those that a restart can change, beside the subject's.
    settings: Mapping[str, Setting] = dataclasses.field(default_factory=dict)
    validation_data: Data = None


class RunProgress(Progress):
    """The variables, the position in the data and the hooks' state of one training run.

    Args:
        run: The parts that hold those.
        hooks: The run's.
        arguments: Those of the front end.
        requests: Says whether anyone saves.
        stopping: Says how the run ends.
        sync: The workers.
    """

    def __init__(
        self,
        run: SavedParts,
        hooks: HookSet,
        arguments: Arguments,
        requests: StandingRequests,
        stopping: StopState,
        sync: WorkerSync,
    ) -> None:
        self._run, self._state, self._cursor = run, run.program.state, run.cursor
        self._hooks, self._arguments = hooks, arguments
        self._requests, self._stopping = requests, stopping
        self._sync, self._peers = sync, sync.peers
        batch_size = run.cursor.input.batch_size
        of_the_data = {} if batch_size is None else {"batch_size": batch_size}
        self._script = script_settings.ScriptSettings(self._state, {**of_the_data, **arguments.settings})
        if run.clock.step == 0:
            self._script.forget_earlier_runs()
        run.program.spike_memory.forget()
        self._snapshotter = Snapshotter(run, self._script, sync.peers, self._history)
        self._resumer = Resumer(run, self._script, sync)
        self._rollbacks = Rollbacks(run, sync, self._snapshotter.forget_the_steps_weights)
        self._warnings = InexactResumeWarnings(run.program, run.cursor.input.pipeline)
        self._changes: list[script_settings.Change] = []
        self._included: dict[str, Foreign] = {}
        self._description = RunDescription(validates=arguments.validation_data is not None)
        self._initial_epoch, self._epochs = run.cursor.epoch, run.cursor.epochs
        self._seed = graphs.global_seed()
        self._way: tuple[DataPosition, float | None] = "auto", None
        self._resumed = self._settled = self._is_finished = self._is_over = self._was_cut_short = False
        self._is_earlier = False
        self._take_in_surroundings()

    @property
    def resumed(self) -> bool:
        return self._resumed

    @resumed.setter
    def resumed(self, resumed: bool) -> None:
        self._resumed = resumed

    @property
    def between_epochs(self) -> bool:
        return not self._cursor.in_epoch and self._run.executor.batch is not None

    @property
    def is_past_the_end(self) -> bool:
        return self._cursor.epoch + self._cursor.in_epoch > self._cursor.epochs

    @property
    def changed_settings(self) -> str:
        return script_settings.describe(self._changes)

    @property
    def has_all_variables(self) -> bool:
        return self._run.program.is_built

    @property
    def memo(self) -> dict[str, Any]:
        return self._state.subject.memo.notes

    def close(self) -> None:
        """Lets go of the snapshots and the data now, since a hook may keep its session for any time."""
        for part in (self._rollbacks, self._snapshotter, self._resumer, self._cursor, self._script):
            part.close()
        self._arguments = Arguments()

    def include(self, state: Mapping[str, Foreign]) -> None:
        self._require_unsettled("include")
        lookups = self._state.subject.lookups_behind(self._cursor.input.pipeline.tables)
        self._included = {**self._included, **state}
        self._included.update({f"input_lookup_{index}": one for index, one in enumerate(lookups)})
        self._take_in_surroundings()
        self._run.program.find_state()
        self._script.read_again()

    def _take_in_surroundings(self) -> None:
        self._state.set_surroundings(self._included, self._cursor.input.pipeline.written_variables)

    def _require_unsettled(self, method: str) -> None:
        if self._settled:
            raise RuntimeError(f"{method} came too late: the run has taken its place. Call it from initialize_state.")

    # What the run is.

    def describe(self) -> None:
        """Comes before `initialize_state`. All workers call this together."""
        self._run.program.streams.follow_the_global_seed()
        self._hooks.call("describe_run", self._description)
        if self._peers.size == 1:
            return
        everyones = [
            dataclass_dicts.from_saved(RunIdentity, one)
            for one in self._peers.exchange(dataclass_dicts.as_saved(self._identity))
        ]
        identities = [one.data[0] for one in everyones]
        shard_checks.share_the_data(self._peers, self._sync.chief, self._cursor.reader, identities)
        chiefs = everyones[self._sync.chief]
        own_data = self._cursor.reader.sharding.by == "user"
        self._identity = dataclasses.replace(chiefs, data=identities if own_data else chiefs.data)

    @functools.cached_property
    def _identity(self) -> RunIdentity:
        validation, tracker = self._arguments.validation_data, self._cursor.reader.track()
        data = [] if tracker is None else [tracker.own]
        sources = [*values.origins_of(weight for _, weight in self._state.weights.items()), *self._description.sources]
        return RunIdentity(data, None if validation is None else identify(validation), self._seed, sources)

    @functools.cached_property
    def _restart(self) -> Restart:
        limits = Limits(self._initial_epoch, self._epochs, self._description.last_step, self._description.counts_steps)
        return Restart(self._run, self._script, self._identity, limits, self._restore)

    def _history(self, ending: Ending) -> FolderHistory:
        tracker = self._cursor.reader.tracker
        if tracker is None:
            return FolderHistory(None, [])
        return self._restart.history(ending, tracker.in_use)

    @property
    def ending(self) -> Ending:
        if self._stopping.interrupted or not (self._is_over or self._stopping.reason):
            return "running"
        last_step = self._description.last_step
        is_there = last_step is not None and self._run.clock.step >= last_step
        return "finished" if is_there or self._is_finished or self._cursor.is_at_the_end else "stopped"

    def finish(self) -> None:
        self._is_finished = True

    def note_stop(self, *, is_over: bool) -> None:
        """The run takes no further step, or a stop has been taken back."""
        self._is_over = is_over
        self._was_cut_short = is_over and self._cursor.in_epoch and self._stopping.reason is not None

    @property
    def is_an_earlier_fit(self) -> bool:
        return self._is_earlier

    @property
    def data_step(self) -> int:
        return self._restart.data_step if "_restart" in vars(self) else 0

    # Saving.

    def expect_saves(self, data_position: DataPosition = "auto") -> None:
        reader = self._cursor.reader
        reader.track()
        reader.saves_iterators |= data_position in ("auto", "iterator") and self._cursor.input.kind == "dataset"

    def snapshot(self, data_position: DataPosition = "replay") -> Snapshot:
        self._run.program.find_state()
        if self._requests.saves:
            self._warnings.warn_once()
        if data_position != "restart":
            self.expect_saves(data_position)
        return self._snapshotter.snapshot(_by_name(data_position), self.ending)

    def results_to_keep(self, most: int) -> set[int]:
        return self._restart.results_to_keep(self.ending, most)

    def save_instead(self, raw_weights: Values) -> None:
        """Has snapshots hold these values, while the variables have others swapped in."""
        self._snapshotter.save_instead(raw_weights)

    def all_or_nothing(self) -> contextlib.AbstractContextManager[None]:
        """Makes an error in the block save the run as it was before, so that a restart does the whole block."""
        if self._requests.saves:
            return self._snapshotter.all_or_nothing()
        return contextlib.nullcontext()

    def with_the_steps_weights(self, *, for_a_replay: bool = False) -> contextlib.AbstractContextManager[None]:
        """Surrounds a turn of hooks or callbacks between two steps."""
        if self._requests.saves:
            return self._snapshotter.with_the_steps_weights(for_a_replay=for_a_replay)
        return contextlib.nullcontext()

    def kept_for_a_rescue(self) -> contextlib.AbstractContextManager[None]:
        """Lets another thread save the run as it is now, while the block has changed it for a time."""
        if self._requests.saves:
            return self._snapshotter.kept_for_a_rescue()
        return contextlib.nullcontext()

    def note_failure(self) -> None:
        if self._requests.saves:
            self._snapshotter.note_failure()

    def last_whole_step(self, data_position: DataPosition = "replay") -> Snapshot | None:
        return self._snapshotter.last_whole_step(_by_name(data_position))

    # Resuming.

    def take_up(
        self,
        folder: Checkpoints,
        data_position: DataPosition = "auto",
        replay_secs: float | None = None,
        *,
        continues: bool = False,
    ) -> Ending | None:
        self._require_unsettled("take_up")
        self.expect_saves(data_position)
        self._run.program.find_state()
        self._way = data_position, replay_secs
        try:
            self._restart.take_up(folder, continues=continues)
        except restart.AnotherRunError:
            # The chief may have other hooks, and decides for all.
            if self._peers.rank == self._sync.chief:
                raise
        self._resumed |= self._restart.is_continued
        return None if self._restart.resumed is None else self._restart.resumed.ending

    def require_own_result(self, folder: Checkpoints) -> None:
        self._restart.require_own_result(folder)

    def note_the_end(self, folder: Checkpoints) -> None:
        self._restart.note_the_end(folder, self.ending, was_cut_short=self._was_cut_short)

    def restore(
        self,
        snapshot: Snapshot,
        data_position: DataPosition = "auto",
        replay_secs: float | None = None,
        *,
        keep_variables: bool = False,
    ) -> None:
        self._require_unsettled("restore")
        self.expect_saves(data_position)
        self._run.program.find_state()
        self._way = data_position, replay_secs
        self._restore(
            snapshot, ResumeOptions(differences=self._restart.differences_from(snapshot), keep_variables=keep_variables)
        )

    def _restore(self, snapshot: Snapshot, choice: ResumeOptions) -> None:
        progress, iterators = upgrade(snapshot, self._cursor.input.pipeline)
        changes = [] if choice.keep_variables or choice.keep_settings else self._script.changes_since(progress)
        self._resumer.begin(
            Resume(dataclasses.replace(snapshot, iterators=iterators), progress, *self._way, choice, changes)
        )
        self._changes, self._resumed = changes, True

    def set_step(self, step: int, *, keep_optimizer: bool = False) -> None:
        if self._settled and self._peers.size > 1:
            raise RuntimeError("set_step came too late to reach the other workers. Call it from initialize_state.")
        counter = self._run.clock.counter
        if counter is not None and not keep_optimizer:
            counter.write(step * counter.calls_per_step)
        self._run.clock.start_at(step)

    def settle(self) -> None:
        """Ends `initialize_state`: all workers take up the chief's variables, position and hook state."""
        self._settled = True
        reader, known = self._cursor.reader, vars(self).get("_restart")
        mine = [reader.saves_iterators, known is not None and known.is_earlier, self._cursor.epoch]
        everyones = self._peers.exchange(mine)
        reader.saves_iterators = any(saves_iterators for saves_iterators, _, _ in everyones)
        _, self._is_earlier, epoch = everyones[self._sync.chief]
        self._resumed |= self._resumer.settle()
        if self._is_earlier and not self._resumer.has_a_position:
            self._cursor.go_to_epoch(epoch)
        if self._is_earlier and self._cursor.epoch < self._cursor.epochs and not self._cursor.is_at_the_end:
            self._stopping.ask(StopReason(self, self._run.clock.step, "this fit had ended before the restart"))
        if known is not None:
            known.begin()

    def take_up_the_data(self) -> None:
        """Comes when it is known whether the run will take a step. All workers call this together."""
        if self._requests.saves:
            self.expect_saves("replay")
        self._resumer.take_up_the_data(
            will_train=not self._stopping.halted and self._cursor.epoch < self._cursor.epochs
        )

    def take_in_late_variables(self) -> None:
        """Follows the first trace of a step that had to wait for a batch. All workers call this together."""
        self._resumer.take_in_late_variables()
        self._rollbacks.take_in_late_variables()

    @contextlib.contextmanager
    def done_before(self) -> Iterator[None]:
        """Runs a block that the resumed run has run already, and undoes its effect on all that a checkpoint holds."""
        random_state = python_random.get_state(self._state.generators)
        before, step = self._state.snapshot(), self._run.clock.step
        with self._hooks.state_preserved():
            yield
        self._run.program.streams.follow_the_global_seed()
        has_changed = recompile.follow(self._run, self._sync)
        self._state.restore_what_fits(before)
        if has_changed:
            self._run.clock.start_at(step)
            self._rollbacks.hold_anew()
        python_random.set_state(random_state, self._state.generators, leave=self._resumer.drawn_from_by_the_input)

    def follow_recompile(self) -> bool:
        """Returns whether the step had changed. All workers call this together."""
        has_changed = recompile.follow(self._run, self._sync)
        if has_changed:
            self._rollbacks.hold_anew()
        return has_changed

    @property
    def has_epochs(self) -> bool:
        return self._cursor.input.walk != "stream"

    @property
    def arrays(self) -> Nest | None:
        return self._cursor.input.given if self._cursor.input.kind == "arrays" else None

    @property
    def failed_step(self) -> int:
        clock, executor = self._run.clock, self._run.executor
        is_unfinished = executor.is_in_step or self._cursor.has_read_ahead
        return (clock.calls + executor.batches_lost) // clock.calls_per_step + is_unfinished

    def catch_bad_records(self) -> None:
        self._cursor.catches_bad_records = True
        if self._cursor.input.indexed is not None:
            self._cursor.reader.track()

    def note_batch(self) -> None:
        self._cursor.reader.note_batch(self._run.executor.batch)

    # Rolling back.

    def hold(self, tag: str) -> None:
        self._rollbacks.hold(tag)

    def return_to(self, tag: str) -> None:
        self._rollbacks.return_to(tag)


def _by_name(data_position: DataPosition) -> str:
    """Where the user's function finds the position, nothing but the count has to be saved."""
    return "replay" if callable(data_position) else data_position
