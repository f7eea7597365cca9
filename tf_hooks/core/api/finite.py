"""Tells state that has gone bad from an infinity that the model holds on purpose."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from tf_hooks.core.api.state import RunState, Value, Values

_NAMED = 3


class FiniteCheck:
    """Finds the weights and optimizer variables that no checkpoint or export should hold.

    Two things are taken to be meant: what `accept` has seen in a weight, and a -inf that the step did not put in
    a weight, which is a mask. A NaN in a trained weight never is.
    """

    def __init__(self) -> None:
        self._accepted: dict[str, np.ndarray] = {}

    def accept(self, state: RunState) -> None:
        """Takes the values that are not finite now, before training, as part of the model."""
        for name, replicas in state.snapshot(["weight", "state"]).items():
            array = _floats(replicas[0])
            if array is None or np.isfinite(array).all():
                continue
            meant = np.isinf(array) if state.entries[name].variable.trainable else ~np.isfinite(array)
            self._accepted[name] = meant | self._accepted.get(name, False)

    def problem(self, state: RunState, values: Values) -> str | None:
        """Returns words such as "dense/kernel is not finite", or None if these values of the state are sound."""
        names = [name for name, replicas in values.items() if any(self._is_bad(state, name, one) for one in replicas)]
        if not names:
            return None
        if len(names) == 1:
            return f"{names[0]} is not finite"
        others = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
        return f"{', '.join(names[:_NAMED])}{others} are not finite"

    def _is_bad(self, state: RunState, name: str, value: Value) -> bool:
        # A check in another thread can outlast an optimizer.
        entry = state.entries.get(name)
        if entry is None or entry.kind not in ("weight", "optimizer", "state"):
            return False
        array = _floats(value)
        if array is None or np.isfinite(array).all():
            return False
        bad = ~np.isfinite(array)
        if entry.kind != "optimizer" and entry.variable.trainable:
            if np.isnan(array).any():
                return True
        elif entry.kind == "optimizer" or not state.step_writes(name):
            bad &= array != -np.inf
        return bool((bad & ~self._accepted.get(name, np.False_)).any())


def _floats(value: Value) -> np.ndarray | None:
    dtype = tf.as_dtype(value.dtype)
    if not (dtype.is_floating or dtype.is_complex):
        return None
    return np.asarray(value)
