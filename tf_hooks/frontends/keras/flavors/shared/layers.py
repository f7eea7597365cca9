"""The insides of layers and models that are the same in either Keras."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.utils.naming import to_snake_case

from tf_hooks.core.api.values import Foreign
from tf_hooks.frontends import keras_kinds

#: Takes a function, and returns one to call in its place.
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


def attributes(owner: object, kind: type | tuple[type, ...]) -> Iterator[tuple[str, Foreign]]:
    """Yields the attributes of one kind, also from inside lists and dicts."""
    for name, value in list(vars(owner).items()):
        if isinstance(value, kind):
            yield name, value
        elif isinstance(value, (list, tuple, dict)) and not name.startswith("_self_"):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            for key, item in items:
                if isinstance(item, kind):
                    yield f"{name}_{key}", item


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def children(layer: keras.Layer) -> list[keras.Layer]:
    """Returns the layers directly inside `layer`, without the functional model that a Sequential hides."""
    hidden = getattr(layer, "_functional", None)
    return [child for child in sublayers(layer) if child is not hidden]


def automatic_name(layer: keras.Layer) -> str:
    """Returns the name that Keras numbers for layers of this class."""
    return str(to_snake_case(type(layer).__name__))


def sums_losses(model: keras.Model) -> bool:
    """Whether the compiled loss adds up its rows, in which case Keras does not divide it among replicas."""
    losses = tf.nest.flatten(vars(model).get("loss"))
    return all(getattr(loss, "reduction", None) == "sum" for loss in losses)


def all_layers(model: keras.Model) -> list[keras.Layer]:
    return list(model._flatten_layers())


def has_stock_step(model: keras.Model) -> bool:
    return getattr(model.train_step, "__func__", None) is keras_kinds.package_of(model).Model.train_step


def lookup_in(text_vectorization: keras.Layer) -> keras.Layer:
    return text_vectorization._lookup_layer


def layers_by_depth(model: keras.Model) -> list[list[keras.Layer]]:
    """Groups the layers of a functional model by their distance from its outputs. Other models have no groups."""
    levels = [set(map(id, nodes)) for nodes in vars(model).get("_nodes_by_depth", {}).values()]
    return [[one for one in model.layers if not level.isdisjoint(map(id, one._inbound_nodes))] for level in levels]


def nodes_after(operation: keras.Operation) -> list[Any]:
    """Returns the calls in a functional model that take its output."""
    return list(operation._outbound_nodes)
