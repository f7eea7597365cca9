"""Estimator's hooks for Keras: roles, exact stops, safe checkpoints, warm starts and numeric checks."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

# Names are imported on first use, so that asking for a role does not cost an import of TensorFlow.
_MODULES = {
    "checkpoints.folders": ("latest_step",),
    "checkpoints.listeners": ("CheckpointSaverListener",),
    "checkpoints.saver": ("CheckpointSaverHook",),
    "cluster.run_config": ("RunConfig", "is_chief"),
    "cluster.strategies": ("make_strategy",),
    "cluster.tf_config": ("TFConfigError",),
    "common.versions": ("FormatVersionError",),
    "core.api.activity": ("Whereabouts",),
    "core.api.cadence": ("SecondOrStepTimer",),
    "core.api.faults": ("Fault", "Spike", "StepRecord"),
    "core.api.finite": ("FiniteCheck", "NotFiniteError"),
    "core.api.hook": ("RunContext", "RunDescription", "RunValues", "SessionRunArgs", "StopReason"),
    "core.api.monitor": ("Monitor", "Glance", "StallError", "current_monitor"),
    "core.api.replay": ("Replayer",),
    "core.api.session": ("Session",),
    "core.api.state": ("Checkpoints", "MismatchError", "Progress", "RunState", "Snapshot"),
    "core.step.recording": ("tap",),
    "core.workers.messages": ("WorkerError",),
    "dumps.budget": ("DumpLimitError",),
    "dumps.hook": ("DumpingDebugHook",),
    "dumps.reader": ("DebugDumpDir",),
    "dumps.wrapper": ("DumpingDebugWrapper",),
    "evaluation.exporters": ("BestExporter", "FinalExporter", "LatestExporter", "Exporter"),
    "evaluation.in_memory": ("InMemoryEvaluatorHook",),
    "evaluation.results": ("read_eval_metrics",),
    "frontends.custom_loop.session": ("MonitoredSession",),
    "frontends.hook": ("Hook", "SessionRunHook"),
    "frontends.any_keras.driver": ("prepare_multi_worker",),
    "frontends.any_keras.queries": ("global_step", "stop_reason"),
    "frontends.replaying": ("make_replayer",),
    "frontends.roles": ("select_hooks", "chief_only"),
    "health.alerts": ("NumericsAlert", "NumericsAlertRegistry"),
    "health.hook": ("HealthPillHook",),
    "health.pills": ("HealthPill", "health_pill"),
    "health.stream": ("DebuggerDataStreamHandler",),
    "jobs.specs": ("TrainSpec", "EvalSpec"),
    "jobs.standard": ("standard_hooks", "MonitoredTrainingSession"),
    "jobs.train_and_evaluate": ("train_and_evaluate",),
    "monitoring.feed": ("FeedFnHook",),
    "monitoring.final_ops": ("FinalOpsHook",),
    "monitoring.logging_tensor": ("LoggingTensorHook",),
    "monitoring.profiler": ("ProfilerHook",),
    "monitoring.step_counter": ("StepCounterHook",),
    "monitoring.summaries": ("SummarySaverHook",),
    "monitoring.tracker": ("TrackerHook",),
    "numerics.guard": ("NumericsGuard",),
    "numerics.nan_hook": ("NanTensorHook", "NanLossDuringTrainingError"),
    "numerics.report": ("FaultReport", "NumericsError"),
    "stopping.early": (
        "make_early_stopping_hook",
        "stop_if_higher_hook",
        "stop_if_lower_hook",
        "stop_if_no_decrease_hook",
        "stop_if_no_increase_hook",
    ),
    "stopping.limits": ("StopAtStepHook", "StopAtSecsHook"),
    "stopping.waiting": ("StopAtCheckpointStepHook", "make_stop_at_checkpoint_step_hook", "GlobalStepWaiterHook"),
    "warm_starting.hook": ("WarmStartHook",),
    "warm_starting.loading": ("warm_start",),
    "warm_starting.report": ("WarmStartError", "WarmStartReport"),
    "warm_starting.settings": ("WarmStartSettings",),
    "warm_starting.vocabularies": ("VocabInfo",),
    "watching.reading": ("read_status",),
    "watching.status_hook": ("StatusHook",),
    "watching.watchdog": ("WatchdogHook",),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}

__all__ = [
    "BestExporter",
    "CheckpointSaverHook",
    "CheckpointSaverListener",
    "Checkpoints",
    "DebugDumpDir",
    "DebuggerDataStreamHandler",
    "DumpLimitError",
    "DumpingDebugHook",
    "DumpingDebugWrapper",
    "EvalSpec",
    "Exporter",
    "Fault",
    "FaultReport",
    "FeedFnHook",
    "FinalExporter",
    "FinalOpsHook",
    "FiniteCheck",
    "FormatVersionError",
    "Glance",
    "GlobalStepWaiterHook",
    "HealthPill",
    "HealthPillHook",
    "Hook",
    "InMemoryEvaluatorHook",
    "LatestExporter",
    "LoggingTensorHook",
    "MismatchError",
    "Monitor",
    "MonitoredSession",
    "MonitoredTrainingSession",
    "NanLossDuringTrainingError",
    "NanTensorHook",
    "NotFiniteError",
    "NumericsAlert",
    "NumericsAlertRegistry",
    "NumericsError",
    "NumericsGuard",
    "ProfilerHook",
    "Progress",
    "Replayer",
    "RunConfig",
    "RunContext",
    "RunDescription",
    "RunState",
    "RunValues",
    "SecondOrStepTimer",
    "Session",
    "SessionRunArgs",
    "SessionRunHook",
    "Snapshot",
    "Spike",
    "StallError",
    "StatusHook",
    "StepCounterHook",
    "StepRecord",
    "StopAtCheckpointStepHook",
    "StopAtSecsHook",
    "StopAtStepHook",
    "StopReason",
    "SummarySaverHook",
    "TFConfigError",
    "TrackerHook",
    "TrainSpec",
    "VocabInfo",
    "WarmStartError",
    "WarmStartHook",
    "WarmStartReport",
    "WarmStartSettings",
    "WatchdogHook",
    "Whereabouts",
    "WorkerError",
    "chief_only",
    "current_monitor",
    "global_step",
    "health_pill",
    "is_chief",
    "latest_step",
    "make_early_stopping_hook",
    "make_replayer",
    "make_stop_at_checkpoint_step_hook",
    "make_strategy",
    "prepare_multi_worker",
    "read_eval_metrics",
    "read_status",
    "select_hooks",
    "standard_hooks",
    "stop_if_higher_hook",
    "stop_if_lower_hook",
    "stop_if_no_decrease_hook",
    "stop_if_no_increase_hook",
    "stop_reason",
    "tap",
    "train_and_evaluate",
    "warm_start",
]

if TYPE_CHECKING:
    from tf_hooks.checkpoints.folders import latest_step
    from tf_hooks.checkpoints.listeners import CheckpointSaverListener
    from tf_hooks.checkpoints.saver import CheckpointSaverHook
    from tf_hooks.cluster.run_config import RunConfig, is_chief
    from tf_hooks.cluster.strategies import make_strategy
    from tf_hooks.cluster.tf_config import TFConfigError
    from tf_hooks.common.versions import FormatVersionError
    from tf_hooks.core.api.activity import Whereabouts
    from tf_hooks.core.api.cadence import SecondOrStepTimer
    from tf_hooks.core.api.faults import Fault, Spike, StepRecord
    from tf_hooks.core.api.finite import FiniteCheck, NotFiniteError
    from tf_hooks.core.api.hook import RunContext, RunDescription, RunValues, SessionRunArgs, StopReason
    from tf_hooks.core.api.monitor import Glance, Monitor, StallError, current_monitor
    from tf_hooks.core.api.replay import Replayer
    from tf_hooks.core.api.session import Session
    from tf_hooks.core.api.state import Checkpoints, MismatchError, Progress, RunState, Snapshot
    from tf_hooks.core.step.recording import tap
    from tf_hooks.core.workers.messages import WorkerError
    from tf_hooks.dumps.budget import DumpLimitError
    from tf_hooks.dumps.hook import DumpingDebugHook
    from tf_hooks.dumps.reader import DebugDumpDir
    from tf_hooks.dumps.wrapper import DumpingDebugWrapper
    from tf_hooks.evaluation.exporters import BestExporter, Exporter, FinalExporter, LatestExporter
    from tf_hooks.evaluation.in_memory import InMemoryEvaluatorHook
    from tf_hooks.evaluation.results import read_eval_metrics
    from tf_hooks.frontends.any_keras.driver import prepare_multi_worker
    from tf_hooks.frontends.any_keras.queries import global_step, stop_reason
    from tf_hooks.frontends.custom_loop.session import MonitoredSession
    from tf_hooks.frontends.hook import Hook, SessionRunHook
    from tf_hooks.frontends.replaying import make_replayer
    from tf_hooks.frontends.roles import chief_only, select_hooks
    from tf_hooks.health.alerts import NumericsAlert, NumericsAlertRegistry
    from tf_hooks.health.hook import HealthPillHook
    from tf_hooks.health.pills import HealthPill, health_pill
    from tf_hooks.health.stream import DebuggerDataStreamHandler
    from tf_hooks.jobs.specs import EvalSpec, TrainSpec
    from tf_hooks.jobs.standard import MonitoredTrainingSession, standard_hooks
    from tf_hooks.jobs.train_and_evaluate import train_and_evaluate
    from tf_hooks.monitoring.feed import FeedFnHook
    from tf_hooks.monitoring.final_ops import FinalOpsHook
    from tf_hooks.monitoring.logging_tensor import LoggingTensorHook
    from tf_hooks.monitoring.profiler import ProfilerHook
    from tf_hooks.monitoring.step_counter import StepCounterHook
    from tf_hooks.monitoring.summaries import SummarySaverHook
    from tf_hooks.monitoring.tracker import TrackerHook
    from tf_hooks.numerics.guard import NumericsGuard
    from tf_hooks.numerics.nan_hook import NanLossDuringTrainingError, NanTensorHook
    from tf_hooks.numerics.report import FaultReport, NumericsError
    from tf_hooks.stopping.early import (
        make_early_stopping_hook,
        stop_if_higher_hook,
        stop_if_lower_hook,
        stop_if_no_decrease_hook,
        stop_if_no_increase_hook,
    )
    from tf_hooks.stopping.limits import StopAtSecsHook, StopAtStepHook
    from tf_hooks.stopping.waiting import (
        GlobalStepWaiterHook,
        StopAtCheckpointStepHook,
        make_stop_at_checkpoint_step_hook,
    )
    from tf_hooks.warm_starting.hook import WarmStartHook
    from tf_hooks.warm_starting.loading import warm_start
    from tf_hooks.warm_starting.report import WarmStartError, WarmStartReport
    from tf_hooks.warm_starting.settings import WarmStartSettings
    from tf_hooks.warm_starting.vocabularies import VocabInfo
    from tf_hooks.watching.reading import read_status
    from tf_hooks.watching.status_hook import StatusHook
    from tf_hooks.watching.watchdog import WatchdogHook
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
