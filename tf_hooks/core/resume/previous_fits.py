"""What this process has trained, by which a model's next `fit` is told from a restart of the script."""

from __future__ import annotations

import dataclasses
import weakref

from tf_hooks.core.resume.fit_records import FitRecord
from tf_hooks.core.state.training_state import TrainingState


@dataclasses.dataclass
class PreviousFits:
    """How far one model has come through the fits of one folder."""

    #: All that the folder has seen. In a restart, the script has yet to come to some of them.
    fits: list[FitRecord]
    #: How many of them it has been through.
    done: int
    #: The step of the folder's latest checkpoint.
    latest_step: int | None
    #: A digest of the weights that the model started from.
    initial_weights: str
    #: Whether the last fit was stopped inside an epoch.
    was_cut_short: bool = False
    #: The step whose weights the model was given in place of those of a fit that are no longer kept.
    stand_in: int | None = None


#: By the id of a model's first weight, which outlasts a `compile`, and then by folder.
_scripts: dict[int, dict[str, PreviousFits]] = {}
#: By folder, the script whose fit has finished there most lately.
_finished: dict[str, PreviousFits] = {}


def _of_model(state: TrainingState) -> dict[str, PreviousFits]:
    first = next(iter(state.weights.values()), None)
    if first is None:
        return {}
    if id(first) not in _scripts:
        _scripts[id(first)] = {}
        weakref.finalize(first, _scripts.pop, id(first), None)
    return _scripts[id(first)]


def note(state: TrainingState, folder: str, script: PreviousFits) -> None:
    _of_model(state)[folder] = script
    state.subject.memo.trained_in.add(folder)
    _finished.pop(folder, None)
    if script.fits[-1].ending == "finished":
        _finished[folder] = script


def was_compiled_anew(state: TrainingState, folder: str) -> bool:
    """A `compile` clears the memo."""
    return folder not in state.subject.memo.trained_in


def of(state: TrainingState, folder: str, step: int) -> PreviousFits | None:
    """Returns None for a model that is new to the folder, or that has been set back to step 0."""
    script = _of_model(state).get(folder)
    return script if step > 0 or was_compiled_anew(state, folder) else None


def weights_that_finished(folder: str, latest_step: int | None) -> str | None:
    """Returns the initial weights of the model with which this process has finished the folder's run."""
    script = _finished.get(folder)
    return script.initial_weights if script is not None and script.latest_step == latest_step else None
