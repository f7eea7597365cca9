"""The chief's strategy in a cluster with parameter servers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import distribute_lib, parameter_server_strategy_v2
from tensorflow.python.ops import resource_variable_ops

from tf_hooks.cluster.server_watch import ServerWatch
from tf_hooks.common import log
from tf_hooks.core.tf_internals import part_initializers
from tf_hooks.core.tf_internals.split_variables import Layout, SplitVariable, anywhere

#: A weight of this name is split if it has two axes and this many bytes.
TABLE_NAME, _LEAST_TABLE_BYTES = "embeddings", 2**18
_ATTRIBUTES = ("trainable", "constraint", "synchronization", "aggregation", "distribute_strategy")


class ParameterServerStrategy(tf.distribute.ParameterServerStrategy):
    """Puts variables on the servers. To Keras it is otherwise a strategy with one replica, whose data is on the chief.

    A run gives the traced step to the workers.

    Args:
        resolver: The cluster.
        watch: Looks after the other tasks.
        on_split: Gets the `initial_value` of each variable that is split.
    """

    def __init__(self, resolver: Any, watch: ServerWatch, on_split: Callable[[Any], None]) -> None:
        super().__init__(resolver)
        self.watch = watch
        self._extended = _Extended(self, resolver, on_split)
        # With this, tf_keras would schedule steps and make datasets on the workers by itself.
        self._should_use_with_coordinator = False
        self.coordinator = tf.distribute.coordinator.ClusterCoordinator(self)


def has_servers(strategy: tf.distribute.Strategy) -> bool:
    return isinstance(strategy, ParameterServerStrategy)


def strategy_of(variable: tf.Variable) -> tf.distribute.Strategy | None:
    """Returns None for a variable that is on no server."""
    strategy = vars(variable).get("_distribute_strategy")
    return strategy if has_servers(strategy) else None


class _Extended(parameter_server_strategy_v2.ParameterServerStrategyV2Extended):
    def __init__(self, strategy: ParameterServerStrategy, resolver: Any, on_split: Callable[[Any], None]) -> None:
        super().__init__(strategy, resolver, None)
        self._on_split, self._retrace_functions_for_each_device = on_split, False
        self._servers = [f"/job:ps/replica:0/task:{index}/device:CPU:0" for index in range(self._num_ps)]
        self._bytes = dict.fromkeys(self._servers, 0)

    # Variables.

    def _create_variable(self, next_creator: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
        beside = arguments.pop("colocate_with", None)
        is_a_table = str(arguments.get("name")).rpartition("/")[2] == TABLE_NAME and beside is None
        if is_a_table or isinstance(beside, SplitVariable):
            with tf.init_scope():
                initial = part_initializers.InitialRows(arguments["initial_value"], arguments.get("dtype"))
                layout = self._layout_for(initial) if is_a_table else _layout_of_a_slot(initial, beside)
                if layout is not None:
                    self._on_split(arguments["initial_value"])
                    return self._split(layout, initial, arguments)
                arguments["initial_value"] = initial.whole()
        device = min(self._servers, key=self._bytes.__getitem__) if beside is None else beside.device
        with anywhere(), tf.device(device):
            return self._counted(next_creator(**arguments), device)

    def _counted(self, variable: tf.Variable, device: str) -> tf.Variable:
        if device in self._bytes:
            self._bytes[device] += (variable.shape.num_elements() or 0) * variable.dtype.size
        return variable

    def _layout_for(self, initial: part_initializers.InitialRows) -> Layout | None:
        shape, dtype = initial.shape, initial.dtype
        if shape.rank != 2 or not dtype.is_floating or shape.num_elements() * dtype.size < _LEAST_TABLE_BYTES:
            return None
        length = part_initializers.ALIGNMENT * math.ceil(shape[0] / self._num_ps / part_initializers.ALIGNMENT)
        ranges = [range(start, min(start + length, shape[0])) for start in range(0, shape[0], length)]
        return Layout(ranges, self._servers[: len(ranges)])

    def _split(self, layout: Layout, initial: part_initializers.InitialRows, arguments: dict[str, Any]) -> tf.Variable:
        def plain(make: Callable[[], tf.Tensor], device: str, **more: Any) -> tf.Variable:
            with tf.device(device):
                variable = resource_variable_ops.ResourceVariable(make(), trainable=False, **more)
            return variable

        pairs = zip(layout.ranges, layout.devices, strict=True)
        parts = [plain(initial.of(rows), device, name="part") for rows, device in pairs]
        empty = lambda: tf.zeros(0, initial.dtype)  # noqa: E731
        anchor = plain(empty, layout.devices[0], name=arguments.get("name"), shape=tf.TensorShape(None))
        return SplitVariable(
            layout=layout, parts=parts, anchor=anchor, **{name: arguments.get(name) for name in _ATTRIBUTES}
        )

    def _resource_creator_scope(self) -> None:
        """Lookup tables stay on the chief, with the data."""

    def _update(
        self, var: tf.Variable, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], group: bool
    ) -> Any:
        if not self._container_strategy().watch.has_a_run and not tf.executing_eagerly():
            log.warn(
                "This step runs on the chief, and the workers are idle. Give fit a hook, such as standard_hooks, or "
                "call tf_hooks.prepare_multi_worker(model); run a step of your own in a MonitoredSession."
            )
        with distribute_lib.UpdateContext(0):
            if isinstance(var, SplitVariable):
                var.update(lambda *given: fn(*given, **kwargs), args)
                result = tf.no_op()
            else:
                with tf.device(var.device):
                    result = fn(var, *args, **kwargs)
        return result if group else tf.nest.map_structure(self._local_results, result)

    # One replica, which runs wherever its function is called.

    @property
    def _num_replicas_in_sync(self) -> int:
        return 1

    def _call_for_each_replica(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with distribute_lib.ReplicaContext(self._container_strategy(), replica_id_in_sync_group=0):
            return fn(*args, **kwargs)

    def _replica_ctx_all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        return value

    def _reduce(self, reduce_op: Any, value: Any) -> Any:
        return value

    def _reduce_to(self, reduce_op: Any, value: Any, destinations: Any, options: Any) -> Any:
        return value

    def _batch_reduce_to(self, reduce_op: Any, value_destination_pairs: Sequence[Any], options: Any) -> list[Any]:
        return [value for value, _ in value_destination_pairs]

    def _experimental_distribute_dataset(self, dataset: tf.data.Dataset, options: Any) -> tf.data.Dataset:
        return dataset

    def _distribute_datasets_from_function(self, dataset_fn: Callable[..., Any], options: Any) -> tf.data.Dataset:
        return dataset_fn(tf.distribute.InputContext())


def _layout_of_a_slot(initial: part_initializers.InitialRows, table: SplitVariable) -> Layout | None:
    return table.layout if initial.shape == table.shape else None
