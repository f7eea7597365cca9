"""The ops that tell whether a step has gone bad, and undo it if so."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_hooks.core.api import fetches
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


class Verdict(NamedTuple):
    #: One for each of `SYMPTOMS`. If any is above 0, the step has been undone.
    flags: tf.Tensor
    #: NaN for a step that shows no optimizer its gradients.
    gradient_norm: tf.Tensor


class _Scaled(NamedTuple):
    gradient: Gradient
    dynamic_scale: tf.Tensor | None


class Signs:
    """The losses and gradients of a step."""

    def __init__(self, outputs: Outputs, catalog: Catalog) -> None:
        self.losses = _floats_in([outputs[key] for key in catalog.losses])
        self.scaled = [
            _Scaled(gradients.add_up(outputs[key]), outputs.get(Key(Kind.LOSS_SCALE, key.name)))
            for key in catalog.expand(fetches.EVERY_GRADIENT)
        ]
        self.squared_norm = 2 * _total([gradients.half_squared_norm(item.gradient) for item in self.scaled])

    @staticmethod
    def keys_among(outputs: Outputs, catalog: Catalog) -> list[Key]:
        """Returns those of the outputs that are needed for this."""
        return [key for key in outputs if key in catalog.losses or key.kind in (Kind.GRADIENT, Kind.LOSS_SCALE)]

    def look_sound(self, before: undo.Undo) -> tf.Tensor:
        """Returns whether these and the values written since `before` have a finite sum, as for nearly any step."""
        written = size_of_each(_summed_by_shape([undo.read(item.copy) for item, _ in before.checked()]))
        scalar_losses = [loss if loss.shape.rank == 0 else _size(loss) for loss in self.losses]
        return tf.math.is_finite(_total([*scalar_losses, self.squared_norm, written]))


def find_and_undo(signs: Signs, is_clear: tf.Tensor, undos: Sequence[undo.Undo], catalog: Catalog) -> Verdict:
    """Takes a close look at a step that has run, unless it `is_clear`."""

    def put_back() -> None:
        for one in undos:
            one.put_back()

    on_one_device = len({item.copy.device for one in undos for item in one.written}) <= 1
    with graphs.conds_as_single_ops() if on_one_device else contextlib.nullcontext():
        flags = tf.cond(is_clear, lambda: tf.zeros(len(SYMPTOMS)), lambda: _look_closely(signs, undos))
        flags = collectives.sum_over_workers(catalog.state.subject.strategy, flags)
        tf.cond(tf.reduce_max(flags) > 0, put_back, lambda: None)
    return Verdict(flags, tf.sqrt(signs.squared_norm) if signs.scaled else tf.constant(math.nan))


def check_afterwards(outputs: Outputs, catalog: Catalog, before: undo.Undo) -> Verdict:
    """Checks what a step has written. That holds for any optimizer and any step."""
    signs = Signs(outputs, catalog)
    return find_and_undo(signs, signs.look_sound(before), [before], catalog)


def _look_closely(signs: Signs, undos: Sequence[undo.Undo]) -> tf.Tensor:
    """The sum may have overflowed, a loss scale may be probing, or a mask may be -inf on purpose."""
    found: dict[str | None, list[tf.Tensor]] = {symptom: [] for symptom in SYMPTOMS}
    found["loss"] = [_poison(loss) for loss in signs.losses]
    for gradient, scale in signs.scaled:
        poison = tf.cast(_poison(gradients.dense_values(gradient)), tf.float32)
        if scale is not None:
            poison = tf.where(scale > _COLLAPSED_LOSS_SCALE, 0.0, poison)
        found["gradient"].append(poison)
    for item, old in (pair for one in undos for pair in one.checked()):
        new = undo.read(item.copy)
        if item.symptom == "state":
            new = tf.where(tf.math.is_finite(old), new, tf.zeros_like(new))
        found[item.symptom].append(_poison(new))
    return tf.cast(tf.math.is_nan(tf.stack([_total(found[symptom]) for symptom in SYMPTOMS])), tf.float32)


def size_of_each(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """Returns half the sum of the squares of all values."""
    return _total([_size(tensor) for tensor in tensors])


def _floats_in(nest: Nest) -> list[tf.Tensor]:
    tensors = tf.nest.flatten(nest, expand_composites=True)
    return [tensor for tensor in tensors if tensor is not None and tensor.dtype.is_floating]


def has_nan(nest: Nest) -> tf.Tensor:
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
