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
    #: The user's own line nearest to the error, as `file:line: code`.
    error_source: str | None = None


class Replayer(Protocol):
    """Runs a training step eagerly on this worker alone, and leaves no trace. It is `Session.replayer`."""

    @property
    def state(self) -> RunState:
        """The variables that the step runs on."""

    def restore(self, snapshot: Snapshot) -> dict[str, str]:
        """Loads a snapshot's variables for good. Returns their names in it by their names here.

        Args:
            snapshot: The run whose variables to load.
        """

    def sandbox(self, own_values: Values) -> AbstractContextManager[None]:
        """Opens a `with` block in which the variables are one replica's, and writes to them are undone.

        Args:
            own_values: Values for those variables in which replicas differ.
        """

    def run(self, share: Nest, listener: OpListener | None = None) -> Replayed:
        """Runs the step op by op. Call it inside `sandbox`.

        Args:
            share: One replica's part of a batch, as a nest of tensors.
            listener: Gets each op's type, inputs and outputs.

        Returns:
            The step's `losses`, `gradients` and `gradient_norms`, and the `error` that it raised or None.
        """

    def joined(self, shares: Sequence[Nest]) -> Nest:
        """Returns the batch that these shares were cut from.

        Args:
            shares: Each replica's part.
        """

    def identify(self, value: object) -> int | None:
        """Returns a number that no other tensor has. A variable has that of the first input of its ops.

        Args:
            value: A tensor or a variable.
        """

    def differentiated_op(self, frame: FrameType) -> tuple[str, Sequence[Any], Sequence[Any]] | None:
        """Returns the type, inputs and outputs of the op whose gradient is being taken; None if there is none.

        Args:
            frame: The Python frame in which a tape takes that gradient.
        """
