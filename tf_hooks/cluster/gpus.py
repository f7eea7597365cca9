"""Shares this machine's GPUs among the tasks of a local cluster, without loading TensorFlow."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence

VARIABLE = "CUDA_VISIBLE_DEVICES"
#: Is set for workers that have to share GPUs, which NCCL refuses.
SHARED = "TF_HOOKS_SHARED_GPU"


def visible(environment: Mapping[str, str]) -> list[str]:
    """Returns the GPUs that a process with this environment sees, as `CUDA_VISIBLE_DEVICES` names them."""
    if VARIABLE in environment:
        found = []
        for name in map(str.strip, environment[VARIABLE].split(",")):
            # CUDA reads up to the first entry that names no device.
            if not (name.isdecimal() or name.startswith(("GPU-", "MIG-"))):
                break
            found.append(name)
        return found
    program = shutil.which("nvidia-smi", path=environment.get("PATH", os.defpath))
    if program is None:
        return []
    listing = subprocess.run([program, "-L"], capture_output=True, text=True, timeout=120).stdout
    count = sum(line.startswith("GPU ") for line in listing.splitlines())
    return [str(index) for index in range(count)]


def share_out(gpus: Sequence[str], workers: int, evaluator_gpus: int) -> list[dict[str, str]]:
    """Returns environment variables for each worker, and last for the evaluator.

    Workers that train together need the same number of devices. With fewer GPUs than workers, they take turns
    on them, each taking memory only as it needs it.
    """
    if evaluator_gpus > len(gpus):
        raise ValueError(
            f"--evaluator-gpus asks for {evaluator_gpus}, and {len(gpus)} GPUs are visible. Ask for fewer."
        )
    if not gpus:
        return [{} for _ in range(workers + 1)]
    kept = len(gpus) - evaluator_gpus
    for_workers, for_evaluator = gpus[:kept], gpus[kept:]
    each = kept // workers
    shares = []
    for index in range(workers):
        if each > 0 or not for_workers:
            shares.append(only(for_workers[index * each : (index + 1) * each]))
        else:
            shares.append({**only([for_workers[index % kept]]), "TF_FORCE_GPU_ALLOW_GROWTH": "true", SHARED: "1"})
    return [*shares, only(for_evaluator)]


def only(gpus: Sequence[str]) -> dict[str, str]:
    return {VARIABLE: ",".join(gpus)}
