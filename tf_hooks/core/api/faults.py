"""What a hook is told about checked batches."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from tf_hooks.common import checks
from tf_hooks.core.api.fetches import Fetch

#: The figures of a batch that can spike.
FIGURES = ("loss", "gradient_norm", "statistics")


class Spike(NamedTuple):
    """A finite figure of a batch that has risen above its limit.

    Attributes:
        figure: "loss", "gradient_norm", or "statistics": how far the batch moves those of batch normalisation.
        value: This batch's.
        limit: The highest value that would have passed.
        usual: The median of the last few batches; NaN for the first.
        low: The lowest of the recent batches.
        high: The highest of them.
    """

    figure: str
    value: float
    limit: float
    usual: float
    low: float
    high: float


class SpikeRule(NamedTuple):
    """The limits on a batch's figures. An infinite one is off."""

    sigmas: float
    window: int
    max_loss: float
    max_gradient_norm: float

    @classmethod
    def from_arguments(
        cls, spike_sigmas: object, spike_window: object, max_loss: object, max_gradient_norm: object
    ) -> SpikeRule | None:
        """Checks the arguments, and returns None if they set no limit."""
        sigmas = loss = norm = math.inf
        if spike_sigmas is not None:
            sigmas = checks.positive("spike_sigmas", spike_sigmas)
        if max_loss is not None:
            loss = checks.number("max_loss", max_loss, minimum=-math.inf)
        if max_gradient_norm is not None:
            norm = checks.positive("max_gradient_norm", max_gradient_norm)
        window = checks.integer("spike_window", spike_window, minimum=4)
        if min(sigmas, loss, norm) == math.inf:
            return None
        return cls(sigmas, window, loss, norm)

    def fixed_limit(self, figure: str) -> float:
        return {"loss": self.max_loss, "gradient_norm": self.max_gradient_norm}.get(figure, math.inf)


class BadRecord(NamedTuple):
    """An error that a record has caused in the input. The batch that was being made is lost.

    Attributes:
        error: Its type and its first line.
        op_type: The op that raised it, if that is known.
        source: Your own line nearest to that, as `file:line: code`.
        file: The file, if it is a corrupt one that has been found.
        offset: The byte at which the record starts; in a compressed file, as if it were not.
        bytes_lost: How many follow from there, none of which are read. None for a compressed file.
        ends_the_input: Whether no more batches can come, as after an error in a generator.
    """

    error: str
    op_type: str | None = None
    source: str | None = None
    file: str | None = None
    offset: int | None = None
    bytes_lost: int | None = None
    ends_the_input: bool = False


@dataclasses.dataclass(frozen=True)
class Fault:
    """A batch that failed a check, as `Hook.after_fault` gets it.

    Attributes:
        step: The step that the batch belonged to.
        symptoms: Which of "loss", "gradient", "state" and "update" were not finite, or else "spike". If there is
            any, the batch was undone.
        nans: The fetches given to `Session.watch_for_nan` that held a NaN.
        spikes: With the symptom "spike", each figure that was too high.
        record: For `Session.catch_bad_records`, what the input has raised. There is then no batch, and no symptom.
        epoch: The epoch, counting from 0.
        batch: The batch's place in that, counting from 0.
    """

    step: int
    symptoms: tuple[str, ...]
    nans: tuple[Fetch, ...] = ()
    spikes: tuple[Spike, ...] = ()
    record: BadRecord | None = None
    epoch: int = 0
    batch: int = 0


class StepRecord(NamedTuple):
    """The figures of one checked batch. One that the step does not have is NaN.

    Attributes:
        step: The step that the batch belonged to.
        loss: Its loss.
        gradient_norm: The norm of its gradients, before clipping.
    """

    step: int
    loss: float
    gradient_norm: float
