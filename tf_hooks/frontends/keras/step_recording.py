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
from tf_hooks.core.state.training_state import TrainingState
from tf_hooks.core.step import recording
from tf_hooks.core.step.recording import Recording
from tf_hooks.core.tf_internals import patches
from tf_hooks.frontends import keras_kinds
from tf_hooks.frontends.keras import optimizers
from tf_hooks.frontends.keras.flavors.choice import flavor_of
from tf_hooks.frontends.keras.flavors.shared import layers as insides

#: Takes a method's result and arguments, and returns the result to use.
_Observer = Callable[[Recording, Nest, tuple[Any, ...]], Nest]


@contextlib.contextmanager
def layers_and_optimizers(state: TrainingState) -> Iterator[None]:
    keys = [(layer, Key(Kind.LAYER, state.layers.portable[path])) for path, layer in state.layers.items()]
    if keras_kinds.is_layer(state.model):
        keys.append((state.model, fetches.PREDICTIONS))
    with contextlib.ExitStack() as stack:
        for layer, key in keys:
            stack.enter_context(
                flavor_of(layer).models.with_call_wrapped(layer, _wrap_with(functools.partial(_note_output, key)))
            )
        for optimizer in optimizers.outermost(state.optimizers.values()):
            stack.enter_context(flavor_of(optimizer).intercepting(optimizer, state.subject.strategy))
        yield


@contextlib.contextmanager
def losses(model: keras.Model) -> Iterator[None]:
    weighs_shares = not insides.sums_losses(model) and flavor_of(model).weighs_shares
    with contextlib.ExitStack() as stack:
        stack.enter_context(_observed(model, "compute_loss", functools.partial(_note_computed_loss, weighs_shares)))
        for metric in {id(metric): metric for metric in flavor_of(model).models.metrics_of(model)}.values():
            if metric.name == "loss" and keras_kinds.is_a(metric, "metrics.Mean"):
                stack.enter_context(_observed(metric, "update_state", _note_tracked_loss))
        yield


def _observed(owner: object, method: str, observe: _Observer) -> contextlib.AbstractContextManager[None]:
    return patches.patched(owner, method, _wrap_with(observe)(getattr(owner, method)))


def _wrap_with(observe: _Observer) -> insides.Wrap:
    def wrap(original: Callable[..., Nest]) -> Callable[..., Nest]:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Nest:
            result, active = original(*args, **kwargs), recording.current()
            if active is None:
                return result
            return observe(active, result, (*args, *kwargs.values()))

        return wrapper

    return wrap


def _note_output(key: Key, active: Recording, output: Nest, arguments: tuple[Any, ...]) -> Nest:
    active.note(key, output)
    return output


def _note_computed_loss(weighs_shares: bool, active: Recording, loss: Nest, arguments: tuple[Any, ...]) -> Nest:
    if not active.in_step_graph() or not tf.is_tensor(loss):
        return loss
    active.note_computed_loss(loss)
    if active.loss_weight is None or not weighs_shares:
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
