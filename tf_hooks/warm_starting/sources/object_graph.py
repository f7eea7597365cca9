"""The objects of an object-based TensorFlow checkpoint, and the attributes that join them."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable

_STATE_OWNER = re.compile(r"_?(\w*_)?(metrics|loss_tracker|compile_loss|seed_generators?)|save_counter")
# A SavedModel also lists the variables of each layer flatly, some lists with the trainable ones only.
_FLAT_LIST = re.compile(r"keras_api|_?(all_|trainable_|non_trainable_)?(variables|weights)")


@dataclasses.dataclass
class ObjectGraph:
    """Objects go by their numbers, and the root is 0.

    Attributes:
        children: Each object's children by attribute, in the order in which they were assigned.
        optimizers: The objects that are optimizers.
        tensors: The name of each variable's tensor.
    """

    children: list[dict[str, int]]
    optimizers: list[int]
    tensors: dict[int, str] = dataclasses.field(default_factory=dict)

    def at(self, path: str) -> int | None:
        """Returns the object at a path of attributes."""
        node = 0
        for attribute in filter(None, path.split("/")):
            if attribute not in self.children[node]:
                return None
            node = self.children[node][attribute]
        return node

    def outside_state(self) -> set[int]:
        """Returns the objects that belong to no optimizer, metric, seed or RNN state."""
        owners = []
        for children in self.children:
            owners += [child for attribute, child in children.items() if _STATE_OWNER.fullmatch(attribute)]
            if "cell" in children:
                # Early SavedModels keep a stateful RNN's states under `keras_api`.
                attributes = dict(children)
                if "keras_api" in children:
                    attributes.update(self.children[children["keras_api"]])
                owners += [attributes[name] for name in ("states", "_states") if name in attributes]
        return set(self._reached([0])) - set(self._reached(owners))

    def tensors_under(self, root: int) -> list[str]:
        """Returns the variables that an object holds, in the order in which it made them."""
        by_attribute = self._reached([root], lambda attribute: not _FLAT_LIST.fullmatch(attribute))
        nodes = dict.fromkeys([*by_attribute, *self._reached([root])])
        return [self.tensors[node] for node in nodes if node in self.tensors]

    def items_of(self, node: int, attribute: str) -> list[int]:
        """Returns the members of a list that an object holds."""
        if attribute not in self.children[node]:
            return []
        return self._numbered(self.children[node][attribute], "")

    def listed(self, node: int, attribute: str) -> list[str]:
        """Returns the tensors in a list that an object holds."""
        return [self.tensors[item] for item in self.items_of(node, attribute) if item in self.tensors]

    def layers_of(self, model: int) -> list[int]:
        """Returns the layers of a model of either Keras in order, and none for any other object."""
        # Keras 3's Sequential keeps its layers in a functional model.
        model = self.children[model].get("_functional", model)
        return self._numbered(model, "layer_with_weights-") or self.items_of(model, "_operations")

    def _numbered(self, node: int, stem: str) -> list[int]:
        by_number = {}
        for attribute, child in self.children[node].items():
            if attribute.startswith(stem) and attribute.removeprefix(stem).isdecimal():
                by_number[int(attribute.removeprefix(stem))] = child
        return [by_number[number] for number in sorted(by_number)]

    def _reached(self, roots: Iterable[int], follows: Callable[[str], bool] = bool) -> list[int]:
        """Walks depth first, and enters no optimizer."""
        found: dict[int, None] = {}
        pending = list(roots)
        while pending:
            node = pending.pop()
            if node in found or node in self.optimizers:
                continue
            found[node] = None
            pending += [child for attribute, child in reversed(self.children[node].items()) if follows(attribute)]
        return list(found)
