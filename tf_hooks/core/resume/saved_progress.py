"""What a checkpoint holds beside its variables. `upgrade` reads it from any format."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

import numpy as np

from tf_hooks.common.dataclass_dicts import as_saved
from tf_hooks.core.data.position import Position
from tf_hooks.core.data.python_random import RandomState
from tf_hooks.core.resume.fit_records import FitRecord
from tf_hooks.core.resume.run_identity import RunIdentity
from tf_hooks.core.state.subject import Setting
from tf_hooks.core.step.batches import Shapes


@dataclasses.dataclass
class WorkerProgress:
    position: Position
    random: RandomState


@dataclasses.dataclass
class FolderHistory:
    """What the run is, and the fits that its folder has seen. This one is the last of them."""

    identity: RunIdentity | None
    fits: list[FitRecord]
    #: The step at which the job has last gone on to other training data.
    data_step: int = 0


@dataclasses.dataclass
class SavedProgress:
    #: The state of each hook and callback, by its key.
    callbacks: dict[str, dict[str, Any]]
    #: The shapes of the batches for which the step has a trace of its own.
    static_shapes: list[Shapes]
    has_all_variables: bool
    replicas: int
    #: The batches of one step. None where that was not recorded, and the optimizer has counted every step.
    calls_per_step: int | None
    #: Whether an optimizer's count is the global step.
    optimizer_counts: bool
    #: Those that the script started with. None where they were not recorded.
    settings: dict[str, Setting] | None
    #: Those after a callback had compiled the model anew, if one had.
    recompiled_settings: dict[str, Setting] | None
    spikes: np.ndarray | None
    history: FolderHistory
    workers: list[WorkerProgress] = dataclasses.field(default_factory=list)

    def as_dict(self) -> dict[str, Any]:
        """Returns the `progress` of a snapshot, to which each worker has yet to add its own."""
        saved = {name: value for name, value in vars(self).items() if name not in ("history", "workers")}
        saved["static_shapes"] = next(iter(self.static_shapes), None)
        saved["more_static_shapes"] = self.static_shapes[1:]
        if self.history.identity is not None:
            # As text, since a script may have thousands of fits.
            fits = json.dumps([{**vars(fit), "limits": vars(fit.limits)} for fit in self.history.fits])
            saved.update(identity=as_saved(self.history.identity), fits=fits, data_step=self.history.data_step)
        return saved
