"""Fits a snapshot to the vocabularies that the script has now, so that each token keeps its row and its slots."""

from __future__ import annotations

import dataclasses

import numpy as np

from tf_hooks.common import log
from tf_hooks.core.api.state import Role, Snapshot
from tf_hooks.core.api.values import Variable
from tf_hooks.core.state import stable_names
from tf_hooks.core.state.subject import Remap
from tf_hooks.core.state.training_state import TrainingState, VocabularyEntry


def remapped(state: TrainingState, snapshot: Snapshot) -> Snapshot:
    """Changes no variable. A new token gets the values that the script has given its row.

    Raises:
        ValueError: If it is not evident which tables a vocabulary indexes.
    """
    saved_names = stable_names.paired(state.entries, snapshot.values, state.stems)

    def saved_shape(variable: Variable) -> tuple[int, ...] | None:
        saved = saved_names.get(state.weights.find(variable) or "")
        return None if saved is None else tuple(np.shape(snapshot.values[saved][0]))

    values = dict(snapshot.values)
    for name, entry in state.entries.items():
        if not isinstance(entry, VocabularyEntry) or name not in saved_names:
            continue
        remaps = state.subject.remaps(entry.contents, values[saved_names[name]], state.all_layers, saved_shape)
        if remaps is None:
            continue
        values[saved_names[name]] = entry.read()
        for remap in remaps:
            weight = state.weights.find(remap.variable)
            assert weight is not None
            for table, fresh in _tables_of(state, weight):
                if table in saved_names:
                    old = [np.asarray(one) for one in snapshot.values[saved_names[table]]]
                    values[saved_names[table]] = [_rearranged(one, remap, fresh) for one in old]
            kept = int(np.sum(remap.positions >= 0))
            log.info(
                f"{weight} follows the new vocabulary: {kept:,} tokens keep their values, and the rest start fresh."
            )
    return dataclasses.replace(snapshot, values=values)


def _tables_of(state: TrainingState, weight: str) -> list[tuple[str, np.ndarray]]:
    """Returns the weight and its slots, each with the values that it has for a new token."""
    slots = [name for name in state.entries if state.weight_of(name) == weight]
    # A moving average starts from its weight.
    sources = {name: weight if state.entries[name].role is Role.AVERAGE else name for name in (weight, *slots)}
    return [(name, np.asarray(state.entries[source].read()[0])) for name, source in sources.items()]


def _rearranged(old: np.ndarray, remap: Remap, fresh: np.ndarray) -> np.ndarray:
    """A slot that has no axis for the tokens stays as it is."""
    if min(old.ndim, fresh.ndim) <= remap.axis or fresh.shape[remap.axis] != len(remap.positions):
        return old
    kept = np.flatnonzero(remap.positions >= 0)
    new = np.array(fresh)
    if np.delete(old.shape, remap.axis).tolist() != np.delete(new.shape, remap.axis).tolist():
        return old
    np.moveaxis(new, remap.axis, 0)[kept] = np.moveaxis(old, remap.axis, 0)[remap.positions[kept]]
    return new
