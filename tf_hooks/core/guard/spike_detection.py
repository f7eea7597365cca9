"""Tells, inside the graph, whether a batch's figures have jumped.

A figure is held against its level, the median of the last nine batches. So a falling curve leaves no blind spot, and
five high batches in a row make a new level. The spread is read from how far the batches of a longer window lay from the
levels of their own time. It is a quantile, so that earlier spikes hide no later one.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_hooks.core.api.faults import FIGURES, Spike, SpikeRule
from tf_hooks.core.tf_internals import variables

_LEVEL_BATCHES = 9
# Fewer batches than the first number show no spread at all. Until the second, the limit allows for a poor estimate.
_FEWEST_BATCHES, _WARM_UP_BATCHES = 4, 20
# The spread passes over this share of the batches, those that lay furthest out; in a short window, over a few.
_TAIL_SHARE, _SHORTEST_TAIL = 0.1, 5
# Losses and norms have long upper tails, and their fifth roots are close to normal.
_ROOT = 5
# A flat or tiny figure has no spread to speak of. So a rise must also pass a share of the level, a share of the level
# that the run began with, and the rounding of float32.
_SHARE_OF_LEVEL, _SHARE_OF_FIRST, _LEAST_RISE = 0.1, 1e-3, 1e-6

#: How many numbers a judgement adds to the status row: those of a `Spike`, for each figure.
WIDTH = len(FIGURES) * (len(Spike._fields) - 1)


class SpikeResult(NamedTuple):
    is_spike: tf.Tensor
    #: `WIDTH` numbers, for `spikes_in`.
    numbers: tf.Tensor
    #: Takes the batch out of the memory again, if a tensor is true.
    forget_if: Callable[[tf.Tensor], None]


def spikes_in(numbers: list[float]) -> tuple[Spike, ...]:
    by_figure = np.reshape(numbers, (-1, len(FIGURES))).T.tolist()
    candidates = [Spike(figure, *its) for figure, its in zip(FIGURES, by_figure, strict=True)]
    return tuple(spike for spike in candidates if spike.value > spike.limit)


class _Past(NamedTuple):
    """Each has a row per figure, with the newest batch first."""

    values: tf.Tensor
    #: The level that each value was held against.
    levels: tf.Tensor
    #: The root of each batch's rows, since fewer rows scatter more; 0 for a place that no batch has filled.
    weights: tf.Tensor
    #: One column: the level at the end of the warm-up.
    first: tf.Tensor


class SpikeMemory:
    """The figures of the recent batches, the refused ones too. All workers hold the same."""

    def __init__(self) -> None:
        #: By window. Traces hold on to these, so they last from run to run.
        self._variables: dict[int, tf.Variable] = {}
        self._in_use: tf.Variable | None = None
        self._to_start_from: np.ndarray | None = None

    def forget(self) -> None:
        """Comes first in each run."""
        self._in_use = self._to_start_from = None

    def start(self, rule: SpikeRule | None, device: str | None) -> None:
        """Comes once the run's rule is known."""
        saved, self._to_start_from = self._to_start_from, None
        if rule is None:
            return
        if rule.window not in self._variables:
            with variables.outside_strategy_scope(), tf.device(device):
                blank = tf.zeros((len(FIGURES), 3 * rule.window + 1))
                self._variables[rule.window] = tf.Variable(blank, trainable=False)
        self._in_use = self._variables[rule.window]
        self.write(saved)

    def read(self) -> np.ndarray | None:
        return self._to_start_from if self._in_use is None else self._in_use.numpy()

    def write(self, saved: np.ndarray | None) -> None:
        """Takes what `read` gave. What was saved with another window counts as nothing."""
        if self._in_use is None:
            self._to_start_from = saved
        elif saved is not None and saved.shape == self._in_use.shape:
            self._in_use.assign(saved)
        else:
            self._in_use.assign(tf.zeros(self._in_use.shape))

    def judge(self, rule: SpikeRule, figures: tf.Tensor, rows: tf.Tensor) -> SpikeResult:
        """Holds a batch against the memory, and adds it.

        Args:
            rule: The limits.
            figures: One for each of `FIGURES`; NaN for one that the batch does not have.
            rows: How many the whole batch has.
        """
        memory = self._variables[rule.window]
        before = memory.read_value()
        past = _Past(*tf.split(before, [rule.window] * 3 + [1], axis=1))
        figures, weight = figures[:, None], tf.sqrt(tf.maximum(rows, 1.0))
        is_filled = past.weights > 0
        count = tf.reduce_sum(tf.cast(is_filled, tf.float32), 1, keepdims=True)
        is_warm = count >= min(_WARM_UP_BATCHES, rule.window)
        known = tf.where(is_filled, past.values, -math.inf)
        level = _from_the_top(known[:, :_LEVEL_BATCHES], tf.minimum(count, _LEVEL_BATCHES) / 2)
        level = tf.where(count > 0, level, figures)
        past = past._replace(first=tf.where(is_warm & (past.first == 0), tf.abs(level), past.first))

        limit = tf.constant([[rule.fixed_limit(figure)] for figure in FIGURES], tf.float32)
        if rule.sigmas < math.inf:
            sigmas = rule.sigmas / weight * tf.maximum(1.0, _WARM_UP_BATCHES / count)
            limit = tf.where(count >= _FEWEST_BATCHES, tf.minimum(limit, _limit(past, count, level, sigmas)), limit)

        newest = (figures, level, tf.fill(figures.shape, weight))
        moved_on = [tf.concat([new, old[:, :-1]], 1) for new, old in zip(newest, past[:3], strict=True)]
        after = tf.where(tf.math.is_finite(figures), tf.concat([*moved_on, past.first], 1), tf.concat(past, 1))
        memory.assign(after, read_value=False)

        usual = tf.where(count > 0, level, math.nan)
        low = tf.reduce_min(tf.where(is_filled, past.values, math.inf), 1, keepdims=True)
        numbers = tf.concat([figures, limit, usual, low, tf.reduce_max(known, 1, keepdims=True)], 0)

        def forget_if(condition: tf.Tensor) -> None:
            memory.assign(tf.where(condition, before, after), read_value=False)

        return SpikeResult(tf.reduce_any(figures > limit), tf.reshape(numbers, [WIDTH]), forget_if)


def _limit(past: _Past, count: tf.Tensor, level: tf.Tensor, sigmas: tf.Tensor) -> tf.Tensor:
    """A rise must stand out among the roots, and also as it is: near zero, a root makes much of nothing."""
    tail = tf.floor(tf.maximum(_TAIL_SHARE * count, tf.minimum(count / 3, _SHORTEST_TAIL)))
    # How many standard deviations out the batch at that place would lie, were they normal.
    sigmas_at_the_tail = tf.math.ndtri(1 - (tail + 1) / (count + 1) / 2)

    def rise(distances: tf.Tensor) -> tf.Tensor:
        return sigmas / sigmas_at_the_tail * _from_the_top(tf.abs(distances) * past.weights, tail)

    among_roots = (_root(level) + rise(_root(past.values) - _root(past.levels))) ** _ROOT
    least = tf.maximum(tf.maximum(_SHARE_OF_LEVEL * tf.abs(level), _SHARE_OF_FIRST * past.first), _LEAST_RISE)
    return tf.maximum(among_roots, level + tf.maximum(rise(past.values - past.levels), least))


def _root(values: tf.Tensor) -> tf.Tensor:
    return tf.sign(values) * tf.abs(values) ** (1 / _ROOT)


def _from_the_top(rows: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """Returns a column with each row's value at its place, where the highest is at 0."""
    falling = tf.math.top_k(rows, rows.shape[1]).values
    return tf.gather(falling, tf.cast(places, tf.int32), batch_dims=1)
