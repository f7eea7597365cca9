"""The insides of Keras models and variables."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state

from tf_hooks.core.api.values import Nest, Variable, plain_name
from tf_hooks.core.step.step_adapter import Settings
from tf_hooks.core.tf_internals import iterators, patches, server_strategy, variables
from tf_hooks.frontends.keras.flavors.keras3 import data
from tf_hooks.frontends.keras.flavors.shared.layers import Wrap, attributes, sums_losses


def own_weights(layer: keras.Layer) -> list[Variable]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def loose_weights(layer: keras.Layer) -> list[tf.Variable]:
    return [variable for _, variable in attributes(layer, tf.Variable)]


def name_of(layer: keras.Layer) -> str:
    return str(layer.name)


def name_in(layer: keras.Layer, weight: Variable) -> str:
    return plain_name(weight).rpartition("/")[2]


def with_call_wrapped(layer: keras.Layer, wrap: Wrap) -> contextlib.AbstractContextManager[None]:
    method = "call" if getattr(layer, "quantization_mode", None) is None else "quantized_call"
    return patches.patched(layer, method, wrap(getattr(layer, method)))


def without_lora(layer: keras.Layer) -> contextlib.AbstractContextManager[None]:
    """Has a layer save its kernel itself, and not a copy with the LoRA factors merged in."""
    if not getattr(layer, "lora_enabled", False):
        return contextlib.nullcontext()
    return patches.patched(layer, "lora_enabled", False)


def own_seeds(layer: keras.Layer) -> list[Variable]:
    return [generator.state for generator in layer._seed_generators]


def global_seed() -> keras.Variable | None:
    """Returns the state behind `keras.random` calls that have no seed, if any was made."""
    return getattr(global_state.get_global_attribute("global_seed_generator"), "state", None)


def has_value(variable: Variable) -> bool:
    """A Keras variable has none while its making is deferred."""
    return not isinstance(variable, keras.Variable) or variable._value is not None


def build_symbolically(model: keras.Model, spec: Nest) -> None:
    """Builds the layers, loss, metrics and optimizer from the shapes of a batch."""
    batch = tf.nest.map_structure(lambda leaf: None if iterators.stands_for_none(leaf) else leaf, spec)
    with scope(model):
        model._symbolic_build(data_batch=batch)


def scope(model: keras.Model) -> contextlib.AbstractContextManager[Any]:
    strategy = model._distribute_strategy
    if strategy is None:
        return contextlib.nullcontext()
    return strategy.scope()


def without_strategy(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    return patches.patched(model, "_distribute_strategy", None)


def with_value(variable: keras.Variable, value: tf.Variable) -> contextlib.AbstractContextManager[None]:
    """Makes a Keras variable stand for another `tf.Variable`."""
    return patches.patched(variable, "_value", value)


def reporting_assignments(
    variable: keras.Variable, report: Callable[[], None]
) -> contextlib.AbstractContextManager[None]:
    """Calls `report` when Python code outside a step assigns to a Keras variable."""
    original, distributed = variable._direct_assign, variable._value

    def assign(value: tf.Tensor) -> None:
        original(value)
        if variable._value is distributed and variables.is_between_steps():
            report()

    return patches.patched(variable, "_direct_assign", assign)


def settings_of(model: keras.Model) -> Settings:
    steps_per_execution = int(model.steps_per_execution)
    return Settings(
        eager=bool(model.run_eagerly or tf.config.functions_run_eagerly()),
        jit_compile=bool(model.jit_compile) and not server_strategy.has_servers(model.distribute_strategy),
        steps_per_execution=steps_per_execution,
        static_traces=int(steps_per_execution == 1 and data.keras_traces_static_shapes()),
        sums_losses=sums_losses(model),
    )


def step(model: keras.Model, mode: str, share: Nest) -> Nest:
    return getattr(model, f"{mode}_step")(share)


def is_compiled(model: keras.Model) -> bool:
    return bool(model.compiled)


def metrics_of(model: keras.Model) -> list[keras.Metric]:
    """A subclass that overrides `metrics` hides the ones that Keras made for it."""
    return [*model.metrics, *keras.Model.metrics.fget(model)]


def holds_metrics(metric: keras.Metric) -> bool:
    return hasattr(metric, "metrics")


def counters_of(model: keras.Model) -> dict[str, Variable]:
    return {}


def loss_weights(model: keras.Model) -> Nest:
    return getattr(getattr(model, "_compile_loss", None), "_user_loss_weights", None)


def final_logs(model: keras.Model, last_logs: Nest) -> dict[str, Any]:
    return dict(model._get_metrics_result_or_logs(last_logs))


def skip_early_build(model: keras.Model) -> None:
    """Turns off the build before the callbacks, which fails on a multi-worker batch. The run builds instead."""
    vars(model)["_maybe_symbolic_build"] = lambda *args, **kwargs: None
