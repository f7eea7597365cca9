"""The optimizers of which we can say beforehand that an update will stay finite.

Gradients and slots are at most 1e9, which the core sees to. With the bounds here, these optimizers then move a weight
by less than 1e30. That is below half the gap between the largest floats, so no sum can overflow. Any other optimizer is
checked after its update.
"""

from __future__ import annotations

import functools
import numbers
from collections.abc import Sequence

import keras
import tensorflow as tf

from tf_hooks.core.api import values
from tf_hooks.core.api.values import Variable
from tf_hooks.core.step.recording import Tame
from tf_hooks.frontends.keras3 import optimizers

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


def of(optimizer: keras.Optimizer, weights: Sequence[Variable]) -> Tame | None:
    """Returns None unless every part of the optimizer is one that we know."""
    parts = optimizers.workers_of(optimizer)
    wrappers = [one for one in (optimizer, optimizers.inner(optimizer)) if one not in parts]
    if not all(map(_is_tame, parts)) or not all(type(one).__module__.startswith("keras.") for one in wrappers):
        return None
    if any(values.stored(weight).dtype not in (tf.float32, tf.float64) for weight in weights):
        return None
    rates = {id(part._learning_rate) for part in parts}
    slots = [one for owner in (*wrappers, *parts) for one in optimizers.own_variables(owner) if id(one) not in rates]
    unconstrained = [weight for weight in weights if getattr(weight, "constraint", None) is None]
    return Tame(unconstrained, slots, functools.partial(_rates_are_moderate, parts))


def _is_tame(optimizer: keras.Optimizer) -> bool:
    kind = type(optimizer)
    if kind.__name__ not in _KINDS or kind is not getattr(keras.optimizers, kind.__name__):
        return False
    # A centred RMSprop takes the root of a difference, which rounding can make negative.
    if getattr(optimizer, "centered", False) or "update_step" in vars(optimizer):
        return False
    settings = [(getattr(optimizer, name, None), limits) for name, limits in _RANGES.items()]
    return all(
        one is None or (isinstance(one, numbers.Real) and low <= float(one) <= high) for one, (low, high) in settings
    )


def _rates_are_moderate(parts: Sequence[keras.Optimizer]) -> tf.Tensor:
    verdicts = []
    for part in parts:
        if optimizers.schedule_of(part) is None:
            rate = values.read(values.copies(part._learning_rate)[0])
        else:
            rate = part.learning_rate
        # Weight decay multiplies by 1 less the rate times the decay.
        highest = min(_HIGHEST_RATE, 1 / (part.weight_decay or 1e-9))
        rate = tf.cast(rate, tf.float32)
        verdicts.append(tf.reduce_all((rate >= 0) & (rate <= highest)))
    return tf.reduce_all(verdicts)
