"""`tf-hooks inspect`."""

from __future__ import annotations

import argparse
import dataclasses
import math
from typing import Any

from tf_hooks.cli import output
from tf_hooks.common.formatting import printable, table
from tf_hooks.health import pills
from tf_hooks.warm_starting import source_paths
from tf_hooks.warm_starting.sources import readers

_HEALTH = ("nan_count", "neg_inf_count", "pos_inf_count", "min", "max", "mean")


def run(arguments: argparse.Namespace) -> int:
    tensors: list[dict[str, Any]] = []
    bad = []
    with readers.open_source(source_paths.checked("PATH", arguments.path)) as source:
        for name, stored in output.progress(source.tensors.items(), "tensor"):
            tensors.append({"name": name, "shape": stored.shape, "dtype": stored.dtype})
            if not (arguments.health and stored.is_readable):
                continue
            array = readers.read_tensor(source, name)
            if pills.is_real(array):
                pill = pills.health_pill(array)
                tensors[-1]["health"] = dataclasses.asdict(pill)
                if not pill.is_finite:
                    bad.append(name)
    kind = source.format.value
    if arguments.json:
        output.print_json({"path": source.path, "format": kind, "step": source.step, "tensors": tensors})
        return int(bool(bad))
    columns = _HEALTH if arguments.health else ()
    rows = []
    for tensor in tensors:
        health = [tensor.get("health", {}).get(column, "-") for column in columns]
        rows.append([tensor["name"], tensor["shape"], tensor["dtype"], *health])
    print(table(("name", "shape", "dtype", *(column.removesuffix("_count") for column in columns)), rows))
    values = sum(math.prod(tensor["shape"]) for tensor in tensors)
    step = "no step" if source.step is None else f"step {source.step}"
    print(printable(f"{source.path}: {kind}; {step}; {len(tensors)} tensors, {values:,} values"))
    if bad:
        print(printable(f"NaN or Inf in: {', '.join(bad)}"))
    return int(bool(bad))
