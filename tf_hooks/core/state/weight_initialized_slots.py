"""Slots that start as copies of their weights, such as those of `ScheduleFreeAdamW`.

An optimizer is built before a warm start or a resume has put the weights in place. Such a slot would then pull its
weight back to where it was initialised.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from tf_hooks.core.api.pieces import InPieces
from tf_hooks.core.state.training_state import TrainingState

#: For each such slot, its weight.
WeightInitializedSlots = dict[str, str]


def find(state: TrainingState) -> WeightInitializedSlots:
    """Looks at the optimizers that have taken no step."""
    found = {}
    for optimizer in state.optimizers:
        if _is_unused(state, optimizer):
            found.update(_of_optimizer(state, optimizer))
    return found


def _is_unused(state: TrainingState, optimizer: str) -> bool:
    count = state.counts().get(optimizer)
    return count is not None and not np.any(_value(state, count))


def _of_optimizer(state: TrainingState, optimizer: str) -> WeightInitializedSlots:
    slots: dict[str, dict[str, str]] = {}
    for name, entry in state.entries.items():
        weight, _, kind = name.removeprefix(f"{optimizer}/").rpartition("/")
        if entry.kind == "optimizer" and weight in state.weights:
            slots.setdefault(weight, {})[kind] = name
    # A weight of one value throughout, such as a bias, equals any slot that starts with that value.
    by_size = sorted(slots, key=lambda weight: state.entries[weight].copies[0].shape.num_elements())
    witness = next((weight for weight in by_size if _varies(_value(state, weight))), None)
    if witness is None:
        return {}
    kinds = [
        kind for kind, name in slots[witness].items() if np.array_equal(_value(state, name), _value(state, witness))
    ]
    return {own[kind]: weight for weight, own in slots.items() for kind in kinds if kind in own}


def _value(state: TrainingState, name: str) -> np.ndarray:
    """Of a split table, the first rows stand for all."""
    value = state.entries[name].read()[0]
    return next(value.pieces())[1] if isinstance(value, InPieces) else np.asarray(value)


def _varies(array: np.ndarray) -> bool:
    return bool(array.size > 1 and (array != array.flat[0]).any())


def catch_up(state: TrainingState, weight_initialized: WeightInitializedSlots, fresh: Collection[str] = ()) -> None:
    """Copies the weights as they are now to the slots that are `fresh`, or whose optimizer has still taken no step."""
    if not weight_initialized:
        return
    unused = tuple(f"{optimizer}/" for optimizer in state.optimizers if _is_unused(state, optimizer))
    for name, weight in weight_initialized.items():
        if name in state.entries and (name in fresh or name.startswith(unused)):
            state.entries[name].assign(state.entries[weight].read()[:1])
