"""Running a batch again op by op, to see where a value comes from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from tf_hooks.core.api.state import RunState, Snapshot, Values
from tf_hooks.core.api.values import Nest

#: Is called with an op's type, inputs and outputs.
OpListener = Callable[[str, Sequence[Any], Sequence[Any]], None]


class Replayed(NamedTuple):
    losses: list[tf.Tensor]
    #: The values of every gradient that an optimizer was given.
    gradients: list[tf.Tensor]
    #: What the step raised.
    error: Exception | None
    #: By the name of its weight, the norm of each gradient.
    gradient_norms: dict[str, float]


class Replayer(Protocol):
    """Runs a training step eagerly on this worker alone, and leaves no trace. It is `Session.replayer`."""

    @property
    def state(self) -> RunState:
        """The variables that the step runs on."""

    def restore(self, snapshot: Snapshot) -> dict[str, str]:
        """Loads a snapshot's variables for good, and returns their names in it by their names here."""

    def sandbox(self, own_values: Values) -> AbstractContextManager[None]:
        """Opens a `with` block in which the variables are one replica's, with these values, and writes are undone."""

    def run(self, share: Nest, listener: OpListener | None = None) -> Replayed:
        """Inside `sandbox`, runs the step on a nest of tensors, and calls `listener(op_type, inputs, outputs)`."""

    def joined(self, shares: Sequence[Nest]) -> Nest:
        """Returns the batch that these shares were cut from."""

    def identify(self, value: object) -> int | None:
        """Returns a number that no other tensor has. A variable has that of the first input of its ops."""

    def differentiated_op(self, frame: FrameType) -> tuple[str, Sequence[Any], Sequence[Any]] | None:
        """For the frame in which a tape takes one op's gradient, returns that op's type, inputs and outputs."""
