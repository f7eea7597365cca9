"""The features, labels and sample weights of a batch by name, and the values in them that are wrong or far out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_hooks.core.api.values import Nest, as_tensor, parts_of, rows_in
from tf_hooks.health import pills

# Fewer values than this span too little of their range, which is allowed for.
_ENOUGH_VALUES = 24


def by_name(batch: Nest) -> dict[str, Any]:
    """Returns the tensors under names such as `features['age']` and `labels`."""
    parts = zip(("features", "labels", "sample weights"), parts_of(batch), strict=True)
    return dict(leaf for name, part in parts for leaf in _leaves(name, part))


def _leaves(name: str, nest: Nest) -> Iterator[tuple[str, Any]]:
    if isinstance(nest, (Mapping, list, tuple)):
        for key, item in nest.items() if isinstance(nest, Mapping) else enumerate(nest):
            yield from _leaves(f"{name}[{key!r}]", item)
    elif nest is not None:
        yield name, nest


class _Table(NamedTuple):
    """A tensor's numbers. It has more than one column only where each is a feature of its own."""

    #: By line, place in the line, and column.
    values: np.ndarray
    #: The row of the batch that each line belongs to.
    rows: np.ndarray


def _tables(shares: Sequence[Nest]) -> dict[str, list[_Table]]:
    """Returns a table per share, for each input that holds numbers."""
    found: dict[str, list[_Table]] = {}
    first_row = 0
    for share in shares:
        for name, tensor in by_name(share).items():
            table = _table(tensor)
            if table is not None:
                found.setdefault(name, []).append(table._replace(rows=table.rows + first_row))
        first_row += count_rows([share])
    return found


def _table(tensor: Any) -> _Table | None:
    values = pills.as_array(tensor)
    if not pills.is_real(values) or values.ndim == 0 or values.size == 0:
        return None
    columns = 1
    if isinstance(tensor, tf.RaggedTensor):
        rows = tensor.merge_dims(1, tensor.ragged_rank).value_rowids().numpy()
    elif isinstance(tensor, tf.SparseTensor):
        rows = tensor.indices.numpy()[:, 0]
    else:
        rows = np.arange(len(values))
        columns = values.shape[1] if values.ndim == 2 else 1
    return _Table(values.reshape(len(values), -1, columns), rows)


def not_finite(shares: Sequence[Nest]) -> dict[str, list[int]]:
    """Returns the inputs that hold a NaN or an Inf, each with those rows of the whole batch."""
    found = {}
    for name, tables in _tables(shares).items():
        rows = np.concatenate([table.rows[pills.bad_values(table.values).any(axis=(1, 2))] for table in tables])
        if rows.size:
            found[name] = np.unique(rows).tolist()
    return found


class Outlier(NamedTuple):
    """An input with values far outside its usual range."""

    name: str
    rows: list[int]
    #: A clause about the furthest.
    words: str


def out_of_range(
    shares: Sequence[Nest], suspects: Sequence[int], earlier: Sequence[Nest], widths: float = 1
) -> list[Outlier]:
    """Returns the inputs in which the `suspects` lie further outside the usual range than that range is wide.

    Args:
        shares: The batch.
        suspects: Rows of it. The others show what is usual.
        earlier: The shares of a good batch, which do so too.
        widths: How many times further.
    """
    found, before = [], _tables(earlier)
    for name, tables in _tables(shares).items():
        tables, earlier_tables = _with_the_same_columns(tables, before.get(name, []))
        chosen = [np.isin(table.rows, suspects) for table in tables]
        usual = [table.values[~its] for table, its in zip(tables, chosen, strict=True)]
        usual += [table.values for table in earlier_tables]
        suspected = [_Table(table.values[its], table.rows[its]) for table, its in zip(tables, chosen, strict=True)]
        outlier = _outlier(
            name, _by_value(suspected), _by_value([_Table(one, np.zeros(len(one))) for one in usual])[0], widths
        )
        if outlier is not None:
            found.append(outlier)
    return found


def _with_the_same_columns(*groups: list[_Table]) -> list[list[_Table]]:
    """Columns that differ in number are places in a padded sequence."""
    if len({table.values.shape[2] for group in groups for table in group}) == 1:
        return list(groups)
    return [[one._replace(values=one.values.reshape(len(one.values), -1, 1)) for one in group] for group in groups]


def _by_value(tables: list[_Table]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the values by column, and the row of each."""
    values = [table.values.reshape(-1, table.values.shape[2]).astype(np.float64) for table in tables]
    return np.concatenate(values), np.concatenate([table.rows.repeat(table.values.shape[1]) for table in tables])


def _outlier(name: str, suspected: tuple[np.ndarray, np.ndarray], usual: np.ndarray, widths: float) -> Outlier | None:
    values, rows = suspected
    # A model may mask a NaN on purpose.
    values, usual = (np.nan_to_num(one, nan=0, posinf=0, neginf=0) for one in (values, usual))
    if not values.size or len(usual) < 2:
        return None
    low, high = usual.min(axis=0), usual.max(axis=0)
    # A column that has been constant, such as a rare one of a one-hot code, goes by the range of all.
    width = np.where(high > low, high - low, (high.max() - low.min()) or 1)
    widths_outside = np.maximum(low - values, values - high) / width / widths / max(1, _ENOUGH_VALUES / len(usual))
    if widths_outside.max() <= 1:
        return None
    line, column = np.unravel_index(widths_outside.argmax(), values.shape)
    place = f"{name}[{rows[line]}, {column}]" if values.shape[1] > 1 else f"{name}[{rows[line]}]"
    words = f"{place} is {values[line, column]:.4g}, where other rows have {low[column]:.3g} to {high[column]:.3g}"
    return Outlier(name, np.unique(rows[(widths_outside > 1).any(axis=1)]).tolist(), words)


def count_rows(shares: Sequence[Nest]) -> int:
    return sum(int(rows_in(tf.nest.map_structure(as_tensor, share))) for share in shares)


def pill_of(name: str, shares: Sequence[Nest]) -> pills.HealthPill:
    return pills.health_pill(np.concatenate([table.values.ravel() for table in _tables(shares)[name]]))
