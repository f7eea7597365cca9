"""Follows the keys of a `.keras` or `.weights.h5` file, such as `layers/lstm/cell/vars/0`, through the target."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable, Mapping

import keras

from tf_hooks.frontends import keras_kinds
from tf_hooks.frontends.keras.flavors.keras3 import file_layout
from tf_hooks.warm_starting.matching import by_order
from tf_hooks.warm_starting.matching.source_prefix import Pairs
from tf_hooks.warm_starting.sources.source import Naming, Source
from tf_hooks.warm_starting.targets import Target

#: The tensors under one key, by the rest of their own keys.
Group = Mapping[str, str]


def numbered(target: Target, variable: str, name: str) -> str:
    """Returns `name` with the number that Keras saves `variable` under, in place of its last part."""
    path, _, leaf = name.rpartition("/")
    number = target.key_of(variable)
    if number is None or leaf.isdecimal():
        return name
    return f"{path}/{number}".lstrip("/")


def by_place(target: Target, layer: str, source: Source, key: str) -> Pairs:
    """Returns a tensor for each weight inside a layer, or nothing unless the two sides match whole.

    Args:
        target: What has the layer.
        layer: The layer's path.
        source: A file of Keras 3's formats.
        key: The place of the saved layer. The model's is empty.
    """
    start = f"{key}/".lstrip("/")
    group = {own.removeprefix(start): tensor for tensor, own in source.keys.items() if own.startswith(start)}
    answers = []
    # Only Keras 3 writes the layers' names. A file without them can be of either.
    for is_of_tf_keras in {False, source.naming is Naming.NONE}:
        walk = _Walk(target, is_of_tf_keras=is_of_tf_keras)
        walk.visit(target.layers[layer], group)
        is_whole = walk.taken == set(group.values()) and walk.pairs.keys() >= set(target.weights_in_order(layer))
        if is_whole and walk.pairs not in answers:
            answers.append(walk.pairs)
    if len(answers) > 1:
        answers = [pairs for pairs in answers if by_order.shapes_agree(target, source, pairs)]
    return answers[0] if len(answers) == 1 else {}


def _attribute_of(owner: object, name: str) -> object:
    """Returns an attribute, which one Keras may have made private and the other not; or None."""
    for spelling in (name, f"_{name}", name.lstrip("_")):
        if not spelling.startswith("__"):
            # A property of a layer can raise anything.
            with contextlib.suppress(Exception):
                return getattr(owner, spelling)
    return None


class _Walk:
    """The way of one Keras through a model.

    Keras 3 numbers all layers of a list, and lists a model's layers as they were added. tf_keras leaves out those that
    it has saved under another attribute, and lists a model's layers attribute by attribute.
    """

    def __init__(self, target: Target, *, is_of_tf_keras: bool) -> None:
        self._target = target
        self._is_of_tf_keras = is_of_tf_keras
        self._visited: set[int] = set()
        self.pairs: Pairs = {}
        #: The tensors that have a variable. A variable that two layers share is saved twice.
        self.taken: set[str] = set()

    def visit(self, thing: object, group: Group) -> None:
        inner: dict[str, dict[str, str]] = collections.defaultdict(dict)
        for key, tensor in group.items():
            first, _, rest = key.partition("/")
            inner[first][rest] = tensor
        if keras_kinds.is_layer(thing):
            self._visit_layer(thing, inner)
        elif isinstance(thing, Mapping):
            self._visit_members(thing.values(), inner)
        elif isinstance(thing, (list, tuple)):
            self._visit_members(thing, inner)

    def _visit_layer(self, layer: keras.Layer, inner: dict[str, dict[str, str]]) -> None:
        self._visited.add(id(layer))
        own = inner.pop("vars", {})
        for name, number in self._target.keys_of(layer).items():
            if number in own:
                self.pairs.setdefault(name, own[number])
                self.taken.add(own[number])
        # This is the order in which tf_keras saves them.
        for attribute in sorted(inner, reverse=True):
            if attribute == "layers" and self._is_of_tf_keras:
                self.visit(file_layout.layers_by_attribute(layer), inner[attribute])
            else:
                self.visit(_attribute_of(layer, attribute), inner[attribute])

    def _visit_members(self, members: Iterable[object], inner: Mapping[str, Group]) -> None:
        counts: collections.Counter[str] = collections.Counter()
        for member in members:
            if self._is_of_tf_keras and id(member) in self._visited:
                continue
            kind = "container" if isinstance(member, (list, tuple, Mapping)) else type(member).__name__
            self.visit(member, inner.get(file_layout.key_in_a_list(kind, counts), {}))
