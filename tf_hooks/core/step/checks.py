"""The numeric checks of a step: what is asked for, how the graph does it, and what the host reads of it.

A checked step has one more output, its status row. Checking what the step wrote, and not predicting it, holds for any
optimizer and any step.
"""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_hooks.core.api import fetches, values
from tf_hooks.core.api.fetches import Key, Kind
from tf_hooks.core.api.values import Nest
from tf_hooks.core.runtime import graphs
from tf_hooks.core.step import gradients, undo
from tf_hooks.core.step.catalog import Catalog
from tf_hooks.core.step.gradients import Gradient
from tf_hooks.core.step.running import Outputs
from tf_hooks.core.workers import collectives

SYMPTOMS = ("loss", "gradient", "state", "update")
# A loss scale this low no longer excuses an overflow.
_COLLAPSED_LOSS_SCALE = 1.0
# Up to this many values, starting an op costs more than running it.
_SMALL = 2**15
# A status row has these, then a flag per symptom, and then a flag per key that is watched for NaN.
_HALT, _LOSS, _GRADIENT_NORM, _FIRST_FLAG = range(4)


class Checks(NamedTuple):
    """What every step of a run is checked for."""

    numerics: bool = False
    nan_keys: tuple[Key, ...] = ()

    def __bool__(self) -> bool:
        return self.numerics or bool(self.nan_keys)

    @property
    def status_width(self) -> int:
        if not self:
            return 0
        return _FIRST_FLAG + len(SYMPTOMS) + len(self.nan_keys)


NO_CHECKS = Checks()


class Status(NamedTuple):
    """A status row, on the host."""

    row: Sequence[float]
    checks: Checks

    @property
    def failed(self) -> bool:
        return bool(self.row[_HALT])

    @property
    def loss(self) -> float:
        """NaN for a step that has no single loss."""
        return self.row[_LOSS]

    @property
    def gradient_norm(self) -> float:
        """NaN for a step that shows no optimizer its gradients."""
        return self.row[_GRADIENT_NORM]

    @property
    def symptoms(self) -> tuple[str, ...]:
        """If there is any, the step has been undone."""
        flags = self.row[_FIRST_FLAG : _FIRST_FLAG + len(SYMPTOMS)]
        return tuple(symptom for symptom, flag in zip(SYMPTOMS, flags, strict=True) if flag > 0)

    @property
    def nan_keys(self) -> list[Key]:
        flags = self.row[_FIRST_FLAG + len(SYMPTOMS) :]
        return [key for key, flag in zip(self.checks.nan_keys, flags, strict=True) if flag > 0]


def passed(row: tf.Tensor) -> tf.Tensor:
    """Reads a status row inside the graph."""
    return row[_HALT] == 0


def status_row(outputs: Outputs, catalog: Catalog, checks: Checks, before: undo.Undo | None) -> tf.Tensor:
    """Checks a step that has just run, and undoes it if it was bad.

    Args:
        outputs: The step's.
        catalog: What they are.
        checks: What to look for.
        before: The values from before the step, if `checks.numerics`.
    """
    strategy = catalog.state.subject.strategy
    unknown = tf.constant(math.nan)
    norm, symptoms, nans = unknown, tf.zeros(len(SYMPTOMS)), tf.zeros(0)
    if before is not None:
        losses = _floats_in([outputs[key] for key in catalog.losses])
        scaled = [
            _Scaled(gradients.add_up(outputs[key]), outputs.get(Key(Kind.LOSS_SCALE, key.name)))
            for key in catalog.expand(fetches.EVERY_GRADIENT)
        ]
        squared_norm = 2 * _total([gradients.half_squared_norm(item.gradient) for item in scaled])
        symptoms = _find_and_undo(before, losses, scaled, squared_norm, strategy)
        if scaled:
            norm = tf.sqrt(squared_norm)
    if checks.nan_keys:
        found = [_has_nan(_watched(key, outputs, catalog)) for key in checks.nan_keys]
        nans = collectives.sum_over_workers(strategy, tf.stack(found))
    flags = tf.concat([symptoms, nans], 0)
    loss = tf.cast(outputs.get(fetches.LOSS, unknown), tf.float32)
    return tf.concat([tf.stack([tf.reduce_max(flags), loss, norm]), flags], 0)


class _Scaled(NamedTuple):
    gradient: Gradient
    dynamic_scale: tf.Tensor | None


class _Change(NamedTuple):
    symptom: str
    old: tf.Tensor
    new: tf.Tensor


def _find_and_undo(
    before: undo.Undo,
    losses: list[tf.Tensor],
    scaled: list[_Scaled],
    squared_norm: tf.Tensor,
    strategy: tf.distribute.Strategy,
) -> tf.Tensor:
    """Returns a flag per symptom. One sum clears nearly every step, and only the others get a close look."""
    changes = [
        _Change(item.symptom, old, undo.read(item.copy))
        for item, old in zip(before.written, before.old_values, strict=True)
        if item.symptom and item.copy.dtype.is_floating
    ]
    sizes = [_size(tensor) for tensor in _summed_by_shape([change.new for change in changes])]
    scalar_losses = [loss if loss.shape.rank == 0 else _size(loss) for loss in losses]
    everything = _total([*scalar_losses, squared_norm, *sizes])
    on_one_device = len({item.copy.device for item in before.written}) <= 1
    with graphs.conds_as_single_ops() if on_one_device else contextlib.nullcontext():
        flags = tf.cond(
            tf.math.is_finite(everything),
            lambda: tf.zeros(len(SYMPTOMS)),
            lambda: _look_closely(losses, scaled, changes),
        )
        flags = collectives.sum_over_workers(strategy, flags)
        tf.cond(tf.reduce_max(flags) > 0, before.put_back, lambda: None)
    return flags


def _look_closely(losses: list[tf.Tensor], scaled: list[_Scaled], changes: list[_Change]) -> tf.Tensor:
    """The sum may have overflowed, a loss scale may be probing, or a mask may be -inf on purpose."""
    found: dict[str, list[tf.Tensor]] = {symptom: [] for symptom in SYMPTOMS}
    found["loss"] = [_poison(loss) for loss in losses]
    for gradient, scale in scaled:
        poison = tf.cast(_poison(gradients.dense_values(gradient)), tf.float32)
        if scale is not None:
            poison = tf.where(scale > _COLLAPSED_LOSS_SCALE, 0.0, poison)
        found["gradient"].append(poison)
    for symptom, old, new in changes:
        if symptom == "state":
            new = tf.where(tf.math.is_finite(old), new, tf.zeros_like(new))
        found[symptom].append(_poison(new))
    return tf.cast(tf.math.is_nan(tf.stack([_total(found[symptom]) for symptom in SYMPTOMS])), tf.float32)


def _watched(key: Key, outputs: Outputs, catalog: Catalog) -> Nest:
    if key.kind is Kind.VARIABLE:
        weights = catalog.state.weights
        return [copy.read_value() for copy in values.copies(weights[weights.by_portable[key.name]])]
    return [outputs[found] for found in catalog.expand(key)]


def _floats_in(nest: Nest) -> list[tf.Tensor]:
    tensors = tf.nest.flatten(nest, expand_composites=True)
    return [tensor for tensor in tensors if tensor is not None and tensor.dtype.is_floating]


def _has_nan(nest: Nest) -> tf.Tensor:
    return _total([tf.reduce_any(tf.math.is_nan(tensor)) for tensor in _floats_in(nest)])


# These run once per variable, so they are raw ops, and as few as can be: tracing them delays the first step.
def _size(tensor: tf.Tensor) -> tf.Tensor:
    """Returns a scalar that is finite if the tensor is, unless it overflows."""
    return tf.raw_ops.L2Loss(t=tensor)


def _poison(tensor: tf.Tensor) -> tf.Tensor:
    """Returns NaN if the tensor holds a NaN or an Inf, and else 0."""
    return _size(tf.raw_ops.Mul(x=tensor, y=tf.constant(0, tensor.dtype)))


def _summed_by_shape(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Adds up small tensors of one shape, which keeps any NaN or Inf and leaves far fewer to check."""
    large, groups = [], collections.defaultdict(list)
    for tensor in tensors:
        if tensor.shape.is_fully_defined() and tensor.shape.num_elements() <= _SMALL:
            groups[tuple(tensor.shape), tensor.dtype, tensor.device].append(tensor)
        else:
            large.append(tensor)
    return large + [tf.raw_ops.AddN(inputs=group) if len(group) > 1 else group[0] for group in groups.values()]


def _total(scalars: Sequence[tf.Tensor]) -> tf.Tensor:
    if not scalars:
        return tf.zeros(())
    floats = [scalar if scalar.dtype == tf.float32 else tf.cast(scalar, tf.float32) for scalar in scalars]
    return tf.raw_ops.AddN(inputs=floats)
