"""What a `tf.data` pipeline is made of."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

from tf_hooks.core.runtime import graphs, resources

# An iterator's state fits only a pipeline that has the same of these.
_SIZES = ("_batch_size", "_cycle_length", "_num_shards", "_window_size")


class Pipeline:
    """A dataset and all those that it is made from, as far as Python still knows them.

    Args:
        data: A dataset, a distributed one, or anything else, which has no stages.
    """

    def __init__(self, data: object) -> None:
        #: Whether it was made by `distribute_datasets_from_function`, so that its batches are one replica's.
        self._is_by_replica = _is_distributed(data) and hasattr(data, "_datasets")
        pending: list[Any] = [data]
        if _is_distributed(data):
            pending = [*getattr(data, "_datasets", ()), getattr(data, "_original_dataset", None)]
        found: dict[int, tf.data.Dataset] = {}
        while pending:
            stage = pending.pop()
            if isinstance(stage, tf.data.Dataset) and id(stage) not in found:
                found[id(stage)] = stage
                pending += stage._inputs()
        #: The last one first.
        self.stages = list(found.values())

    @functools.cached_property
    def _functions(self) -> list[graphs.Concrete]:
        """Those of its `map`s, `filter`s and the like."""
        return [wrapper.function for stage in self.stages for wrapper in stage._functions()]

    @functools.cached_property
    def usage(self) -> resources.Usage:
        parts = [resources.usage_of(function) for function in self._functions]
        handles = [handle for part in parts for handle in part.handles]
        return resources.Usage(handles, {op_type for part in parts for op_type in part.op_types})

    @functools.cached_property
    def _variables(self) -> list[tf.Variable]:
        by_handle = {id(one.handle): one for function in self._functions for one in function.variables}
        used = dict.fromkeys(id(handle) for function in self._functions for handle in resources.handles_of(function))
        return [by_handle[handle] for handle in used if handle in by_handle]

    @functools.cached_property
    def written_variables(self) -> list[tf.Variable]:
        """Those that making a batch changes, such as the seed of an augmentation layer."""
        if not self._variables:
            return []
        written = {handle for function in self._functions for handle in graphs.written_handles(function)}
        return [variable for variable in self._variables if id(variable.handle) in written]

    @property
    def only_read_variables(self) -> list[tf.Variable]:
        written = set(map(id, self.written_variables))
        return [variable for variable in self._variables if id(variable) not in written]

    @property
    def batch_size(self) -> int | None:
        if self._is_by_replica:
            return None
        sizes = [_size(stage, "_batch_size") for stage in self.stages]
        return next((size for size in sizes if size is not None), None)

    @property
    def is_cut_for_the_workers(self) -> bool:
        """Whether `tf.distribute` gives each worker only a part of it, as it does unless it is told otherwise."""
        if self._is_by_replica or not self.stages:
            return not self._is_by_replica
        policy = self.stages[0].options().experimental_distribute.auto_shard_policy
        return policy not in (tf.data.experimental.AutoShardPolicy.OFF, tf.data.experimental.AutoShardPolicy.HINT)

    @property
    def shard_indices(self) -> list[int | None]:
        """Those that it has been given in calls of `shard`."""
        return [_size(stage, "_index") for stage in self.stages if hasattr(stage, "_num_shards")]

    @property
    def outline(self) -> str:
        """Changes when the pipeline does so in a way that a saved iterator would not survive."""
        parts = []
        for stage in self.stages:
            sizes = [_size(stage, name) for name in _SIZES]
            if _shuffles(stage):
                sizes.append(_size(stage, "_buffer_size"))
            parts.append(f"{type(stage).__name__}{[size for size in sizes if size is not None]}")
        return " ".join([*parts, *(repr(last.element_spec) for last in self.stages[:1])])

    @property
    def reshuffles(self) -> set[int]:
        """The ids of the stages that give another order each time that they are gone through."""
        return {id(stage) for stage in self.stages if _shuffles(stage) and stage._reshuffle_each_iteration}


def _is_distributed(data: object) -> bool:
    return isinstance(data, tf.distribute.DistributedDataset)


def _shuffles(stage: tf.data.Dataset) -> bool:
    return hasattr(stage, "_reshuffle_each_iteration")


def _size(stage: tf.data.Dataset, name: str) -> int | None:
    value = tf.get_static_value(vars(stage).get(name))
    return None if value is None or value.ndim else int(value)
