"""Reads TF_CONFIG as platforms and people write it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tf_hooks.common import checks, log
from tf_hooks.common.redaction import redacted
from tf_hooks.common.text import decode

MAX_CHARACTERS = 16 * 2**20
CHIEF_TYPES = ("chief", "master")
_EXAMPLE = '{"cluster": {"worker": ["host:2222"]}, "task": {"type": "worker", "index": 0}}'

Jobs = dict[str, dict[int, str]]


class TFConfigError(ValueError):
    """TF_CONFIG does not say what this process is.

    ```python
    try:
        tf_hooks.RunConfig(tf_config='{"task": {"type": "worker", "index": 1}}')
    except tf_hooks.TFConfigError as error:
        print(error)
    ```
    """


class Task(NamedTuple):
    """One process, and the cluster as that process sees it."""

    jobs: Jobs
    type: str
    id: int
    is_chief: bool
    model_dir: str | None
    #: Where there is no cluster: how many processes another launcher has started for this job.
    ranks: int = 1
    #: Words for a rank above 0 that such a launcher has set, and that the role takes no notice of.
    ignored_rank: str = ""


def parse(source: str | bytes | Mapping[str, Any] | None) -> Task:
    """Returns the task that a TF_CONFIG text or mapping describes."""
    config = _fields("TF_CONFIG", source if isinstance(source, Mapping) else _parse_json(source))
    _refuse_misspelt_keys(config)
    sparse = not config.get("cluster") and config.get("sparsecluster") is not None
    cluster = config.get("sparsecluster" if sparse else "cluster")
    jobs, sparse = _jobs(cluster), sparse or _is_sparse(cluster)
    model_dir = config.get("model_dir")
    if model_dir is not None and not (isinstance(model_dir, str) and model_dir):
        raise TFConfigError(f"TF_CONFIG's model_dir must be a path. Received: {model_dir!r}.")
    task = _fields("TF_CONFIG's task", config.get("task"))
    if not jobs and not sparse:
        _check_local(task)
        return Task({}, "worker", 0, True, model_dir)
    kind, index = _role(task.get("type")), _index("task index", task.get("index"))
    if sparse and list(jobs.get(kind, ())) == [0] and kind not in CHIEF_TYPES:
        # In a list, a task of a sparse cluster finds only its own address, whatever its index.
        jobs[kind] = {index: jobs[kind][0]}
    _check_member(jobs, kind, index, sparse)
    return Task(jobs, kind, index, _is_chief(jobs, kind, index, sparse), model_dir)


def _is_sparse(cluster: Any) -> bool:
    """From 1.7 on, Kubeflow writes its sparse cluster as `cluster`: at most one worker, by its index, and `ps`."""
    jobs = _fields("TF_CONFIG's cluster", cluster)
    return jobs.keys() == {"worker", "ps"} and isinstance(jobs["worker"], Mapping) and len(jobs["worker"]) <= 1


def _parse_json(source: Any) -> Any:
    if isinstance(source, bytes):
        try:
            source = decode(source)
        except UnicodeDecodeError:
            raise TFConfigError(f"TF_CONFIG is not UTF-8 or UTF-16. Received: {source[:200]!r}.") from None
    if source is not None and not isinstance(source, str):
        raise TFConfigError(f"tf_config must be JSON text or a mapping. Received: tf_config={source!r}.")
    source = source or ""
    if len(source) > MAX_CHARACTERS:
        raise TFConfigError(f"TF_CONFIG has {len(source):,} characters; the limit is {MAX_CHARACTERS:,}.")
    text = source.strip().lstrip("\ufeff").strip()
    try:
        config = json.loads(text or "{}", object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        if isinstance(error, TFConfigError):
            raise
        hint = f"It should look like {_EXAMPLE}."
        variable = re.search(r"\$\{?\w+\}?", text)
        if re.search(r"[{,]\s*'|^'", text):
            hint = "It has single quotes, as str(dict) writes; use json.dumps, which writes double quotes."
        elif variable:
            hint = f"The shell did not expand {variable.group()}."
        raise TFConfigError(
            f"TF_CONFIG is not valid JSON ({error}). {hint} Received: {redacted(text)[:200]!r}."
        ) from None
    if not isinstance(config, dict):
        raise TFConfigError(f"TF_CONFIG must be a JSON object such as {_EXAMPLE}. Received: {redacted(text)[:200]!r}.")
    return config


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if result.setdefault(key, value) != value:
            raise TFConfigError(f"TF_CONFIG gives {key!r} twice, with different values. Keep one.")
    return result


def _fields(what: str, value: Any) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise TFConfigError(f"{what} must be a JSON object, as in {_EXAMPLE}. Received: {value!r}.")
    return _without_repeats([(str(key).strip().lower(), item) for key, item in value.items()])


def _refuse_misspelt_keys(config: dict[str, Any]) -> None:
    # Unknown keys are ignored, so with its cluster under a wrong key every process would be a local chief.
    if config.get("cluster") or "sparsecluster" in config:
        return
    misplaced = {"chief", "master", "worker", "workers", "ps", "type", "index", "tasks", "task_type", "task_index"}
    for key, value in config.items():
        lookalike = key in misplaced or key.endswith("_hosts") or sorted(key) == sorted("cluster") or "clus" in key
        if key != "cluster" and lookalike and value not in (None, "", [], {}):
            raise TFConfigError(f"TF_CONFIG has {key!r} but no 'cluster'. It should look like {_EXAMPLE}.")


def _role(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise TFConfigError(
            f"TF_CONFIG's task type is missing or empty. Set it to a role such as 'worker'. Received: {value!r}."
        )
    return value.strip().lower()


def _index(what: str, value: Any) -> int:
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,9}\s*", value):
        return int(value)
    try:
        return checks.integer(what, value, minimum=0)
    except ValueError:
        shown = json.dumps(value, default=repr)
        hint = " The shell did not expand that variable." if "$" in shown else ""
        raise TFConfigError(f"TF_CONFIG's {what} must be a whole number from 0. Received: {shown}.{hint}") from None


def _jobs(cluster: Any) -> Jobs:
    jobs: Jobs = {}
    owners: dict[str, str] = {}
    for job, hosts in _fields("TF_CONFIG's cluster", cluster).items():
        if job.endswith("_hosts"):
            raise TFConfigError(f"TF_CONFIG's cluster has {job!r}, which is no role. Rename it to {job[:-6]!r}.")
        for index, address in _hosts(job, hosts).items():
            if address in owners:
                raise TFConfigError(
                    f"TF_CONFIG lists the address {address!r} twice, for {owners[address]} and {job} {index}. "
                    "Give each task its own."
                )
            owners[address] = f"{job} {index}"
            jobs.setdefault(job, {})[index] = address
    chiefs = [address for job in CHIEF_TYPES for address in jobs.get(job, {}).values()]
    if len(chiefs) > 1:
        raise TFConfigError(f"TF_CONFIG's cluster can have one chief or master. Received {len(chiefs)}: {chiefs[:4]}.")
    return jobs


def _hosts(job: str, hosts: Any) -> dict[int, str]:
    if isinstance(hosts, Mapping):
        indexed = {_index(f"{job} index", key): address for key, address in hosts.items()}
    elif hosts is None or isinstance(hosts, (list, tuple)):
        indexed = dict(enumerate(hosts or ()))
    else:
        raise TFConfigError(
            f'TF_CONFIG\'s {job!r} must be a list such as ["a:1", "b:1"], not one comma-separated string. '
            f"Received: {hosts!r}."
        )
    for address in indexed.values():
        if not isinstance(address, str) or not re.fullmatch(r"\s*[^\s,$]+\s*", address):
            raise TFConfigError(
                f"Each address in TF_CONFIG's {job!r} list must be one 'host:port': not empty, and with no comma "
                f"or $VARIABLE. Received: {address!r}."
            )
    return {index: indexed[index].strip() for index in sorted(indexed)}


def _check_local(task: dict[str, Any]) -> None:
    kind, index = _role(task.get("type", "worker")), _index("task index", task.get("index", 0))
    if kind not in (*CHIEF_TYPES, "worker") or index != 0:
        raise TFConfigError(f"TF_CONFIG makes this {kind} {index} but has no cluster. Add one, as in {_EXAMPLE}.")


def _check_member(jobs: Jobs, kind: str, index: int, sparse: bool) -> None:
    if kind in CHIEF_TYPES and index != 0:
        raise TFConfigError(f"TF_CONFIG's task index must be 0 for the {kind}. Received: {index}.")
    if kind not in jobs and (kind == "evaluator" or (sparse and kind in CHIEF_TYPES)):
        return
    if kind not in jobs:
        raise TFConfigError(
            f"TF_CONFIG's task type is {kind!r}, and its cluster has none. {checks.nearest(kind, jobs)}"
        )
    if index not in jobs[kind]:
        raise TFConfigError(
            f"TF_CONFIG's task index is {index}, and its cluster has no {kind} {index}. "
            f"Indices count from 0, and the highest is {max(jobs[kind])}."
        )


def _is_chief(jobs: Jobs, kind: str, index: int, sparse: bool) -> bool:
    if kind != "worker" or index != 0 or any(job in jobs for job in CHIEF_TYPES):
        return kind in CHIEF_TYPES
    if sparse:
        log.warn(
            "TF_CONFIG has a sparseCluster, or a cluster in that form, in which worker 0 cannot see whether a chief "
            "exists, so it is not the chief. Give the job a chief task, or nothing will be saved."
        )
    return not sparse
