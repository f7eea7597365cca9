"""`tf-hooks dumps`."""

from __future__ import annotations

import argparse
from typing import Any

from tf_hooks.cli import output
from tf_hooks.common import checks
from tf_hooks.common.formatting import printable, table
from tf_hooks.dumps import dump_format
from tf_hooks.dumps.dump_dir import DebugDumpDir
from tf_hooks.health.pills import HealthPill


def run(arguments: argparse.Namespace) -> int:
    dumps = DebugDumpDir(arguments.directory)
    if not dumps.tensors:
        raise ValueError(f"{arguments.directory} holds no dumps. Give the session_root of a DumpingDebugHook.")
    tensors = [tensor for tensor in dumps.tensors if arguments.step in (None, tensor.step)]
    if not tensors:
        raise ValueError(
            f"Step {arguments.step} was not dumped. The steps go from {dumps.steps[0]} to {dumps.steps[-1]}."
        )
    if arguments.tensor is None:
        _summarize(dumps, tensors, arguments.json)
        return 0
    chosen = [tensor for tensor in tensors if arguments.tensor in (tensor.name, tensor.node_name)]
    if not chosen:
        raise ValueError(f"No node {arguments.tensor!r} was dumped. {checks.nearest(arguments.tensor, dumps.nodes())}")
    if arguments.json:
        output.print_json([{**_described(tensor), "values": tensor.read().tolist()} for tensor in chosen])
        return 0
    for tensor in chosen:
        print(printable(f"step {tensor.step}, {tensor.name}:"))
        print(tensor.read() if tensor.debug_op == "DebugIdentity" else HealthPill.from_array(tensor.read()))
    return 0


def _described(tensor: dump_format.DumpedTensor) -> dict[str, Any]:
    return {field: getattr(tensor, field) for field in ("step", "name", "op_type", "debug_op", "dtype", "shape")}


def _summarize(dumps: DebugDumpDir, tensors: list[dump_format.DumpedTensor], as_json: bool) -> None:
    nodes: dict[str, dict[str, Any]] = {}
    for tensor in tensors:
        first = {"name": tensor.name, "op_type": tensor.op_type, "dtype": tensor.dtype, "shape": tensor.shape}
        node = nodes.setdefault(tensor.name, {**first, "dumps": 0, "bytes": 0, "bad": 0})
        node.update(dumps=node["dumps"] + 1, bytes=node["bytes"] + tensor.size, bad=node["bad"] + tensor.bad)
    bad, steps, used = dumps.first_bad(), dumps.steps, dumps.bytes_used
    if as_json:
        output.print_json(
            {"steps": steps, "bytes_used": used, "first_bad": bad and _described(bad), "nodes": list(nodes.values())}
        )
        return
    print(table(list(next(iter(nodes.values()))), [list(node.values()) for node in nodes.values()]))
    print(f"{len(steps)} steps, from {steps[0]} to {steps[-1]}; {used:,} bytes of the budget used")
    print(printable(f"first bad tensor: {bad.name} ({bad.op_type}) at step {bad.step}" if bad else "no NaN or Inf"))
