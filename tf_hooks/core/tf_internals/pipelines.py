"""What a `tf.data` pipeline is made of."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import tensorflow as tf
from tensorflow.python.ops import script_ops

from tf_hooks.core.tf_internals import dataset_graphs, graphs, resources
from tf_hooks.core.tf_internals.seed_generators import Seeds

#: What a part of a pipeline decides: the rows that there are, which of them are used, what is made of each, their
#: order, or only how fast they come.
Role = Literal["rows", "selection", "transform", "order", "tuning"]

_ROLES_OF_STAGES: dict[str, Role] = {
    "Map": "transform",
    "ParseExample": "transform",
    "Shuffle": "order",
    **dict.fromkeys(("Prefetch", "Options", "Cache", "Snapshot", "AssertCardinality"), "tuning"),
}
_ROLES_OF_ARGUMENTS: dict[str, Role] = {
    **dict.fromkeys(("_cycle_length", "_block_length", "_num_parallel_reads"), "order"),
    **dict.fromkeys(("_num_parallel_calls", "_deterministic", "_buffer_output_elements"), "tuning"),
    **dict.fromkeys(("_prefetch_input_elements", "_use_inter_op_parallelism", "_preserve_cardinality"), "tuning"),
    **dict.fromkeys(("_force_synchronous", "_use_unbounded_threadpool"), "tuning"),
}
_NO_ARGUMENTS = ("_variant_tensor_attr", "_name", "_seed", "_seed2")
_READERS = ("ReadFile", "MatchingFiles", "Record", "TextLine", "Csv", "CSV", "Sql", "Load", "PyFunc")


class PipelinePart(NamedTuple):
    role: Role
    #: A tensor, or a name or a number as text.
    value: tf.Tensor | str


class Split(NamedTuple):
    #: Whether the order of the rows in memory counts.
    by_row_order: bool
    #: The shuffles, each with the seeds that the script has given it.
    shuffles: list[tuple[tf.data.Dataset, Seeds]]


class _Graph(NamedTuple):
    """A function of a stage, or a dataset that only TensorFlow can look into."""

    stage: tf.data.Dataset
    nodes: tf.compat.v1.GraphDef


class Pipeline:
    """A dataset and all those that it is made from, as far as Python still knows them.

    Args:
        data: A dataset, a distributed one, or anything else, which has no stages.
    """

    def __init__(self, data: Any) -> None:
        ends = [data]
        #: Whether it was made by `distribute_datasets_from_function`, so that its batches are one replica's.
        self.is_by_replica = isinstance(data, tf.distribute.DistributedDataset) and hasattr(data, "_datasets")
        if isinstance(data, tf.distribute.DistributedDataset):
            ends = list(data._datasets) if self.is_by_replica else [getattr(data, "_original_dataset", None)]
        #: The dataset before it was distributed; None where there is not just one.
        self.dataset = ends[0] if len(ends) == 1 and isinstance(ends[0], tf.data.Dataset) else None
        #: The last one first.
        self.stages = _stages_of(ends)

    @functools.cached_property
    def _functions(self) -> list[graphs.Concrete]:
        """Those of its `map`s, `filter`s and the like."""
        return [function for stage in self.stages for function in _functions_of(stage)]

    @functools.cached_property
    def _graphs(self) -> list[_Graph]:
        found = []
        for stage in self.stages:
            found += [_Graph(stage, function.graph.as_graph_def()) for function in _functions_of(stage)]
            inner = map(dataset_graphs.graph_of, _inner_datasets(stage))
            found += [_Graph(stage, nodes) for nodes in inner if nodes is not None]
        return found

    def _nodes(self) -> Iterator[tuple[tf.data.Dataset, Any]]:
        for stage, graph in self._graphs:
            yield from ((stage, node) for body in dataset_graphs.bodies_of(graph) for node in body)

    @functools.cached_property
    def usage(self) -> resources.Usage:
        handles = [handle for function in self._functions for handle in resources.handles_of(function)]
        return resources.Usage(handles, {node.op for _, node in self._nodes()})

    @property
    def has_a_generator(self) -> bool:
        return any("Generator" in op for op in self.usage.op_types)

    def op_named(self, name: str) -> tf.Operation | None:
        """Returns the op of one of its functions that an error names. Where several have the name, it is the first."""
        graphs_in_order = (function.graph for function in reversed(self._functions))
        return next((op for graph in graphs_in_order for op in graph.get_operations() if op.name == name), None)

    # Its variables.

    @functools.cached_property
    def _variables(self) -> list[tf.Variable]:
        by_handle = {id(one.handle): one for function in self._functions for one in function.variables}
        used = dict.fromkeys(id(handle) for function in self._functions for handle in resources.handles_of(function))
        return [by_handle[handle] for handle in used if handle in by_handle]

    @functools.cached_property
    def written_variables(self) -> list[tf.Variable]:
        """Those that making a batch changes, such as the seed of an augmentation layer."""
        return self._written_in(self.stages)

    def _written_in(self, stages: list[tf.data.Dataset]) -> list[tf.Variable]:
        if not self._variables:
            return []
        functions = [function for stage in stages for function in _functions_of(stage)]
        written = {handle for function in functions for handle in graphs.written_handles(function)}
        return [variable for variable in self._variables if id(variable.handle) in written]

    @property
    def only_read_variables(self) -> list[tf.Variable]:
        written = set(map(id, self.written_variables))
        return [variable for variable in self._variables if id(variable) not in written]

    @property
    def variables_written_in_parallel(self) -> list[tf.Variable]:
        return self._written_in(list(filter(_is_parallel, self.stages)))

    @property
    def cached_stages(self) -> list[tf.data.Dataset]:
        """Those that run only until a cache in memory has been filled."""
        caches = [stage for stage in self.stages if _kind(stage) == "Cache"]
        return _stages_of([cache for cache in caches if tf.get_static_value(cache._filename) == b""])

    @property
    def cached_variables(self) -> list[tf.Variable]:
        return self._written_in(self.cached_stages)

    # What is random in it.

    @property
    def may_shuffle(self) -> bool:
        in_a_graph = any(op == "RandomShuffle" or "Dataset" in op for op in self.usage.op_types)
        return in_a_graph or any("_seed" in vars(stage) for stage in self.stages)

    @property
    def shuffle_stages(self) -> list[tuple[tf.data.Dataset, bool]]:
        """Each with whether it has a seed."""
        stages = [stage for stage in self.stages if _kind(stage) == "Shuffle"]
        return [(stage, bool(stage._seed != 0 or stage._seed2 != 0)) for stage in stages]

    @property
    def seeds_of_stages(self) -> list[int]:
        return [int(seed) for stage in self.stages if "_seed" in vars(stage) for seed in (stage._seed, stage._seed2)]

    @property
    def reshuffles(self) -> set[int]:
        """The ids of the stages that give another order each time that they are gone through."""
        return {id(stage) for stage in self.stages if vars(stage).get("_reshuffle_each_iteration")}

    def splits(self) -> Split:
        """Returns what orders the rows that a stage such as `take` then selects by their places, alike in each pass."""
        selecting = [stage for stage in self.stages if _selects_by_place(stage)]
        before = _stages_of(selecting, until=lambda stage: _kind(stage) == "Repeat" or id(stage) in self.reshuffles)
        return _split_of(before)

    def before_shards(self) -> Split:
        """Returns what orders the rows that `shard` deals out."""
        return _split_of(_stages_of([stage for stage in self.stages if _kind(stage) == "Shard"]))

    @property
    def is_deterministic(self) -> bool:
        """False if parallel stages may give their results in any order."""
        if self.dataset is None or graphs.ops_are_deterministic():
            return True
        by_default = "false" if self.dataset.options().deterministic is False else "true"
        chosen = [vars(stage).get("_deterministic", "default") for stage in self.stages if _is_parallel(stage)]
        return all((by_default if choice == "default" else choice) != "false" for choice in chosen)

    @property
    def draws_in_order(self) -> bool:
        """Whether it has a seeded `tf.random` op whose draws only a replay can find again."""
        return any(not _is_parallel(stage) for stage, _ in self._seeded_ops())

    @property
    def seeded_ops_in_parallel(self) -> list[str]:
        return sorted({op for stage, op in self._seeded_ops() if _is_parallel(stage)})

    def _seeded_ops(self) -> list[tuple[tf.data.Dataset, str]]:
        drawing = [(stage, node) for stage, node in self._nodes() if resources.is_random_op(node.op)]
        return [(stage, node.op) for stage, node in drawing if node.attr["seed"].i or node.attr["seed2"].i]

    @property
    def selects_at_random(self) -> bool:
        """Whether a `tf.random` op with no seed decides which rows pass a filter."""
        in_filters = [node for stage, node in self._nodes() if _kind(stage) == "Filter"]
        return any(resources.is_random_op(node.op) and not node.attr["seed2"].i for node in in_filters)

    def python_functions(self, *, stateful_and_in_order: bool = False) -> list[Callable[..., Any]]:
        """Returns those that it calls, such as the generator of `from_generator`."""
        calls = [(stage, node) for stage, node in self._nodes() if "PyFunc" in node.op]
        if stateful_and_in_order:
            calls = [(stage, node) for stage, node in calls if node.op != "PyFuncStateless" and not _is_parallel(stage)]
        nodes = [node for _, node in calls]
        found = [script_ops._py_funcs._funcs.get(node.attr["token"].s.decode()) for node in nodes]
        return [function for function in found if function is not None]

    # What it holds.

    @property
    def batch_size(self) -> int | None:
        stage = None if self.is_by_replica else self._last_batching
        size = None if stage is None else tf.get_static_value(stage._batch_size)
        return None if size is None or size.ndim else int(size)

    @property
    def _last_batching(self) -> tf.data.Dataset | None:
        return next((stage for stage in self.stages if "_batch_size" in vars(stage)), None)

    @property
    def is_cut_for_workers(self) -> bool:
        """Whether `tf.distribute` gives each worker only a part of it, as it does unless it is told otherwise."""
        if self.is_by_replica or self.dataset is None:
            return not self.is_by_replica
        policy = self.dataset.options().experimental_distribute.auto_shard_policy
        return policy not in (tf.data.experimental.AutoShardPolicy.OFF, tf.data.experimental.AutoShardPolicy.HINT)

    @property
    def shard_indices(self) -> list[int]:
        """Those that it has been given in calls of `shard`."""
        return [int(stage._index) for stage in self.stages if _kind(stage) == "Shard"]

    @property
    def bytes_in_memory(self) -> int:
        tensors = [tensor for stage in self.stages for tensor in _tensors_of(stage)]
        return sum(map(_bytes_in, tensors))

    @property
    def reads_files(self) -> bool:
        names = [*map(_kind, self.stages), *self.usage.op_types]
        return any(reader in name for name in names for reader in _READERS)

    @property
    def tables(self) -> list[tf.Tensor]:
        """The handles of what it may look tokens up in."""
        return self.usage.handles if "LookupTableFindV2" in self.usage.op_types else []

    def strings(self) -> set[bytes]:
        tensors = [value for _, value in self.parts() if isinstance(value, tf.Tensor) and value.dtype == tf.string]
        return {string for tensor in tensors for string in tf.reshape(tensor, [-1]).numpy()}

    def parts(self) -> Iterator[PipelinePart]:
        """Yields all that it is built from, but for its seeds."""
        for stage in self.stages:
            yield PipelinePart("tuning", type(stage).__name__)
            yield PipelinePart(_role_of(stage), _kind(stage))
            yield from self._arguments_of(stage)
            for function in _functions_of(stage):
                captured = [one for one in function.graph.external_captures if one.dtype.is_numpy_compatible]
                yield from (PipelinePart(_role_of(stage), tensor) for tensor in captured)
        for stage, graph in self._graphs:
            yield from (PipelinePart(_role_of(stage), value) for value in _contents_of(graph))

    def _arguments_of(self, stage: tf.data.Dataset) -> Iterator[PipelinePart]:
        for name, argument in vars(stage).items():
            role = _ROLES_OF_ARGUMENTS.get(name, _role_of(stage))
            is_a_buffer = name == "_buffer_size" and role != "order"
            # The size of the last batches is a setting of the run.
            if is_a_buffer or (name == "_batch_size" and stage is self._last_batching):
                role = "tuning"
            elif name == "_tensors" and _kind(stage) == "TensorSlice":
                role = "rows"
            for leaf in () if name in _NO_ARGUMENTS else _leaves(argument):
                if isinstance(leaf, str):
                    yield PipelinePart(role, tf.constant(leaf))
                elif isinstance(leaf, (bool, int, float)):
                    yield PipelinePart(role, f"{name} {leaf}")
                elif isinstance(leaf, tf.Tensor) and leaf.dtype != tf.resource and not _holds_datasets(leaf):
                    yield PipelinePart(role, leaf)


def _leaves(argument: Any) -> list[Any]:
    if isinstance(argument, dict):
        argument = list(argument.values())
    if isinstance(argument, (list, tuple)):
        return [leaf for item in argument for leaf in _leaves(item)]
    return [argument]


def _selects_by_place(stage: tf.data.Dataset) -> bool:
    if _kind(stage) == "Take":
        count, length = int(stage._count), int(stage._input_dataset.cardinality())
        return count >= 0 and not 0 <= length <= count
    return _kind(stage) in ("Shard", "Window", "TakeWhile") or (_kind(stage) == "Skip" and int(stage._count) != 0)


def _split_of(stages: list[tf.data.Dataset]) -> Split:
    shuffles = [(stage, (int(stage._seed), int(stage._seed2))) for stage in stages if _kind(stage) == "Shuffle"]
    return Split(any(_kind(stage) == "TensorSlice" for stage in stages), shuffles)


def _stages_of(
    ends: list[Any], until: Callable[[tf.data.Dataset], bool] = lambda stage: False
) -> list[tf.data.Dataset]:
    found: dict[int, tf.data.Dataset] = {}
    pending = list(ends)
    while pending:
        stage = pending.pop()
        if isinstance(stage, tf.data.Dataset) and id(stage) not in found and not until(stage):
            found[id(stage)] = stage
            # A reader's stage that opens each file is none of its inputs.
            pending += [*stage._inputs(), vars(stage).get("_impl")]
    return list(found.values())


def _kind(stage: tf.data.Dataset) -> str:
    name = type(stage).__name__.strip("_").removesuffix("V2").removesuffix("Dataset").removeprefix("Parallel")
    return "Interleave" if name == "FlatMap" else name


def _role_of(stage: tf.data.Dataset) -> Role:
    return _ROLES_OF_STAGES.get(_kind(stage), "selection")


def _is_parallel(stage: tf.data.Dataset) -> bool:
    if graphs.ops_are_deterministic() or "Parallel" not in type(stage).__name__:
        return False
    return bool(tf.get_static_value(vars(stage).get("_num_parallel_calls", 2)) != 1)


def _functions_of(stage: tf.data.Dataset) -> list[graphs.Concrete]:
    return [wrapper.function for wrapper in stage._functions()]


def _tensors_of(stage: tf.data.Dataset) -> list[tf.Tensor]:
    arguments = [argument for name, argument in vars(stage).items() if name not in _NO_ARGUMENTS]
    captured = [tensor for function in _functions_of(stage) for tensor in function.graph.external_captures]
    return [leaf for leaf in _leaves([arguments, captured]) if isinstance(leaf, tf.Tensor)]


def _bytes_in(tensor: tf.Tensor) -> int:
    if tensor.dtype == tf.string:
        return int(tf.reduce_sum(tf.cast(tf.strings.length(tensor), tf.int64)))
    return int(tensor.shape.num_elements() * tensor.dtype.size)


def _holds_datasets(tensor: tf.Tensor) -> bool:
    if tensor.dtype != tf.variant or not tensor.shape.num_elements():
        return False
    try:
        tf.raw_ops.DatasetCardinality(input_dataset=tf.reshape(tensor, [-1])[0])
    except tf.errors.OpError:
        return False
    return True


def _inner_datasets(stage: tf.data.Dataset) -> list[tf.Tensor]:
    """Returns the datasets that a stage holds as tensors. One that a `tf.function` has made is nothing else."""
    if _kind(stage) in ("Variant", "Remote"):
        return [tf.data.experimental.to_variant(stage)]
    return [one for tensor in _tensors_of(stage) if _holds_datasets(tensor) for one in tf.reshape(tensor, [-1])]


def _contents_of(graph: tf.compat.v1.GraphDef) -> Iterator[tf.Tensor | str]:
    """Yields its ops and constants. The names of nodes and functions differ from one process to the next."""
    functions = {function.signature.name for function in graph.library.function}
    for body in dataset_graphs.bodies_of(graph):
        by_name = {node.name: node for node in body}
        inputs = [dataset_graphs.named_inputs(node, by_name) for node in body]
        seeds = {node.name for named in inputs for name, node in named.items() if name.startswith("seed")}
        for node in body:
            if node.op == "Const":
                tensor = node.attr["value"].tensor
                if node.name not in seeds and tf.as_dtype(tensor.dtype).is_numpy_compatible:
                    yield tf.io.parse_tensor(tensor.SerializeToString(), tensor.dtype)
            elif node.op not in functions and node.op not in ("Identity", "NoOp"):
                yield node.op
