"""Finds the tables that a lookup layer's tokens index, and where each token's values go when the tokens change."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_hooks.core.api.values import Variable
from tf_hooks.core.state.subject import Remap, SavedShape
from tf_hooks.frontends import keras_kinds
from tf_hooks.frontends.keras import models
from tf_hooks.frontends.keras.flavors.choice import flavor_of
from tf_hooks.frontends.keras.flavors.shared import layers as insides

#: These give the ids that they are given.
_RESHAPING = ("Reshape", "Flatten", "Identity", "Squeeze", "ExpandDims", "Cast", "Permute", "GetItem", "InputLayer")
#: These only look at which ids are the mask.
_MASKING = ("NotEqual", "Equal")


def has_vocabulary(layer: keras.Layer) -> bool:
    return keras_kinds.is_a(layer, "layers.StringLookup", "layers.IntegerLookup")


def is_text_vectorization(layer: keras.Layer | None) -> bool:
    return keras_kinds.is_a(layer, "layers.TextVectorization")


def remaps(
    lookup: keras.Layer,
    old: Sequence[Any],
    new: Sequence[Any],
    layers: Mapping[str, keras.Layer],
    saved_shape: SavedShape,
) -> list[Remap] | None:
    """Returns None if it is not evident what must follow the tokens.

    Args:
        lookup: The layer.
        old: The tokens that the saved tables were trained with.
        new: Its own.
        layers: Those of the model, the model among them.
        saved_shape: Returns a variable's shape where it was saved.
    """
    everything = _inside(layers)
    tables = _by_the_graph(lookup, everything) or _by_the_sizes(lookup, len(old), len(new), everything, saved_shape)
    only_grew = list(new[: len(old)]) == list(old)
    if tables is None or (not only_grew and _may_predict_tokens(tables, everything)):
        return [] if only_grew else None
    found = []
    for table in tables:
        shape = saved_shape(table)
        if shape and (shape[0] < len(old) or table.shape[0] < len(new)):
            return None
        if shape:
            found.append(Remap(table, 0, positions(old, new, table.shape[0])))
    return found


def suspects(lookup: keras.Layer, layers: Mapping[str, keras.Layer]) -> list[Variable]:
    """Returns the weights that may have a row for each token: the first on the ids' way, if a graph shows that."""
    everything = _inside(layers)
    pending, first = _first_consumers(lookup, everything), {}
    if not pending:
        kind = "layers.Embedding" if lookup.output_mode == "int" else "layers.Dense"
        first = {id(layer): layer for layer in everything if keras_kinds.is_a(layer, kind)}
    seen = set()
    while pending:
        layer = pending.pop()
        if keras_kinds.is_layer(layer) and models.weights_inside(layer):
            first[id(layer)] = layer
        elif id(layer) not in seen and type(layer).__name__ not in _MASKING:
            seen.add(id(layer))
            pending += _consumers(layer)
    return [weight for layer in first.values() for weight in models.weights_inside(layer) if len(weight.shape) > 1]


def _inside(layers: Mapping[str, keras.Layer]) -> list[keras.Layer]:
    return list({id(inner): inner for layer in layers.values() for inner in insides.all_layers(layer)}.values())


def _first_consumers(lookup: keras.Layer, layers: list[keras.Layer]) -> list[Any]:
    holders = [layer for layer in layers if is_text_vectorization(layer) and insides.lookup_in(layer) is lookup]
    return [consumer for layer in (lookup, *holders) for consumer in _consumers(layer)]


def positions(old: Sequence[Any], new: Sequence[Any], rows: int) -> np.ndarray:
    """Returns each row's old one, or -1. The slots for unknown tokens have one name, and go by their order."""
    places: dict[Any, collections.deque[int]] = collections.defaultdict(collections.deque)
    for place, token in enumerate(old):
        places[token].append(place)
    found = np.full(rows, -1, np.int64)
    found[: len(new)] = [places[token].popleft() if places.get(token) else -1 for token in new]
    return found


def _table_of(layer: keras.Layer) -> Variable:
    return flavor_of(layer).models.own_weights(layer)[0]


def _is_an_embedding(layer: keras.Layer) -> bool:
    return keras_kinds.is_a(layer, "layers.Embedding") and bool(flavor_of(layer).models.own_weights(layer))


def _consumers(layer: Any) -> Iterator[Any]:
    for node in insides.nodes_after(layer):
        yield getattr(node, "operation", None) or node.layer


def _by_the_graph(lookup: keras.Layer, layers: list[keras.Layer]) -> list[Variable] | None:
    """Follows the ids through a functional or sequential model."""
    known, tables = set(map(id, layers)), {}
    pending = _first_consumers(lookup, layers)
    while pending:
        layer = pending.pop()
        kind = type(layer).__name__
        if kind in _RESHAPING:
            pending += _consumers(layer)
        elif kind in _MASKING or (keras_kinds.is_layer(layer) and id(layer) not in known):
            continue
        elif _is_an_embedding(layer) if lookup.output_mode == "int" else keras_kinds.is_a(layer, "layers.Dense"):
            tables[id(layer)] = _table_of(layer)
        else:
            return None
    return list(tables.values()) or None


def _by_the_sizes(
    lookup: keras.Layer, old: int, new: int, layers: list[keras.Layer], saved_shape: SavedShape
) -> list[Variable] | None:
    """For ids whose way no graph shows: the one embedding that has grown with the tokens, or that is their only one."""
    if lookup.output_mode != "int":
        return None
    others = [layer for layer in layers if has_vocabulary(layer) and layer is not lookup]
    taken = {id(table) for other in others for table in _by_the_graph(other, layers) or ()}

    def fitting(among: list[keras.Layer]) -> list[Variable]:
        tables = [_table_of(layer) for layer in among if _is_an_embedding(layer) and id(_table_of(layer)) not in taken]
        return [table for table in tables if table.shape[0] >= new and (saved_shape(table) or (old,))[0] >= old]

    # A layer that holds this lookup and no other, such as a tower of a recommender. The innermost comes first.
    for inside in sorted(map(insides.all_layers, layers), key=len):
        lookups = [layer for layer in inside if has_vocabulary(layer)]
        if len(lookups) == 1 and lookups[0] is lookup and len(fitting(inside)) == 1:
            return fitting(inside)
    tables = fitting(layers)
    grown = [table for table in tables if table.shape[0] - (saved_shape(table) or table.shape)[0] == new - old != 0]
    if len(grown) > 1:
        grown = [table for table in grown if table.shape[0] - new in (0, 1)]
    if len(grown) == 1:
        return grown
    is_the_only_one = len(tables) == 1 and not others and tables[0].shape[0] in (lookup.max_tokens, new, new + 1)
    return tables if is_the_only_one else None


def _may_predict_tokens(tables: list[Variable], layers: list[keras.Layer]) -> bool:
    """The last layer of a language model has a column for each token, and nothing shows that these are its tokens."""
    last = [layer for layer in layers if keras_kinds.is_a(layer, "layers.Dense") and not list(_consumers(layer))]
    rows, own = {table.shape[0] for table in tables}, set(map(id, tables))
    return any(
        layer.units in rows and id(_table_of(layer)) not in own
        for layer in last
        if flavor_of(layer).models.own_weights(layer)
    )


def as_list(tokens: Any) -> list[Any]:
    return list(np.asarray(tokens.numpy() if isinstance(tokens, tf.Tensor) else tokens).tolist())
