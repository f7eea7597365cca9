"""The insides of an optimizer of either Keras."""

from __future__ import annotations

from collections.abc import Collection

import keras
import tensorflow as tf

from tf_hooks.frontends.keras.flavors.keras2 import gradient_interceptor as interceptor2, optimizers as optimizers2
from tf_hooks.frontends.keras.flavors.keras3 import gradient_interceptor as interceptor3, optimizers as optimizers3
from tf_hooks.frontends.keras.flavors.shared.kinds import either

#: The optimizer inside one that scales the loss.
inner = optimizers3.inner
is_group = either(optimizers3.is_group, optimizers2.is_group)
workers_of = either(optimizers3.workers_of, optimizers2.workers_of)
held_by = either(optimizers3.held_by, optimizers2.held_by)
is_built = either(optimizers3.is_built, optimizers2.is_built)
build = either(optimizers3.build, optimizers2.build)
belongs_to = either(optimizers3.belongs_to, optimizers2.belongs_to)
without_strategy = either(optimizers3.without_strategy, optimizers2.without_strategy)
#: In a `with` block, has an optimizer show its gradients to the active `Recording`.
intercepting = either(interceptor3.intercepting, interceptor2.intercepting)

slots_of = either(optimizers3.slots_of, optimizers2.slots_of)
averages = either(optimizers3.averages, optimizers2.averages)
learning_rate = either(optimizers3.learning_rate, optimizers2.learning_rate)
schedule_of = either(optimizers3.schedule_of, optimizers2.schedule_of)

calls_variable = either(optimizers3.calls_variable, optimizers2.calls_variable)
set_calls = either(optimizers3.set_calls, optimizers2.set_calls)
calls_per_update = either(optimizers3.calls_per_update, optimizers2.calls_per_update)
may_refuse = either(optimizers3.may_refuse, optimizers2.may_refuse)


def outermost(found: Collection[keras.Optimizer]) -> list[keras.Optimizer]:
    """Leaves out those that are parts of others."""
    parts = {id(part) for optimizer in found for part in held_by(optimizer)}
    return [optimizer for optimizer in found if id(optimizer) not in parts]


def one_device_strategy_of(optimizer: keras.Optimizer) -> tf.distribute.Strategy | None:
    strategy = vars(optimizer).get("_distribution_strategy")
    return strategy if isinstance(strategy, tf.distribute.OneDeviceStrategy) else None


def keeps_averages(optimizer: keras.Optimizer) -> bool:
    return any(getattr(part, "use_ema", False) for part in workers_of(optimizer))


def updates(optimizer: keras.Optimizer) -> int:
    return int(calls_variable(optimizer).numpy()) // calls_per_update(optimizer)


class UpdateCounter:
    """An optimizer as the counter of a run's steps."""

    def __init__(self, optimizer: keras.Optimizer) -> None:
        self.optimizer = optimizer
        self.calls_per_step = calls_per_update(optimizer)
        self.may_refuse = may_refuse(optimizer)

    def read(self) -> int:
        return int(calls_variable(self.optimizer).numpy())

    def write(self, calls: int) -> None:
        set_calls(self.optimizer, calls)
