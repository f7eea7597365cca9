"""Tells whether a tensor has changed, on the device where it lies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_hooks.core.api import values
from tf_hooks.core.api.state import Value

# So many 64-bit words are mixed at a time, which bounds the memory that it takes.
_WORDS = 2**19
# Odd numbers with well-mixed bits.
_FACTORS = (0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9, 0x14D049BB133111EB)


def of_each(tensors: Sequence[Value]) -> list[list[Any]]:
    """Returns something equal for equal tensors. It waits for a device once, and takes eight bytes for each from it."""
    sums = [_sum_on_its_device(one) for one in tensors if values.is_off_the_host(one)]
    from_devices = iter(tf.stack(sums).numpy().tolist() if sums else ())
    hashes = [next(from_devices) if values.is_off_the_host(one) else _hash_on_the_host(one) for one in tensors]
    return [[tuple(one.shape), one.dtype.name, hashed] for one, hashed in zip(tensors, hashes, strict=True)]


def _hash_on_the_host(value: Value) -> bytes:
    with tf.device(values.HOST):
        return bytes(tf.fingerprint(tf.reshape(value, [1, -1])).numpy().tobytes())


def _sum_on_its_device(tensor: tf.Tensor) -> tf.Tensor:
    """A GPU has no kernel for a hash, so this mixes each word with its place, and adds them up."""
    with tf.device(tensor.backing_device):
        flat = tf.reshape(tf.cast(tensor, tf.uint8) if tensor.dtype.is_bool else tensor, [-1])
        octets = tf.reshape(tf.bitcast(flat, tf.uint8), [-1])
        total = tf.zeros((), tf.int64)
        for start in range(0, octets.shape[0], 8 * _WORDS):
            piece = octets[start : start + 8 * _WORDS]
            if missing := -piece.shape[0] % 8:
                piece = tf.concat([piece, tf.zeros(missing, tf.uint8)], 0)
            words = tf.bitcast(tf.reshape(piece, [-1, 8]), tf.int64)
            words += tf.range(start // 8, start // 8 + words.shape[0], dtype=tf.int64) * _FACTORS[0]
            for factor in _FACTORS[1:]:
                words = tf.bitwise.bitwise_xor(words, tf.bitwise.right_shift(words, 31)) * factor
            total += tf.reduce_sum(tf.bitwise.bitwise_xor(words, tf.bitwise.right_shift(words, 31)))
        return total
