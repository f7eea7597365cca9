"""The ops that tell whether a step has gone bad, and undo it if so."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_hooks.core.api import fetches
from tf_hooks.core.api.fetches import Key, Kind
from tf_hooks.core.api.values import Nest
from tf_hooks.core.guard import undo
from tf_hooks.core.guard.spike_detection import SpikeResult
from tf_hooks.core.step import gradients
from tf_hooks.core.step.fetch_catalog import FetchCatalog
from tf_hooks.core.step.gradients import Gradient
from tf_hooks.core.step.replica_step import Outputs
from tf_hooks.core.tf_internals import coordination, graphs
from tf_hooks.core.workers import collectives

_NOT_FINITE = ("loss", "gradient", "state", "update")
SYMPTOMS = (*_NOT_FINITE, "spike")
#: An output that is NaN where an op would have raised for a bad record.
INVALID = Key(Kind.INVALID)
#: Takes a batch's figures and its rows.
Judge = Callable[[tf.Tensor, tf.Tensor], SpikeResult]
# A loss scale this low no longer excuses an overflow.
_COLLAPSED_LOSS_SCALE = 1.0
#: Up to this many values, starting an op costs more than running it.
SMALL = 2**15


class CheckResult(NamedTuple):
    #: One for each of `SYMPTOMS`. If any is above 0, the step has been undone.
    flags: tf.Tensor
    #: NaN for a step that shows no optimizer its gradients.
    gradient_norm: tf.Tensor
    judgement: SpikeResult | None = None
    #: Whether the step has been undone though no flag is up.
    is_undecided: tf.Tensor | bool = False


class _Scaled(NamedTuple):
    gradient: Gradient
    dynamic_scale: tf.Tensor | None


class PreUpdateResult:
    """The losses and gradients of a step, and what it has written since `before`."""

    def __init__(
        self, outputs: Outputs, catalog: FetchCatalog, before: undo.Undo, judge: Judge | None, *, for_xla: bool = False
    ) -> None:
        self.strategy, self._before, self.is_for_xla = catalog.state.subject.strategy, before, for_xla
        self.losses = _floats_in([*(outputs[key] for key in catalog.losses), outputs.get(INVALID)])
        self.scaled, halves, weights = [], [], catalog.state.weights
        for key in catalog.expand(fetches.EVERY_GRADIENT):
            gradient = gradients.add_up(outputs[key])
            self.scaled.append(_Scaled(gradient, outputs.get(Key(Kind.LOSS_SCALE, key.name))))
            if for_xla:
                halves.append(
                    gradients.half_squared_norm_for_xla(gradient, weights[weights.by_portable[key.name]].shape)
                )
            else:
                halves.append(gradients.half_squared_norm(gradient))
        self.squared_norm = 2 * _total(halves)
        self.gradient_norm = tf.sqrt(self.squared_norm) if self.scaled else tf.constant(math.nan)
        self.judgement = None
        if judge is not None:
            loss = tf.cast(outputs.get(fetches.LOSS, math.nan), tf.float32)
            figures = tf.stack([loss, self._norm_unless_probing(), self._move_of_the_statistics()])
            self.judgement = judge(figures, outputs[fetches.ROWS])

    def _norm_unless_probing(self) -> tf.Tensor:
        """A loss scale finds its size by overflowing."""
        if all(item.dynamic_scale is None for item in self.scaled):
            return self.gradient_norm
        return tf.where(tf.math.is_finite(self.gradient_norm), self.gradient_norm, math.nan)

    def _move_of_the_statistics(self) -> tf.Tensor:
        """Batch normalisation hides a batch in other units from the loss and the gradients, but remembers it."""
        moves = [undo.read(item.copy) - old for item, old in self._before.checked() if item.is_a_statistic]
        if not moves:
            return tf.constant(math.nan)
        return tf.sqrt(2 * collectives.sum_over_workers(self.strategy, size_of_each(moves)))

    @staticmethod
    def keys_among(outputs: Outputs, catalog: FetchCatalog) -> list[Key]:
        """Returns those of the outputs that are needed for this."""
        kinds = Kind.GRADIENT, Kind.LOSS_SCALE, Kind.ROWS
        return [key for key in outputs if key in catalog.losses or key.kind in kinds]

    @property
    def is_spike(self) -> tf.Tensor:
        return tf.constant(False) if self.judgement is None else self.judgement.is_spike

    def is_only_probing(self) -> tf.Tensor:
        """Returns whether a dynamic loss scale has made the gradients overflow, and nothing else is wrong."""
        scales = [item.dynamic_scale for item in self.scaled if item.dynamic_scale is not None]
        if not scales:
            return tf.constant(False)
        overflows = tf.math.is_nan(_total([_poison(gradients.dense_values(item.gradient)) for item in self.scaled]))
        is_excused = tf.reduce_min(scales) > _COLLAPSED_LOSS_SCALE
        return overflows & is_excused & tf.math.is_finite(_total(self._other_sizes())) & ~self.is_spike

    def look_finite(self) -> tf.Tensor:
        """Returns whether all of it has a finite sum, as for nearly any step."""
        return tf.math.is_finite(_total([*self._other_sizes(), self.squared_norm]))

    def _other_sizes(self) -> list[tf.Tensor]:
        """Those of the losses, and of what has been written."""
        written = size_of_each(_summed_by_shape([undo.read(item.copy) for item, _ in self._before.checked()]))
        return [*(loss if loss.shape.rank == 0 else _size(loss) for loss in self.losses), written]


def find_and_undo(
    signs: PreUpdateResult, is_clear: tf.Tensor, before: undo.Undo, updated: Sequence[undo.WrittenVariable] = ()
) -> CheckResult:
    """Takes a close look at a step that has run, unless it `is_clear`, which a spike is not.

    Args:
        signs: What the step has shown.
        is_clear: Whether that leaves no doubt.
        before: What to put back if any flag is up.
        updated: More variables to look at, which the caller puts back.
    """

    def undo_if_any(flags: tf.Tensor) -> tf.Tensor:
        tf.cond(tf.reduce_max(flags) > 0, before.put_back, lambda: None)
        return flags

    on_one_device = len(before.devices | undo.devices_of(updated)) <= 1
    with graphs.conds_as_single_ops() if on_one_device else contextlib.nullcontext():
        if coordination.rank_and_size(signs.strategy)[1] == 1:
            # Each branch on a device's value waits for that device, so a good step has only this one.
            flags = tf.cond(is_clear, _no_flags, lambda: undo_if_any(_look_closely(signs, before, updated)))
        else:
            flags = tf.cond(is_clear, _no_flags, lambda: _look_closely(signs, before, updated))
            flags = undo_if_any(collectives.sum_over_workers(signs.strategy, flags))
    return CheckResult(flags, signs.gradient_norm, signs.judgement)


def undo_unless(signs: PreUpdateResult, is_clear: tf.Tensor, before: undo.Undo) -> tf.Tensor:
    """Returns the flags of a worker that is alone. It undoes a step that is not clear even if none is up."""

    def look_and_undo() -> tf.Tensor:
        flags = _look_closely(signs, before, ())
        before.put_back()
        return flags

    return tf.cond(is_clear, _no_flags, look_and_undo)


def _no_flags() -> tf.Tensor:
    return tf.zeros(len(SYMPTOMS))


def check_afterwards(
    outputs: Outputs, catalog: FetchCatalog, before: undo.Undo, judge: Judge | None, *, for_xla: bool = False
) -> CheckResult:
    """Checks what a step has written. That holds for any optimizer and any step."""
    signs = PreUpdateResult(outputs, catalog, before, judge, for_xla=for_xla)
    return find_and_undo(signs, signs.look_finite() & ~signs.is_spike, before)


def _look_closely(signs: PreUpdateResult, before: undo.Undo, updated: Sequence[undo.WrittenVariable]) -> tf.Tensor:
    """The sum may have overflowed, a loss scale may be probing, or a mask may be -inf on purpose."""
    found: dict[str | None, list[tf.Tensor]] = {symptom: [] for symptom in _NOT_FINITE}
    found["loss"] = [_poison(loss) for loss in signs.losses]
    poison_of = _PoisonInTurn()
    for gradient, scale in signs.scaled:
        poison = tf.cast(poison_of(gradients.dense_values(gradient)), tf.float32)
        if scale is not None:
            poison = tf.where(scale > _COLLAPSED_LOSS_SCALE, 0.0, poison)
        found["gradient"].append(poison)
    for item, old in before.checked():
        new = undo.read(item.copy)
        if item.symptom == "state":
            with tf.device(new.device):
                new = tf.where(tf.math.is_finite(old), new, tf.zeros_like(new))
        found[item.symptom].append(poison_of(new))
    found["update"] += [poison_of(undo.read(item.copy)) for item in updated if item.is_checked]
    are_bad = [tf.math.is_nan(_total(found[symptom])) for symptom in _NOT_FINITE]
    flags = tf.cast(tf.stack([*are_bad, signs.is_spike]), tf.float32)
    # XLA would run a branch that it takes for cheap on every step, and fuse it with the step's own arithmetic.
    return graphs.xla_barrier(flags) if signs.is_for_xla else flags


class _PoisonInTurn:
    """Has each large tensor wait for the one before. A graph would start on all at once, and need room for all."""

    def __init__(self) -> None:
        self._last: list[tf.Tensor] = []

    def __call__(self, tensor: tf.Tensor) -> tf.Tensor:
        if (tensor.shape.num_elements() or math.inf) <= SMALL:
            return _poison(tensor)
        with tf.control_dependencies(self._last):
            self._last = [_poison(tensor)]
        return self._last[0]


def size_of_each(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """Returns half the sum of the squares of all values."""
    return _total([_size(tensor) for tensor in tensors])


def _floats_in(nest: Nest) -> list[tf.Tensor]:
    tensors = tf.nest.flatten(nest, expand_composites=True)
    return [tensor for tensor in tensors if tensor is not None and tensor.dtype.is_floating]


def has_nan(nest: Nest) -> tf.Tensor:
    return _total([tf.reduce_any(tf.math.is_nan(tensor)) for tensor in _floats_in(nest)])


# These run once per variable, so they are raw ops, and as few as can be: tracing them delays the first step.
# Each runs where its tensor is, since a table on the host may not fit on the GPU.
def _size(tensor: tf.Tensor) -> tf.Tensor:
    """Returns a scalar that is finite if the tensor is, unless it overflows."""
    with tf.device(tensor.device):
        return tf.raw_ops.L2Loss(t=tensor)


def _poison(tensor: tf.Tensor) -> tf.Tensor:
    """Returns NaN if the tensor holds a NaN or an Inf, and else 0."""
    with tf.device(tensor.device):
        zeros = tf.raw_ops.Mul(x=tensor, y=tf.constant(0, tensor.dtype))
        # XLA would square a scalar before it multiplies by zero, and a large one would overflow.
        return zeros if tensor.shape.rank == 0 else _size(zeros)


def _summed_by_shape(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Adds up small tensors of one shape, which keeps any NaN or Inf and leaves far fewer to check."""
    large, groups = [], collections.defaultdict(list)
    for tensor in tensors:
        if tensor.shape.is_fully_defined() and tensor.shape.num_elements() <= SMALL:
            groups[tuple(tensor.shape), tensor.dtype, tensor.device].append(tensor)
        else:
            large.append(tensor)
    return large + [tf.raw_ops.AddN(inputs=group) if len(group) > 1 else group[0] for group in groups.values()]


def _total(scalars: Sequence[tf.Tensor]) -> tf.Tensor:
    if not scalars:
        return tf.zeros(())
    floats = [scalar if scalar.dtype == tf.float32 else tf.cast(scalar, tf.float32) for scalar in scalars]
    return tf.raw_ops.AddN(inputs=floats)
