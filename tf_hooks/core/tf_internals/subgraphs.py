"""Parts of a traced function, to be put into another trace."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import auto_control_deps_utils, op_def_registry
from tensorflow.python.ops import handle_data_util

from tf_hooks.core.tf_internals.graphs import Concrete

# Stateful ops that can run once more unnoticed, if the variables are put back.
_REPEATABLE = re.compile(
    r"\w*Variable(Op|Shape)|Resource(Gather|Scatter|Apply|SparseApply|StridedSlice)\w*|LookupTable(Find|Size)\w*"
    r"|Collective\w+|Nccl\w+|Assert|CheckNumerics\w*|If|Case|While|StatefulPartitionedCall"
)
_IDENTITIES = ("Identity", "IdentityN")
_READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "Assert")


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


def _is_stateful(op_type: str) -> bool:
    definition = op_def_registry.get(op_type)
    return definition is not None and definition.is_stateful


def may_write(op_type: str) -> bool:
    return _is_stateful(op_type) and op_type not in _READS


def _is_repeatable(op_type: str) -> bool:
    return not _is_stateful(op_type) or bool(_REPEATABLE.fullmatch(op_type))


class Nodes:
    """The graph of a concrete function, to be cut up."""

    def __init__(self, function: Concrete) -> None:
        self._function = function
        self._whole = function.graph.as_graph_def()
        self.by_name = {node.name: node for node in self._whole.node}
        self.library = {one.signature.name: one for one in self._whole.library.function}
        self._placeholders = {tensor.op.name for tensor in function.inputs}

    @property
    def names(self) -> set[str]:
        return set(self.by_name)

    def leading_to(self, names: Iterable[str]) -> set[str]:
        """Returns these nodes, and all that must run before them."""
        return _closure(names, lambda name: filter(self.by_name.__contains__, map(node_of, self.by_name[name].input)))

    def add(self, nodes: Iterable[Any]) -> None:
        for node in nodes:
            self._whole.node.append(node)
            self.by_name[node.name] = self._whole.node[-1]

    def reroute(self, old: str, new: str, users: Iterable[str]) -> None:
        """Has some nodes take another tensor."""
        for node in map(self.by_name.__getitem__, users):
            node.input[:] = [new if _in_full(source) == old else source for source in node.input]

    def collectives(self) -> list[str]:
        """Returns the nodes that wait for another device or worker, themselves or in a function that they call."""
        library = self.library

        def holds_one(node: Any) -> bool:
            called = _closure(_called([node], library), lambda name: _called(library[name].node_def, library))
            nodes = [node, *(inner for name in called for inner in library[name].node_def)]
            return any(one.op.startswith(("Collective", "Nccl")) for one in nodes)

        return [node.name for node in self._whole.node if holds_one(node)]

    def constants_among(self, names: Iterable[str]) -> set[str]:
        return {name for name in names if self.by_name[name].op == "Const" and not self.by_name[name].input}

    def large_floats_among(self, names: Iterable[str], small: int) -> dict[str, tf.DType]:
        """Returns the types of the tensors that may have more values than `small`, also under their other names."""
        find, traced = (
            self._function.graph.get_tensor_by_name,
            {op.name for op in self._function.graph.get_operations()},
        )

        def aliases(name: str) -> Iterator[str]:
            for op in find(name).consumers():
                if op.type in _IDENTITIES:
                    yield from (new.name for old, new in zip(op.inputs, op.outputs, strict=True) if old.name == name)

        tensors = map(find, _closure((name for name in names if ":" in name and node_of(name) in traced), aliases))
        floats = [one for one in tensors if one.dtype.is_floating]
        return {one.name: one.dtype for one in floats if (one.shape.num_elements() or math.inf) > small}

    def part(self, names: Collection[str]) -> Subgraph:
        graph = tf.compat.v1.GraphDef(versions=self._whole.versions)
        graph.node.extend(
            node for node in self._whole.node if node.name in names and node.name not in self._placeholders
        )
        for node in graph.node:
            # It may name a node that is left out. Ops on a variable go to its device anyway.
            if "_class" in node.attr:
                del node.attr["_class"]
        library = self.library
        called = _closure(_called(graph.node, library), lambda name: _called(library[name].node_def, library))
        graph.library.function.extend(library[name] for name in sorted(called))
        return Subgraph(graph)

    def inputs_from(self, arguments: Sequence[tf.Tensor], used: Collection[str]) -> dict[str, tf.Tensor]:
        """Returns, inside another trace, what stands for those of the function's placeholders that are `used`."""
        graph = tf.compat.v1.get_default_graph()
        pairs = zip(self._function.inputs, (*arguments, *self._function.captured_inputs), strict=True)
        return {inside.name: graph.capture(outside) for inside, outside in pairs if inside.op.name in used}


class Subgraph:
    """Some nodes of a graph. Tensors go by their names there, and an op that others wait for by `^name`."""

    def __init__(self, graph: Any) -> None:
        self.graph = graph

    @property
    def needs(self) -> set[str]:
        """What it takes from outside."""
        own = {node.name for node in self.graph.node}
        return {_in_full(source) for node in self.graph.node for source in node.input if node_of(source) not in own}

    def take_in_turn(self, tensors: Mapping[str, tf.DType]) -> None:
        """Holds back each of these inputs until the writes that were traced before its first use, on that device."""
        # By device, those since an input was last held back. An op that names no device may be on any.
        writes: dict[str, list[str]] = collections.defaultdict(list)
        held_back: dict[str, str] = {}
        for node in list(self.graph.node):
            for index, source in enumerate(map(_in_full, node.input)):
                if source in tensors and source not in held_back and node.op not in _IDENTITIES:
                    held_back[source] = name = f"{source.replace(':', '_')}/in_turn"
                    gate = self.graph.node.add(name=name, op="Identity", input=[source, *writes.pop(node.device, ())])
                    gate.attr["T"].type = tensors[source].as_datatype_enum
                node.input[index] = held_back.get(source, node.input[index])
            if may_write(node.op):
                for device in {node.device, ""}:
                    writes[device].append(f"^{node.name}")

    def put_writes_between(self, start: str, end: str) -> None:
        """Has each write wait for the input `start`, and adds `end`, which waits for them. Each is a `^name`."""
        writes = [node for node in self.graph.node if may_write(node.op)]
        for node in writes:
            node.input.append(start)
        self.graph.node.add(name=node_of(end), op="NoOp", input=[f"^{node.name}" for node in writes])

    @property
    def op_types(self) -> set[str]:
        bodies = (self.graph.node, *(function.node_def for function in self.graph.library.function))
        return {node.op for body in bodies for node in body}

    def add_to_the_trace(self, given: Mapping[str, tf.Tensor], wanted: Iterable[str]) -> dict[str, tf.Tensor]:
        """Returns what was `given`, with the `wanted` tensors."""
        computed = [name for name in dict.fromkeys(wanted) if name not in given]
        input_map = {name: given[name] for name in self.needs if name in given}
        elements = tf.graph_util.import_graph_def(
            self.graph, input_map, [name.lstrip("^") for name in computed] or None
        )
        found = dict(zip(computed, elements or (), strict=True))
        return {**given, **{name: _as_tensor(element) for name, element in found.items()}}


def _as_tensor(element: tf.Tensor | tf.Operation) -> tf.Tensor:
    """An import can wait only for the op behind a tensor."""
    if isinstance(element, tf.Operation):
        with tf.control_dependencies([element]):
            return tf.constant(0)
    return element


def _in_full(source: str) -> str:
    return source if ":" in source or source.startswith("^") else f"{source}:0"


def node_of(source: str) -> str:
    return source.lstrip("^").partition(":")[0]


def leading_to(function: Concrete, tensors: Sequence[tf.Tensor]) -> Callable[[list[tf.Tensor]], list[tf.Tensor]] | None:
    """Returns a function, to be traced, from a concrete function's arguments to `tensors` of its graph.

    Returns None if that would draw from a stateful random op, call Python or have any other effect but on variables.
    """
    nodes = Nodes(function)
    needed = nodes.leading_to(tensor.op.name for tensor in tensors)
    part = nodes.part(needed)
    if not all(map(_is_repeatable, part.op_types)):
        return None

    def run(arguments: list[tf.Tensor]) -> list[tf.Tensor]:
        found = part.add_to_the_trace(nodes.inputs_from(arguments, needed), (tensor.name for tensor in tensors))
        return [found[tensor.name] for tensor in tensors]

    return run


def shape_of_variable(handle: tf.Tensor) -> tf.TensorShape:
    described = handle_data_util.get_resource_handle_data(handle).shape_and_type
    return tf.TensorShape(described[0].shape if described else None)


def writers_by_handle(function: Concrete) -> dict[int, list[tf.Operation]]:
    """Returns the ops that may write to each resource that a function captures, by the id of its handle."""
    written: dict[tf.Operation, Any] = {}
    found = {}
    for outer, inside in function.graph.captures:
        if outer.dtype == tf.resource:
            for op in inside.consumers():
                if op not in written:
                    written[op] = auto_control_deps_utils.get_read_write_resource_inputs(op)[1]
            found[id(outer)] = [op for op in inside.consumers() if inside in written[op]]
    return found
