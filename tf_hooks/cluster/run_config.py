"""`RunConfig`: this process's role, and the settings that hooks share."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
from collections.abc import Mapping
from typing import Any

from tf_hooks.cluster import ranks, tf_config as parser
from tf_hooks.common import checks, log
from tf_hooks.storage import urls

#: EX_TEMPFAIL: the job may well work if it is started again.
RESTART_EXIT_STATUS = 75


class ClusterSpec(dict[str, Any]):
    """Addresses by role, in the form that `tf.train.ClusterSpec` takes."""

    def as_dict(self) -> dict[str, Any]:
        return dict(self)

    @property
    def jobs(self) -> list[str]:
        return list(self)


class RunConfig:
    """This process's role in its cluster, and the settings of a run.

    The role comes from the TF_CONFIG variable as it is at this call, unless you give `tf_config` or `cluster_resolver`.
    A subclass may override `is_chief`.

    Unknown keys are ignored. An index as text, a role in capitals, an empty `ps` list, hosts as a mapping and an
    unlisted evaluator are all valid. In Kubeflow's `sparseCluster`, worker 0 cannot tell whether a chief exists, so it
    does not act as one. A role of another name, such as `workerpool0`, raises when it would train.

    ```python
    config = tf_hooks.RunConfig("runs/a", save_checkpoints_steps=1000)
    assert config.is_chief and config.task_type == "worker"
    ```

    Args:
        model_dir: The folder for checkpoints, summaries and the status; by default TF_CONFIG's, if it names one.
        tf_config: JSON text or a mapping, in place of the variable.
        save_checkpoints_steps: The steps between two checkpoints of `standard_hooks`.
        save_checkpoints_secs: The time between two of them. With neither this nor the steps, they come every 600.
        keep_checkpoint_max: How many of the latest checkpoints stay. None or 0 keeps all.
        keep_checkpoint_every_n_hours: Also keeps one checkpoint for each time of this length.
        save_summary_steps: The steps between two summaries. None or 0 writes none.
        log_step_count_steps: The steps between two log lines with the loss and the rate. None or 0 logs none.
        tf_random_seed: A seed that `make_strategy` and `standard_hooks` apply.
        cluster_resolver: A `tf.distribute` resolver, in place of the variable.
        cluster_timeout_secs: How long `make_strategy` waits for a missing task.
        restart_exit_status: The exit status after a stall or the loss of another worker, on which your scheduler is to
            restart the job.

    Raises:
        TFConfigError: If the role is ambiguous, or TF_CONFIG names another `model_dir`.
        ValueError: If a setting is out of range, or both cadences of checkpoints are given.
    """

    def __init__(
        self,
        model_dir: checks.PathLike | None = None,
        *,
        tf_config: str | Mapping[str, Any] | None = None,
        save_checkpoints_steps: int | None = None,
        save_checkpoints_secs: float | None = None,
        keep_checkpoint_max: int | None = 5,
        keep_checkpoint_every_n_hours: float | None = None,
        save_summary_steps: int | None = 100,
        log_step_count_steps: int | None = 100,
        tf_random_seed: int | None = None,
        cluster_resolver: Any = None,
        cluster_timeout_secs: float = 300,
        restart_exit_status: int = RESTART_EXIT_STATUS,
    ) -> None:
        self._task = _read_task(tf_config, cluster_resolver)
        of_the_task = urls.optional("model_dir", self._task.model_dir)
        self.model_dir = urls.optional("model_dir", model_dir) or of_the_task
        if of_the_task and os.path.normpath(of_the_task) != os.path.normpath(self.model_dir or ""):
            raise parser.TFConfigError(
                f"model_dir is {self.model_dir!r} here and {of_the_task!r} in TF_CONFIG. Give only one."
            )
        self.cluster_resolver = cluster_resolver
        self.save_checkpoints_steps = save_checkpoints_steps
        self.save_checkpoints_secs = save_checkpoints_secs
        self.keep_checkpoint_max = keep_checkpoint_max
        self.keep_checkpoint_every_n_hours = keep_checkpoint_every_n_hours
        self.save_summary_steps = save_summary_steps
        self.log_step_count_steps = log_step_count_steps
        self.tf_random_seed = tf_random_seed
        self.cluster_timeout_secs = cluster_timeout_secs
        self.restart_exit_status = restart_exit_status
        self._check_settings()

    @classmethod
    def from_ranks(cls, model_dir: checks.PathLike | None = None, **options: Any) -> RunConfig:
        """Returns a config whose role is the rank from Horovod, Open MPI, PMI or Slurm. Rank 0 is the chief.

        Ranks come with no addresses, so `make_strategy` does not join them: Horovod or your own step does. With none of
        those launchers, it is the same as `RunConfig(model_dir)`.

        Args:
            model_dir: As for the constructor.
            **options: The constructor's other settings.

        Raises:
            ValueError: If `options` give a role too, or the launcher's variables make no sense.
        """
        for name in ("tf_config", "cluster_resolver"):
            if options.get(name) is not None:
                raise ValueError(f"from_ranks takes the role from the rank. Leave out {name}, or use RunConfig(...).")
        rank = ranks.of_this_process()
        if rank is None:
            return cls(model_dir, **options)
        config = cls(model_dir, **{**options, "tf_config": {}})
        config._task = parser.Task({}, "worker", rank.number, rank.number == 0, None, ranks=rank.size)
        return config

    def _check_settings(self) -> None:
        for name, check in _SETTINGS.items():
            setattr(self, name, check(name, getattr(self, name)))
        if self.save_checkpoints_steps is not None:
            checks.exactly_one(
                save_checkpoints_steps=self.save_checkpoints_steps, save_checkpoints_secs=self.save_checkpoints_secs
            )

    def replace(self, **changes: Any) -> RunConfig:
        """Returns a copy with some of the constructor's arguments changed.

        Args:
            **changes: The new values.

        Raises:
            ValueError: If there is no such setting, or a value is out of range.
        """
        result = copy.copy(self)
        if "tf_config" in changes or "cluster_resolver" in changes:
            result.cluster_resolver = changes.pop("cluster_resolver", None)
            result._task = _read_task(changes.pop("tf_config", None), result.cluster_resolver)
        if changes.get("save_checkpoints_steps") is not None or changes.get("save_checkpoints_secs") is not None:
            result.save_checkpoints_steps = result.save_checkpoints_secs = None
        for name, value in changes.items():
            if name not in _SETTINGS:
                raise ValueError(f"RunConfig has no setting {name!r}. {checks.nearest(name, _SETTINGS)}")
            setattr(result, name, value)
        result._check_settings()
        return result

    @property
    def is_chief(self) -> bool:
        """Whether this is the `chief` or `master` task, worker 0 of a cluster with neither, or a process alone."""
        if self._task.ignored_rank:
            _warn_once_of(self._task.ignored_rank)
        return self._task.is_chief

    @property
    def task_type(self) -> str:
        """This task's role, such as "chief", "worker" or "evaluator". A process alone is a "worker"."""
        return self._task.type

    @property
    def task_id(self) -> int:
        """This task's index among those of its role."""
        return self._task.id

    @property
    def num_worker_replicas(self) -> int:
        """The tasks that train, the chief included; 0 on an evaluator."""
        if self._task.jobs:
            return self._count(*parser.CHIEF_TYPES, "worker")
        return 0 if self.task_type == "evaluator" else self._task.ranks

    @property
    def num_ps_replicas(self) -> int:
        """The parameter servers that the cluster lists; 0 on an evaluator."""
        return self._count("ps")

    def _count(self, *roles: str) -> int:
        return 0 if self.task_type == "evaluator" else sum(len(self._task.jobs.get(role, ())) for role in roles)

    @property
    def global_id_in_cluster(self) -> int | None:
        """This task's number, counting the chief first and parameter servers last; None on an evaluator."""
        if self.task_type == "evaluator":
            return None

        def rank(job: str) -> tuple[bool, bool, str]:
            return job not in parser.CHIEF_TYPES, job == "ps", job

        earlier = [job for job in self._task.jobs if job != "evaluator" and rank(job) < rank(self.task_type)]
        return sum(max(self._task.jobs[job]) + 1 for job in earlier) + self.task_id

    @property
    def master(self) -> str:
        """This task's `grpc://` address; empty where it works alone."""
        jobs = self._task.jobs
        if self.task_type == "evaluator" or self.task_type not in jobs or sum(map(len, jobs.values())) == 1:
            return ""
        return "grpc://" + jobs[self.task_type][self.task_id]

    @property
    def cluster_spec(self) -> ClusterSpec:
        """The addresses by role, as a dict that `tf.train.ClusterSpec` takes; empty where there is no cluster."""
        return ClusterSpec(
            (job, list(hosts.values()) if max(hosts) < len(hosts) else dict(hosts))
            for job, hosts in self._task.jobs.items()
        )

    def __repr__(self) -> str:
        task = f"{self.task_type}:{self.task_id}"
        return f"{type(self).__name__}(model_dir={self.model_dir!r}, task={task}, is_chief={self.is_chief})"


def _zero_or_more(name: str, value: Any) -> int | None:
    return checks.optional_integer(name, value, minimum=0)


def _exit_status(name: str, value: Any) -> int:
    if checks.integer(name, value) > 255:
        raise ValueError(f"{name} must be from 1 to 255. Received: {name}={value!r}.")
    return int(value)


_SETTINGS: dict[str, Any] = {
    "model_dir": urls.optional,
    "save_checkpoints_steps": checks.optional_integer,
    "save_checkpoints_secs": checks.optional_number,
    "keep_checkpoint_max": _zero_or_more,
    "keep_checkpoint_every_n_hours": checks.optional_number,
    "save_summary_steps": _zero_or_more,
    "log_step_count_steps": _zero_or_more,
    "tf_random_seed": _zero_or_more,
    "cluster_timeout_secs": checks.number,
    "restart_exit_status": _exit_status,
}


def _task_in_the_environment() -> parser.Task:
    task = parser.parse(os.environ.get("TF_CONFIG"))
    with contextlib.suppress(ValueError):
        rank = ranks.of_this_process()
        if not task.jobs and rank is not None and rank.number > 0:
            return task._replace(ignored_rank=f"rank {rank.number} of {rank.size} by {rank.variable}")
    return task


@functools.cache
def _warn_once_of(ignored_rank: str) -> None:
    log.warn(
        f"This process is {ignored_rank} and has no TF_CONFIG, so it takes itself for the chief, as every rank does. "
        "If the ranks train one model, use RunConfig.from_ranks(model_dir)."
    )


def _read_task(tf_config: Any, resolver: Any) -> parser.Task:
    if resolver is None and tf_config is None:
        return _task_in_the_environment()
    if resolver is None:
        return parser.parse(tf_config)
    if tf_config is not None:
        raise parser.TFConfigError("Give tf_config or cluster_resolver, not both.")
    if not hasattr(resolver, "cluster_spec"):
        raise TypeError(f"cluster_resolver must be a tf.distribute ClusterResolver. Received: {resolver!r}.")
    # Some resolvers learn their own task only while they work out the cluster.
    cluster = resolver.cluster_spec().as_dict()
    task = {"type": resolver.task_type, "index": resolver.task_id}
    return parser.parse({"cluster": cluster, "task": {key: value for key, value in task.items() if value is not None}})


def resolve(config: RunConfig | None) -> RunConfig:
    """Returns `config`, or the environment's."""
    if config is None:
        return RunConfig()
    if not isinstance(config, RunConfig):
        raise TypeError(f"config must be a tf_hooks.RunConfig. Received: config={config!r}.")
    return config


def model_dir_of(config: RunConfig, needed_by: str) -> str:
    if not config.model_dir:
        raise ValueError(f"{needed_by} needs a folder, and config.model_dir is None. Use RunConfig(model_dir=...).")
    return config.model_dir


def task_name(config: RunConfig) -> str:
    """Returns a name such as `worker-1`; empty where the process is alone."""
    tasks = max(sum(map(len, config.cluster_spec.values())), config.num_worker_replicas)
    if tasks <= 1 and config.task_type != "evaluator":
        return ""
    return f"{config.task_type}-{config.task_id}"


def is_chief(config: RunConfig | None = None) -> bool:
    """Returns whether this process is the chief, without importing TensorFlow.

    ```python
    if tf_hooks.is_chief():
        print("This process writes the checkpoints.")
    ```

    Args:
        config: The role and the settings; by default those of the environment.

    Raises:
        TFConfigError: If TF_CONFIG does not say what this process is.
    """
    return bool(resolve(config).is_chief)
