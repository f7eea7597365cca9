"""Where other programs keep the slots of a Keras 3 optimizer."""

from __future__ import annotations

from typing import Any, NamedTuple

from tf_hooks.core.state.naming import Directory
from tf_hooks.frontends.any_keras import optimizers
from tf_hooks.frontends.keras3 import optimizers as optimizers3
from tf_hooks.frontends.keras_base import kinds
from tf_hooks.warm_starting.sources.source import Source

# For each slot: its name under Keras 2, and under tf.compat.v1.train.
_NAMES: dict[str, dict[str, tuple[str, str | None]]] = {
    "Adam": {"momentum": ("m", "Adam"), "velocity": ("v", "Adam_1"), "velocity_hat": ("vhat", None)},
    "Adagrad": {"accumulator": ("accumulator", "Adagrad")},
    "RMSprop": {
        "velocity": ("rms", "RMSProp"),
        "momentum": ("momentum", "RMSProp_1"),
        "average_gradient": ("mg", "RMSProp_1"),
    },
    "SGD": {"momentum": ("momentum", "Momentum")},
}


class SlotSource(NamedTuple):
    name: str
    factor: float = 1.0


class SlotFinder:
    def __init__(self, source: Source, optimizer: Any) -> None:
        self._source = source
        self._optimizer = optimizers.inner(optimizer)
        self._family = next(
            (name for name in _NAMES if kinds.is_a(self._optimizer, f"optimizers.{name}", f"optimizers.legacy.{name}")),
            "",
        )
        # Keras 2 puts scopes such as training/Adam before a slot's name.
        self._by_ending: dict[str, str] = {}
        for name in source.tensors.keys() - set(source.weights):
            parts = name.split("/")
            if self._family.lower() in "/".join(parts[:3]).lower():
                self._by_ending.update({"/".join(parts[start:]): name for start in (1, 2, 3)})

    def find(self, weight: str, slot: str, variable: Any) -> SlotSource | None:
        """Returns the tensor for `variable`, the `slot` of what the source calls `weight`."""
        source = self._source
        if source.format == "tf_hooks":
            return SlotSource(name) if (name := f"optimizer/{weight}/{slot}") in source.tensors else None
        if source.format == "Keras 3":
            return self._by_position(variable)
        short, v1 = _NAMES.get(self._family, {}).get(slot, (slot, None))
        if (self._family, slot) == ("RMSprop", "momentum") and f"{weight}/RMSProp_2" in source.tensors:
            v1 = "RMSProp_2"
        if f"{weight}/{v1}" in source.tensors:
            # TF1 sums gradients where Keras sums the steps taken.
            return SlotSource(
                f"{weight}/{v1}", -float(optimizers.learning_rate(self._optimizer)) if v1 == "Momentum" else 1.0
            )
        spellings = (slot, short, *(["m"] if self._family == "SGD" else []))
        owned = source.slots.get(weight, {})
        candidates = [owned.get(spelling) for spelling in spellings]
        # A Keras 2 file puts the name of an inner model before its weights, but not before their slots.
        names = weight, weight.partition("/")[2]
        candidates += [self._by_ending.get(path) for n in names for s in spellings for path in (f"{n}/{s}", f"{s}/{n}")]
        # Keras 3 names a slot after its weight, and in some versions that is the only link between them.
        candidates.append(self._by_ending.get(f"{weight.replace('/', '_')}_{slot}"))
        return next((SlotSource(name) for name in candidates if name), None)

    def _by_position(self, variable: Any) -> SlotSource | None:
        own = optimizers3.own_variables(self._optimizer)
        for prefix in ("optimizer/inner_optimizer/vars", "optimizer/vars"):
            saved = [self._source.tensors.get(f"{prefix}/{index}") for index in range(len(own) + 1)]
            if [stored and stored.shape for stored in saved] == [*(tuple(v.shape) for v in own), None]:
                return SlotSource(f"{prefix}/{[id(v) for v in own].index(id(variable))}")
        return None


def slots_by_weight(optimizer: Any, weights: Directory[Any]) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for name, variable in optimizers.slots_of(optimizer, weights).items():
        weight, _, slot = name.rpartition("/")
        if weight in weights and slot != "gradient_accumulator":
            found.setdefault(weight, {})[slot] = variable
    return found
