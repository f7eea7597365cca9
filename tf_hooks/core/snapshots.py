"""A whole run at one step, and how it fits a model whose names or replicas differ."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np
import tensorflow as tf

from tf_hooks.core import naming
from tf_hooks.core.bridge import coordination, optimizers
from tf_hooks.core.program import StepProgram
from tf_hooks.core.state import TrainingState, Values

_MAX_LISTED = 20


@dataclasses.dataclass
class Snapshot:
    step: int
    #: Per-replica values are those of all workers, in the order of their ranks.
    values: Values
    kinds: dict[str, str]
    #: The position in the data and the state of hooks and callbacks: JSON values and arrays.
    progress: dict[str, Any]


class MismatchError(ValueError):
    """A snapshot is of another model."""


def restore_building(program: StepProgram, snapshot: Snapshot) -> dict[str, str]:
    """Like `restore`, first making any variables of the snapshot's that only running the step creates."""
    if len(_compare(program.state, snapshot, None)[0]) < len(snapshot.values):
        program.build_fully()
    return restore(program.state, snapshot)


def restore(state: TrainingState, snapshot: Snapshot, kinds: Collection[str] | None = None) -> dict[str, str]:
    """Assigns the snapshot's variables of these kinds, and returns their names in it by their names here.

    Raises:
        MismatchError: With the differences, before anything has changed.
    """
    pairs, problems = _compare(state, snapshot, kinds)
    if problems:
        more = [f"and {len(problems) - _MAX_LISTED} more"] * (len(problems) > _MAX_LISTED)
        raise MismatchError("\n".join(f"  {line}" for line in problems[:_MAX_LISTED] + more))
    state.restore({ours: for_this_worker(state, ours, snapshot.values[theirs]) for ours, theirs in pairs.items()})
    state.refresh()
    return pairs


def _describe(value: Any) -> str:
    return f"{tuple(value.shape)} {tf.as_dtype(value.dtype).name}"


def _compare(
    state: TrainingState, snapshot: Snapshot, kinds: Collection[str] | None
) -> tuple[dict[str, str], list[str]]:
    ours = {portable: name for name, portable in naming.renumbered(state.entries, state.stems).items()}
    theirs = {portable: name for name, portable in naming.renumbered(snapshot.values, state.stems).items()}
    # An optimizer that `compile` made and no step uses has slots or none, depending on the strategy.
    idle = tuple(
        f"{name}/" for name in state.optimizers if not np.any(snapshot.values.get(f"{name}/iteration", [1])[0])
    )
    pairs, problems = {}, []
    for portable in {**ours, **theirs}:
        name, saved = ours.get(portable), theirs.get(portable)
        kind = snapshot.kinds[saved] if saved else state.entries[name or ""].kind
        if kinds is not None and kind not in kinds:
            continue
        here = _describe(state.entries[name].copies[0]) if name else "missing"
        there = _describe(snapshot.values[saved][0]) if saved else "missing"
        needed = kind == "weight" or (kind == "optimizer" and not portable.startswith(idle))
        if name and saved and here == there:
            pairs[name] = saved
        elif needed and not portable.endswith("/learning_rate"):
            problems.append(f"{name or saved} is {here} in the model and {there} in the checkpoint")
    if sum(name.startswith("metrics/") for name in pairs) != sum(name.startswith("metrics/") for name in ours):
        pairs = {name: saved for name, saved in pairs.items() if not name.startswith("metrics/")}
    return pairs, problems


def for_this_worker(state: TrainingState, name: str, replicas: list[Any]) -> list[Any]:
    """Returns this worker's part of a variable's values, which another strategy may have saved."""
    entry, strategy = state.entries[name], state.model.distribute_strategy
    local, rank = len(entry.copies), coordination.rank_and_size(strategy)[0]
    if not entry.per_replica:
        return replicas[:1]
    if len(replicas) == strategy.num_replicas_in_sync:
        return replicas[rank * local : (rank + 1) * local] or replicas[:1]
    if entry.kind == "metric" and getattr(entry.variable, "aggregation", None) == "sum":
        total = np.sum(replicas, axis=0, dtype=np.asarray(replicas[0]).dtype)
        return [total if (rank, index) == (0, 0) else np.zeros_like(total) for index in range(local)]
    return replicas[:1]


def main_optimizer(program: StepProgram) -> Any:
    """Returns the optimizer whose updates are the global steps, or None where each batch is one."""
    from_compile = program.state.optimizers.get("optimizer")
    if from_compile is not program.state.model.optimizer or from_compile is None:
        return None
    if program.has_stock_step:
        return from_compile if program.state.model.trainable_weights else None
    catalog = program.catalog()
    if catalog is None:
        return from_compile if len(program.state.optimizers) == 1 else None
    once = sum(optimizers.inner(applied) is optimizers.inner(from_compile) for applied in catalog.applied) == 1
    return from_compile if once else None
