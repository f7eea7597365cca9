"""The optimizers of which we can say beforehand that an update will stay finite.

Gradients and slots are at most 1e9, which the core sees to. With the bounds here, these optimizers then move a weight
by less than 1e30. That is below half the gap between the largest floats, so no sum can overflow. Any other optimizer is
checked after its update.
"""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_hooks.core.api import values
from tf_hooks.core.api.values import Foreign, Variable
from tf_hooks.core.step.recording import UpdateBound
from tf_hooks.frontends import keras_kinds

_KINDS = ("SGD", "Adam", "AdamW", "Adamax", "Nadam", "Adagrad", "RMSprop", "Lion")
_HIGHEST_RATE = 1e3
_RANGES = {
    "momentum": (0, 0.9999),
    "beta_1": (0, 0.9999),
    "beta_2": (0, 0.999999),
    "rho": (0, 1),
    "epsilon": (1e-12, 1e9),
    "initial_accumulator_value": (0, 1e9),
    "weight_decay": (0, 1e9),
    "ema_momentum": (0, 1),
    "clipnorm": (1e-12, 1e30),
    "global_clipnorm": (1e-12, 1e30),
    "clipvalue": (0, 1e30),
}


class InnerOptimizer(NamedTuple):
    """An optimizer that updates weights itself, and is no wrapper."""

    optimizer: Foreign
    #: Traces its learning rate.
    rate: Callable[[], tf.Tensor]


def of(
    parts: Sequence[InnerOptimizer], wrappers: Sequence[Foreign], weights: Sequence[Variable], slots: Sequence[Variable]
) -> UpdateBound | None:
    """Returns None unless every part of the optimizer is one that we know.

    Args:
        parts: The optimizers that do the updates.
        wrappers: Those around them, such as one that scales the loss.
        weights: What they update.
        slots: Their variables, but for the learning rates.
    """
    if not all(_is_bounded(part.optimizer) for part in parts) or not all(map(_is_of_keras, wrappers)):
        return None
    if any(values.stored(weight).dtype not in (tf.float32, tf.float64) for weight in weights):
        return None
    unconstrained = [weight for weight in weights if getattr(weight, "constraint", None) is None]
    return UpdateBound(unconstrained, list(slots), functools.partial(_rates_are_moderate, parts))


def _is_of_keras(optimizer: Foreign) -> bool:
    return type(optimizer).__module__.startswith(keras_kinds.MODULES)


def _is_bounded(optimizer: Foreign) -> bool:
    if type(optimizer).__name__ not in _KINDS or not _is_of_keras(optimizer):
        return False
    # A centred RMSprop takes the root of a difference, which rounding can make negative.
    if getattr(optimizer, "centered", False) or "update_step" in vars(optimizer):
        return False
    if getattr(optimizer, "gradient_transformers", None):
        return False
    settings = [(_setting(optimizer, name), limits) for name, limits in _RANGES.items()]
    return all(
        one is None or (isinstance(one, numbers.Real) and low <= float(one) <= high) for one, (low, high) in settings
    )


def _setting(optimizer: Foreign, name: str) -> object:
    """The older optimizers of tf_keras keep their settings in variables."""
    with tf.init_scope():
        value = getattr(optimizer, name, None)
        if isinstance(value, tf.Variable) and name in getattr(optimizer, "_hyper", ()):
            return values.to_numpy(value)
    return value


def _rates_are_moderate(parts: Sequence[InnerOptimizer]) -> tf.Tensor:
    verdicts = []
    for part in parts:
        # Weight decay multiplies by 1 less the rate times the decay.
        highest = min(_HIGHEST_RATE, 1 / (getattr(part.optimizer, "weight_decay", None) or 1e-9))
        rate = tf.cast(part.rate(), tf.float32)
        verdicts.append(tf.reduce_all((rate >= 0) & (rate <= highest)))
    return tf.reduce_all(verdicts)
