"""Reads TensorFlow checkpoints: ours, name-based ones, and object-based ones."""

from __future__ import annotations

import collections
import functools
import re
from typing import Any

import numpy as np
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from tf_hooks.checkpoints import bundles
from tf_hooks.checkpoints.reader import Reader
from tf_hooks.common.names import unique
from tf_hooks.frontends.any_keras.vocabularies import as_text
from tf_hooks.warm_starting.sources.source import Source, Stored, natural_order

_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
_TF1_STATE = re.compile(
    r"^(global_step|beta[12]_power(_[0-9]+)?|training/.*)$|/(Adam|Adagrad|RMSProp|Momentum|Ftrl)(_[12])?$"
)
_STATE_OWNER = re.compile(r"_?(\w*_)?(metrics|loss_tracker|compile_loss|seed_generators?)|keras_api|save_counter")


def read_checkpoint(prefix: str, reader: Reader) -> Source:
    shapes, dtypes = reader.shapes, reader.dtypes

    def stored(key: str, is_weight: bool = True) -> Stored:
        return Stored(tuple(shapes[key]), dtypes[key].name, lambda: np.asarray(reader.read(key)), is_weight)

    if bundles.META_KEY in shapes:
        meta = bundles.read_meta(reader, prefix)
        tensors = {
            name: stored(bundles.tensor_key(name), kind == "weight") for name, (kind, _) in meta["variables"].items()
        }
        vocabularies = [tensors[name] for name, (kind, _) in meta["variables"].items() if kind == "vocabulary"]
        as_texts = [functools.partial(_text_of, tokens) for tokens in vocabularies]
        return Source(prefix, "tf_hooks", tensors, meta["step"], vocabularies=list(as_texts))
    if _GRAPH_KEY in shapes:
        return _object_based(prefix, TrackableObjectGraph.FromString(reader.read(_GRAPH_KEY)).nodes, stored)
    tensors = {key: stored(key, not _TF1_STATE.search(key)) for key in sorted(shapes, key=natural_order)}
    step = int(reader.read(bundles.STEP_KEY)) if shapes.get(bundles.STEP_KEY) == [] else None
    return Source(prefix, "TensorFlow, by name", tensors, step)


def _text_of(tokens: Stored) -> str:
    return as_text(tokens.read())


def _object_based(prefix: str, nodes: Any, stored: Any) -> Source:
    source = Source(prefix, "TensorFlow, by object", naming="keras2")
    source.children = [{child.local_name: child.node_id for child in node.children} for node in nodes]
    values = {i: a for i, node in enumerate(nodes) for a in node.attributes if a.checkpoint_key.endswith(_VALUE)}
    optimizers = [i for i, node in enumerate(nodes) if node.slot_variables or _is_optimizer(source.children[i])]
    weights = _weights(source.children, optimizers) & values.keys()
    counts = collections.Counter(values[index].full_name for index in weights)
    # Keras 3 calls every kernel just `kernel`; then the path of attributes is the only name there is.
    named = all(name and (count == 1 or "/" in name) for name, count in counts.items())
    for index in sorted(values, key=lambda i: (i not in weights, natural_order(values[i].checkpoint_key))):
        key, full_name = values[index].checkpoint_key, values[index].full_name
        name = unique(full_name if named and full_name else key.removesuffix(_VALUE), source.tensors)
        source.tensors[name], source.variables[index] = stored(key, index in weights), name
        source.aliases.update({key: name, key.removesuffix(_VALUE): name})
    source.naming = "keras2" if named else "none"
    _add_optimizer_state(source, nodes, optimizers)
    source.sequences = _sequences(source, weights)
    return source


def _is_optimizer(children: dict[str, int]) -> bool:
    return bool({"_iterations", "iter"} & children.keys()) and bool(
        {"_variables", "_learning_rate", "learning_rate", "decay"} & children.keys()
    )


def _weights(children: list[dict[str, int]], optimizers: list[int]) -> set[int]:
    """Returns the objects that can be reached without passing an optimizer, a metric or a seed."""
    found, pending = {0}, [0]
    while pending:
        for name, child in children[pending.pop()].items():
            if child not in found and child not in optimizers and not _STATE_OWNER.fullmatch(name):
                found.add(child)
                pending.append(child)
    # Keras also lists state flatly under `variables`, beside the weights.
    owners = [child for node in children for name, child in node.items() if _STATE_OWNER.fullmatch(name)]
    pending, state = list(owners), set(owners)
    while pending:
        fresh = set(children[pending.pop()].values()) - state
        state |= fresh
        pending += fresh
    return found - state


def _add_optimizer_state(source: Source, nodes: Any, optimizers: list[int]) -> None:
    for index in optimizers[:1]:
        for slot in nodes[index].slot_variables:
            if {slot.original_variable_node_id, slot.slot_variable_node_id} <= source.variables.keys():
                owner = source.slots.setdefault(source.variables[slot.original_variable_node_id], {})
                owner[slot.slot_name] = source.variables[slot.slot_variable_node_id]
        counter = source.children[index].get("_iterations", source.children[index].get("iter"))
        if counter in source.variables:
            source.step = int(source.tensors[source.variables[counter]].read())
        _add_listed_slots(source, source.children[index])


def _add_listed_slots(source: Source, optimizer: dict[str, int]) -> None:
    """Adds the slots that a Keras 3 optimizer keeps in lists beside its list of weights."""
    listed = functools.partial(_listed, source)
    weights = listed(optimizer.get("_trainable_variables"))
    for attribute, slot in (
        ("_momentums", "momentum"),
        ("momentums", "momentum"),
        ("_velocities", "velocity"),
        ("_velocity_hats", "velocity_hat"),
        ("_accumulators", "accumulator"),
        ("_average_gradients", "average_gradient"),
    ):
        for weight, name in zip(weights, listed(optimizer.get(attribute)), strict=False):
            source.slots.setdefault(weight, {})[slot] = name


def _listed(source: Source, node: int | None) -> list[str]:
    items = {} if node is None else source.children[node]
    return [source.variables[items[key]] for key in sorted(items, key=natural_order) if items[key] in source.variables]


def _sequences(source: Source, weights: set[int]) -> list[list[str]]:
    """Returns the lists in which a saved model keeps all of its weights in order."""
    names = {source.variables[index] for index in weights}
    lists = [_listed(source, source.children[0].get(key)) for key in ("weights", "variables")]
    return [[name for name in listed if name in names] for listed in lists if listed]
