"""The synchronous strategy that TF_CONFIG and the devices call for."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from tf_hooks.cluster import addresses, gpus, run_config, sigterm
from tf_hooks.cluster.run_config import RunConfig
from tf_hooks.cluster.tf_config import TFConfigError
from tf_hooks.common import log, threads

if TYPE_CHECKING:
    import tensorflow as tf

# A second strategy object would reuse the first one's collective keys, which breaks both.
_made: dict[str, Any] = {}
_configs: dict[int, RunConfig] = {}
_options: dict[str, dict[str, Any]] = {}


def synchronous(config: RunConfig, communication_options: Any) -> tf.distribute.Strategy:
    """Returns the strategy of a task that has no parameter servers."""
    require_a_role_that_trains(config)
    together = config.num_worker_replicas > 1 or (
        config.task_type == "worker" and not config.is_chief and config.master
    )
    if together and not config.cluster_spec:
        together = False
        log.warn(
            "A config from from_ranks has no addresses, so this strategy does not join the ranks, and each trains "
            "alone unless its step averages the gradients. To join them, give RunConfig a cluster_resolver."
        )
    return _multi_worker(config, communication_options) if together else _local(config)


def require_a_role_that_trains(config: RunConfig) -> None:
    if config.task_type not in ("chief", "master", "worker", "evaluator", "ps"):
        raise TFConfigError(
            f"TF_CONFIG's task type is {config.task_type!r}, so this task would train alone and save nothing. "
            "Call the roles 'chief' and 'worker', in the task and in the cluster."
        )


def check_alone(config: RunConfig, *, expects_workers: bool) -> None:
    """For a task whose strategy joins it to no other. With `expects_workers`, the script means to be joined."""
    require_a_role_that_trains(config)
    if config.task_type in ("evaluator", "ps"):
        log.event(
            f"TF_CONFIG makes this task the {config.task_type}, so it trains alone and none of that is saved. Use "
            "train_and_evaluate, which gives an evaluator its own work, or train only on the chief and the workers."
        )
        return
    if not config.cluster_spec or config.num_worker_replicas < 2:
        return
    fact = f"TF_CONFIG lists {config.num_worker_replicas} workers, and this one's strategy does not join them"
    remedy = "Set TF_CONFIG before the call of tf_hooks.make_strategy(), and build the model in that strategy's scope."
    if expects_workers:
        raise TFConfigError(f"{fact}. {remedy}")
    log.event(f"{fact}, so it trains alone unless its step averages the gradients. {remedy}")


def check_options(options: object) -> None:
    import tensorflow as tf

    # The public name only makes these, and is not their class.
    if options is not None and not isinstance(options, type(tf.distribute.experimental.CommunicationOptions())):
        raise TypeError(
            "communication_options must be a tf.distribute.experimental.CommunicationOptions. "
            f"Received: communication_options={options!r}."
        )


def apply_seed(config: RunConfig) -> None:
    if config.tf_random_seed is not None:
        import keras

        keras.utils.set_random_seed(config.tf_random_seed)


def _local(config: RunConfig) -> tf.distribute.Strategy:
    import tensorflow as tf

    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    if len(devices) == 1 or config.task_type == "evaluator":
        return tf.distribute.get_strategy()
    return mirrored([device.name for device in devices])


def mirrored(devices: list[str]) -> tf.distribute.Strategy:
    """Returns the process's one `MirroredStrategy` on these devices."""
    import tensorflow as tf

    key = repr(devices)
    if key not in _made:
        _made[key] = tf.distribute.MirroredStrategy(devices)
    return _made[key]


def config_of(strategy: Any) -> RunConfig:
    """Returns the config that a cluster's strategy was made from, else the environment's."""
    return _configs.get(id(strategy)) or RunConfig()


def note_config(strategy: Any, config: RunConfig) -> None:
    _configs[id(strategy)] = config


def _multi_worker(config: RunConfig, options: Any) -> tf.distribute.Strategy:
    import tensorflow as tf

    from tf_hooks.cluster.resolver import Resolver

    renamed = {"master": "chief"}
    cluster = {renamed.get(job, job): hosts for job, hosts in config.cluster_spec.items() if job != "evaluator"}
    role = renamed.get(config.task_type, config.task_type)
    if set(cluster) - {"chief", "worker"} or not all(isinstance(hosts, list) for hosts in cluster.values()):
        raise TFConfigError(
            f"Workers that train together need a full list of a chief and workers. Received: {cluster}."
        )
    key = repr((cluster, role, config.task_id))
    if os.environ.get(gpus.SHARED):
        options = _without_nccl(options)
    if key not in _made:
        by_task = {f"{job} {index}": host for job, hosts in cluster.items() for index, host in enumerate(hosts)}
        with log.context(run_config.task_name(config)):
            addresses.meet(by_task, f"{role} {config.task_id}", config.cluster_timeout_secs)
        resolver = Resolver(cluster, role, config.task_id)
        reminders = threads.Repeating("make_strategy", 60, lambda: log.info("Waiting for the other workers to join."))
        try:
            _made[key] = tf.distribute.MultiWorkerMirroredStrategy(resolver, communication_options=options)
        finally:
            reminders.stop()
            sigterm.take_back()
        _options[key] = vars(options or tf.distribute.experimental.CommunicationOptions())
    elif options is not None and vars(options) != _options[key]:
        raise ValueError(
            f"This process has its one strategy already, with the communication_options {_options[key]}. "
            f"Received: {vars(options)}. Pass them to the first call of make_strategy."
        )
    note_config(_made[key], config)
    return _made[key]


def _without_nccl(options: Any) -> Any:
    import tensorflow as tf

    kinds = tf.distribute.experimental.CommunicationImplementation
    given = vars(options or tf.distribute.experimental.CommunicationOptions())
    if given["implementation"] == kinds.NCCL:
        raise ValueError(
            "communication_options asks for NCCL, which cannot join workers that share a GPU, as `tf-hooks launch` has "
            "these do. Launch no more workers than there are GPUs, or ask for RING."
        )
    return tf.distribute.experimental.CommunicationOptions(**{**given, "implementation": kinds.RING})
