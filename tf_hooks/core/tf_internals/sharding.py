"""How `tf.distribute` divides a dataset among workers and replicas."""

from __future__ import annotations

import dataclasses
from typing import Any, Literal

import tensorflow as tf
from tensorflow.python.data.experimental.ops import distribute
from tensorflow.python.distribute import input_ops

from tf_hooks.core.tf_internals.pipelines import Pipeline

_Policy = tf.data.experimental.AutoShardPolicy


@dataclasses.dataclass(frozen=True)
class Sharding:
    """
    Attributes:
        by: "batch" where every worker reads each batch and takes its rows of it; "file" where each reads some of the
            files, and its replicas take rows in turn; "user" where each worker has data of its own.
    """

    by: Literal["batch", "file", "user"] = "batch"
    workers: int = 1
    replicas: int = 1

    def __str__(self) -> str:
        return (
            f"{self.workers} worker{'s' * (self.workers > 1)} with {self.replicas} replica{'s' * (self.replicas > 1)}"
        )

    @property
    def local_replicas(self) -> int:
        return self.replicas // self.workers


def sharding_of(pipeline: Pipeline, workers: int, replicas: int) -> Sharding:
    if replicas == 1 or not pipeline.stages:
        return Sharding("batch", workers, replicas)
    if pipeline.is_by_replica or pipeline.dataset is None:
        return Sharding("user", workers, replicas)
    policy = pipeline.dataset.options().experimental_distribute.auto_shard_policy
    if not pipeline.is_cut_for_workers:
        # The replicas of a lone worker then take rows in turn, as they do from its files.
        return Sharding("user" if workers > 1 else "file", workers, replicas)
    is_by_file = policy != _Policy.DATA and pipeline.reads_files and _can_shard_by_file(pipeline.dataset)
    return Sharding("file" if is_by_file else "batch", workers, replicas)


def _can_shard_by_file(dataset: tf.data.Dataset) -> bool:
    try:
        input_ops.auto_shard_dataset(_with_policy(dataset, _Policy.FILE), 2, 0)
    except tf.errors.OpError:
        return False
    return True


def _with_policy(dataset: tf.data.Dataset, policy: Any) -> tf.data.Dataset:
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = policy
    return dataset.with_options(options)


def sharded_by_batch(dataset: tf.data.Dataset) -> tf.data.Dataset:
    return _with_policy(dataset, _Policy.DATA)


def files_of(dataset: tf.data.Dataset, sharding: Sharding, rank: int) -> tf.data.Dataset:
    """Returns the batches that one worker makes of its files."""
    return input_ops.auto_shard_dataset(dataset, sharding.workers, rank, sharding.replicas)


def known_batch_size(dataset: tf.data.Dataset) -> int | None:
    size = int(distribute.compute_batch_size(dataset))
    return size if size > 0 else None


def rows_taken(batch_size: int, sharding: Sharding, rank: int, steps: int) -> int:
    """Returns how many rows of its files a worker has given its replicas. The sizes of their shares go round."""
    sizes = distribute.batch_sizes_for_worker(batch_size, sharding.workers, sharding.local_replicas, rank).numpy()
    rounds, rest = divmod(steps * sharding.local_replicas, len(sizes))
    return int(rounds * sizes.sum() + sizes[:rest].sum())


def distributed_like(original: Any, dataset: tf.data.Dataset) -> Any:
    """Does to `dataset` what a strategy has done to get `original`, if any has."""
    if not isinstance(original, tf.distribute.DistributedDataset):
        return dataset
    if Pipeline(original).is_by_replica:
        return original._strategy.distribute_datasets_from_function(lambda _: dataset, original._options)
    return original._strategy.experimental_distribute_dataset(dataset, original._options)
