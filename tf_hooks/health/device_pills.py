"""Health pills of tensors that lie on an accelerator. Only the pills leave it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_hooks.health.pills import HealthPill


def can_summarize(tensor: tf.Tensor) -> bool:
    """Integers are few, and a GPU lacks kernels for many of their types."""
    return bool(tensor.dtype.is_floating)


def summarize(tensors: Sequence[tf.Tensor]) -> list[HealthPill]:
    """Waits for the device once. The mean and variance of float32 values are summed in float32."""
    if not tensors:
        return []
    rows = []
    for tensor in tensors:
        with tf.device(tensor.backing_device):
            rows.append(_summarizer(tensor.dtype)(tensor))
    return [_pill(tensor, row) for tensor, row in zip(tensors, tf.stack(rows).numpy().tolist(), strict=True)]


def _pill(tensor: tf.Tensor, row: list[float]) -> HealthPill:
    count = math.prod(tensor.shape)
    nans, neg_infs, negative, positive, pos_infs = map(int, row[:5])
    zeros = count - nans - neg_infs - negative - positive - pos_infs
    low, high, mean, variance = row[5:] if negative + zeros + positive else (math.inf, -math.inf, math.nan, math.nan)
    counts = count, nans, neg_infs, negative, zeros, positive, pos_infs
    return HealthPill(*counts, low, high, mean, variance, tensor.dtype.name, tuple(tensor.shape))


@functools.cache
def _summarizer(dtype: tf.DType) -> Callable[[tf.Tensor], tf.Tensor]:
    return tf.function(_row_of, input_signature=[tf.TensorSpec(None, dtype)], autograph=False)


def _row_of(tensor: tf.Tensor) -> tf.Tensor:
    flat = tf.reshape(tf.cast(tensor, tf.float64 if tensor.dtype == tf.float64 else tf.float32), [-1])
    is_finite = tf.math.is_finite(flat)
    tests = tf.math.is_nan(flat), flat == -math.inf, is_finite & (flat < 0), is_finite & (flat > 0), flat == math.inf
    row: list[tf.Tensor] = []
    for test in (is_finite, *tests):
        # Each of these takes twice the tensor's memory, so they go one by one.
        with tf.control_dependencies(row[-1:]):
            row.append(tf.reduce_sum(tf.cast(test, tf.float64)))
    count = tf.cast(row.pop(0), flat.dtype)
    low = tf.reduce_min(tf.where(is_finite, flat, flat.dtype.max))
    high = tf.reduce_max(tf.where(is_finite, flat, flat.dtype.min))
    # In units of the largest value, no square overflows or vanishes.
    unit = tf.maximum(tf.abs(low), tf.abs(high))
    scaled = tf.where(is_finite, tf.math.divide_no_nan(flat, unit), 0)
    mean = tf.reduce_sum(scaled) / count
    variance = tf.reduce_sum(tf.where(is_finite, tf.square(scaled - mean), 0)) / count
    low, high, mean, variance, unit = (tf.cast(one, tf.float64) for one in (low, high, mean, variance, unit))
    return tf.stack([*row, low, high, mean * unit, variance * unit * unit])
