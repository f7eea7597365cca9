"""The script or the checkpoint?

A setting that the user has changed in the script since the checkpoint's run started wins. Otherwise the checkpoint's
value does, since a callback may have moved it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_hooks.common import log
from tf_hooks.core.api.state import Role, Snapshot
from tf_hooks.core.resume.saved_progress import SavedProgress
from tf_hooks.core.state import stable_names
from tf_hooks.core.state.subject import Setting
from tf_hooks.core.state.training_state import TrainingState

_LISTED = 12


class Change(NamedTuple):
    #: A setting that a variable holds has that variable's name.
    name: str
    before: Setting
    now: Setting

    def __str__(self) -> str:
        return f"{self.name} was {_shown(self.before)} and is {_shown(self.now)}"


def _shown(value: Setting) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def describe(changes: list[Change]) -> str:
    more = f"; and {len(changes) - _LISTED} more" if len(changes) > _LISTED else ""
    return "; ".join(map(str, changes[:_LISTED])) + more


def _differ(first: Setting, second: Setting) -> bool:
    # A NaN equals nothing.
    return first != second and str(first) != str(second)


class ScriptSettings:
    """The settings that a run starts with. They are read when first asked for, before any callback moves them.

    Args:
        state: What has the settings.
        more: Others, such as the batch size.
    """

    def __init__(self, state: TrainingState, more: Mapping[str, Setting]) -> None:
        self._state = state
        self._more = more

    def current(self) -> dict[str, Setting]:
        """Returns them under names that are the same in any process."""
        found = self._state.settings()
        portable = stable_names.renumbered([*self._state.entries, *found], self._state.stems)
        return {**{portable[name]: value for name, value in found.items()}, **self._more}

    @functools.cached_property
    def settings(self) -> dict[str, Setting]:
        """What an earlier run in this process has moved counts as the script had it."""
        settings = self.current()
        script, left = self._state.subject.memo.settings
        for name in settings.keys() & script.keys() & left.keys():
            if not _differ(settings[name], left[name]):
                settings[name] = script[name]
        return settings

    def forget_earlier_runs(self) -> None:
        self._state.subject.memo.settings = {}, {}

    def read_again(self) -> None:
        """Follows an addition to the state."""
        vars(self).pop("settings", None)
        _ = self.settings

    def close(self) -> None:
        if "settings" in vars(self):
            # The variables may have gone with their server.
            with contextlib.suppress(tf.errors.OpError):
                self._state.subject.memo.settings = self.settings, self.current()

    def changes_since(self, progress: SavedProgress) -> list[Change]:
        """A setting that only one side has is another version's or another front end's, and no change."""
        saved = progress.settings or {}
        shared = [Change(name, saved[name], value) for name, value in self.settings.items() if name in saved]
        return [change for change in shared if _differ(change.before, change.now)]


def require_the_recompile(
    state: TrainingState, script: ScriptSettings, saved: Mapping[str, Setting], changes: list[Change]
) -> None:
    """Compares the settings with those that a callback had given the snapshot's run by compiling anew."""
    changed = {change.name for change in changes}
    variables = stable_names.renumbered(state.entries, state.stems).values()
    now = {name: value for name, value in script.current().items() if name not in changed and name not in variables}
    lost = [Change(name, saved[name], value) for name, value in now.items() if _differ(saved.get(name, value), value)]
    if lost:
        raise ValueError(
            f"A callback had compiled the model anew, and has not done so again for the resume: {describe(lost)}. "
            "Have its set_state compile the model as it was; it needs a get_state too."
        )


def set_anew(state: TrainingState, changes: list[Change]) -> set[str]:
    """Returns the entries that are not to come from the checkpoint, because of what the script has changed."""
    changed = {change.name for change in changes}
    found = set()
    for name, portable in stable_names.renumbered(state.entries, state.stems).items():
        optimizer, role = state.optimizer_of(name), state.entries[name].role
        is_another_kind = f"{optimizer}/class" in changed and role is not Role.COUNT
        # Gradients that were gathered towards an update of another size are dropped.
        is_regrouped = f"{optimizer}/gradient_accumulation_steps" in changed and role is Role.ACCUMULATOR
        if portable in changed or is_another_kind or is_regrouped:
            found.add(name)
    return found


def warn_of_doubtful_rates(state: TrainingState, snapshot: Snapshot, pairs: Mapping[str, str]) -> None:
    """For a checkpoint that does not say what its run started with."""
    for name, saved in pairs.items():
        if state.entries[name].role is Role.LEARNING_RATE:
            ours, theirs = float(state.entries[name].read()[0]), float(np.asarray(snapshot.values[saved][0]))
            if ours != theirs:
                log.warn(
                    f"{name} is {ours:.6g} in the script and {theirs:.6g} in the checkpoint, whose format is too old "
                    "to say whether you or a schedule changed it. The checkpoint's is used. To use another, assign it "
                    "in a hook's after_create_session."
                )
