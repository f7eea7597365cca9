"""What a hook is told about checked batches."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from tf_hooks.core.api.fetches import Fetch


@dataclasses.dataclass(frozen=True)
class Fault:
    """A batch that failed a check, as `Hook.after_fault` gets it.

    Attributes:
        step: The step that the batch belonged to.
        symptoms: Which of "loss", "gradient", "state" and "update" were not finite. If any was, the batch was undone.
        nans: The fetches given to `Session.watch_for_nan` that held a NaN.
    """

    step: int
    symptoms: tuple[str, ...]
    nans: tuple[Fetch, ...] = ()


class StepRecord(NamedTuple):
    """The loss and gradient norm of one checked batch."""

    step: int
    loss: float
    gradient_norm: float
