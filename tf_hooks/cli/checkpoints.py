"""`tf-hooks checkpoints`."""

from __future__ import annotations

import argparse
import dataclasses

from tf_hooks.checkpoints.catalog import list_checkpoints
from tf_hooks.cli import output
from tf_hooks.common.formatting import date, table


def run(arguments: argparse.Namespace) -> int:
    found = list_checkpoints(arguments.directory)
    if not found:
        raise ValueError(f"{arguments.directory} holds no checkpoint. Give the folder that a job saves to.")
    if arguments.json:
        output.print_json(list(map(dataclasses.asdict, found)))
        return 0
    names = list(dict.fromkeys(name for checkpoint in found for name in checkpoint.metrics))
    rows = []
    for one in found:
        results = [one.metrics.get(name, "-") for name in names]
        rows.append([one.step, "-" if one.time is None else date(one.time), f"{one.bytes:,}", *results, one.path])
    print(table(("step", "written", "bytes", *names, "path"), rows))
    return 0
