"""Rewrites the ops of a step that a bad record makes raise, so that they give a NaN in its place.

A step that raises has lost the old values of its variables, and leaves the other workers in a collective op.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import tensorflow as tf

from tf_hooks.core.tf_internals import graphs, subgraphs

_SCOPE = "tf_hooks_invalid"


def index_limits(function: graphs.Concrete) -> dict[str, int]:
    """Returns by name the labels, and the ids of a table's rows, each with the number that it must be below."""
    limits: dict[str, int] = {}
    for op in function.graph.get_operations():
        limit = _limit_of(op)
        if limit:
            limits[op.inputs[1].name] = min(limit, limits.get(op.inputs[1].name, limit))
    return limits


def _limit_of(op: tf.Operation) -> int | None:
    if op.type == "SparseSoftmaxCrossEntropyWithLogits":
        return op.inputs[0].shape[-1] if op.inputs[0].shape.rank else None
    if op.type not in ("ResourceGather", "GatherV2") or op.get_attr("batch_dims"):
        return None
    if op.type == "ResourceGather":
        shape = subgraphs.shape_of_variable(op.inputs[0])
        return shape[0] if shape.rank else None
    table = op.inputs[0]
    while table.op.type in ("Identity", "Cast"):
        table = table.op.inputs[0]
    is_a_lookup = table.op.type == "ReadVariableOp" and table.shape.rank and tf.get_static_value(op.inputs[2]) == 0
    return table.shape[0] if is_a_lookup else None


def assertions(function: graphs.Concrete) -> list[tf.Operation]:
    """The first input of each is its condition. One about tensors that may be on a device lies in a branch."""
    ops = function.graph.get_operations()
    return [op for op in ops if op.type == "Assert" or (op.type == "If" and op.name.endswith("AssertGuard"))]


def defuse(function: graphs.Concrete, nodes: subgraphs.Nodes, *, for_xla: bool) -> str | None:
    """Changes the `nodes` of a function. Returns the name of a scalar: NaN where one would have raised, and else 0."""
    poisons: list[str] = []
    for name, limit in index_limits(function).items():
        indices = function.graph.get_tensor_by_name(name)
        users = {op.name for op in indices.consumers()}
        safe, poison = _add(nodes, f"{_SCOPE}_{len(poisons)}", indices, functools.partial(_in_range, limit=limit))
        nodes.reroute(name, safe, users)
        poisons.append(poison)
    # XLA drops assertions.
    for op in () if for_xla else assertions(function):
        true, poison = _add(nodes, f"{_SCOPE}_{len(poisons)}", op.inputs[0], _asserted)
        nodes.by_name[op.name].input[0] = true
        poisons.append(poison)
    if not poisons:
        return None
    total = tf.compat.v1.NodeDef(name=_SCOPE, op="AddN", input=poisons)
    total.attr["N"].i, total.attr["T"].type = len(poisons), tf.float32.as_datatype_enum
    nodes.add([total])
    return f"{_SCOPE}:0"


def _in_range(indices: tf.Tensor, limit: int) -> list[tf.Tensor]:
    # A GPU compares int32 on the host.
    wide = tf.cast(indices, tf.int64)
    is_valid = (wide >= 0) & (wide < limit)
    safe = tf.cast(tf.where(is_valid, wide, tf.constant(0, tf.int64)), indices.dtype)
    return [safe, tf.where(tf.reduce_all(is_valid), 0.0, math.nan)]


def _asserted(condition: tf.Tensor) -> list[tf.Tensor]:
    return [tf.logical_or(condition, True), tf.where(tf.reduce_all(condition), 0.0, math.nan)]


def _add(
    nodes: subgraphs.Nodes, scope: str, given: tf.Tensor, build: Callable[[tf.Tensor], list[tf.Tensor]]
) -> list[str]:
    """Adds the ops that `build` makes of a tensor, and returns the names of its results."""
    with tf.Graph().as_default() as graph, tf.name_scope(scope), tf.device(given.device):
        stand_in = tf.raw_ops.Placeholder(dtype=given.dtype, shape=given.shape)
        results = build(stand_in)
    new = [node for node in graph.as_graph_def().node if node.name != stand_in.op.name]
    for node in new:
        node.input[:] = [given.name if source == stand_in.op.name else source for source in node.input]
    nodes.add(new)
    return [result.name for result in results]
