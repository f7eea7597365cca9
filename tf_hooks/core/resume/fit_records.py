"""The calls of `fit` that a folder has seen, and what a script that brings one of its own is to get."""

from __future__ import annotations

import dataclasses
import enum
import itertools
from collections.abc import Sequence

from tf_hooks.core.api.state import Ending
from tf_hooks.core.resume.run_identity import DATA, SETTINGS, Differences, Summary


@dataclasses.dataclass(frozen=True)
class Limits:
    """How long a fit is to train."""

    initial_epoch: int
    epochs: int
    last_step: int | None = None
    #: Whether it takes a number of steps from wherever it starts.
    counts_steps: bool = False

    def leave_steps_after(self, step: int) -> bool:
        return self.last_step is None or self.last_step > step

    def exceed(self, earlier: Limits) -> bool:
        has_more_steps = earlier.last_step is not None and self.leave_steps_after(earlier.last_step)
        return self.epochs > earlier.epochs or has_more_steps or self.counts_steps


@dataclasses.dataclass(frozen=True)
class FitRecord:
    """One call of `fit`, or one session of a loop, as far as it has come."""

    summary: Summary
    limits: Limits
    first_step: int
    step: int
    ending: Ending
    #: How many epochs have no batch left.
    epochs_done: int = 0
    #: What it returns, such as a `History`, as `codec.dumps` gives it.
    result: str = ""


class Action(enum.Enum):
    #: Go on from the checkpoint's place in the data, if that still holds.
    RESUME = enum.auto()
    #: Go on in the checkpoint's epoch, from the start of the data.
    READ_NEW_DATA = enum.auto()
    #: Take the variables and the step, and train all epochs.
    TRAIN_AGAIN = enum.auto()
    REFUSE = enum.auto()


def action_for(last: FitRecord, limits: Limits, differences: Differences, *, continues: bool) -> Action:
    """Returns what to do with the folder's last fit. `continues` is for `on_new_data="continue"`."""
    if continues and DATA in differences and limits.leave_steps_after(last.step):
        return Action.TRAIN_AGAIN
    if last.ending != "finished" or not differences:
        return Action.RESUME
    if not limits.leave_steps_after(last.step):
        return Action.REFUSE
    has_epochs_left = limits.epochs > last.epochs_done
    has_more_to_do = limits.exceed(last.limits) and (has_epochs_left or DATA in differences)
    if not has_more_to_do:
        return Action.TRAIN_AGAIN if continues else Action.REFUSE
    if DATA not in differences:
        return Action.RESUME
    return Action.READ_NEW_DATA if has_epochs_left else Action.TRAIN_AGAIN


def results_to_keep(fits: Sequence[FitRecord], most: int) -> set[int]:
    """Returns the last steps of the latest fits, and of the latest after which the settings have changed."""
    ended = [fit for fit in fits if fit.ending != "running"]
    pairs = itertools.pairwise(fits)
    phases = [fit for fit, following in pairs if fit.summary.get(SETTINGS) != following.summary.get(SETTINGS)]
    return {fit.step for fit in (*ended[-most:], *phases[-most:])}
