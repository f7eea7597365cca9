"""The graph of a dataset: the seeds of its shuffles, and copies of it with other seeds or another order of rows."""

from __future__ import annotations

import dataclasses
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from tf_hooks.core.tf_internals.seed_generators import SeedGenerator, Seeds

_Node = Any


def graph_of(variant: tf.Tensor) -> tf.compat.v1.GraphDef | None:
    """Copies all that the dataset holds in memory. Returns None where TensorFlow cannot give a graph."""
    try:
        with tf.device("CPU:0"):
            serialized = tf.raw_ops.DatasetToGraphV2(input_dataset=variant, external_state_policy=1)
    except tf.errors.OpError:
        return None
    return tf.compat.v1.GraphDef.FromString(serialized.numpy())


def bodies_of(graph: tf.compat.v1.GraphDef) -> list[Sequence[_Node]]:
    """Returns its own nodes, and then those of each function in the order of first use, which no process changes."""
    library = {function.signature.name: function.node_def for function in graph.library.function}
    bodies = [graph.node]
    for body in bodies:
        for node in body:
            values = (node.attr[name] for name in sorted(node.attr))
            called = [node.op, *(function.name for value in values for function in (value.func, *value.list.func))]
            bodies += [library.pop(name) for name in called if name in library]
    return bodies


def named_inputs(node: _Node, body: Mapping[str, _Node]) -> dict[str, _Node]:
    """Returns the nodes that feed a node, by the names of its arguments, up to the first argument that is a list."""
    definition, found = op_def_registry.get(node.op), {}
    for argument, source in zip(definition.input_arg if definition else (), node.input, strict=False):
        if argument.number_attr or argument.type_list_attr:
            break
        if source.partition(":")[0] in body:
            found[argument.name] = body[source.partition(":")[0]]
    return found


@dataclasses.dataclass
class Shuffle:
    """Whatever decides the order of the rows at random: a dataset op with seeds, or `tf.random.shuffle`."""

    seeds: Seeds
    #: Whether it lies in a function, where it starts from its seeds on each call or pass.
    is_in_a_function: bool
    #: Whether it has a `SeedGenerator`, and whether that gives other seeds each time.
    has_generator: bool = False
    reshuffles: bool = False
    #: Whether a cache in memory keeps what comes of it.
    is_cached: bool = False
    #: Several, where a pipeline uses one dataset twice. Each comes with its inputs.
    uses: list[tuple[_Node, dict[str, _Node]]] = dataclasses.field(default_factory=list, repr=False)


class Copy(NamedTuple):
    dataset: tf.data.Dataset
    #: Those of its shuffles that have one. They must outlive the dataset.
    generators: list[SeedGenerator]


class DatasetGraph:
    def __init__(self, graph: tf.compat.v1.GraphDef, element_spec: Any) -> None:
        self._graph, self._element_spec = graph, element_spec
        #: Whether a shuffle keeps its generator to itself, so that only that of a copy can be read.
        self.hides_generators = _give_generators_handles(graph)
        self._nodes = {node.name: node for node in graph.node}
        self.shuffles = self._find_shuffles()

    @classmethod
    def of(cls, dataset: tf.data.Dataset) -> DatasetGraph | None:
        graph = graph_of(tf.data.experimental.to_variant(dataset))
        return None if graph is None else cls(graph, dataset.element_spec)

    def _find_shuffles(self) -> list[Shuffle]:
        found: dict[object, Shuffle] = {}
        cached = self._before(inputs["input_dataset"] for inputs in self._caches() if not _value(inputs["filename"]))
        for depth, body in enumerate(bodies_of(self._graph)):
            by_name = {node.name: node for node in body}
            for node in body:
                inputs = named_inputs(node, by_name)
                seeds = _seeds_of(node, inputs)
                if seeds is None:
                    continue
                shuffle, key = Shuffle(seeds, depth > 0), (depth, node.name)
                if depth == 0 and "seed_generator" in inputs:
                    key = depth, _handle(inputs["seed_generator"]).name
                    shuffle.has_generator, shuffle.is_cached = True, node.name in cached
                    shuffle.reshuffles = any(value.b for name, value in node.attr.items() if "each_iteration" in name)
                found.setdefault(key, shuffle).uses.append((node, inputs))
        return list(found.values())

    def _caches(self) -> Iterator[dict[str, _Node]]:
        return (named_inputs(node, self._nodes) for node in self._graph.node if node.op.startswith("CacheDataset"))

    def _before(self, nodes: Iterable[_Node]) -> set[str]:
        found, pending = set(), [node.name for node in nodes]
        while pending:
            name = pending.pop()
            if name not in found:
                found.add(name)
                pending += [source.lstrip("^").partition(":")[0] for source in self._nodes[name].input]
        return found

    @property
    def caches_to_a_file(self) -> bool:
        return any(_value(inputs["filename"]) for inputs in self._caches())

    def generators(self) -> list[SeedGenerator]:
        """Returns the dataset's own."""
        inputs = [shuffle.uses[0][1] for shuffle in self.shuffles if shuffle.has_generator]
        return [SeedGenerator.behind(one["seed_generator"].attr["value"].tensor) for one in inputs]

    # Changes for the copies that follow.

    def reorder_rows(self, order: np.ndarray) -> bool:
        """Takes each tensor that is sliced into as many rows in this order. Returns whether all could be."""
        sliced = [node for node in self._graph.node if node.op == "TensorSliceDataset"]
        sources = [self._nodes[source.partition(":")[0]] for node in sliced for source in node.input]
        tensors = [node.attr["value"].tensor for node in sources if node.op == "Const"]
        tensors = [tensor for tensor in tensors if tensor.tensor_shape.dim[0].size == len(order)]
        if not tensors or any(tensor.dtype == tf.variant.as_datatype_enum for tensor in tensors):
            return False
        for tensor in tensors:
            with tf.device("CPU:0"):
                rows = tf.gather(tf.io.parse_tensor(tensor.SerializeToString(), tensor.dtype), order)
                tensor.ParseFromString(tf.io.serialize_tensor(rows).numpy())
        return True

    def make_deterministic(self) -> None:
        for body in bodies_of(self._graph):
            for node in body:
                if "deterministic" in node.attr:
                    node.attr["deterministic"].s = b"true"

    def use_new_caches(self) -> None:
        """A cache whose resource cannot be found makes one of its own."""
        for inputs in self._caches():
            if "cache" in inputs:
                _handle(inputs["cache"]).name = uuid.uuid4().hex

    def copy(self, seeds: Sequence[Seeds]) -> Copy:
        """Returns the dataset with these seeds for its shuffles, and with generators that have given nothing yet."""
        generators = []
        for shuffle, its_seeds in zip(self.shuffles, seeds, strict=True):
            handle = None
            if shuffle.has_generator:
                generators.append(SeedGenerator.new(its_seeds, reshuffles=shuffle.reshuffles))
                handle = _handle_of(generators[-1])
            for node, inputs in shuffle.uses:
                _set_seeds(node, inputs, its_seeds)
                if handle is not None:
                    _handle(inputs["seed_generator"]).CopyFrom(handle)
        with tf.device("CPU:0"):
            variant = tf.raw_ops.DatasetFromGraph(graph_def=self._graph.SerializeToString())
        return Copy(tf.data.experimental.from_variant(variant, self._element_spec), generators)


def _give_generators_handles(graph: tf.compat.v1.GraphDef) -> bool:
    """Turns each op of `shuffle_and_repeat` into its later form. Returns whether there was any."""
    nodes = [node for node in graph.node if node.op == "ShuffleAndRepeatDataset"]
    for node in nodes:
        handle = graph.node.add(name=f"{node.name}/seed_generator", op="Const")
        handle.attr["dtype"].type = handle.attr["value"].tensor.dtype = tf.resource.as_datatype_enum
        handle.attr["value"].tensor.resource_handle_val.add(name=handle.name)
        node.op += "V2"
        node.input.append(handle.name)
    return bool(nodes)


def _value(constant: _Node) -> Any:
    return tf.make_ndarray(constant.attr["value"].tensor).item()


def _handle(constant: _Node) -> Any:
    return constant.attr["value"].tensor.resource_handle_val[0]


def _handle_of(generator: SeedGenerator) -> Any:
    graph = DatasetGraph.of(generator.stage)
    assert graph is not None
    return _handle(graph.shuffles[0].uses[0][1]["seed_generator"])


def _seeds_of(node: _Node, inputs: Mapping[str, _Node]) -> Seeds | None:
    """Returns None too where a function computes them."""
    if node.op == "RandomShuffle":
        return node.attr["seed"].i, node.attr["seed2"].i
    if "Dataset" in node.op and all(name in inputs and inputs[name].op == "Const" for name in ("seed", "seed2")):
        return _value(inputs["seed"]), _value(inputs["seed2"])
    return None


def _set_seeds(node: _Node, inputs: Mapping[str, _Node], seeds: Seeds) -> None:
    for name, seed in zip(("seed", "seed2"), seeds, strict=True):
        if node.op == "RandomShuffle":
            node.attr[name].i = seed
        else:
            inputs[name].attr["value"].tensor.CopyFrom(tf.make_tensor_proto(seed, tf.int64))
