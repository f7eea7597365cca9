"""Makes Keras' layers, losses and optimizers report to the `Recording` of whichever replica runs them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_hooks.core.api import fetches
from tf_hooks.core.api.fetches import Key, Kind
from tf_hooks.core.api.values import Nest
from tf_hooks.core.runtime import patches
from tf_hooks.core.state.training_state import TrainingState
from tf_hooks.core.step import recording
from tf_hooks.core.step.recording import Recording
from tf_hooks.frontends.keras3 import interceptor, models, optimizers

#: Takes a method's result and arguments, and returns the result to use.
_Observer = Callable[[Recording, Nest, tuple[Any, ...]], Nest]


@contextlib.contextmanager
def layers_and_optimizers(state: TrainingState) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for path, layer in state.layers.items():
            key = Key(Kind.LAYER, state.layers.portable[path])
            stack.enter_context(_observed(layer, models.forward_method(layer), functools.partial(_note_output, key)))
        if isinstance(state.model, keras.Layer):
            stack.enter_context(_observed(state.model, "call", functools.partial(_note_output, fetches.PREDICTIONS)))
        for optimizer in optimizers.outermost(state.optimizers.values()):
            stack.enter_context(interceptor.intercepting(optimizer, state.subject.strategy))
        yield


@contextlib.contextmanager
def losses(model: keras.Model) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        note_computed = functools.partial(_note_computed_loss, models.sums_losses(model))
        stack.enter_context(_observed(model, "compute_loss", note_computed))
        for metric in {id(metric): metric for metric in model.metrics}.values():
            if metric.name == "loss" and isinstance(metric, keras.metrics.Mean):
                stack.enter_context(_observed(metric, "update_state", _note_tracked_loss))
        yield


def _observed(owner: object, method: str, observe: _Observer) -> contextlib.AbstractContextManager[None]:
    original = getattr(owner, method)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Nest:
        result, active = original(*args, **kwargs), recording.current()
        if active is None:
            return result
        return observe(active, result, (*args, *kwargs.values()))

    return patches.patched(owner, method, wrapper)


def _note_output(key: Key, active: Recording, output: Nest, arguments: tuple[Any, ...]) -> Nest:
    active.note(key, output)
    return output


def _note_computed_loss(summed: bool, active: Recording, loss: Nest, arguments: tuple[Any, ...]) -> Nest:
    if not active.in_step_graph() or not tf.is_tensor(loss):
        return loss
    active.note_computed_loss(loss)
    if active.loss_weight is None or summed:
        return loss

    # Keras divides each replica's mean by the number of replicas, which is wrong for uneven shares. Only the
    # gradient is put right, since the loss tracker weighs the value by its rows already.
    @tf.custom_gradient
    def weighted(value: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        return tf.identity(value), lambda upstream: upstream * tf.cast(active.loss_weight, upstream.dtype)

    return weighted(loss)


def _note_tracked_loss(active: Recording, result: Nest, arguments: tuple[Any, ...]) -> Nest:
    if active.in_step_graph():
        active.note_tracked_loss(arguments[0])
    return result
