"""The place around an optimizer's `apply`: it shows the gradients, and reduces them where Keras cannot."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from tf_hooks.core import recording
from tf_hooks.core.bridge import models, optimizers, privates


@contextlib.contextmanager
def intercepting(all_optimizers: Iterable[Any], *, replicas: int, workers: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for optimizer in all_optimizers:
            optimizers.check(optimizer)
            # On one worker Keras clips each replica's gradients by themselves, and a run with hooks has to
            # equal one without. Elsewhere Keras fails, and we clip what one process would: the sum.
            stock_works = workers == 1 and optimizers.calls_per_update(optimizer) == 1
            clip_first = stock_works and optimizers.clips(optimizer)
            leave_alone = (
                stock_works
                and not optimizers.scales_loss(optimizer)
                and (clip_first or optimizer.loss_scale_factor is not None)
            )
            reduce = replicas > 1 and not leave_alone
            if reduce:
                stack.enter_context(optimizers.taking_reduced_gradients(optimizer, clipped=clip_first))
            apply = functools.partial(_apply, optimizer, optimizer.apply, reduce, reduce and clip_first)
            stack.enter_context(privates.patched(optimizer, "apply", apply))
        yield


def _apply(
    optimizer: Any, apply: Any, reduce: bool, clip_first: bool, grads: Any, trainable_variables: Any = None
) -> Any:
    variables = list(optimizers.trained_variables(optimizer) if trainable_variables is None else trainable_variables)
    gradients = shown = list(grads)
    scale = _loss_scale(optimizer)
    if clip_first:
        gradients = _clip_scaled(optimizer, gradients, scale)
    if reduce:
        # With the sum in hand, every replica sees an overflow on any of them, and no collective is left
        # inside the conds of loss scaling and accumulation.
        present = [index for index, gradient in enumerate(gradients) if gradient is not None]
        sums = tf.distribute.get_replica_context().all_reduce("SUM", [gradients[index] for index in present])
        by_index = dict(zip(present, sums, strict=True))
        gradients = [by_index.get(index) for index in range(len(gradients))]
        shown = shown if clip_first else gradients
    if (active := recording.current()) is not None and active.in_step_graph():
        unscaled = {
            id(models.raw(variable)): _scaled(gradient, None if scale is None else 1 / scale)
            for gradient, variable in zip(shown, variables, strict=False)
            if gradient is not None
        }
        active.updates.append(recording.Update(optimizer, unscaled, reduce and not clip_first, scale))
    return apply(gradients, trainable_variables)


def _loss_scale(optimizer: Any) -> Any:
    if not optimizers.scales_loss(optimizer):
        return optimizer.loss_scale_factor
    return tf.convert_to_tensor(optimizer.dynamic_scale if optimizer.built else float(optimizer.initial_scale))


def _scaled(gradient: Any, factor: Any) -> Any:
    if factor is None or gradient is None:
        return gradient
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(_scaled(gradient.values, factor), gradient.indices, gradient.dense_shape)
    return gradient * tf.cast(factor, gradient.dtype)


def _clip_scaled(optimizer: Any, gradients: list[Any], scale: Any) -> list[Any]:
    """Clips gradients that carry a loss scale, without hiding an overflow."""
    clipped = optimizers.clip(optimizer, [_scaled(gradient, 1 / scale) for gradient in gradients])
    overflow = tf.add_n([tf.cast(tf.reduce_sum(dense_values(g) * 0), tf.float32) for g in gradients if g is not None])
    return [_scaled(gradient, scale + overflow) for gradient in clipped]


def dense_values(gradient: Any) -> Any:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def add_up(gradients: list[Any]) -> Any:
    """Sums gradients, and keeps the sum sparse if they all are."""
    if len(gradients) == 1:
        return gradients[0]
    if all(isinstance(gradient, tf.IndexedSlices) for gradient in gradients):
        values, indices = [g.values for g in gradients], [g.indices for g in gradients]
        return tf.IndexedSlices(tf.concat(values, 0), tf.concat(indices, 0), gradients[0].dense_shape)
    return tf.add_n(gradients)


def mean(gradients: list[Any]) -> Any:
    return _scaled(add_up(gradients), 1 / len(gradients) if len(gradients) > 1 else None)


def half_squared_norm(gradient: Any) -> tf.Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        rows, positions = tf.unique(gradient.indices)
        gradient = tf.math.unsorted_segment_sum(gradient.values, positions, tf.size(rows))
    return tf.raw_ops.L2Loss(t=gradient if gradient.dtype == tf.float32 else tf.cast(gradient, tf.float32))
