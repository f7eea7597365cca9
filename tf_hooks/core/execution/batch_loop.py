"""What runs a step on a stretch of batches, and what other threads can do with it meanwhile."""

from __future__ import annotations

import enum
from typing import NamedTuple, Protocol

import tensorflow as tf

from tf_hooks.core.step.batches import Flat
from tf_hooks.core.step.replica_step import Outputs


class Phase(enum.IntEnum):
    STEP = 0
    INPUT = 1
    BARRIER = 2


class LoopPosition(NamedTuple):
    """How far a stretch has come. Outside the phase STEP, the variables are those after `done` whole steps."""

    phase: Phase
    done: int


class Order(enum.IntEnum):
    """What another thread tells a stretch that is under way."""

    GO_ON = 0
    #: Take no further batch.
    END_SOON = 1
    #: Start no further step, even on a batch that has been taken.
    HALT = 2


class InputError(Exception):
    """The input raised `error` inside a stretch, after `batches` whole steps."""

    def __init__(self, batches: int, error: tf.errors.OpError) -> None:
        super().__init__(batches, error)
        self.batches, self.error = batches, error


class LoopEnd(NamedTuple):
    done: int
    #: The last batch that was taken, and whether it is yet to be used, since it has another shape.
    batch: Flat
    has_batch: bool
    #: Whether the data has ended, and whether any worker has been told to end the stretch.
    ran_out: bool
    ends_soon: bool
    examples: int
    #: The seconds spent waiting for the input.
    waited: float
    #: Those of the last step, if there was one.
    outputs: Outputs
    #: A status row per batch, if the step has one.
    statuses: list[list[float]]


class Watchable(Protocol):
    """A stretch as other threads see it. None of these waits for a device."""

    def place(self) -> LoopPosition: ...

    def end_soon(self) -> None: ...

    def halt_for_good(self) -> LoopPosition:
        """Returns a place that the loop will not go on from, unless it is in a step."""


class BatchLoop(Watchable, Protocol):
    def __call__(self, iterator: tf.data.Iterator, count: int, *, end_soon: bool = False) -> LoopEnd:
        """Runs the step up to `count` times, until the data ends, a status says to halt or another thread does.

        With `end_soon` on any worker, all take one step, and see that in the result.

        Raises:
            InputError: If the iterator raises.
        """
