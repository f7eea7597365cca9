"""Tells state that has gone bad from an infinity that the model holds on purpose."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_hooks.common.unique_names import few_of
from tf_hooks.core.api.pieces import InPieces
from tf_hooks.core.api.state import RunState, Value, Values
from tf_hooks.core.api.values import is_off_the_host


class NotFiniteError(RuntimeError):
    """The weights or the optimizer's variables hold a NaN or an infinity, so the run cannot go on.

    Args:
        problem: Which of them do.
        step: The step at which that was found.
    """

    def __init__(self, problem: str, step: int) -> None:
        super().__init__(problem, step)

    def __str__(self) -> str:
        problem, step = self.args
        return (
            f"At step {step}, {problem}. No checkpoint holds that. Add a tf_hooks.NumericsGuard, which refuses the bad "
            "batch and names its cause, and restart."
        )


class FiniteCheck:
    """Finds the weights and optimizer variables that no checkpoint or export should hold.

    Two things are taken to be meant: what `accept` has seen in a weight, and a -inf that the step did not put in
    a weight, which is a mask. A NaN in a trained weight never is.
    """

    def __init__(self) -> None:
        self._accepted: dict[str, np.ndarray] = {}

    def accept(self, state: RunState) -> None:
        """Takes the values that are not finite now, before training, as part of the model.

        Args:
            state: The run's variables.
        """
        for name, replicas in state.snapshot(["weight", "state"]).items():
            if isinstance(replicas[0], InPieces) or _is_finite_on_its_device(replicas[0]):
                continue
            array = _floats(replicas[0])
            if array is None or np.isfinite(array).all():
                continue
            meant = np.isinf(array) if state.entries[name].variable.trainable else ~np.isfinite(array)
            self._accepted[name] = meant | self._accepted.get(name, False)

    def problem(self, state: RunState, values: Values) -> str | None:
        """Returns words such as "dense/kernel is not finite", or None if the values are sound.

        Args:
            state: The run's variables.
            values: A snapshot of them.
        """
        return self.bound_to(state)(values)

    def bound_to(self, state: RunState) -> Callable[[Values], str | None]:
        """Returns `problem` for the state as it is now, to be called later or on another thread.

        Args:
            state: The run's variables.
        """
        rules = {
            name: _Rule(
                is_trained=entry.kind != "optimizer" and entry.variable.trainable,
                may_be_a_mask=entry.kind == "optimizer" or not state.step_writes(name),
                accepted=self._accepted.get(name, np.False_),
            )
            for name, entry in state.entries.items()
            if entry.kind in ("weight", "optimizer", "state")
        }

        def problem(values: Values) -> str | None:
            names = [name for name in values if name in rules and any(map(rules[name].is_broken_by, values[name]))]
            if not names:
                return None
            return f"{few_of(names)} {'is' if len(names) == 1 else 'are'} not finite"

        return problem


class _Rule(NamedTuple):
    is_trained: bool
    may_be_a_mask: bool
    accepted: np.ndarray | np.bool_

    def is_broken_by(self, value: Value) -> bool:
        if isinstance(value, InPieces):
            return not value.is_finite()
        if _is_finite_on_its_device(value):
            return False
        array = _floats(value)
        if array is None or np.isfinite(array).all():
            return False
        bad = ~np.isfinite(array)
        if self.is_trained:
            if np.isnan(array).any():
                return True
        elif self.may_be_a_mask:
            bad &= array != -np.inf
        return bool((bad & ~self.accepted).any())


def _is_finite_on_its_device(value: Value) -> bool:
    """Spares the copy to the host. A sum is finite only if each of its terms is."""
    if not is_off_the_host(value) or not value.dtype.is_floating:
        return False
    with tf.device(value.backing_device):
        return bool(tf.math.is_finite(tf.reduce_sum(value)))


def _floats(value: Value) -> np.ndarray | None:
    dtype = tf.as_dtype(value.dtype)
    if not (dtype.is_floating or dtype.is_complex):
        return None
    return np.asarray(value)
