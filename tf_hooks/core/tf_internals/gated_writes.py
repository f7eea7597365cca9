"""Rewrites a graph for XLA, such that it writes to its variables only if one boolean is true.

Each write chooses between its result and the old value. XLA fuses that into the update, which stays in place.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, MutableSequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from tf_hooks.core.tf_internals import subgraphs

#: The name under which a rewritten graph needs the boolean.
GATE = "tf_hooks_gate:0"
_ARGUMENT = "tf_hooks_gate"
# By the op that writes, the one that gives the new value.
_DENSE = {"AssignVariableOp": None, "AssignAddVariableOp": "AddV2", "AssignSubVariableOp": "Sub"}
_SPARSE = tuple(f"ResourceScatter{kind}" for kind in ("Add", "Sub", "Mul", "Div", "Min", "Max", "Update"))
# By the op that calls functions, the attributes that name those.
_CALLS = {"If": ("then_branch", "else_branch"), "StatefulPartitionedCall": ("f",)}


def can_be_gated(nodes: subgraphs.Nodes, name: str) -> bool:
    """Returns whether `gate` would reach all that a node writes."""
    return _can_be_gated(nodes.by_name[name], nodes.library)


def _can_be_gated(node: Any, library: dict[str, Any]) -> bool:
    if node.op in _CALLS:
        functions = [library[node.attr[key].func.name] for key in _CALLS[node.op]]
        return all(_can_be_gated(inner, library) for function in functions for inner in function.node_def)
    return node.op in (*_DENSE, *_SPARSE) or not (node.op in library or subgraphs.may_write(node.op))


def gate(part: subgraphs.Subgraph) -> None:
    """Has each write that `can_be_gated` depend on `GATE`."""
    functions = part.graph.library.function
    known = len(functions)
    _Rewriter(part.graph.library).rewrite(part.graph.node, GATE)
    for function in functions[known:]:
        context.context().add_function_def(function)
        weakref.finalize(part, context.remove_function, function.signature.name).atexit = False


class _Rewriter:
    def __init__(self, library: Any) -> None:
        self._library = library
        self._functions = {function.signature.name: function for function in library.function}

    def rewrite(self, nodes: MutableSequence[Any], gate: str) -> None:
        for node in list(nodes):
            builder = _Builder(nodes, node, in_a_function=gate == _ARGUMENT)
            if node.op in _DENSE:
                _gate_dense(node, gate, builder)
            elif node.op in _SPARSE:
                _gate_sparse(node, gate, builder)
            elif node.op in _CALLS:
                self._gate_call(node, gate)

    def _gate_call(self, node: Any, gate: str) -> None:
        for key in _CALLS[node.op]:
            node.attr[key].func.name = self._gated(node.attr[key].func.name)
        node.attr["Tin"].list.type.append(tf.bool.as_datatype_enum)
        node.input.insert(len(node.input) - len(_controls_of(node)), gate)

    def _gated(self, name: str) -> str:
        """Returns the name of a copy of a function, whose last argument is the boolean."""
        new_name = f"{name}_gated"
        if new_name not in self._functions:
            function = self._functions[new_name] = self._library.function.add()
            function.CopyFrom(self._functions[name])
            function.signature.name = new_name
            function.signature.input_arg.add(name=_ARGUMENT, type=tf.bool.as_datatype_enum)
            if "_input_shapes" in function.attr:
                function.attr["_input_shapes"].list.shape.add()
            self.rewrite(function.node_def, _ARGUMENT)
        return new_name


class _Builder:
    """Adds nodes that lead to a write, and wait for whatever it waits for."""

    def __init__(self, nodes: Any, write: Any, *, in_a_function: bool) -> None:
        self._nodes, self._write, self._in_a_function = nodes, write, in_a_function

    def add(self, op: str, output: str, inputs: Iterable[str], **attributes: Any) -> str:
        """Returns the name of the new tensor. `output` is what the op's definition calls it."""
        name = f"{self._write.name}/gate/{op}"
        node = self._nodes.add(name=name, op=op, input=[*inputs, *_controls_of(self._write)], device=self._write.device)
        for key, value in attributes.items():
            node.attr[key].CopyFrom(value)
        return f"{name}:{output}:0" if self._in_a_function else name


def _controls_of(node: Any) -> list[str]:
    return [source for source in node.input if source.startswith("^")]


def _gate_dense(node: Any, gate: str, builder: _Builder) -> None:
    dtype, (handle, new) = node.attr["dtype"], node.input[:2]
    old = builder.add("ReadVariableOp", "value", [handle], dtype=dtype)
    arithmetic = _DENSE[node.op]
    if arithmetic is not None:
        new = builder.add(arithmetic, "z", [old, new], T=dtype)
    else:
        # Of `a * b + c * d` the compiler rounds only one product, and with the choice fused in it may take the other.
        dtypes = tf.compat.v1.AttrValue(list={"type": [dtype.type]})
        new = builder.add("XlaOptimizationBarrier", "output", [new], T=dtypes)
    node.op, node.input[1] = "AssignVariableOp", builder.add("SelectV2", "output", [gate, new, old], T=dtype)


def _gate_sparse(node: Any, gate: str, builder: _Builder) -> None:
    """XLA drops an update whose row is out of range."""
    dtype = node.attr["Tindices"]
    minus_one = tf.compat.v1.AttrValue(tensor=tf.make_tensor_proto(-1, tf.as_dtype(dtype.type)))
    nowhere = builder.add("Const", "output", [], dtype=dtype, value=minus_one)
    node.input[1] = builder.add("SelectV2", "output", [gate, node.input[1], nowhere], T=dtype)
