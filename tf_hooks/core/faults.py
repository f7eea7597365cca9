"""Checks around a step that find a numeric fault and undo the step inside the graph."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_hooks.core import interceptor
from tf_hooks.core.bridge import graphs, models

#: A loss scale this low no longer excuses an overflow.
COLLAPSED_LOSS_SCALE = 1.0
SYMPTOMS = ("loss", "gradient", "state", "update")
# Up to this many values, starting an op costs more than running it.
_SMALL = 2**15


class Column(enum.IntEnum):
    """A checked step returns one row: these, a flag per symptom, and a flag per fetch watched for NaN."""

    HALT = 0
    LOSS = 1
    GRADIENT_NORM = 2
    SYMPTOMS = 3
    NANS = 3 + 4


class Checks(NamedTuple):
    """What every step of a run is checked for."""

    numerics: bool = False
    nan_keys: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.numerics or bool(self.nan_keys)


@dataclasses.dataclass(frozen=True)
class Fault:
    """A batch that failed a check."""

    #: The step that the batch belonged to.
    step: int
    #: Which of "loss", "gradient", "state" and "update" were not finite. If any was, the batch was undone.
    symptoms: tuple[str, ...]
    #: The fetches given to `Session.watch_for_nan` that held a NaN.
    nans: tuple[Any, ...] = ()


class StepRecord(NamedTuple):
    """The loss and gradient norm of one checked batch."""

    step: int
    loss: float
    gradient_norm: float


class Written(NamedTuple):
    """One replica's copy of a variable that the step may change."""

    copy: tf.Variable
    #: "state" or "update" if a non-finite value in it is a fault.
    symptom: str | None


# These run once per variable, so they are raw ops, and as few as can be: tracing them delays the first step.
def _size(tensor: tf.Tensor) -> tf.Tensor:
    """Returns a scalar that is finite if the tensor is, unless it overflows."""
    return tf.raw_ops.L2Loss(t=tensor)


def _poison(tensor: tf.Tensor) -> tf.Tensor:
    """Returns NaN if the tensor holds a NaN or an Inf, and else 0."""
    return _size(tf.raw_ops.Mul(x=tensor, y=tf.constant(0, tensor.dtype)))


def _summed_by_shape(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Adds up small tensors of one shape, which keeps any NaN or Inf and leaves far fewer to check."""
    groups = collections.defaultdict(list)
    for index, tensor in enumerate(tensors):
        small = tensor.shape.is_fully_defined() and tensor.shape.num_elements() <= _SMALL
        groups[(tuple(tensor.shape), tensor.dtype, tensor.device) if small else index].append(tensor)
    return [tf.raw_ops.AddN(inputs=group) if len(group) > 1 else group[0] for group in groups.values()]


def _total(scalars: Sequence[tf.Tensor]) -> tf.Tensor:
    floats = [scalar if scalar.dtype == tf.float32 else tf.cast(scalar, tf.float32) for scalar in scalars]
    return tf.raw_ops.AddN(inputs=floats) if floats else tf.zeros(())


class Undo:
    """Made before a step, it holds the old values; `finish` checks the step and puts them back if it was bad.

    Checking the results, and not predicting them, holds for any optimizer and any `train_step`. Reading a
    variable copies nothing: the update copies on write.
    """

    def __init__(self, written: Sequence[Written]) -> None:
        self._written = written
        self._old = [self._read(item) for item in written]

    @staticmethod
    def _read(item: Written) -> tf.Tensor:
        with tf.device(item.copy.device):
            value = models.read(item.copy)
        value.set_shape(item.copy.shape)
        return value

    def finish(
        self, loss: tf.Tensor, gradients: Sequence[tuple[Any, Any]], agree: Callable[[tf.Tensor], tf.Tensor]
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the gradient norm and a flag per symptom.

        Args:
            loss: The batch's loss.
            gradients: Each with its dynamic loss scale, or None.
            agree: Adds up flags over the workers.
        """
        checked = [
            (item.symptom, self._read(item), old)
            for item, old in zip(self._written, self._old, strict=True)
            if item.symptom and item.copy.dtype.is_floating
        ]
        squared_norm = 2 * _total([interceptor.half_squared_norm(gradient) for gradient, _ in gradients])
        everything = _total([loss, squared_norm, *map(_size, _summed_by_shape([new for _, new, _ in checked]))])

        def look_closely() -> tf.Tensor:
            # The sum may have overflowed, a loss scale may be probing, or a mask may be -inf on purpose.
            found: dict[str, list[tf.Tensor]] = {symptom: [] for symptom in SYMPTOMS}
            found["loss"].append(_poison(loss))
            for gradient, scale in gradients:
                poison = tf.cast(_poison(interceptor.dense_values(gradient)), tf.float32)
                found["gradient"].append(
                    poison if scale is None else tf.where(scale > COLLAPSED_LOSS_SCALE, 0.0, poison)
                )
            for symptom, new, old in checked:
                fresh = tf.where(tf.math.is_finite(old), new, tf.zeros_like(new)) if symptom == "state" else new
                found[symptom].append(_poison(fresh))
            return tf.cast(tf.math.is_nan(tf.stack([_total(found[symptom]) for symptom in SYMPTOMS])), tf.float32)

        def put_back() -> None:
            for item, old in zip(self._written, self._old, strict=True):
                with tf.device(item.copy.device):
                    tf.raw_ops.AssignVariableOp(resource=item.copy.handle, value=old)

        one_device = len({item.copy.device for item in self._written}) <= 1
        with graphs.conds_as_single_ops() if one_device else contextlib.nullcontext():
            flags = agree(tf.cond(tf.math.is_finite(everything), lambda: tf.zeros(len(SYMPTOMS)), look_closely))
            tf.cond(tf.reduce_max(flags) > 0, put_back, lambda: None)
        return tf.sqrt(squared_norm), flags


def has_nan(values: Any) -> tf.Tensor:
    tensors = [t for t in tf.nest.flatten(values, expand_composites=True) if t is not None and t.dtype.is_floating]
    return _total([tf.reduce_any(tf.math.is_nan(tensor)) for tensor in tensors])


def status_row(loss: tf.Tensor, norm: tf.Tensor, symptoms: tf.Tensor, nans: tf.Tensor) -> tf.Tensor:
    flags = tf.concat([symptoms, nans], 0)
    return tf.concat([tf.stack([tf.reduce_max(flags), tf.cast(loss, tf.float32), norm]), flags], 0)
