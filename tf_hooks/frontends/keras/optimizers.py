"""What is worked out in the same way for an optimizer of either Keras."""

from __future__ import annotations

from collections.abc import Collection

import keras
import tensorflow as tf

from tf_hooks.frontends.keras.flavors.choice import flavor_of
from tf_hooks.frontends.keras.flavors.keras3 import optimizers as optimizers3


def inner(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Returns the optimizer inside one that scales the loss."""
    return optimizers3.inner(optimizer)


def outermost(found: Collection[keras.Optimizer]) -> list[keras.Optimizer]:
    """Leaves out those that are parts of others."""
    parts = {id(part) for optimizer in found for part in flavor_of(optimizer).optimizers.held_by(optimizer)}
    return [optimizer for optimizer in found if id(optimizer) not in parts]


def one_device_strategy_of(optimizer: keras.Optimizer) -> tf.distribute.Strategy | None:
    strategy = vars(optimizer).get("_distribution_strategy")
    return strategy if isinstance(strategy, tf.distribute.OneDeviceStrategy) else None


def keeps_averages(optimizer: keras.Optimizer) -> bool:
    return any(getattr(part, "use_ema", False) for part in flavor_of(optimizer).optimizers.workers_of(optimizer))


def updates(optimizer: keras.Optimizer) -> int:
    return int(flavor_of(optimizer).optimizers.calls_variable(optimizer).numpy()) // flavor_of(
        optimizer
    ).optimizers.calls_per_update(optimizer)


class UpdateCounter:
    """An optimizer as the counter of a run's steps."""

    def __init__(self, optimizer: keras.Optimizer) -> None:
        self.optimizer = optimizer
        self.calls_per_step = flavor_of(optimizer).optimizers.calls_per_update(optimizer)
        self.may_refuse = flavor_of(optimizer).optimizers.may_refuse(optimizer)

    def read(self) -> int:
        return int(flavor_of(self.optimizer).optimizers.calls_variable(self.optimizer).numpy())

    def write(self, calls: int) -> None:
        flavor_of(self.optimizer).optimizers.set_calls(self.optimizer, calls)
