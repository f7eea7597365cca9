"""`tf-hooks role`."""

from __future__ import annotations

import argparse

from tf_hooks.cli import output
from tf_hooks.cluster.run_config import RunConfig
from tf_hooks.common.formatting import table

_FIELDS = (
    "is_chief",
    "task_type",
    "task_id",
    "num_worker_replicas",
    "num_ps_replicas",
    "global_id_in_cluster",
    "master",
    "model_dir",
)


def run(arguments: argparse.Namespace) -> int:
    config = RunConfig()
    if arguments.is_chief:
        return int(not config.is_chief)
    fields = {name: getattr(config, name) for name in _FIELDS}
    if arguments.json:
        output.print_json({**fields, "cluster_spec": config.cluster_spec})
    else:
        cluster = ", ".join(f"{len(hosts)} {job}" for job, hosts in config.cluster_spec.items()) or "none: a local run"
        rows = [(name, "-" if value in (None, "") else value) for name, value in fields.items()]
        print(table(("field", "value"), [*rows, ("cluster", cluster)]))
    return 0
