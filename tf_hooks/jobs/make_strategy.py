"""`make_strategy`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from tf_hooks.cluster import addresses, run_config, server_cluster, strategies
from tf_hooks.cluster.run_config import RunConfig
from tf_hooks.common import log

if TYPE_CHECKING:
    import tensorflow as tf

_with_servers: dict[str, tf.distribute.Strategy] = {}


def make_strategy(
    config: RunConfig | None = None,
    *,
    communication_options: tf.distribute.experimental.CommunicationOptions | None = None,
) -> tf.distribute.Strategy:
    """Returns this process's one strategy: multi-worker in a cluster, mirrored on several devices, else the default.

    In a cluster, call it before any other use of TensorFlow. It waits for the other workers, and logs which are
    missing. Each worker trains on all the GPUs that it sees. It also applies `config.tf_random_seed`.

    Where the cluster has `ps` tasks, the chief gets a `ParameterServerStrategy`. On a worker or a server, the call
    serves until the job ends, and then exits the process.

    ```python
    with tf_hooks.make_strategy().scope():
        model = build_model()
    ```

    Args:
        config: The role and the settings; by default those of the environment.
        communication_options: How workers exchange gradients, as by NCCL. A process that is alone ignores them.

    Raises:
        TFConfigError: If an address is not `host:port`, or a cluster with parameter servers has no worker.
        TimeoutError: If a worker has not come within `config.cluster_timeout_secs`.
        ValueError: In a cluster, if an earlier call was given other `communication_options`.
    """
    config = run_config.resolve(config)
    strategies.check_options(communication_options)
    if config.num_ps_replicas:
        strategies.require_a_role_that_trains(config)
        with log.context(run_config.task_name(config)):
            strategy = _on_parameter_servers(config)
    else:
        strategy = strategies.synchronous(config, communication_options)
    strategies.apply_seed(config)
    return strategy


def _on_parameter_servers(config: RunConfig) -> tf.distribute.Strategy:
    from tf_hooks.cluster import serving

    members = server_cluster.members_of(config)
    own = next(one for one in members if one.name == f"{config.task_type}-{config.task_id}")
    for member in members:
        addresses.endpoint(member.address)
    # Otherwise a request to a task that is gone waits for it to return.
    os.environ["GRPC_FAIL_FAST"] = "use_caller"
    if own.job != "chief":
        serving.serve(config, members, own)
    if repr(members) not in _with_servers:
        _with_servers[repr(members)] = _for_the_chief(config, members)
    strategies.note_config(_with_servers[repr(members)], config)
    return _with_servers[repr(members)]


def _for_the_chief(config: RunConfig, members: list[server_cluster.Member]) -> tf.distribute.Strategy:
    from tf_hooks.cluster.resolver import Resolver
    from tf_hooks.cluster.server_watch import ServerWatch, drop_silent_connections
    from tf_hooks.core.tf_internals import private_names, server_strategy
    from tf_hooks.frontends.keras.flavors.keras3 import split_weights

    private_names.check_tensorflow()
    drop_silent_connections()
    addresses.meet({one.name: one.address for one in members}, members[0].name, config.cluster_timeout_secs)
    watch, resolver = ServerWatch(config, members), Resolver(server_cluster.addresses_by_job(members), "chief", 0)
    with log.root_handlers_kept():
        strategy = server_strategy.ParameterServerStrategy(resolver, watch, split_weights.adopt)
    watch.start()
    return strategy
