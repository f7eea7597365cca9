"""Tells the spike of a rare class from that of a bad record. To refuse the first is never to learn the class."""

from __future__ import annotations

from typing import Any

import numpy as np

from tf_hooks.core.api.replayer import Replayer
from tf_hooks.numerics import input_checks, spike_rows
from tf_hooks.numerics.evidence import Evidence, Scene

# A class is rare if it has at most this share of the rows of the batch and the one before, or a single row.
_RARE_SHARE, _MOST_RARE_ROWS = 1 / 16, 1 / 4
# Its features may differ from those of the other rows, but not by so many times their range.
_FAR_OUT = 4


def rows_of(scene: Scene) -> list[int]:
    """Returns those with a label that hardly another row has, if they are few and have no feature that is far out."""
    labels = _labels_of([*scene.shares, *scene.earlier])
    count = input_checks.count_rows(scene.shares)
    if labels is None:
        return []
    _, classes, sizes = np.unique(labels, axis=0, return_inverse=True, return_counts=True)
    rows = np.flatnonzero(sizes[classes.reshape(-1)[:count]] <= max(1, _RARE_SHARE * len(labels))).tolist()
    if not 0 < len(rows) <= max(1, _MOST_RARE_ROWS * count):
        return []
    outliers = input_checks.out_of_range(scene.shares, rows, scene.earlier, widths=_FAR_OUT)
    return [] if any(not outlier.name.startswith("labels") for outlier in outliers) else rows


def _labels_of(shares: list[Any]) -> np.ndarray | None:
    """Returns a line of whole numbers for each row; None for labels of another kind."""
    by_share = [
        [leaf for name, leaf in input_checks.by_name(share).items() if name.startswith("labels")] for share in shares
    ]
    leaves = [leaf for its in by_share for leaf in its]
    if not leaves or not all(
        isinstance(leaf, np.ndarray) and leaf.ndim and leaf.dtype.kind in "biuf" for leaf in leaves
    ):
        return None
    lines = [np.hstack([leaf.reshape(len(leaf), -1) for leaf in its]) for its in by_share if len(its[0])]
    if len({line.shape[1] for line in lines}) != 1:
        return None
    labels = np.concatenate(lines).astype(np.float64)
    return labels if np.array_equal(labels, labels.round()) else None


def are_the_cause(replayer: Replayer, evidence: Evidence, rows: list[int]) -> bool:
    """Returns whether the labels are classes, and the batch would have passed without those rows."""
    labels, op_types = _labels_of(evidence.scene.shares), set()
    assert labels is not None
    passes = spike_rows.passes_without(replayer, evidence, rows, lambda op_type, *_: op_types.add(op_type))
    return passes and (bool(np.isin(labels, (0, 1)).all()) or "SparseSoftmaxCrossEntropyWithLogits" in op_types)
