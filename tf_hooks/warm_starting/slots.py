"""Where each kind of source keeps an optimizer's slots."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import keras

from tf_hooks.core.api.values import Variable
from tf_hooks.frontends import keras_kinds
from tf_hooks.frontends.keras import optimizers
from tf_hooks.frontends.keras.flavors.choice import flavor_of
from tf_hooks.warm_starting.sources import keras_files
from tf_hooks.warm_starting.sources.source import Format, Source
from tf_hooks.warm_starting.targets import Target


class _Spellings(NamedTuple):
    keras2: str
    tf1: str | None


#: By optimizer and by the name of a slot in Keras 3.
_SPELLINGS = {
    "Adam": {
        "momentum": _Spellings("m", "Adam"),
        "velocity": _Spellings("v", "Adam_1"),
        "velocity_hat": _Spellings("vhat", None),
    },
    "Adagrad": {"accumulator": _Spellings("accumulator", "Adagrad")},
    "RMSprop": {
        "velocity": _Spellings("rms", "RMSProp"),
        "momentum": _Spellings("momentum", "RMSProp_1"),
        "average_gradient": _Spellings("mg", "RMSProp_1"),
    },
    "SGD": {"momentum": _Spellings("m", "Momentum")},
}
# Before its slots an optimizer has its count, and may have a learning rate and one number of its own.
_MOST_LEADING_SCALARS = 3


class Slot(NamedTuple):
    weight: str
    #: As in Keras 3, such as "momentum".
    kind: str
    variable: Variable


class SavedSlot(NamedTuple):
    tensor: str
    #: What to multiply it by.
    factor: float = 1.0


def slots_of(optimizer: keras.Optimizer, weights: Mapping[str, Variable]) -> list[Slot]:
    """Returns all of an optimizer's variables that belong to a weight."""
    slots = []
    for name, variable in flavor_of(optimizer).optimizers.slots_of(optimizer, weights).items():
        weight, _, kind = name.rpartition("/")
        if weight in weights:
            slots.append(Slot(weight, kind, variable))
    # tf_keras makes SGD's slots even where it does not use them.
    core = optimizers.inner(optimizer)
    if _family_of(core) == "SGD" and not core.get_config()["momentum"]:
        return [slot for slot in slots if slot.kind != "momentum"]
    return slots


def _family_of(optimizer: keras.Optimizer) -> str:
    for family in _SPELLINGS:
        if keras_kinds.is_a(optimizer, f"optimizers.{family}", f"optimizers.legacy.{family}"):
            return family
    # AdamW is an Adam in Keras 3, and not in tf_keras.
    return "Adam" if keras_kinds.is_a(optimizer, "optimizers.AdamW") else ""


class SlotFinder:
    """Finds the slots of the target's optimizer in one source."""

    def __init__(self, target: Target, source: Source, optimizer: keras.Optimizer) -> None:
        self._target, self._source = target, source
        self._optimizer = optimizers.inner(optimizer)
        self._family = _family_of(self._optimizer)
        self._by_ending = self._state_by_ending()
        self._by_position: dict[int, str] = {}
        if source.format is Format.KERAS_3:
            self._by_position = self._positions(slots_of(optimizer, target.variables))

    def find(self, slot: Slot, weight: str) -> SavedSlot | None:
        """Returns the tensor for a slot, given what the source calls its weight."""
        if self._source.format is Format.OURS:
            tensor = self._source.find(f"optimizer/{weight}/{slot.kind}")
        elif self._source.format is Format.KERAS_3:
            tensor = self._by_position.get(id(slot.variable))
        else:
            return self._of_tf1(slot.kind, weight) or self._of_keras(slot.kind, weight)
        return None if tensor is None else SavedSlot(tensor)

    def _spellings(self, kind: str) -> _Spellings:
        return _SPELLINGS.get(self._family, {}).get(kind, _Spellings(kind, None))

    def _of_tf1(self, kind: str, weight: str) -> SavedSlot | None:
        suffix = self._spellings(kind).tf1
        is_centered = f"{weight}/RMSProp_2" in self._source.tensors
        if (self._family, kind) == ("RMSprop", "momentum") and is_centered:
            suffix = "RMSProp_2"
        tensor = f"{weight}/{suffix}"
        if tensor not in self._source.tensors:
            return None
        if suffix == "Momentum":
            # TF1 sums gradients where Keras sums the steps taken.
            return SavedSlot(tensor, -float(flavor_of(self._optimizer).optimizers.learning_rate(self._optimizer)))
        return SavedSlot(tensor)

    def _of_keras(self, kind: str, weight: str) -> SavedSlot | None:
        spellings = kind, self._spellings(kind).keras2
        candidates = [self._source.slots.get(weight, {}).get(spelling) for spelling in spellings]
        # A Keras 2 file puts the name of an inner model before its weights, but not before their slots.
        for name in (weight, weight.partition("/")[2]):
            for spelling in spellings:
                candidates += [self._by_ending.get(f"{name}/{spelling}"), self._by_ending.get(f"{spelling}/{name}")]
        # Keras 3 names a slot after its weight, and in some versions that is the only link between them.
        candidates.append(self._by_ending.get(f"{weight.replace('/', '_')}_{kind}"))
        return next((SavedSlot(tensor) for tensor in candidates if tensor), None)

    def _state_by_ending(self) -> dict[str, str]:
        """Keras 2 puts scopes such as `training/Adam` before a slot's name."""
        found = {}
        for name, stored in self._source.tensors.items():
            parts = name.split("/")
            if not stored.is_weight and self._family.lower() in "/".join(parts[:3]).lower():
                found.update({"/".join(parts[start:]): name for start in (1, 2, 3)})
        return found

    def _positions(self, slots: list[Slot]) -> dict[int, str]:
        """Returns the tensor of each variable by its id, if the file has a list of just these shapes."""
        saved_class = (self._source.optimizer or "").rpartition(">")[2]
        if saved_class and saved_class not in (type(self._optimizer).__name__, self._family):
            return {}
        variables = self._in_saved_order(slots)
        for scope in keras_files.OPTIMIZER_KEYS:
            count = sum(name.startswith(f"{scope}/") for name in self._source.tensors)
            tensors = [f"{scope}/{number}" for number in range(count)]
            shapes = [self._source.tensors[tensor].shape for tensor in tensors if tensor in self._source.tensors]
            leading = count - len(variables)
            expected = [()] * leading + [tuple(variable.shape) for variable in variables]
            if 1 <= leading <= _MOST_LEADING_SCALARS and shapes == expected:
                return dict(zip(map(id, variables), tensors[leading:], strict=True))
        return {}

    def _in_saved_order(self, slots: list[Slot]) -> list[Variable]:
        """Returns the slots in the order of Keras 3, which tf_keras shares but for its legacy optimizers."""
        is_legacy = keras_kinds.is_a(self._optimizer, "optimizers.legacy.Optimizer")
        if not is_legacy:
            wanted = {id(slot.variable) for slot in slots}
            return [variable for variable in self._optimizer.variables if id(variable) in wanted]
        trained = getattr(self._target.root, "trainable_variables", ())
        weights = {self._target.variables.find(weight): rank for rank, weight in enumerate(trained)}
        order = list(_SPELLINGS.get(self._family, ()))
        if any(slot.kind not in order or slot.weight not in weights for slot in slots):
            return []

        def place(slot: Slot) -> tuple[int, int, int]:
            # Adam makes its first two slots weight by weight. Each other kind has a list to itself.
            kind = order.index(slot.kind)
            is_interleaved = self._family == "Adam" and slot.kind != "velocity_hat"
            return 0 if is_interleaved else kind, weights[slot.weight], kind

        return [slot.variable for slot in sorted(slots, key=place)]
