"""Arithmetic on gradients, dense or sparse."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import tensorflow as tf

from tf_hooks.core.tf_internals import graphs

Gradient: TypeAlias = "tf.Tensor | tf.IndexedSlices"


def dense_values(gradient: Gradient) -> tf.Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        return gradient.values
    return gradient


def scaled(gradient: Gradient, factor: tf.Tensor | float) -> Gradient:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(scaled(gradient.values, factor), gradient.indices, gradient.dense_shape)
    return gradient * tf.cast(factor, gradient.dtype)


def add_up(gradients: list[Gradient]) -> Gradient:
    """Sums gradients, and keeps the sum sparse if they all are."""
    if len(gradients) == 1:
        return gradients[0]
    if all(isinstance(gradient, tf.IndexedSlices) for gradient in gradients):
        values = tf.concat([gradient.values for gradient in gradients], 0)
        indices = tf.concat([gradient.indices for gradient in gradients], 0)
        return tf.IndexedSlices(values, indices, gradients[0].dense_shape)
    return tf.add_n(gradients)


def mean(gradients: list[Gradient]) -> Gradient:
    if len(gradients) == 1:
        return gradients[0]
    return scaled(add_up(gradients), 1 / len(gradients))


def computed_aside(gradient: Gradient) -> Gradient:
    """Returns the same gradient, such that reading it changes no rounding in the optimizer.

    TensorFlow reorders a chain of products unless something reads a link of it, and SGD's learning rate can end such a
    chain. So a gradient that is a product is multiplied out again, with two changes of sign that keep the two apart.
    """
    if not tf.is_symbolic_tensor(gradient) or gradient.op.type != "Mul" or len(gradient.consumers()) > 1:
        return gradient
    left, right = map(computed_aside, gradient.op.inputs)
    return -(-left * right)


def with_each_row_once(gradient: tf.IndexedSlices) -> tf.IndexedSlices:
    rows, positions = tf.unique(gradient.indices)
    values = tf.math.unsorted_segment_sum(gradient.values, positions, tf.size(rows))
    return tf.IndexedSlices(values, rows, gradient.dense_shape)


def _added_up_by_row(gradient: tf.IndexedSlices, rows: int) -> tf.Tensor:
    """Returns each row's sum in the place of its first slice, and zeros elsewhere.

    XLA makes a serial loop and sorts of `tf.unique`. This needs neither, but takes one integer for each of the `rows`.
    """
    count = tf.shape(gradient.indices)[0]
    first_places = tf.math.unsorted_segment_min(tf.range(count), gradient.indices, rows)
    return tf.math.unsorted_segment_sum(gradient.values, tf.gather(first_places, gradient.indices), count)


def half_squared_norm(gradient: Gradient) -> tf.Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        gradient = with_each_row_once(gradient).values
    if gradient.dtype != tf.float32:
        gradient = tf.cast(gradient, tf.float32)
    return tf.raw_ops.L2Loss(t=gradient)


def half_squared_norm_for_xla(gradient: Gradient, shape: Sequence[int]) -> tf.Tensor:
    """Takes the shape of the gradient's variable too."""
    if isinstance(gradient, tf.IndexedSlices):
        return half_squared_norm(_added_up_by_row(gradient, shape[0]))
    # XLA would share the square with the optimizer's, and so store all of it.
    return half_squared_norm(graphs.xla_barrier(gradient))
