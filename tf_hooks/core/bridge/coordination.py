"""The key-value store that TensorFlow keeps for a multi-worker job."""

from __future__ import annotations

import tensorflow as tf
from tensorflow.python.eager import context

from tf_hooks.core.bridge import privates


def rank_and_size(strategy: tf.distribute.Strategy) -> tuple[int, int]:
    """Returns this worker's number and how many workers train together."""
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return 0, 1
    extended = strategy.extended
    privates.require(extended, "_id_in_cluster", "_num_workers")
    return int(extended._id_in_cluster), int(extended._num_workers)


def put(key: str, value: str) -> None:
    context.context().set_config_key_value(key, value)


def get(key: str, timeout_secs: float) -> str | None:
    try:
        return str(context.context().get_config_key_value(key, int(1000 * timeout_secs)))
    except tf.errors.DeadlineExceededError:
        return None


def delete(key: str) -> None:
    context.context().delete_config_key_value(key)


def task_names(strategy: tf.distribute.Strategy) -> list[str]:
    """Returns the workers' device prefixes, by rank."""
    cluster = strategy.extended._cluster_spec
    jobs = [job for job in ("chief", "worker") if job in cluster.jobs]
    return [f"/job:{job}/replica:0/task:{index}" for job in jobs for index in cluster.task_indices(job)]


def is_gone(task: str) -> bool:
    try:
        context.context().check_collective_ops_peer_health(task, timeout_in_ms=10_000)
    except (tf.errors.UnavailableError, tf.errors.FailedPreconditionError, tf.errors.DeadlineExceededError):
        return True
    return False
