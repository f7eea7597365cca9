"""Rewrites `v.assign(v + x)`, which is how Keras 3 counts, as one op that loses nothing when workers run it at once."""

from __future__ import annotations

import tensorflow as tf

from tf_hooks.core.tf_internals import graphs, subgraphs

_WRITES = {"AddV2": "AssignAddVariableOp", "Sub": "AssignSubVariableOp"}


def rewrite(function: graphs.Concrete, nodes: subgraphs.Nodes) -> None:
    """Changes the `nodes` of a function."""
    for writers in subgraphs.writers_by_handle(function).values():
        for write in writers:
            total = _source_of(write.inputs[1]) if write.type == "AssignVariableOp" else None
            if total is None or total.type not in _WRITES or total.outputs[0].dtype.is_unsigned:
                continue
            orders = [total.inputs, total.inputs[::-1]] if total.type == "AddV2" else [total.inputs]
            for old, change in orders:
                is_whole = change.shape.is_fully_defined() and change.shape == old.shape
                if is_whole and _is_the_value_before(_source_of(old), write, writers):
                    node = nodes.by_name[write.name]
                    node.op, node.input[1] = _WRITES[total.type], change.name
                    node.attr.pop("validate_shape", None)
                    break


def _source_of(tensor: tf.Tensor) -> tf.Operation:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor.op


def _is_the_value_before(read: tf.Operation, write: tf.Operation, writers: list[tf.Operation]) -> bool:
    if read.type != "ReadVariableOp" or read.inputs[0] is not write.inputs[0]:
        return False
    return not any(graphs.number_of(read) < graphs.number_of(other) < graphs.number_of(write) for other in writers)
