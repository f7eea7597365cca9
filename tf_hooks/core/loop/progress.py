"""How far a training run has got, as something to save, restore and return to."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from tf_hooks.core.api.state import DataPosition, Progress, Snapshot, Values
from tf_hooks.core.api.values import Foreign
from tf_hooks.core.loop import recompiling
from tf_hooks.core.loop.gaps import Gaps
from tf_hooks.core.loop.requests import StandingRequests
from tf_hooks.core.loop.resuming import Resume, Resumer
from tf_hooks.core.loop.rollback import Rollbacks
from tf_hooks.core.loop.saving import Saved, Snapshotter
from tf_hooks.core.loop.team import Team
from tf_hooks.core.state import randomness, settings
from tf_hooks.core.state.subject import Setting
from tf_hooks.core.workers import shares


class RunProgress(Progress):
    """The variables, the position in the data and the hooks' state of one training run.

    Args:
        run: The parts that hold those.
        more_settings: Those of the front end.
        requests: Says whether anyone saves.
        team: The workers.
    """

    def __init__(
        self, run: Saved, more_settings: Mapping[str, Setting], requests: StandingRequests, team: Team
    ) -> None:
        self._run, self._state = run, run.program.state
        self._requests = requests
        self._team, self._peers = team, team.peers
        batch_size = run.cursor.input.batch_size
        of_the_data = {} if batch_size is None else {"batch_size": batch_size}
        self._script = settings.Script(self._state, {**of_the_data, **more_settings})
        if run.clock.step == 0:
            self._script.forget_earlier_runs()
        run.program.spike_memory.forget()
        self._snapshotter = Snapshotter(run, self._script, team.peers)
        self._resumer = Resumer(run, self._script, team)
        self._rollbacks = Rollbacks(run, team)
        self._gaps = Gaps(run.program, run.cursor.input.pipeline)
        self._included: dict[str, Foreign] = {}
        self._changes: list[settings.Change] = []
        self._resumed = self._settled = False
        self._take_in_surroundings()

    @property
    def resumed(self) -> bool:
        return self._resumed

    @resumed.setter
    def resumed(self, resumed: bool) -> None:
        self._resumed = resumed

    @property
    def between_epochs(self) -> bool:
        return not self._run.cursor.in_epoch and self._run.stepper.batch is not None

    @property
    def is_past_the_end(self) -> bool:
        cursor = self._run.cursor
        return cursor.epoch + cursor.in_epoch > cursor.epochs

    @property
    def has_all_variables(self) -> bool:
        return self._run.program.is_built

    @property
    def memo(self) -> dict[str, Any]:
        return self._state.subject.memo

    @property
    def changed_settings(self) -> str:
        return settings.describe(self._changes)

    def close(self) -> None:
        """Lets go of the snapshots and the data now, since a hook may keep its session for any time."""
        for part in (self._rollbacks, self._snapshotter, self._resumer, self._run.cursor, self._script):
            part.close()

    def include(self, state: Mapping[str, Foreign]) -> None:
        self._require_unsettled("include")
        self._included = {**self._included, **state}
        self._take_in_surroundings()
        self._run.program.find_state()
        self._script.read_again()

    def _take_in_surroundings(self) -> None:
        cursor = self._run.cursor
        self._state.set_surroundings(self._included, cursor.input.pipeline.written_variables)
        only_read = self._state.not_held(cursor.input.pipeline.only_read_variables)
        cursor.reader.keep_variables(list(self._state.input_variables.values()), only_read)

    def _require_unsettled(self, method: str) -> None:
        if self._settled:
            raise RuntimeError(f"{method} came too late: the run has taken its place. Call it from initialize_state.")

    # Saving.

    def snapshot(self, data_position: DataPosition = "replay") -> Snapshot:
        self._run.program.find_state()
        if self._requests.saves:
            self._gaps.warn_once()
        return self._snapshotter.snapshot(_by_name(data_position))

    def save_instead(self, raw_weights: Values) -> None:
        """Has snapshots hold these values, while the variables have others swapped in."""
        self._snapshotter.save_instead(raw_weights)

    def all_or_nothing(self) -> contextlib.AbstractContextManager[None]:
        """Makes an error in the block save the run as it was before, so that a restart does the whole block."""
        if self._requests.saves:
            return self._snapshotter.all_or_nothing()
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

    def restore(
        self,
        snapshot: Snapshot,
        data_position: DataPosition = "auto",
        replay_secs: float = 300,
        *,
        keep_variables: bool = False,
    ) -> None:
        self._require_unsettled("restore")
        self._run.program.find_state()
        changes = [] if keep_variables else self._script.changes_since(snapshot)
        self._resumer.begin(Resume(snapshot, data_position, replay_secs, keep_variables, changes))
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
        shares.warn_of_lost_rows(self._peers, self._run.cursor.input)
        self._resumed |= self._resumer.settle()

    def take_in_late_variables(self) -> None:
        """Follows the first trace of a step that had to wait for a batch. All workers call this together."""
        self._resumer.take_in_late_variables()
        self._rollbacks.take_in_late_variables()

    @contextlib.contextmanager
    def done_before(self) -> Iterator[None]:
        """Runs a block that the resumed run has run already, and undoes its effect on all that a checkpoint holds."""
        random_state, before, step = randomness.get_state(), self._state.snapshot(), self._run.clock.step
        with self._run.hooks.state_preserved():
            yield
        has_changed = recompiling.follow(self._run, self._team)
        self._state.restore_what_fits(before)
        if has_changed:
            self._run.clock.start_at(step)
            self._rollbacks.hold_anew()
        randomness.set_state(random_state, leave=self._resumer.drawn_from_by_the_input)

    def follow_recompile(self) -> bool:
        """Returns whether the step had changed. All workers call this together."""
        has_changed = recompiling.follow(self._run, self._team)
        if has_changed:
            self._rollbacks.hold_anew()
        return has_changed

    # Rolling back.

    def hold(self, tag: str) -> None:
        self._rollbacks.hold(tag)

    def return_to(self, tag: str) -> None:
        self._rollbacks.return_to(tag)


def _by_name(data_position: DataPosition) -> str:
    """Where the user's function finds the position, nothing but the count has to be saved."""
    return "replay" if callable(data_position) else data_position
