"""Reads TensorFlow checkpoints: ours, name-based ones, and object-based ones."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from tf_hooks.checkpoints import checkpoint_format
from tf_hooks.checkpoints.bundle_reader import BundleReader
from tf_hooks.common import codec
from tf_hooks.common.unique_names import unique
from tf_hooks.warm_starting.sources import saved_tokens
from tf_hooks.warm_starting.sources.object_graph import ObjectGraph
from tf_hooks.warm_starting.sources.source import Format, Naming, Source, SourceTensor, natural_order

_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
_TF1_STATE = re.compile(
    r"^(global_step|beta[12]_power(_[0-9]+)?|training/.*)$|/(Adam|Adagrad|RMSProp|Momentum|Ftrl)(_[12])?$"
)
#: The lists in which a Keras 3 optimizer keeps its slots, beside its list of weights.
_SLOT_LISTS = {
    "_momentums": "momentum",
    "momentums": "momentum",
    "_velocities": "velocity",
    "_velocity_hats": "velocity_hat",
    "_accumulators": "accumulator",
    "_average_gradients": "average_gradient",
}


def read_checkpoint(prefix: str, reader: BundleReader) -> Source:
    """Lists a checkpoint, whose tensors can be read while `reader` is open."""
    if checkpoint_format.META_KEY in reader.shapes:
        return _ours(prefix, reader)
    if _GRAPH_KEY in reader.shapes:
        return _object_based(prefix, reader)
    source = Source(prefix, Format.BY_NAME)
    for key in sorted(reader.shapes, key=natural_order):
        source.tensors[key] = _stored(reader, key, is_weight=not _TF1_STATE.search(key))
    if reader.shapes.get(checkpoint_format.STEP_KEY) == []:
        source.step = int(reader.read(checkpoint_format.STEP_KEY))
    return source


def _stored(reader: BundleReader, key: str, *, is_weight: bool, label: str = "") -> SourceTensor:
    shape, dtype = tuple(reader.shapes[key]), reader.dtypes[key]
    whole, in_pieces = (lambda: np.asarray(reader.read(key))), functools.partial(reader.read_in_pieces, key)
    return SourceTensor(shape, dtype.name, whole, is_weight, label, read_in_pieces=in_pieces)


def _ours(prefix: str, reader: BundleReader) -> Source:
    meta = checkpoint_format.read_meta(reader, prefix)
    source = Source(prefix, Format.OURS, step=meta["step"], lora_alphas=_lora_alphas(meta))
    for name, (kind, count) in meta["variables"].items():
        source.tensors[name] = _stored(reader, checkpoint_format.tensor_key(name), is_weight=kind == "weight")
        if kind == "vocabulary":
            source.vocabularies[name.partition("/")[2]] = functools.partial(_tokens_in, source.tensors[name])
        if kind == "vocabulary" and count > 1:
            idf_weights = _stored(reader, checkpoint_format.tensor_key(name, 1), is_weight=False)
            source.idf_weights[name.partition("/")[2]] = idf_weights.read
    return source


def _tokens_in(stored: SourceTensor) -> list[str]:
    """A `Discretization` has boundaries in their place."""
    return [] if stored.dtype.startswith("float") else saved_tokens.as_texts(stored.read())


def _lora_alphas(meta: Mapping[str, Any]) -> dict[str, float]:
    progress = dict(meta["progress"]["dict"])
    settings = codec.join(progress.get("recompiled_settings") or progress.get("settings"), []) or {}
    return {key.removesuffix("/lora_alpha"): alpha for key, alpha in settings.items() if key.endswith("/lora_alpha")}


def _object_based(prefix: str, reader: BundleReader) -> Source:
    nodes = TrackableObjectGraph.FromString(reader.read(_GRAPH_KEY)).nodes
    children = [{child.local_name: child.node_id for child in node.children} for node in nodes]
    optimizers = [index for index, node in enumerate(nodes) if node.slot_variables or _is_optimizer(children[index])]
    graph = ObjectGraph(children, optimizers)
    keys, full_names = {}, {}
    for index, node in enumerate(nodes):
        for attribute in node.attributes:
            if attribute.checkpoint_key.endswith(_VALUE):
                keys[index], full_names[index] = attribute.checkpoint_key, attribute.full_name
    # An export of Keras 3 lists the seeds among the weights.
    weights = {index for index in graph.outside_state() & keys.keys() if "seed_generator" not in full_names[index]}
    counts = collections.Counter(full_names[index] for index in weights)
    # Keras 3 calls every kernel just `kernel`; then the path of attributes is the only name there is.
    has_names = all(name and (count == 1 or "/" in name) for name, count in counts.items())

    source = Source(prefix, Format.BY_OBJECT, naming=Naming.SCOPED if has_names else Naming.NONE, graph=graph)
    for index in sorted(keys, key=lambda index: (index not in weights, natural_order(keys[index]))):
        key, full_name = keys[index], full_names[index]
        path = key.removesuffix(_VALUE)
        name = unique(full_name if has_names and full_name else path, source.tensors)
        source.tensors[name] = _stored(reader, key, is_weight=index in weights, label=_label(full_name, path))
        source.aliases.update({key: name, path: name})
        graph.tensors[index] = name
    source.order = [name for name in graph.tensors_under(0) if source.tensors[name].is_weight]
    steps = {_add_optimizer_state(source, graph, index, nodes[index]) for index in optimizers[::-1]} - {None}
    source.step = steps.pop() if len(steps) == 1 else None
    return source


def _label(full_name: str, path: str) -> str:
    """A variable that was given no name goes by its attribute."""
    label = full_name.rpartition("/")[2]
    if re.fullmatch(r"(variable(_[0-9]+)?)?", label, re.IGNORECASE):
        return path.rpartition("/")[2]
    return label


def _is_optimizer(children: Mapping[str, int]) -> bool:
    has_count = not {"_iterations", "iter"}.isdisjoint(children)
    return has_count and not {"_variables", "_learning_rate", "learning_rate", "decay"}.isdisjoint(children)


def _add_optimizer_state(
    source: Source, graph: ObjectGraph, optimizer: int, proto: TrackableObjectGraph.TrackableObject
) -> int | None:
    """Adds an optimizer's slots, and returns its count."""
    counter = graph.children[optimizer].get("_iterations", graph.children[optimizer].get("iter"))
    step = int(source.tensors[graph.tensors[counter]].read()) if counter in graph.tensors else None
    for slot in proto.slot_variables:
        weight = graph.tensors.get(slot.original_variable_node_id)
        tensor = graph.tensors.get(slot.slot_variable_node_id)
        if weight and tensor:
            source.slots.setdefault(weight, {})[slot.slot_name] = tensor
    weights = graph.listed(optimizer, "_trainable_variables")
    for attribute, slot_name in _SLOT_LISTS.items():
        for weight, tensor in zip(weights, graph.listed(optimizer, attribute), strict=False):
            source.slots.setdefault(weight, {})[slot_name] = tensor
    trained = [*weights, *(graph.tensors.get(slot.original_variable_node_id, "") for slot in proto.slot_variables)]
    source.steps.update({} if step is None else dict.fromkeys(trained, step))
    return step
