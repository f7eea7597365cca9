"""The exported names. `__init__.py` imports each on first use, by this list."""

from . import testing as testing
from .checkpoints.catalog import CheckpointInfo as CheckpointInfo, list_checkpoints as list_checkpoints
from .checkpoints.listeners import CheckpointSaverListener as CheckpointSaverListener
from .checkpoints.model_folders import latest_step as latest_step
from .checkpoints.saver import CheckpointSaverHook as CheckpointSaverHook
from .cluster.run_config import RunConfig as RunConfig, is_chief as is_chief
from .cluster.tf_config import TFConfigError as TFConfigError
from .common.format_versions import FormatVersionError as FormatVersionError
from .core.api.activity import Whereabouts as Whereabouts
from .core.api.cadence import SecondOrStepTimer as SecondOrStepTimer
from .core.api.faults import BadRecord as BadRecord, Fault as Fault, Spike as Spike, StepRecord as StepRecord
from .core.api.fetches import OnDevice as OnDevice
from .core.api.finite_state import FiniteCheck as FiniteCheck, NotFiniteError as NotFiniteError
from .core.api.hook_base import (
    ExpectedEvaluation as ExpectedEvaluation,
    RunContext as RunContext,
    RunDescription as RunDescription,
    RunValues as RunValues,
    SessionRunArgs as SessionRunArgs,
    StopReason as StopReason,
)
from .core.api.monitor import (
    Glance as Glance,
    Monitor as Monitor,
    StallError as StallError,
    StallLimits as StallLimits,
    current_monitor as current_monitor,
)
from .core.api.replayer import Replayer as Replayer
from .core.api.session import Session as Session
from .core.api.state import (
    Checkpoints as Checkpoints,
    MismatchError as MismatchError,
    Progress as Progress,
    RunState as RunState,
    Snapshot as Snapshot,
)
from .core.step.recording import tap as tap
from .core.workers.messages import WorkerError as WorkerError
from .dumps.budget import DumpLimitError as DumpLimitError
from .dumps.dump_dir import DebugDumpDir as DebugDumpDir
from .dumps.dumping_hook import DumpingDebugHook as DumpingDebugHook
from .dumps.dumping_wrapper import DumpingDebugWrapper as DumpingDebugWrapper
from .evaluation.eval_results import read_eval_metrics as read_eval_metrics
from .evaluation.exporters import (
    BestExporter as BestExporter,
    Exporter as Exporter,
    FinalExporter as FinalExporter,
    LatestExporter as LatestExporter,
)
from .evaluation.in_memory import InMemoryEvaluatorHook as InMemoryEvaluatorHook
from .frontends.hook import Hook as Hook, SessionRunHook as SessionRunHook
from .frontends.keras.driver_callback import prepare_multi_worker as prepare_multi_worker
from .frontends.keras.model_queries import global_step as global_step, stop_reason as stop_reason
from .frontends.loop.monitored_session import MonitoredSession as MonitoredSession
from .frontends.make_replayer import make_replayer as make_replayer
from .frontends.roles import chief_only as chief_only, select_hooks as select_hooks
from .health.alerts import NumericsAlert as NumericsAlert, NumericsAlertRegistry as NumericsAlertRegistry
from .health.pill_hook import HealthPillHook as HealthPillHook
from .health.pill_stream import DebuggerDataStreamHandler as DebuggerDataStreamHandler
from .health.pills import HealthPill as HealthPill, health_pill as health_pill
from .jobs.make_strategy import make_strategy as make_strategy
from .jobs.specs import EvalSpec as EvalSpec, TrainSpec as TrainSpec
from .jobs.standard import MonitoredTrainingSession as MonitoredTrainingSession, standard_hooks as standard_hooks
from .jobs.train_and_evaluate import train_and_evaluate as train_and_evaluate
from .monitoring.feed_fn import FeedFnHook as FeedFnHook
from .monitoring.final_ops import FinalOpsHook as FinalOpsHook
from .monitoring.logging_tensor import LoggingTensorHook as LoggingTensorHook
from .monitoring.profiler import ProfilerHook as ProfilerHook
from .monitoring.step_counter import StepCounterHook as StepCounterHook
from .monitoring.summary_saver import SummarySaverHook as SummarySaverHook
from .monitoring.tracker import TrackerHook as TrackerHook
from .numerics.fault_report import FaultReport as FaultReport, NumericsError as NumericsError
from .numerics.guard import NumericsGuard as NumericsGuard
from .numerics.nan_hook import NanLossDuringTrainingError as NanLossDuringTrainingError, NanTensorHook as NanTensorHook
from .status.job_requests import request_save as request_save, request_stop as request_stop
from .status.status_hook import StatusHook as StatusHook
from .status.status_reader import read_status as read_status
from .status.watchdog import WatchdogHook as WatchdogHook
from .stopping.checkpoint_waiters import (
    GlobalStepWaiterHook as GlobalStepWaiterHook,
    StopAtCheckpointStepHook as StopAtCheckpointStepHook,
    make_stop_at_checkpoint_step_hook as make_stop_at_checkpoint_step_hook,
)
from .stopping.early_stopping import (
    make_early_stopping_hook as make_early_stopping_hook,
    stop_if_higher_hook as stop_if_higher_hook,
    stop_if_lower_hook as stop_if_lower_hook,
    stop_if_no_decrease_hook as stop_if_no_decrease_hook,
    stop_if_no_increase_hook as stop_if_no_increase_hook,
)
from .stopping.limits import StopAtSecsHook as StopAtSecsHook, StopAtStepHook as StopAtStepHook
from .warm_starting.averaging import average_checkpoints as average_checkpoints
from .warm_starting.loader import warm_start as warm_start
from .warm_starting.vocab_info import VocabInfo as VocabInfo
from .warm_starting.warm_start_hook import WarmStartHook as WarmStartHook
from .warm_starting.warm_start_report import WarmStartError as WarmStartError, WarmStartReport as WarmStartReport
from .warm_starting.warm_start_settings import WarmStartSettings as WarmStartSettings

__version__: str
