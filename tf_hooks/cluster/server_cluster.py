"""The tasks of a cluster with parameter servers, under the names that TensorFlow needs."""

from __future__ import annotations

from typing import NamedTuple

from tf_hooks.cluster.run_config import RunConfig
from tf_hooks.cluster.tf_config import TFConfigError


class Member(NamedTuple):
    #: By TF_CONFIG, as in `worker-1`.
    name: str
    #: To TensorFlow, the job is "chief", "worker" or "ps".
    job: str
    number: int
    address: str


def members_of(config: RunConfig) -> list[Member]:
    """Returns the chief first. Where TF_CONFIG has none, that is its first worker."""
    given = {job: hosts for job, hosts in config.cluster_spec.items() if job != "evaluator"}
    if set(given) - {"chief", "master", "worker", "ps"} or not all(isinstance(one, list) for one in given.values()):
        raise TFConfigError(
            f"With parameter servers, each task needs the full list of the chief, workers and 'ps'. Received: {given}."
        )

    def named(*jobs: str) -> list[tuple[str, str]]:
        return [(f"{job}-{index}", address) for job in jobs for index, address in enumerate(given.get(job, ()))]

    trainers = named("chief", "master", "worker")
    if len(trainers) < 2:
        raise TFConfigError(
            "With parameter servers, the chief only hands out batches, and this cluster has no worker to take them: "
            f"{given}. Add a 'worker', or remove the 'ps' tasks."
        )
    by_job = {"chief": trainers[:1], "worker": trainers[1:], "ps": named("ps")}
    return [
        Member(name, job, number, address)
        for job, tasks in by_job.items()
        for number, (name, address) in enumerate(tasks)
    ]


def addresses_by_job(members: list[Member]) -> dict[str, list[str]]:
    return {job: [one.address for one in members if one.job == job] for job in ("chief", "worker", "ps")}
