"""The insides of Keras optimizers."""

from __future__ import annotations

import collections
import contextlib
import re
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_hooks.common.unique_names import unique
from tf_hooks.core.api import values
from tf_hooks.core.api.values import Variable, stored
from tf_hooks.core.step.gradients import Gradient
from tf_hooks.core.tf_internals import patches
from tf_hooks.frontends.keras.flavors.keras3 import models


def inner(optimizer: keras.Optimizer) -> keras.Optimizer:
    return getattr(optimizer, "inner_optimizer", optimizer)


def is_group(optimizer: keras.Optimizer) -> bool:
    return hasattr(inner(optimizer), "optimizers")


def workers_of(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """Returns the optimizers that update the weights: those of a group, or else the one itself."""
    core = inner(optimizer)
    return list(getattr(core, "optimizers", [core]))


def held_by(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    return workers_of(optimizer) if is_group(optimizer) else []


def may_refuse(optimizer: keras.Optimizer) -> bool:
    return scales_loss(optimizer)


def build(optimizer: keras.Optimizer, weights: list[Variable]) -> None:
    optimizer.build(weights)


def is_built(optimizer: keras.Optimizer) -> bool:
    return bool(optimizer.built)


def scales_loss(optimizer: keras.Optimizer) -> bool:
    return isinstance(optimizer, keras.optimizers.LossScaleOptimizer)


def calls_variable(optimizer: keras.Optimizer) -> tf.Variable:
    return values.copies(inner(optimizer)._iterations)[0]


def set_calls(optimizer: keras.Optimizer, calls: int) -> None:
    for part in (inner(optimizer), *workers_of(optimizer)):
        for copy in values.copies(part._iterations):
            copy.assign(calls)


def calls_per_update(optimizer: keras.Optimizer) -> int:
    return max((int(part.gradient_accumulation_steps or 1) for part in workers_of(optimizer)), default=1)


def learning_rate(optimizer: keras.Optimizer) -> np.floating:
    return np.asarray(values.to_numpy(workers_of(optimizer)[0].learning_rate)).flat[0]


def schedule_of(optimizer: keras.Optimizer) -> object | None:
    given = optimizer._learning_rate
    return None if values.is_variable(given) else given


@contextlib.contextmanager
def without_strategy(optimizer: keras.Optimizer) -> Iterator[None]:
    default = tf.distribute.get_strategy()
    with (
        patches.patched(optimizer, "_distribution_strategy", default),
        patches.patched(inner(optimizer), "_distribution_strategy", default),
    ):
        yield


def belongs_to(optimizer: keras.Optimizer | None, strategy: tf.distribute.Strategy) -> bool:
    return getattr(optimizer, "_distribution_strategy", strategy) is strategy


def trained_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return list(inner(optimizer)._trainable_variables)


def own_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return list(optimizer._variables)


def averages(optimizer: keras.Optimizer, weights: Mapping[str, Variable]) -> list[tuple[Variable, Variable]]:
    core = inner(optimizer)
    if not (core.use_ema and core.built and calls_variable(core).numpy() > 0):
        return []
    pairs = zip(core._trainable_variables, core._model_variables_moving_average, strict=True)
    return [(weight, average) for weight, average in pairs if average is not None]


def is_overwritten_by_gradient(variable: object) -> bool:
    return bool(getattr(variable, "overwrite_with_gradient", False))


def clips(optimizer: keras.Optimizer) -> bool:
    return any(part.clipnorm or part.global_clipnorm or part.clipvalue for part in workers_of(optimizer))


def clip(optimizer: keras.Optimizer, gradients: list[Gradient | None]) -> list[Gradient | None]:
    core = inner(optimizer)
    return list(type(core)._clip_gradients(core, gradients))


@contextlib.contextmanager
def taking_reduced_gradients(optimizer: keras.Optimizer, *, clipped: bool) -> Iterator[None]:
    """Keeps `apply` from reducing, and perhaps clipping, gradients a second time."""
    core = inner(optimizer)
    extended = core._distribution_strategy.extended
    original, merges = core._backend_apply_gradients, extended._use_merge_call
    # Each replica runs in a thread of its own, and they take turns.
    replica = threading.local()

    def apply_on_this_replica(*args: Any) -> None:
        # Accumulation updates inside a cond, which a merge_call cannot cross. None is needed once every
        # replica holds the same gradients.
        replica.applying = True
        try:
            original(*args)
        finally:
            del replica.applying

    def use_merge_call() -> bool:
        return not hasattr(replica, "applying") and bool(merges())

    with contextlib.ExitStack() as stack:
        stack.enter_context(patches.patched(core, "_all_reduce_sum_gradients", list))
        if clipped:
            stack.enter_context(patches.patched(core, "_clip_gradients", list))
        if core.gradient_accumulation_steps:
            stack.enter_context(patches.patched(core, "_backend_apply_gradients", apply_on_this_replica))
            stack.enter_context(patches.patched(extended, "_use_merge_call", use_merge_call))
        yield


def slots_of(optimizer: keras.Optimizer, weights: Mapping[str, Variable]) -> dict[str, Variable]:
    owners = _weights_by_stem(optimizer, weights)
    found: dict[str, Variable] = {}
    uses: collections.Counter[str] = collections.Counter()
    for variable in own_variables(inner(optimizer)):
        name = variable.name
        # Weights can share a stem. Then the first slot of a name is the first weight's, and so on.
        for stem in _stems_of(name):
            if uses[name] < len(owners.get(stem, ())):
                weight = owners[stem][uses[name]]
                uses[name] += 1
                name = f"{weight}/{name.removeprefix(stem)}"
                break
        found[unique(name, found)] = variable
    if scales_loss(optimizer):
        found.update({f"loss_scale/{variable.name}": variable for variable in own_variables(optimizer)})
    return {name: variable for name, variable in found.items() if models.has_value(variable)}


def _weights_by_stem(optimizer: keras.Optimizer, weights: Mapping[str, Variable]) -> dict[str, list[str]]:
    """Keras names a slot after its weight's path: `dense_kernel_momentum` has the stem `dense_kernel_`."""
    names = {id(stored(variable)): name for name, variable in weights.items()}
    owners = collections.defaultdict(list)
    for index, variable in enumerate(trained_variables(optimizer)):
        name = names.get(id(stored(variable)), f"variable{index}")
        owners[re.sub("[/:]", "_", getattr(variable, "path", variable.name)) + "_"].append(name)
        owners[""].append(name)
    return owners


def _stems_of(slot: str) -> list[str]:
    """Returns the stems that a slot's name may have, the longest first."""
    if slot == "accumulator":  # All that older Keras calls Adagrad's slots.
        return [""]
    return [slot[: index + 1] for index in reversed(range(len(slot))) if slot[index] == "_"]
