"""Estimator's hooks for Keras 3: roles, exact stops, safe checkpoints, warm starts and numeric checks."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names are imported on first use, so that asking for a role does not cost an import of TensorFlow.
_MODULES = {
    "cluster.run_config": ('RunConfig', 'is_chief'),
    "cluster.tf_config": ('TFConfigError',),
    "cluster.strategies": ('make_strategy',),
    "core.roles": ('select_hooks', 'chief_only'),
    "core.driver": ('prepare_multi_worker',),
    "core.hook": ('Hook', 'SessionRunHook', 'RunContext', 'RunValues', 'SessionRunArgs', 'StopReason'),
    "core.session": ('Session',),
    "core.recording": ('tap',),
    "core.clock": ('global_step', 'stop_reason'),
    "core.timer": ('SecondOrStepTimer',),
    "checkpoints.saver": ('CheckpointSaverHook', 'CheckpointSaverListener'),
    "checkpoints.listing": ('latest_step',),
    "warm_starting.loading": ('warm_start',),
    "warm_starting.settings": ('WarmStartSettings',),
    "warm_starting.hook": ('WarmStartHook',),
    "warm_starting.report": ('WarmStartError', 'WarmStartReport'),
    "warm_starting.vocabularies": ('VocabInfo',),
    "stopping.limits": ('StopAtStepHook', 'StopAtSecsHook'),
    "stopping.waiting": ('StopAtCheckpointStepHook', 'make_stop_at_checkpoint_step_hook', 'GlobalStepWaiterHook'),
    "monitoring.logging_tensor": ('LoggingTensorHook',),
    "health.pills": ('HealthPill', 'health_pill'),
    "health.alerts": ('NumericsAlert', 'NumericsAlertRegistry'),
    "health.stream": ('DebuggerDataStreamHandler',),
    "health.hook": ('HealthPillHook',),
    "dumps.hook": ('DumpingDebugHook',),
    "dumps.wrapper": ('DumpingDebugWrapper',),
    "dumps.reader": ('DebugDumpDir',),
    "dumps.budget": ('DumpLimitError',),
    "numerics.nan_hook": ('NanTensorHook', 'NanLossDuringTrainingError'),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}

__all__ = ['CheckpointSaverHook', 'CheckpointSaverListener', 'DebugDumpDir', 'DebuggerDataStreamHandler', 'DumpLimitError', 'DumpingDebugHook', 'DumpingDebugWrapper', 'GlobalStepWaiterHook', 'HealthPill', 'HealthPillHook', 'Hook', 'LoggingTensorHook', 'NanLossDuringTrainingError', 'NanTensorHook', 'NumericsAlert', 'NumericsAlertRegistry', 'RunConfig', 'RunContext', 'RunValues', 'SecondOrStepTimer', 'Session', 'SessionRunArgs', 'SessionRunHook', 'StopAtCheckpointStepHook', 'StopAtSecsHook', 'StopAtStepHook', 'StopReason', 'TFConfigError', 'VocabInfo', 'WarmStartError', 'WarmStartHook', 'WarmStartReport', 'WarmStartSettings', 'chief_only', 'global_step', 'health_pill', 'is_chief', 'latest_step', 'make_stop_at_checkpoint_step_hook', 'make_strategy', 'prepare_multi_worker', 'select_hooks', 'stop_reason', 'tap', 'warm_start']

if TYPE_CHECKING:
    from tf_hooks.checkpoints.listing import latest_step
    from tf_hooks.checkpoints.saver import CheckpointSaverHook, CheckpointSaverListener
    from tf_hooks.cluster.run_config import RunConfig, is_chief
    from tf_hooks.cluster.strategies import make_strategy
    from tf_hooks.cluster.tf_config import TFConfigError
    from tf_hooks.core.clock import global_step, stop_reason
    from tf_hooks.core.driver import prepare_multi_worker
    from tf_hooks.core.hook import Hook, SessionRunHook, RunContext, RunValues, SessionRunArgs, StopReason
    from tf_hooks.core.recording import tap
    from tf_hooks.core.roles import select_hooks, chief_only
    from tf_hooks.core.session import Session
    from tf_hooks.core.timer import SecondOrStepTimer
    from tf_hooks.dumps.budget import DumpLimitError
    from tf_hooks.dumps.hook import DumpingDebugHook
    from tf_hooks.dumps.reader import DebugDumpDir
    from tf_hooks.dumps.wrapper import DumpingDebugWrapper
    from tf_hooks.health.alerts import NumericsAlert, NumericsAlertRegistry
    from tf_hooks.health.hook import HealthPillHook
    from tf_hooks.health.pills import HealthPill, health_pill
    from tf_hooks.health.stream import DebuggerDataStreamHandler
    from tf_hooks.monitoring.logging_tensor import LoggingTensorHook
    from tf_hooks.numerics.nan_hook import NanTensorHook, NanLossDuringTrainingError
    from tf_hooks.stopping.limits import StopAtStepHook, StopAtSecsHook
    from tf_hooks.stopping.waiting import StopAtCheckpointStepHook, make_stop_at_checkpoint_step_hook, GlobalStepWaiterHook
    from tf_hooks.warm_starting.hook import WarmStartHook
    from tf_hooks.warm_starting.loading import warm_start
    from tf_hooks.warm_starting.report import WarmStartError, WarmStartReport
    from tf_hooks.warm_starting.settings import WarmStartSettings
    from tf_hooks.warm_starting.vocabularies import VocabInfo
else:

    def __getattr__(name: str) -> Any:
        if name == "testing":
            return importlib.import_module("tf_hooks.testing")
        if name not in _HOMES:
            raise AttributeError(f"module 'tf_hooks' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"tf_hooks.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
