"""The private names of TensorFlow that we use, and the check that a library still has those of its table."""

from __future__ import annotations

import functools
import inspect
import pkgutil
from collections.abc import Iterable, Iterator, Mapping

import tensorflow as tf

from tf_hooks.common import log
from tf_hooks.core.tf_internals import patches

_NEWEST = (2, 22)
_DATA, _DISTRIBUTE = "tensorflow.python.data.ops", "tensorflow.python.distribute"

#: By the class or module that has them.
TENSORFLOW = {
    f"{_DATA}.dataset_ops:DatasetV2": "_functions _inputs _variant_tensor_attr",
    f"{_DATA}.dataset_ops": "_OptionsDataset",
    f"{_DATA}.map_op": "_MapDataset _ParallelMapDataset",
    f"{_DATA}.prefetch_op": "_PrefetchDataset",
    f"{_DATA}.zip_op": "_ZipDataset",
    f"{_DATA}.batch_op:_BatchDataset": "_batch_size _input_dataset _name",
    f"{_DATA}.cache_op:CacheDataset": "_filename",
    f"{_DATA}.from_tensor_slices_op:_TensorSliceDataset": "_tensors",
    f"{_DATA}.interleave_op:_ParallelInterleaveDataset": (
        "_block_length _buffer_output_elements _cycle_length _prefetch_input_elements"
    ),
    f"{_DATA}.iterator_ops:OwnedIterator": "_iterator_resource",
    f"{_DATA}.map_op:_ParallelMapDataset": (
        "_deterministic _map_func _num_parallel_calls _preserve_cardinality _use_inter_op_parallelism"
    ),
    f"{_DATA}.readers:TFRecordDatasetV2": "_impl _num_parallel_reads",
    f"{_DATA}.shard_op:_ShardDataset": "_index",
    f"{_DATA}.shuffle_op:_ShuffleDataset": "_buffer_size _reshuffle_each_iteration _seed _seed2",
    f"{_DATA}.structured_function:StructuredFunctionWrapper": "_func",
    f"{_DATA}.take_op:_TakeDataset": "_count",
    f"{_DISTRIBUTE}.collective_all_reduce_strategy:CollectiveAllReduceExtended": (
        "_cluster_spec _cross_device_ops _host_cross_device_ops _id_in_cluster _num_workers _use_merge_call"
    ),
    f"{_DISTRIBUTE}.coordinator.cluster_coordinator": "_is_ps_failure _is_worker_failure",
    f"{_DISTRIBUTE}.coordinator.cluster_coordinator:ClusterCoordinator": "_cluster",
    f"{_DISTRIBUTE}.cross_device_ops:CollectiveAllReduce": "_launchers",
    f"{_DISTRIBUTE}.cross_device_utils:CollectiveReplicaLauncher": "_ordering_token",
    f"{_DISTRIBUTE}.input_lib": "_create_per_replica _get_value_or_dummy",
    f"{_DISTRIBUTE}.input_lib:DistributedDataset": (
        "_cardinality _cloned_datasets _element_spec _options _original_dataset"
    ),
    f"{_DISTRIBUTE}.input_lib:DistributedDatasetsFromFunction": "_datasets",
    f"{_DISTRIBUTE}.input_lib:DistributedIterator": (
        "_enable_get_next_as_optional _input_workers _iterators _reorder_replicas _replica_order _strategy"
    ),
    f"{_DISTRIBUTE}.parameter_server_strategy_v2:ParameterServerStrategyV2": "_extended _should_use_with_coordinator",
    f"{_DISTRIBUTE}.parameter_server_strategy_v2:ParameterServerStrategyV2Extended": (
        "_batch_reduce_to _call_for_each_replica _container_strategy _create_variable "
        "_distribute_datasets_from_function _experimental_distribute_dataset _local_results _num_ps "
        "_num_replicas_in_sync _reduce _reduce_to _replica_ctx_all_reduce _resource_creator_scope _update"
    ),
    f"{_DISTRIBUTE}.values:DistributedVariable": "_get_cross_replica",
    f"{_DISTRIBUTE}.values:PerReplicaSpec": "_value_specs",
    "tensorflow.python.eager.context:Context": "_rng",
    "tensorflow.python.eager.polymorphic_function.concrete_function:ConcreteFunction": "_call_flat",
    "tensorflow.python.eager.polymorphic_function.polymorphic_function:Function": "_jit_compile",
    "tensorflow.python.framework.ops:EagerTensor": "_id _numpy",
    "tensorflow.python.framework.ops:Graph": "_distribution_strategy_stack _variable_creator_stack",
    "tensorflow.python.framework.errors_impl:OpError": "_message",
    "tensorflow.python.framework.ops:Operation": "_gradient_function",
    "tensorflow.python.ops.control_flow_util_v2": "_DISABLE_LOWER_USING_SWITCH_MERGE",
    "tensorflow.python.ops.lookup_ops:DenseHashTable": "_create_resource _deleted_key _empty_key _value_shape",
    "tensorflow.python.ops.resource_variable_ops": "_UnreadVariable",
    "tensorflow.python.ops.resource_variable_ops:BaseResourceVariable": (
        "_distribute_strategy _handle _read_variable_op _restore_from_tensors _serialize_to_tensors _shape "
        "_shared_name _unique_id"
    ),
    "tensorflow.python.ops.script_ops": "_py_funcs",
    "tensorflow.python.ops.script_ops:FuncRegistry": "_funcs",
    "tensorflow.python.training.optimizer:Optimizer": "_non_slot_variables _slots",
}
#: Only some of the versions that we support have these.
OPTIONAL = "_force_synchronous _use_unbounded_threadpool"


@functools.cache
def check_tensorflow() -> None:
    """pip cannot hold TensorFlow to a version, since that comes under several names."""
    require(TENSORFLOW, f"TensorFlow {tf.__version__}")
    if version_of(tf.__version__) > _NEWEST:
        log.event(f"TensorFlow {tf.__version__} is newer than any that tf_hooks was tested with: {patches.SUPPORTED}.")


def version_of(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(".")[:2]))


def require(table: Mapping[str, str], installed: str) -> None:
    """Raises one error for all the names that a library lacks."""
    missing = [f"{owner}.{name}" for owner, names in table.items() for name in _missing(owner, names.split())]
    if missing:
        raise patches.unsupported(", ".join(missing), installed)


def _missing(path: str, names: Iterable[str]) -> list[str]:
    """An instance's attribute counts as there if the code of its class names it. No instance is made."""
    try:
        owner = pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return list(names)
    lacking = [name for name in names if not hasattr(owner, name)]
    in_its_code = set(_names_in_the_code_of(owner)) if lacking and inspect.isclass(owner) else set()
    return [name for name in lacking if name not in in_its_code]


def _names_in_the_code_of(kind: type) -> Iterator[str]:
    members = [member for base in kind.__mro__ for member in vars(base).values()]
    functions = [member.fget if isinstance(member, property) else member for member in members]
    for function in filter(inspect.isfunction, functions):
        code = getattr(inspect.unwrap(function), "__code__", function.__code__)
        yield from (*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str)))
