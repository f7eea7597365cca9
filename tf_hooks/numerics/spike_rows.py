"""Finds the rows behind a spike, by replaying the batch with some of its rows in place of others.

That needs no knowledge of the loss, and holds where rows act on one another, as they do in batch normalisation.
"""

from __future__ import annotations

import collections
import math
import time
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_hooks.core.api import values
from tf_hooks.core.api.faults import Spike
from tf_hooks.core.api.replayer import OpListener, Replayer
from tf_hooks.core.api.state import Role, Values
from tf_hooks.core.api.values import Nest
from tf_hooks.numerics import input_checks
from tf_hooks.numerics.evidence import Evidence, Scene
from tf_hooks.numerics.fault_report import FaultReport

_MOST_REPLAYS, _MOST_SECS = 64, 30.0
# The rows that stand in for others are at least this share of the batch. Repeated, so few have a larger gradient than a
# whole batch has, which may take them this many times further above the usual value than the limit is.
_SMALLEST_POOL, _POOL_ALLOWANCE = 1 / 8, 4
_SHOWN_LAYERS = 3
_WORDS = {"loss": "the loss", "gradient_norm": "the gradient norm", "statistics": "the move of the batch statistics"}


class _Reading(NamedTuple):
    #: That of the figure that spiked; NaN if the step raised.
    value: float
    gradient_norms: dict[str, float]


class _TooManyReplaysError(Exception):
    pass


class _Gauge:
    """Measures one figure on any batch, always from the same variables."""

    def __init__(self, replayer: Replayer, own_values: Values, figure: str) -> None:
        self._replayer, self._own_values, self._figure = replayer, own_values, figure

    def read(self, batch: Nest, listener: OpListener | None = None) -> _Reading:
        with self._replayer.sandbox(self._own_values):
            before = self._statistics()
            replayed = self._replayer.run(batch, listener)
            moves = [np.linalg.norm(new - old) for new, old in zip(self._statistics(), before, strict=True)]
        figures = {
            "loss": sum(float(tf.reduce_mean(loss)) for loss in replayed.losses),
            "gradient_norm": math.hypot(*replayed.gradient_norms.values()),
            "statistics": math.hypot(*moves),
        }
        return _Reading(figures[self._figure] if replayed.error is None else math.nan, replayed.gradient_norms)

    def _statistics(self) -> list[np.ndarray]:
        entries = self._replayer.state.entries.values()
        return [entry.copies[0].numpy().astype(np.float64) for entry in entries if entry.role is Role.STATISTIC]


class _RowSearch:
    """First finds a pool of harmless rows. A group is then guilty if it spikes in a batch filled up from the pool."""

    def __init__(self, gauge: _Gauge, batch: Nest, whole: _Reading, usual: float, limit: float) -> None:
        self._gauge, self._batch, self._whole = gauge, batch, whole
        self._usual, self._margin = usual, max(limit - usual, 0)
        self._rows = np.arange(int(values.rows_in(batch)))
        self._replays_left, self._deadline = _MOST_REPLAYS, time.monotonic() + _MOST_SECS
        self._pool = self._rows
        #: What the pool gives by itself.
        self.calm = whole

    def culprits(self) -> list[int]:
        """Returns none where no few rows are to blame, or there is no time to find them."""
        try:
            self._find_a_pool()
            rise = self._whole.value - self._usual
            if not self.calm.value - self._usual < min(rise / 2, _POOL_ALLOWANCE * self._margin):
                return []
            return self._guilty_among(np.setdiff1d(self._rows, self._pool))
        except _TooManyReplaysError:
            return []

    def _find_a_pool(self) -> None:
        smallest = max(1, _SMALLEST_POOL * len(self._rows))
        while len(self._pool) > smallest and self.calm.value > self._usual + self._margin / 2:
            halves = np.array_split(self._pool, 2)
            readings = [self._read(np.resize(half, len(self._rows))) for half in halves]
            lower = int(readings[1].value < readings[0].value)
            self._pool, self.calm = halves[lower], readings[lower]

    def _guilty_among(self, group: np.ndarray) -> list[int]:
        if len(group) <= 1:
            return group.tolist()
        return [row for half in np.array_split(group, 2) if self._is_guilty(half) for row in self._guilty_among(half)]

    def _is_guilty(self, group: np.ndarray) -> bool:
        rows = np.resize(self._pool, len(self._rows))
        rows[group] = group
        return self._read(rows).value - self.calm.value > min(self._margin, (self._whole.value - self.calm.value) / 2)

    def _read(self, rows: np.ndarray) -> _Reading:
        self._replays_left -= 1
        if self._replays_left < 0 or time.monotonic() > self._deadline:
            raise _TooManyReplaysError
        return self._gauge.read(tf.nest.map_structure(lambda leaf: _gathered(leaf, rows), self._batch))


def _gathered(leaf: Any, rows: np.ndarray) -> Any:
    """Leaves alone what has no row for each."""
    if leaf is None or leaf.shape.rank == 0 or values.rows_in(leaf) != len(rows):
        return leaf
    if isinstance(leaf, tf.SparseTensor):
        singles = tf.sparse.split(sp_input=leaf, num_split=len(rows), axis=0)
        return tf.sparse.concat(0, [singles[row] for row in rows])
    return tf.gather(leaf, rows)


def diagnose(replayer: Replayer, evidence: Evidence) -> FaultReport:
    """Replays the batch on the replayer's weights, which it leaves as they are."""
    scene, spike = evidence.scene, evidence.scene.spikes[0]
    gauge, batch = _Gauge(replayer, evidence.own_values[0], spike.figure), _as_one(replayer, scene.shares)
    whole = gauge.read(batch)
    earlier = gauge.read(_as_one(replayer, list(scene.earlier))) if scene.earlier else None
    # A fixed limit can be passed before there is a usual value, and can lie below that.
    usual = spike.usual if spike.usual < spike.limit else spike.limit - abs(spike.limit) / 2
    if not whole.value > (usual + spike.limit) / 2:
        report = without_a_replay(scene)
        report.detail += "; replaying the batch did not reproduce that"
        return report
    if earlier is not None and earlier.value > spike.limit:
        detail = f"{_describe(spike)}; an earlier batch now gives {earlier.value:.3g}, so the weights are to blame"
        return FaultReport(scene.step, "spike", detail=detail, spikes=list(scene.spikes), has_diverged=True)
    search = _RowSearch(gauge, batch, whole, usual, spike.limit)
    # Shares that are padded to different lengths cannot be made one batch.
    has_every_row = int(values.rows_in(batch)) == input_checks.count_rows(scene.shares)
    report = _blaming(scene, search.culprits() if has_every_row else [])
    if not report.rows:
        report.rows = list(range(input_checks.count_rows(scene.shares)))
        report.detail += "; no few rows are to blame"
    report.gradient_growth = _growth(whole, earlier or search.calm)
    return report


def passes_without(replayer: Replayer, evidence: Evidence, rows: list[int], listener: OpListener) -> bool:
    """Returns whether the batch stays within its limits if its other rows take the places of these."""
    batch = _as_one(replayer, evidence.scene.shares)
    everyone = np.arange(int(values.rows_in(batch)))
    others = np.resize(np.setdiff1d(everyone, rows), len(everyone))
    batch = tf.nest.map_structure(lambda leaf: _gathered(leaf, others), batch)
    gauges = ((_Gauge(replayer, evidence.own_values[0], spike.figure), spike.limit) for spike in evidence.scene.spikes)
    return all(gauge.read(batch, listener).value <= limit for gauge, limit in gauges)


def without_a_replay(scene: Scene) -> FaultReport:
    """Returns what a look at the batch shows."""
    report = _blaming(scene, [])
    report.reproduced = False
    return report


def _blaming(scene: Scene, rows: list[int]) -> FaultReport:
    """Without `rows`, it blames any that are out of the earlier batch's range."""
    outliers = input_checks.out_of_range(
        scene.shares, rows or range(input_checks.count_rows(scene.shares)), scene.earlier
    )
    return FaultReport(
        scene.step,
        "spike",
        rows=rows or sorted({row for outlier in outliers for row in outlier.rows}),
        detail="; ".join([_describe(scene.spikes[0]), *(outlier.words for outlier in outliers[:3])]),
        inputs=[outlier.name for outlier in outliers],
        spikes=list(scene.spikes),
    )


def _as_one(replayer: Replayer, shares: list[Nest]) -> Nest:
    tensors = [tf.nest.map_structure(values.as_tensor, share) for share in shares]
    return tensors[0] if len(tensors) == 1 else replayer.joined(tensors)


def _describe(spike: Spike) -> str:
    return f"{_WORDS[spike.figure]} rose to {spike.value:.4g}, above its limit of {spike.limit:.3g}"


def _growth(spiked: _Reading, calm: _Reading) -> dict[str, float]:
    """Returns the layers whose gradients grew most, each with how many times."""
    now, before = _by_layer(spiked), _by_layer(calm)
    factors = {layer: norm / before[layer] for layer, norm in now.items() if before.get(layer, 0) > 0}
    grown = [layer for layer, factor in factors.items() if factor > 1]
    return {layer: factors[layer] for layer in sorted(grown, key=factors.__getitem__, reverse=True)[:_SHOWN_LAYERS]}


def _by_layer(reading: _Reading) -> dict[str, float]:
    norms = collections.defaultdict(list)
    for weight, norm in reading.gradient_norms.items():
        norms[weight.rpartition("/")[0] or weight].append(norm)
    return {layer: math.hypot(*its) for layer, its in norms.items()}
