"""`tf-hooks diff`."""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np

from tf_hooks.cli import output
from tf_hooks.common.formatting import table
from tf_hooks.health import pills
from tf_hooks.warm_starting import source_paths
from tf_hooks.warm_starting.sources import readers
from tf_hooks.warm_starting.sources.source import Source


def _compare(name: str, first: Source, second: Source) -> dict[str, Any]:
    old, new = first.tensors.get(name), second.tensors.get(name)
    if old is None or new is None:
        return {"change": "added" if old is None else "removed"}
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        kind = "shape" if old.shape != new.shape else "dtype"
        return {"change": kind, "detail": f"{old.dtype}{list(old.shape)} to {new.dtype}{list(new.shape)}"}
    a, b = readers.read_tensor(first, name), readers.read_tensor(second, name)
    differs = np.asarray((a != b) & ((a == a) | (b == b)))
    if not differs.any():
        return {"change": "same"}
    result: dict[str, Any] = {"change": "values", "detail": f"{np.count_nonzero(differs)} of {a.size} differ"}
    if pills.is_real(a):
        with np.errstate(all="ignore"):
            result["max_abs_change"] = float(
                np.abs(b[differs].astype(np.float64) - a[differs].astype(np.float64)).max()
            )
    return result


def run(arguments: argparse.Namespace) -> int:
    with (
        readers.open_source(source_paths.checked("A", arguments.first)) as first,
        readers.open_source(source_paths.checked("B", arguments.second)) as second,
    ):
        names = output.progress({**first.tensors, **second.tensors}, "tensor")
        results = [{"name": name, **_compare(name, first, second)} for name in names]
    changed = [result for result in results if result["change"] != "same"]
    same = len(results) - len(changed)
    if arguments.json:
        output.print_json({"steps": [first.step, second.step], "changed": changed, "same": same})
        return 0
    columns = ("name", "change", "detail", "max_abs_change")
    if changed:
        print(table(columns, [[result.get(column, "") for column in columns] for result in changed]))
    steps = "" if first.step is None or second.step is None else f"; step {first.step} to {second.step}"
    print(f"{len(changed)} changed, {same} the same{steps}")
    return 0
