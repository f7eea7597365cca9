"""How `make_strategy` describes a cluster to TensorFlow. Importing this loads TensorFlow."""

from __future__ import annotations

import tensorflow as tf


class Resolver(tf.distribute.cluster_resolver.TFConfigClusterResolver):
    """A cluster that has been parsed already, and so reads nothing from TF_CONFIG.

    Only for this base class does `MultiWorkerMirroredStrategy` count the worker's GPUs itself. Nobody else can
    count them beforehand, since that would start TensorFlow before it has joined the cluster.
    """

    def __init__(self, cluster: dict[str, list[str]], task_type: str, task_id: int) -> None:
        super().__init__(task_type=task_type, task_id=task_id, rpc_layer="grpc")
        self._cluster = cluster

    def cluster_spec(self) -> tf.train.ClusterSpec:
        return tf.train.ClusterSpec(self._cluster)

    def master(self, task_type: str | None = None, task_id: int | None = None, rpc_layer: str | None = None) -> str:
        hosts = self._cluster[task_type or self.task_type]
        return f"{rpc_layer or self.rpc_layer}://{hosts[self.task_id if task_id is None else task_id]}"
