"""The key-value store that TensorFlow keeps for a multi-worker job."""

from __future__ import annotations

import itertools

import tensorflow as tf
from tensorflow.python.eager import context

from tf_hooks.core.runtime import patches


def rank_and_size(strategy: tf.distribute.Strategy) -> tuple[int, int]:
    """Returns this worker's number and how many workers train together."""
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return 0, 1
    extended = strategy.extended
    patches.require(extended, "_id_in_cluster", "_num_workers")
    return int(extended._id_in_cluster), int(extended._num_workers)


class Mailbox:
    """Messages between the workers of a strategy, kept by the first worker's process."""

    # Every worker counts the same rounds, through all the runs of its process.
    _rounds = itertools.count()

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy = strategy
        self.rank, self.size = rank_and_size(strategy)

    def next_round(self) -> int:
        return next(self._rounds)

    def put(self, key: str, value: str) -> None:
        context.context().set_config_key_value(key, value)

    def get(self, key: str, timeout_secs: float) -> str | None:
        """Returns None if nothing has come in time."""
        try:
            return str(context.context().get_config_key_value(key, int(1000 * timeout_secs)))
        except tf.errors.DeadlineExceededError:
            return None

    def delete(self, key: str) -> None:
        context.context().delete_config_key_value(key)

    def name_of(self, rank: int) -> str:
        """Returns a worker's device prefix."""
        cluster = self._strategy.extended._cluster_spec
        jobs = [job for job in ("chief", "worker") if job in cluster.jobs]
        return [f"/job:{job}/replica:0/task:{index}" for job in jobs for index in cluster.task_indices(job)][rank]

    def is_gone(self, rank: int) -> bool:
        try:
            context.context().check_collective_ops_peer_health(self.name_of(rank), timeout_in_ms=10_000)
        except (tf.errors.UnavailableError, tf.errors.FailedPreconditionError, tf.errors.DeadlineExceededError):
            return True
        return False
