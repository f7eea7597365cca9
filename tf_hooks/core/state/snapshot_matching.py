"""How a snapshot fits a model whose automatic names or replicas differ."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_hooks.common import log
from tf_hooks.common.unique_names import few_of
from tf_hooks.core.api.state import KINDS, MismatchError, Role, Snapshot, Value
from tf_hooks.core.state import stable_names
from tf_hooks.core.state.training_state import (
    CAPTURED,
    INCLUDED,
    AnyEntry,
    StreamEntry,
    TableEntry,
    TrainingState,
    VocabularyEntry,
)
from tf_hooks.core.tf_internals import coordination, variables

_MAX_LISTED = 20
_MISSING = "missing"


class Match(NamedTuple):
    #: For each name in the state, its name in the snapshot.
    pairs: dict[str, str]
    #: A sentence for each difference that matters.
    problems: list[str]
    #: The names in the state that keep their values, since the snapshot has none to fit.
    fresh: list[str]

    def checked(self) -> dict[str, str]:
        """Returns the pairs, or raises `MismatchError` with the problems."""
        if not self.problems:
            return self.pairs
        lines = self.problems[:_MAX_LISTED]
        if len(self.problems) > _MAX_LISTED:
            lines.append(f"and {len(self.problems) - _MAX_LISTED} more")
        raise MismatchError("\n".join(f"  {line}" for line in lines))


def restore(state: TrainingState, snapshot: Snapshot, kinds: Collection[str] = KINDS) -> dict[str, str]:
    """Assigns the snapshot's variables of these kinds, and returns their names in it by their names here.

    Raises:
        MismatchError: With the differences, before anything has changed.
    """
    pairs = match(state, snapshot, kinds).checked()
    assign(state, snapshot, pairs)
    return pairs


def assign(state: TrainingState, snapshot: Snapshot, pairs: Mapping[str, str]) -> None:
    state.restore({ours: for_this_worker(state, ours, snapshot.values[theirs]) for ours, theirs in pairs.items()})
    state.refresh()


def start_afresh(state: TrainingState, names: list[str]) -> None:
    """Says which entries a resume had no values for. A new moving average starts from its weight, and not from zero."""
    for name in names:
        weight = state.weight_of(name)
        if state.entries[name].role is Role.AVERAGE and weight is not None:
            state.entries[name].assign(state.entries[weight].read()[:1])
    counts = state.counts().values()
    names = [
        name for name in names if name in counts or state.entries[name].role not in (Role.LEARNING_RATE, Role.COUNT)
    ]
    if names:
        log.event(f"The checkpoint has nothing that fits {few_of(names)}, so these start fresh.")


def match(state: TrainingState, snapshot: Snapshot, kinds: Collection[str] = KINDS) -> Match:
    """Pairs the state's entries of these kinds with the snapshot's."""
    ours = {portable: name for name, portable in stable_names.renumbered(state.entries, state.stems).items()}
    theirs = {portable: name for name, portable in stable_names.renumbered(snapshot.values, state.stems).items()}
    idle = _idle_optimizers(state, snapshot)
    # A snapshot from before the first step of a loop lacks the variables which that step makes.
    may_lack_some = not snapshot.progress.get("has_all_variables", True)
    pairs, problems, fresh = {}, [], []
    for portable in {**ours, **theirs}:
        name, saved = ours.get(portable), theirs.get(portable)
        here = there = _MISSING
        kind = ""
        if name is not None:
            kind, here = state.entries[name].kind, _describe_entry(state.entries[name])
        if saved is not None:
            kind, there = snapshot.kinds[saved], _describe_saved(snapshot.kinds[saved], snapshot.values[saved])
        if kind not in kinds or (saved is None and may_lack_some):
            continue
        # Format 1, which has no settings, also lacks the state that lies outside the framework's own lists.
        is_new_in_format_2 = saved is None and "settings" not in snapshot.progress and state.is_unlisted(ours[portable])
        if name is not None and saved is not None and here == there:
            pairs[name] = saved
        elif _is_part_of_the_model(kind, portable) and not is_new_in_format_2:
            problems.append(f"{name or saved} is {here} in the model and {there} in the checkpoint")
        elif name is not None and kind not in ("seed", "metric", "vocabulary") and not portable.startswith(idle):
            fresh.append(name)
    problems += _reordered(state, snapshot, pairs)
    return Match(_with_all_metrics_or_none(state, pairs), problems, fresh)


def _reordered(state: TrainingState, snapshot: Snapshot, pairs: Mapping[str, str]) -> list[str]:
    weights = {name: pairs[name] for name in state.weights if name in pairs and not name.startswith(CAPTURED)}
    weights = {name: saved for name, saved in weights.items() if name.rpartition("/")[0] in state.layers}
    placed = stable_names.by_position(weights, snapshot.values, state.stems)
    return [
        f"{name} is {saved} by when its layer was made, and {placed[name]} by its place in the model; make the layers "
        "in the old order"
        for name, saved in weights.items()
        if placed[name] != saved
    ]


def _is_part_of_the_model(kind: str, name: str) -> bool:
    """The rest may come and go with a change of the script, such as the slots of a layer that is unfrozen."""
    return kind in ("weight", "table") and not name.startswith((CAPTURED, INCLUDED))


def _idle_optimizers(state: TrainingState, snapshot: Snapshot) -> tuple[str, ...]:
    """Returns the prefixes of optimizers that no step has used, which have slots or none depending on the strategy."""
    counts = [
        name
        for name, kind in snapshot.kinds.items()
        if kind == "optimizer" and state.subject.role_of(name) is Role.COUNT
    ]
    return tuple(name.rpartition("/")[0] + "/" for name in counts if not np.any(snapshot.values[name][0]))


def _with_all_metrics_or_none(state: TrainingState, pairs: dict[str, str]) -> dict[str, str]:
    """Metrics go by their position, so with one more or less the others cannot be trusted."""
    metrics = {name for name, entry in state.entries.items() if entry.kind == "metric"}
    if metrics <= pairs.keys():
        return pairs
    return {name: saved for name, saved in pairs.items() if name not in metrics}


def _describe_entry(entry: AnyEntry) -> str:
    if isinstance(entry, VocabularyEntry):
        return "a vocabulary"
    if isinstance(entry, TableEntry):
        return f"a table from {entry.variable.key_dtype.name} to {entry.variable.value_dtype.name}"
    return f"{tuple(entry.copies[0].shape)} {entry.copies[0].dtype.name}"


def _describe_saved(kind: str, saved: list[Value]) -> str:
    if kind == "vocabulary":
        return "a vocabulary"
    dtypes = [tf.as_dtype(value.dtype).name for value in saved[:2]]
    if kind == "table":
        return f"a table from {dtypes[0]} to {dtypes[1]}"
    return f"{tuple(saved[0].shape)} {dtypes[0]}"


def for_this_worker(state: TrainingState, name: str, saved: list[Value]) -> list[Value]:
    """Returns this worker's part of an entry's values, which another strategy may have saved."""
    entry, strategy = state.entries[name], state.subject.strategy
    rank, workers = coordination.rank_and_size(strategy)
    if isinstance(entry, VocabularyEntry):
        return saved
    if isinstance(entry, TableEntry):
        return saved[2 * rank : 2 * rank + 2] if len(saved) == 2 * workers else _merged_table(entry, saved)
    if not entry.per_replica:
        return saved[:1]
    local = len(entry.copies)
    if len(saved) == strategy.num_replicas_in_sync:
        return saved[rank * local : (rank + 1) * local] or saved[:1]
    if entry.kind == "metric" and getattr(entry.variable, "aggregation", None) in ("sum", tf.VariableAggregation.SUM):
        total = np.sum(saved, axis=0, dtype=np.asarray(saved[0]).dtype)
        parts = [np.zeros_like(total)] * local
        if rank == 0:
            parts[0] = total
        return parts
    if isinstance(entry, StreamEntry):
        # Each replica keeps its own seeds, or all would draw the same numbers.
        return [np.concatenate([np.asarray(own)[:2], np.asarray(saved[0])[2:]]) for own in entry.read()]
    is_a_statistic = entry.kind in ("weight", "state") and entry.copies[0].dtype.is_floating
    if is_a_statistic and getattr(entry.copies[0], "aggregation", None) == tf.VariableAggregation.MEAN:
        return [np.mean(saved, axis=0, dtype=np.float64).astype(np.asarray(saved[0]).dtype)]
    return saved[:1]


def _merged_table(entry: TableEntry, saved: list[Value]) -> list[Value]:
    """Returns the keys of all the old workers. Where several hold one, the first worker's value stands."""
    if len(saved) == 2:
        return saved
    return variables.merged_table(entry.variable, list(zip(saved[::2], saved[1::2], strict=True)))
