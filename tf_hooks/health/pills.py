"""Health pills: the counts and moments that say whether a tensor is well."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

# Values are widened a piece at a time, so that a large tensor costs no large copy.
_CHUNK = 2**16


@dataclasses.dataclass(frozen=True)
class HealthPill:
    """What TensorFlow's `DebugNumericSummary` says of a tensor. It prints as one line.

    Attributes:
        count: How many values it has.
        nan_count: How many of them are NaN.
        neg_inf_count: How many are -inf.
        negative_count: How many are finite and below zero.
        zero_count: How many are zero.
        positive_count: How many are finite and above zero.
        pos_inf_count: How many are +inf.
        min: The lowest finite value.
        max: The highest finite value.
        mean: That of the finite values.
        variance: That of the finite values.
        dtype: The name of its type.
        shape: Its dimensions.
    """

    count: int
    nan_count: int
    neg_inf_count: int
    negative_count: int
    zero_count: int
    positive_count: int
    pos_inf_count: int
    min: float
    max: float
    mean: float
    variance: float
    dtype: str
    shape: tuple[int, ...]

    @property
    def is_finite(self) -> bool:
        """Whether there is no NaN and no Inf."""
        return not (self.nan_count or self.neg_inf_count or self.pos_inf_count)

    def to_array(self) -> np.ndarray:
        """Returns the pill in the layout of `DebugNumericSummary`."""
        signs = self.neg_inf_count, self.negative_count, self.zero_count, self.positive_count, self.pos_inf_count
        moments = self.min, self.max, self.mean, self.variance
        layout = _dtype_number(self.dtype), len(self.shape), *self.shape
        return np.array([1, self.count, self.nan_count, *signs, *moments, *layout], np.float64)

    @classmethod
    def from_array(cls, values: Sequence[float] | np.ndarray) -> HealthPill:
        """Returns the pill that an array stands for.

        Args:
            values: What `to_array` or `DebugNumericSummary` gave.
        """
        fields: list[Any] = [*map(int, values[1:8]), *map(float, values[8:12])]
        fields += [tf.as_dtype(int(values[12])).name, tuple(map(int, values[14:]))]
        return cls(*fields)

    def __str__(self) -> str:
        counts = {
            "NaN": self.nan_count,
            "-Inf": self.neg_inf_count,
            "+Inf": self.pos_inf_count,
            "zero": self.zero_count,
        }
        parts = [f"{count} {name}" for name, count in counts.items() if count]
        if self.min <= self.max:
            parts.insert(0, f"{self.min:.4g} to {self.max:.4g}")
        return f"{self.dtype}{list(self.shape)}: {', '.join(parts) or 'empty'}"


# A hook may make hundreds of pills a step, and these two look-ups would cost more than a small tensor's sums.
@functools.cache
def _dtype_number(name: str) -> int:
    return int(tf.as_dtype(name).as_datatype_enum)


@functools.cache
def _dtype_name(dtype: np.dtype) -> str:
    return dtype.name


def stored_values(tensor: Any) -> Any:
    """Returns the dense part of a sparse or ragged tensor, and anything else as it is."""
    if isinstance(tensor, tf.RaggedTensor):
        return tensor.flat_values
    return tensor.values if isinstance(tensor, (tf.IndexedSlices, tf.SparseTensor)) else tensor


def as_array(tensor: Any) -> np.ndarray:
    """Returns the stored values of a dense, sparse or ragged tensor."""
    tensor = stored_values(tensor)
    if isinstance(tensor, np.ndarray):
        return tensor
    if tf.is_symbolic_tensor(tensor):
        raise TypeError("health_pill needs values, and got a symbolic tensor. Name it with tf_hooks.tap and fetch it.")
    if isinstance(tensor, (list, tuple, int, float)):
        tensor = tf.constant(tensor)
    return np.asarray(tensor.numpy() if hasattr(tensor, "numpy") else tensor)


def is_real(array: np.ndarray) -> bool:
    return array.dtype.kind in "biuf" or "float" in array.dtype.name


def bad_values(array: np.ndarray) -> np.ndarray:
    """Returns where an array of any dtype holds a NaN or an Inf."""
    can_be_bad = array.dtype.kind in "fc" or "float" in array.dtype.name
    with np.errstate(invalid="ignore"):
        return np.asarray(~np.isfinite(array)) if can_be_bad else np.zeros(array.shape, bool)


def health_pill(tensor: Any) -> HealthPill:
    """Returns the counts and moments of a tensor.

    ```python
    pill = tf_hooks.health_pill([1.0, 3.0, float("nan")])
    assert (pill.nan_count, pill.mean) == (1, 2.0)
    ```

    Args:
        tensor: A tensor, variable or array of real numbers. Of a sparse or ragged one, the stored values count.

    Raises:
        TypeError: If it holds other values, or is a tensor of a graph.
    """
    return summarize(as_array(tensor), exact=True)


def summarize(array: np.ndarray, *, exact: bool) -> HealthPill:
    """Unless `exact`, the mean and variance of float32 values are summed in float32, to about four digits."""
    if not is_real(array):
        raise TypeError(f"health_pill needs real numbers. Received a tensor of {array.dtype}.")
    flat = array.reshape(-1)
    if flat.dtype.kind != "f" or flat.dtype.itemsize < 4:
        flat = flat.astype(np.float64 if flat.dtype.kind in "iu" else np.float32)
    low, high = (float(flat.min()), float(flat.max())) if flat.size else (math.inf, -math.inf)
    nans = neg_infs = pos_infs = 0
    if flat.size and not (math.isfinite(low) and math.isfinite(high)):
        nans, neg_infs, pos_infs = (int(np.count_nonzero(test(flat))) for test in (np.isnan, np.isneginf, np.isposinf))
        flat = flat[np.isfinite(flat)]
        low, high = float(flat.min(initial=math.inf)), float(flat.max(initial=-math.inf))
    negative = int(np.count_nonzero(flat < 0)) if low < 0 else 0
    positive = int(np.count_nonzero(flat > 0)) if high > 0 else 0
    moments = (None if exact else _quick_moments(flat)) or _moments(flat)
    counts = (array.size, nans, neg_infs, negative, flat.size - negative - positive, positive, pos_infs)
    return HealthPill(*counts, low, high, *moments, _dtype_name(array.dtype), array.shape)


def _quick_moments(values: np.ndarray) -> tuple[float, float] | None:
    """Returns None where the squares overflow or vanish, or the mean would swamp the variance."""
    if not 0 < values.size <= 16 * _CHUNK:
        return None
    # These two are several times quicker than `sum`, and do not warn of an overflow.
    mean = float(np.einsum("i->", values)) / values.size
    square = float(np.vdot(values, values)) / values.size
    return (mean, square - mean * mean) if 1e-30 < square < math.inf and mean * mean < 0.9 * square else None


def _moments(values: np.ndarray) -> tuple[float, float]:
    count, mean, squares = 0, 0.0, 0.0
    with np.errstate(all="ignore"):
        for start in range(0, values.size, _CHUNK):
            piece = values[start : start + _CHUNK].astype(np.float64)
            piece_mean = float(piece.sum()) / piece.size
            piece -= piece_mean
            share, shift = piece.size / (count + piece.size), piece_mean - mean
            squares += float(np.einsum("i,i->", piece, piece)) + (shift * shift * count * share if count else 0.0)
            count, mean = count + piece.size, mean + shift * share
    return (mean, squares / count) if count else (math.nan, math.nan)
