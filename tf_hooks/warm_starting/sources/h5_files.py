"""Reads the `.h5` files of Keras 1 and Keras 2."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Mapping

import h5py
import numpy as np
import tensorflow as tf

from tf_hooks.common.unique_names import unique
from tf_hooks.warm_starting.sources import hdf5
from tf_hooks.warm_starting.sources.source import Format, Naming, Source, SourceTensor

_MODELS_OWN = "top_level_model_weights"
# Keras 1 has a tensor for each gate, such as `lstm_1_W_i`. Later versions join those of an LSTM or a GRU in this order.
_GATE_ORDERS = ("ifco", "zrh")


def read(path: str, contents: hdf5.Hdf5Contents) -> Source:
    """Lists a whole model's file, or one of weights only."""
    source = Source(path, Format.KERAS_2, naming=Naming.SCOPED)
    names = {}
    for key, dataset in contents.datasets.items():
        is_weight = not key.startswith("optimizer_weights/")
        inside = key.removeprefix("model_weights/").removesuffix(":0")
        own_name = inside.partition("/")[2]
        name = unique(_weight_name(inside) if is_weight else own_name, source.tensors)
        names[key] = source.aliases[inside] = name
        source.tensors[name] = hdf5.stored(dataset, is_weight=is_weight)
        if is_weight:
            source.aliases.setdefault(own_name, name)
        elif re.search(r"(^|/)iter(ations?)?$", name):
            source.step = int(dataset[()])
    if source.step is None:
        source.step = _unnamed_step(contents)

    root = "model_weights" if "model_weights" in contents.groups else ""
    attributes = {**contents.groups[""].attrs, **contents.groups[root].attrs}
    source.is_from_theano = _text(attributes.get("backend")) == "theano"
    source.layers = _layers(contents, root, names)
    # Keras 1 noted its version only in the file of a whole model.
    source.is_from_keras1 = bool(source.layers) and _text(attributes.get("keras_version", "1.")).startswith("1.")
    if source.is_from_keras1:
        source.layers = [_with_gates_joined(source, layer) for layer in source.layers]
    source.order = [name for layer in source.layers for name in layer]
    return source


def _weight_name(key: str) -> str:
    """A weight lies at `<layer>/<its own name>`, and that name usually has the layer's in it again."""
    layer, _, own_name = key.partition("/")
    if layer == _MODELS_OWN or f"/{layer}/" in f"/{own_name}":
        return own_name
    return key


def _text(value: object) -> str:
    return tf.compat.as_str_any(value)


def _names_in(group: h5py.Group, attribute: str) -> list[str]:
    """A long list is split over the attributes `<name>0`, `<name>1` and so on."""
    numbered = (f"{attribute}{number}" for number in itertools.count())
    parts = [attribute] if attribute in group.attrs else itertools.takewhile(group.attrs.__contains__, numbered)
    return [_text(name) for part in parts for name in group.attrs[part]]


def _unnamed_step(contents: hdf5.Hdf5Contents) -> int | None:
    """Early versions call all of an optimizer's variables `Variable_<n>`. The count of steps is the first."""
    if "optimizer_weights" not in contents.groups:
        return None
    for name in _names_in(contents.groups["optimizer_weights"], "weight_names")[:1]:
        first = contents.datasets.get(f"optimizer_weights/{name}")
        if first is not None and first.shape == ():
            return int(first[()])
    return None


def _layers(contents: hdf5.Hdf5Contents, root: str, names: Mapping[str, str]) -> list[list[str]]:
    layers = []
    for layer in [*_names_in(contents.groups[root], "layer_names"), _MODELS_OWN]:
        key = f"{root}/{layer}".lstrip("/")
        if key in contents.groups:
            keys = [f"{key}/{weight}" for weight in _names_in(contents.groups[key], "weight_names")]
            layers.append([names[weight_key] for weight_key in keys if weight_key in names])
    return [layer for layer in layers if layer]


def _with_gates_joined(source: Source, layer: list[str]) -> list[str]:
    """Adds to `source` a tensor in place of each set of gates, and returns the layer's weights after that."""
    weights = []
    for name in layer:
        stem = name[:-2]
        gates = []
        for order in _GATE_ORDERS:
            candidates = [f"{stem}_{gate}" for gate in order]
            if name in candidates and set(candidates) <= set(layer):
                gates = candidates
        if not gates:
            weights.append(name)
            continue
        source.tensors[name] = source.tensors[name]._replace(is_weight=False)
        if stem not in weights:
            parts = [source.tensors[gate] for gate in gates]
            shape = (*parts[0].shape[:-1], sum(part.shape[-1] for part in parts))
            source.tensors[stem] = SourceTensor(shape, parts[0].dtype, functools.partial(_joined, parts))
            weights.append(stem)
    return weights


def _joined(parts: list[SourceTensor]) -> np.ndarray:
    return np.concatenate([part.read() for part in parts], axis=-1)
