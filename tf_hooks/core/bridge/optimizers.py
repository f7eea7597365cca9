"""The insides of Keras optimizers."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_hooks.core.bridge import models, privates


def inner(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)


def scales_loss(optimizer: Any) -> bool:
    return isinstance(optimizer, keras.optimizers.LossScaleOptimizer)


def check(optimizer: Any) -> None:
    privates.require(
        inner(optimizer),
        "_iterations",
        "_trainable_variables",
        "_clip_gradients",
        "_all_reduce_sum_gradients",
        "_backend_apply_gradients",
    )


def calls_variable(optimizer: Any) -> tf.Variable:
    """Returns the count of batches applied, of which several make one update under accumulation."""
    return models.copies(inner(optimizer)._iterations)[0]


def set_calls(optimizer: Any, calls: int) -> None:
    for copy in models.copies(inner(optimizer)._iterations):
        copy.assign(calls)


def calls_per_update(optimizer: Any) -> int:
    return int(inner(optimizer).gradient_accumulation_steps or 1)


def trained_variables(optimizer: Any) -> list[Any]:
    return list(inner(optimizer)._trainable_variables)


def own_variables(optimizer: Any) -> list[Any]:
    return list(optimizer._variables)


def averages(optimizer: Any) -> list[tuple[Any, Any]]:
    """Returns each weight with its moving average, once there has been an update to average."""
    core = inner(optimizer)
    if not (core.use_ema and core.built and calls_variable(core).numpy() > 0):
        return []
    pairs = zip(core._trainable_variables, core._model_variables_moving_average, strict=True)
    return [(weight, average) for weight, average in pairs if average is not None]


def clips(optimizer: Any) -> bool:
    core = inner(optimizer)
    return bool(core.clipnorm or core.global_clipnorm or core.clipvalue)


def clip(optimizer: Any, gradients: list[Any]) -> list[Any]:
    core = inner(optimizer)
    return list(type(core)._clip_gradients(core, gradients))


@contextlib.contextmanager
def taking_reduced_gradients(optimizer: Any, *, clipped: bool) -> Iterator[None]:
    """Keeps `apply` from reducing, and perhaps clipping, gradients a second time."""
    core = inner(optimizer)
    extended = core._distribution_strategy.extended
    original, merges = core._backend_apply_gradients, extended._use_merge_call
    # Each replica runs in a thread of its own, and they take turns.
    replica = threading.local()

    def apply_on_this_replica(*args: Any) -> None:
        # Accumulation updates inside a cond, which a merge_call cannot cross. None is needed once every
        # replica holds the same gradients.
        with privates.patched(replica, "applying", True):
            original(*args)

    def use_merge_call() -> bool:
        return not hasattr(replica, "applying") and bool(merges())

    with contextlib.ExitStack() as stack:
        stack.enter_context(privates.patched(core, "_all_reduce_sum_gradients", list))
        if clipped:
            stack.enter_context(privates.patched(core, "_clip_gradients", list))
        if core.gradient_accumulation_steps:
            stack.enter_context(privates.patched(core, "_backend_apply_gradients", apply_on_this_replica))
            stack.enter_context(privates.patched(extended, "_use_merge_call", use_merge_call))
        yield
