"""Python functions on the threads that a `ClusterCoordinator` has for its workers."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf
from tensorflow.python.distribute.coordinator import cluster_coordinator, coordinator_context


def schedule(coordinator: tf.distribute.coordinator.ClusterCoordinator, function: Callable[[int], None]) -> None:
    """Has the next free worker's thread call `function` with its index. The function's ops run on that worker.

    If it raises an error that `is_of_a_lost_worker`, it is called again for another, and the first is taken back in
    when it returns. It must raise no other.
    """
    coordinator._cluster.schedule(
        lambda: function(coordinator_context.get_current_dispatch_context().worker_index), None, None
    )


def is_of_a_lost_worker(error: Exception) -> bool:
    return bool(cluster_coordinator._is_worker_failure(error))


def is_of_a_server(error: Exception) -> bool:
    """It may be of one that is alive, if the network has failed for a moment."""
    return bool(cluster_coordinator._is_ps_failure(error))
