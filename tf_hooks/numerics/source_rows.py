"""Finds the rows of a batch in the user's arrays, by their content, and so through any shuffle."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_hooks.core.api.values import Nest
from tf_hooks.health import pills
from tf_hooks.numerics import input_checks

# Each row takes a pass over one column of the arrays.
_MOST_ROWS = 256
_COLUMNS_TRIED, _ROWS_AT_ONCE = 16, 1024


def find(arrays: Nest, shares: Sequence[Nest], rows: Sequence[int], first_if_in_order: int) -> list[int]:
    """Returns their indices. A row that the arrays hold several times gives each, unless the batches come in order.

    Args:
        arrays: The features, labels and sample weights.
        shares: The batch.
        rows: Some of its rows.
        first_if_in_order: The index of the batch's first row, were there no shuffle.
    """
    given, by_share = input_checks.by_name(arrays), list(map(input_checks.by_name, shares))
    pairs = []
    for name in given.keys() & by_share[0].keys():
        parts = [share[name] for share in by_share]
        is_in_memory = isinstance(given[name], (np.ndarray, tf.Tensor)) or hasattr(given[name], "to_numpy")
        if is_in_memory and all(isinstance(part, np.ndarray) and part.ndim and pills.is_real(part) for part in parts):
            pairs.append((np.asarray(given[name]), np.concatenate(parts)))
    if not pairs or len(rows) > _MOST_ROWS:
        return []
    in_order = first_if_in_order + np.arange(len(pairs[0][1]))
    if all(in_order[-1] < len(whole) and _are_equal(whole[in_order], batch).all() for whole, batch in pairs):
        return in_order[list(rows)].tolist()
    return sorted({int(index) for row in rows for index in _places_of(row, pairs)})


def _places_of(row: int, pairs: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    candidates = np.arange(len(pairs[0][0]))
    for whole, batch in pairs:
        wanted = batch[row].reshape(-1)
        # A value that is not finite rules out the most.
        spread = np.linspace(0, len(wanted) - 1, min(len(wanted), _COLUMNS_TRIED), dtype=int)
        for column in [*np.flatnonzero(pills.bad_values(wanted))[:1], *spread]:
            place = (candidates, *np.unravel_index(column, whole.shape[1:] or (1,))[: whole.ndim - 1])
            candidates = candidates[_are_equal(whole[place], wanted[None, column])]
    for whole, batch in pairs:
        chunks = np.array_split(candidates, len(candidates) // _ROWS_AT_ONCE + 1)
        candidates = np.concatenate(
            [chunk[_are_equal(whole[chunk], batch[None, row])] for chunk in chunks if len(chunk)] or [candidates]
        )
    return candidates


def _are_equal(given: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Returns that for each row. Keras has cast what it was given."""
    with np.errstate(over="ignore", invalid="ignore"):
        one, other = given.astype(seen.dtype).reshape(len(given), seen[0].size), seen.reshape(len(seen), -1)
    return np.asarray(((one == other) | ((one != one) & (other != other))).all(axis=1))
