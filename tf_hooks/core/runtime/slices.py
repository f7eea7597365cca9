"""The part of a traced function that some of its tensors depend on, as a function of its own."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from tf_hooks.core.runtime.graphs import Concrete

# Stateful ops that can run once more unnoticed, if the variables are put back.
_REPEATABLE = re.compile(
    r"\w*Variable(Op|Shape)|Resource(Gather|Scatter|Apply|SparseApply|StridedSlice)\w*|LookupTable(Find|Size)\w*"
    r"|Collective\w+|Nccl\w+|Assert|CheckNumerics\w*|If|Case|While|StatefulPartitionedCall"
)


def _closure(names: Iterable[str], neighbours: Callable[[str], Iterable[str]]) -> set[str]:
    found, pending = set(), list(names)
    while pending:
        name = pending.pop()
        if name not in found:
            found.add(name)
            pending += neighbours(name)
    return found


def _called(nodes: Iterable[Any], library: dict[str, Any]) -> Iterator[str]:
    for node in nodes:
        functions = (function for value in node.attr.values() for function in (value.func, *value.list.func))
        yield from filter(library.__contains__, (node.op, *(function.name for function in functions)))


def _is_repeatable(op_type: str) -> bool:
    definition = op_def_registry.get(op_type)
    return definition is None or not definition.is_stateful or bool(_REPEATABLE.fullmatch(op_type))


def leading_to(function: Concrete, tensors: Sequence[tf.Tensor]) -> Callable[[list[tf.Tensor]], list[tf.Tensor]] | None:
    """Returns a function, to be traced, from a concrete function's arguments to `tensors` of its graph.

    Returns None if that would draw from a stateful random op, call Python or have any other effect but on variables.
    """
    whole = function.graph.as_graph_def()
    nodes = {node.name: node for node in whole.node}
    library = {one.signature.name: one for one in whole.library.function}
    needed = _closure(
        (tensor.op.name for tensor in tensors),
        lambda name: (source.lstrip("^").partition(":")[0] for source in nodes[name].input),
    )
    placeholders = {tensor.op.name for tensor in function.inputs}
    part = tf.compat.v1.GraphDef(versions=whole.versions)
    part.node.extend(node for node in whole.node if node.name in needed and node.name not in placeholders)
    for node in part.node:
        # It may name a node that is left out. Ops on a variable go to its device anyway.
        if "_class" in node.attr:
            del node.attr["_class"]
    called = _closure(_called(part.node, library), lambda name: _called(library[name].node_def, library))
    part.library.function.extend(library[name] for name in sorted(called))
    op_types = {node.op for body in (part.node, *(library[name].node_def for name in called)) for node in body}
    if not all(map(_is_repeatable, op_types)):
        return None

    def run(arguments: list[tf.Tensor]) -> list[tf.Tensor]:
        graph = tf.compat.v1.get_default_graph()
        pairs = zip(function.inputs, (*arguments, *function.captured_inputs), strict=True)
        given = {inside.name: graph.capture(outside) for inside, outside in pairs if inside.op.name in needed}
        computed = [tensor.name for tensor in tensors if tensor.name not in given]
        if computed:
            used = {source if ":" in source else f"{source}:0" for node in part.node for source in node.input}
            input_map = {name: tensor for name, tensor in given.items() if name in used}
            given.update(zip(computed, tf.graph_util.import_graph_def(part, input_map, computed), strict=True))
        return [given[tensor.name] for tensor in tensors]

    return run
