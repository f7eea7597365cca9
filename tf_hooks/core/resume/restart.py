"""Decides what a run is to the folder that it saves to: its first, a restart, the next fit, or another run."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from tf_hooks.common import codec, log
from tf_hooks.core.api.state import Checkpoints, Ending, Snapshot
from tf_hooks.core.data.data_identity import DataIdentity
from tf_hooks.core.resume import fit_records, previous_fits, run_identity, script_settings, upgrade
from tf_hooks.core.resume.fit_records import Action, FitRecord, Limits
from tf_hooks.core.resume.previous_fits import PreviousFits
from tf_hooks.core.resume.run_identity import (
    DATA,
    SEED,
    SETTINGS,
    SOURCE,
    VALIDATION,
    WEIGHTS,
    Differences,
    RunIdentity,
)
from tf_hooks.core.resume.saved_parts import SavedParts
from tf_hooks.core.resume.saved_progress import FolderHistory, SavedProgress


class AnotherRunError(ValueError):
    """The folder holds a finished run, which is not the script's."""


class ResumeOptions(NamedTuple):
    """How to take up a snapshot."""

    action: Action = Action.RESUME
    differences: Differences = {}  # noqa: RUF012
    #: Whether the model and the optimizer stay as they are.
    keep_variables: bool = False
    #: Whether the snapshot's settings win, whatever the script's are.
    keep_settings: bool = False


class Restart:
    """
    Args:
        run: The parts of the run.
        script: Its settings.
        own: Its identity.
        limits: How long it is to train.
        restore: Resumes it from a snapshot.

    Attributes:
        is_earlier: Whether the folder has seen this fit end, and a later one begin.
        resumed: The snapshot of this same fit that it goes on from.
        is_continued: Whether the variables are those of an earlier fit in the folder.
        data_step: The step at which it has started on data that is new to the folder.
    """

    def __init__(
        self,
        run: SavedParts,
        script: script_settings.ScriptSettings,
        own: RunIdentity,
        limits: Limits,
        restore: Callable[[Snapshot, ResumeOptions], None],
    ) -> None:
        self._run, self._state, self._settings = run, run.program.state, script
        self._own, self._limits, self._restore = own, limits, restore
        self.is_earlier = self.is_continued = False
        self.resumed: FitRecord | None = None
        self.differences: Differences = {}
        self.data_step = 0
        self._scripts: dict[str, PreviousFits] = {}
        #: The fits before this one.
        self._before: list[FitRecord] = []
        self._first_step: int | None = None
        self._is_past_the_end = False

    def _summary(self, number: int) -> run_identity.Summary:
        summary = self._own.summary(self._settings.settings)
        # A callback of an earlier fit may have set the seed.
        return summary if number == 0 else {**summary, SEED: None}

    def _progress_of(self, snapshot: Snapshot) -> SavedProgress:
        return upgrade.upgrade(snapshot, self._run.cursor.input.pipeline)[0]

    # The start.

    def take_up(self, folder: Checkpoints, *, continues: bool) -> None:
        script = previous_fits.of(self._state, folder.path, self._run.clock.step)
        latest_step = None if script is None else folder.latest_step()
        if script is None or latest_step is None:
            script = PreviousFits([], 0, None, run_identity.of_weights(self._state))
        script = self._scripts[folder.path] = dataclasses.replace(script)
        latest = None
        if script.latest_step is None or script.latest_step != latest_step:
            latest = folder.load_latest()
            if latest is None:
                return
            script.fits, script.latest_step = self._progress_of(latest).history.fits, latest.step
            script.done = min(script.done, len(script.fits) - (not folder.has_a_later_fit()))
        self.is_continued = True
        if script.done == len(script.fits):
            self._begin_the_next(folder, script)
        elif script.done < len(script.fits) - 1 or folder.has_a_later_fit():
            self._meet_an_earlier_fit(folder, script, latest, continues)
        else:
            self._meet_the_last_fit(folder, script, latest, continues)

    def _begin_the_next(self, folder: Checkpoints, script: PreviousFits) -> None:
        """This very model has ended the folder's last fit, so it trains on as it is."""
        last, step = script.fits[-1], self._run.clock.step
        self._before = script.fits
        folder.note_a_later_fit()
        is_untouched = step == last.step and not previous_fits.was_compiled_anew(self._state, folder.path)
        has_the_same_data = DATA not in run_identity.differences_between(self._summary(script.done), last.summary)
        self.data_step = 0 if has_the_same_data else max(step, last.step)
        snapshot = folder.load_latest() if script.was_cut_short and is_untouched and has_the_same_data else None
        if snapshot is not None and snapshot.step == step:
            self._restore(
                snapshot, ResumeOptions(differences=self.differences_from(snapshot, script), keep_variables=True)
            )
        elif step < last.step:
            self._run.clock.start_at(last.step)

    def _meet_an_earlier_fit(
        self, folder: Checkpoints, script: PreviousFits, latest: Snapshot | None, continues: bool
    ) -> None:
        recorded, last = script.fits[script.done], script.fits[-1]
        summary = self._summary(script.done)
        if script.stand_in is not None:
            summary[SETTINGS] = None
        differences = run_identity.differences_between(summary, recorded.summary) | self._other_weights(folder, script)
        if SETTINGS in differences:
            self._compare_the_settings(differences, folder, script)
        is_interrupted = last.ending == "running" or folder.has_a_later_fit()
        is_like_the_last = not run_identity.differences_between({**summary, DATA: None, SEED: None}, last.summary)
        counts_on = self._limits.counts_steps and is_like_the_last and not is_interrupted
        is_the_same = not differences or (is_interrupted and differences.keys() == {SEED})
        if is_the_same and self._limits == recorded.limits and not counts_on:
            return self._return_the_result(folder, script, latest)
        self.differences = differences or {SETTINGS: f"fit {script.done + 1} has other epochs or steps"}
        if continues and differences:
            self._before = script.fits[: script.done]
            return self._go_on_from(folder, script, latest, Action.TRAIN_AGAIN)
        has_more_to_do = is_interrupted or self._limits.exceed(last.limits)
        is_unknown = self._limits.epochs <= recorded.limits.initial_epoch
        if not (is_unknown or (is_like_the_last and has_more_to_do and WEIGHTS not in differences)):
            raise self._refusal(folder, last)
        return self._meet_the_last_fit(folder, script, latest, continues, is_unknown=is_unknown)

    def _compare_the_settings(self, differences: Differences, folder: Checkpoints, script: PreviousFits) -> None:
        """Their digest also changes with the version of Keras. A checkpoint has the settings themselves."""
        digest = script.fits[script.done].summary[SETTINGS]
        kept = (folder.load(fit.step) for fit in script.fits[::-1] if fit.summary.get(SETTINGS) == digest)
        snapshot = next(
            (one for one in kept if one and self._progress_of(one).history.fits[-1].summary.get(SETTINGS) == digest),
            None,
        )
        if snapshot is not None:
            differences[SETTINGS] = script_settings.describe(self._settings.changes_since(self._progress_of(snapshot)))
        if not differences[SETTINGS]:
            del differences[SETTINGS]

    def _return_the_result(self, folder: Checkpoints, script: PreviousFits, latest: Snapshot | None) -> None:
        recorded = self.resumed = script.fits[script.done]
        self.is_earlier = True
        snapshot = latest if latest is not None and latest.step == recorded.step else folder.load(recorded.step)
        if snapshot is not None and len(self._progress_of(snapshot).history.fits) == script.done + 1:
            self._restore(snapshot, ResumeOptions(keep_settings=True))
            script.stand_in = None
            return
        if recorded.step > recorded.first_step:
            self._stand_in_for_the_weights(folder, script)
        self._run.clock.start_at(recorded.step)
        self._run.cursor.go_to_epoch(self._run.cursor.epochs)
        if self._run.result is not None and recorded.result:
            self._run.result.set_state(codec.loads(recorded.result))

    def _stand_in_for_the_weights(self, folder: Checkpoints, script: PreviousFits) -> None:
        if script.stand_in is not None:
            return
        later = (folder.load(fit.step) for fit in script.fits[script.done + 1 :])
        snapshot = next(filter(None, later), None)
        script.stand_in = script.fits[script.done].step if snapshot is None else snapshot.step
        if snapshot is not None:
            self._run.program.restore_weights_that_fit(snapshot)
        log.warn(
            f"The weights with which fit {script.done + 1} ended are no longer kept in {folder.path}. Such fits return "
            f"their own History, and until one that is kept the model has the weights of step {script.stand_in}. If "
            "the script uses them between its fits, start again in a new folder, with keep_max=None."
        )

    def _meet_the_last_fit(
        self,
        folder: Checkpoints,
        script: PreviousFits,
        latest: Snapshot | None,
        continues: bool,
        *,
        is_unknown: bool = False,
    ) -> None:
        """With `is_unknown`, the script's fit comes before all that the folder has a record of."""
        latest, last = latest or folder.load_latest(), script.fits[-1]
        assert latest is not None
        self._before = script.fits[:-1]
        self.differences = self.differences_from(latest, script) | self._other_weights(folder, script)
        if latest.step == 0 and self.differences and not self._before:
            # Nothing has been trained, so there is nothing to go on from or to lose.
            self.is_continued, self.differences = False, {}
            return
        # Formats 1 and 2 know only the last of a script's fits.
        self._is_past_the_end = is_unknown or (not last.summary and self._limits.epochs < last.epochs_done)
        saved = self._progress_of(latest).history.identity
        if saved and last.ending == "finished" and (continues or not self._limits.exceed(last.limits)):
            self.differences = self._own.doubts_about(saved) | self.differences
        is_new_vocabulary = continues and last.ending == "finished" and self._state.has_other_tokens_than(latest)
        if is_new_vocabulary:
            self.differences.setdefault(DATA, "the training data has another vocabulary")
        action = fit_records.action_for(last, self._limits, {} if is_unknown else self.differences, continues=continues)
        if action is Action.REFUSE:
            raise self._refusal(folder, last)
        if action is Action.TRAIN_AGAIN:
            self._before, self._is_past_the_end = script.fits[: script.done], False
        else:
            self.resumed = last
            self._first_step = last.first_step
        self._go_on_from(folder, script, latest, action)

    def _go_on_from(self, folder: Checkpoints, script: PreviousFits, latest: Snapshot | None, action: Action) -> None:
        latest = latest or folder.load_latest()
        assert latest is not None
        self._restore(latest, ResumeOptions(action, self.differences, keep_settings=script.stand_in is not None))
        script.stand_in = None
        is_new = DATA in self.differences or action is Action.TRAIN_AGAIN
        self.data_step = latest.step if is_new else self._progress_of(latest).history.data_step
        if action is not Action.RESUME:
            start = "on all its epochs" if action is Action.TRAIN_AGAIN else "from the start of the data"
            log.info(f"Since the run in {folder.path}, {_listed(self.differences)}. Training goes on, {start}.")
            return
        others = {part: how for part, how in self.differences.items() if part in (VALIDATION, SEED, SOURCE)}
        if others:
            log.event(f"Since the checkpoint, {_listed(others)}. The run goes on from the checkpoint's weights.")

    def differences_from(self, snapshot: Snapshot, script: PreviousFits | None = None) -> Differences:
        script = script or PreviousFits([], 0, None, "")
        progress = self._progress_of(snapshot)
        if progress.history.identity is None:
            found = upgrade.differences_in_length(progress.workers[0].position.place, self._run.cursor.place)
        else:
            found = self._own.differences_from(progress.history.identity)
        if len(script.fits) > 1:
            found.pop(SEED, None)
        changes = [] if script.stand_in is not None else self._settings.changes_since(progress)
        return {**found, SETTINGS: script_settings.describe(changes)} if changes else found

    def _other_weights(self, folder: Checkpoints, script: PreviousFits) -> Differences:
        earlier = previous_fits.weights_that_finished(folder.path, script.latest_step)
        if earlier in (None, script.initial_weights):
            return {}
        return {WEIGHTS: "the model starts from other weights than the last one that this process trained there"}

    def _refusal(self, folder: Checkpoints, last: FitRecord) -> ValueError:
        was_stopped_early = last.epochs_done < last.limits.epochs and last.limits.leave_steps_after(last.step)
        more = "both epochs and the patience of its early stopping" if was_stopped_early else "epochs"
        remedy = f'raise {more}, or give its CheckpointSaverHook on_new_data="continue"'
        if not self._limits.leave_steps_after(last.step):
            remedy += f", and raise last_step or max_steps above {last.step}"
        return AnotherRunError(
            f"{folder.path} holds a finished run, and this is another: {_listed(self.differences)}. Nothing was "
            "trained or saved. Use a new folder for each run, as for each fold or trial. Or, to train on from this "
            f"one, {remedy}."
        )

    def require_own_result(self, folder: Checkpoints) -> None:
        """For a run that is over and has taken no step, as when a callback's patience was spent already."""
        has_run_out = self._run.cursor.is_at_the_end or not self._limits.leave_steps_after(self._run.clock.step)
        if self.resumed is None or not (has_run_out or self.is_earlier or self.resumed.ending == "finished"):
            return
        if self.differences and not self.is_earlier and not self._is_past_the_end:
            raise self._refusal(folder, self.resumed)
        log.info(f"{folder.path} holds the result of this run, at step {self.resumed.step}. Nothing was trained.")

    # The rest of the run.

    def begin(self) -> None:
        """Follows the resume or the warm start."""
        self._run.cursor.used = self._run.cursor.used or self._run.clock.exact_calls
        if self._first_step is None:
            self._first_step = self._run.clock.step

    def _fits(self, ending: Ending, result: str = "") -> list[FitRecord]:
        cursor, step = self._run.cursor, self._run.clock.step
        first_step = step if self._first_step is None else self._first_step
        epochs_done = cursor.epoch + (cursor.in_epoch and cursor.left == 0)
        summary = self._summary(len(self._before))
        return [*self._before, FitRecord(summary, self._limits, first_step, step, ending, epochs_done, result)]

    def history(self, ending: Ending, data: DataIdentity) -> FolderHistory:
        """`data` is this worker's, with its rows in the order that they are read in."""
        own = dataclasses.replace(self._own, data=[data]) if len(self._own.data) == 1 else self._own
        return FolderHistory(own, self._fits(ending), self.data_step)

    def results_to_keep(self, ending: Ending, most: int) -> set[int]:
        return fit_records.results_to_keep(self._fits(ending), most)

    def note_the_end(self, folder: Checkpoints, ending: Ending, *, was_cut_short: bool) -> None:
        """A fit that the checkpoint is past the end of is none of the folder's, and the next one restarts too."""
        script = self._scripts.get(folder.path) or PreviousFits([], 0, None, "")
        if self._is_past_the_end:
            return
        if self.is_earlier:
            script.done += 1
        else:
            result = "" if self._run.result is None else codec.dumps(self._run.result.get_state())
            script.fits = self._fits(ending, result)
            script.done, script.latest_step = len(script.fits), folder.latest_step()
        script.was_cut_short = was_cut_short
        previous_fits.note(self._state, folder.path, script)


def _listed(differences: Differences) -> str:
    return "; ".join(differences.values())
