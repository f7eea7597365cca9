"""Tools for testing hooks and jobs: strategies, TF_CONFIG, local clusters and a conformance suite."""

from tf_hooks.testing.clusters import TaskResult, run_cluster
from tf_hooks.testing.combinations import STRATEGIES, combinations, get_strategy, parametrize, set_up_devices
from tf_hooks.testing.conformance import HookConformance
from tf_hooks.testing.environment import tf_config

__all__ = [
    "STRATEGIES",
    "HookConformance",
    "TaskResult",
    "combinations",
    "get_strategy",
    "parametrize",
    "run_cluster",
    "set_up_devices",
    "tf_config",
]
