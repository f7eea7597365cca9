"""The insides of Keras models and variables."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.utils.naming import to_snake_case

from tf_hooks.core.api.values import Nest, Variable, stored
from tf_hooks.core.runtime import iterators, patches, variables


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def children(layer: keras.Layer) -> list[keras.Layer]:
    """Returns the layers directly inside `layer`, without the functional model that a Sequential hides."""
    hidden = getattr(layer, "_functional", None)
    return [child for child in sublayers(layer) if child is not hidden]


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def forward_method(layer: keras.Layer) -> str:
    """Returns the name of the method that computes a layer's output."""
    return "call" if getattr(layer, "quantization_mode", None) is None else "quantized_call"


def keys_in_keras_files(layer: keras.Layer) -> dict[int, str]:
    """Returns the key under which Keras saves each of a layer's own weights, by its id."""
    if not type(layer).save_own_variables.__module__.startswith("keras."):
        return {id(weight): str(index) for index, weight in enumerate(own_weights(layer))}
    store: dict[str, Any] = {}
    with without_lora(layer):
        layer.save_own_variables(store)
    # A lookup layer saves the value of an attribute, under that attribute's name.
    saved = {key: vars(layer).get(key, value) for key, value in store.items()}
    return {id(variable): key for key, variable in saved.items() if isinstance(variable, (keras.Variable, tf.Variable))}


def without_lora(layer: keras.Layer) -> contextlib.AbstractContextManager[None]:
    """Has a layer save its kernel itself, and not a copy with the LoRA factors merged in."""
    return patches.patched(layer, "lora_enabled", False)


def lora_factors(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the two that `enable_lora` has added, or none. The second starts as zeros."""
    if not getattr(layer, "lora_enabled", False):
        return []
    return [weight for weight in own_weights(layer) if weight.name.startswith("lora_")]


def own_seeds(layer: keras.Layer) -> list[keras.Variable]:
    return [generator.state for generator in layer._seed_generators]


def global_seed() -> keras.Variable | None:
    """Returns the state behind `keras.random` calls that have no seed, if any was made."""
    return getattr(global_state.get_global_attribute("global_seed_generator"), "state", None)


def automatic_name(layer: keras.Layer) -> str:
    """Returns the name that Keras numbers for layers of this class."""
    return str(to_snake_case(type(layer).__name__))


def has_value(variable: Variable) -> bool:
    """A Keras variable has none while its making is deferred."""
    return not isinstance(variable, keras.Variable) or variable._value is not None


def miscounts_metrics(model: keras.Model) -> bool:
    """Whether Keras adds up the replicas' whole totals on each update of a metric, as it did before 3.10."""
    totals = (stored(variable) for metric in model.metrics for variable in metric.variables)
    return model.distribute_strategy.num_replicas_in_sync > 1 and any(
        variable.aggregation == tf.VariableAggregation.SUM
        and variable.synchronization != tf.VariableSynchronization.ON_READ
        for variable in totals
    )


def has_stock_step(model: keras.Model) -> bool:
    return getattr(model.train_step, "__func__", None) is keras.Model.train_step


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


def sums_losses(model: keras.Model) -> bool:
    """Whether the compiled loss adds up its rows, in which case Keras does not divide it among replicas."""
    losses = tf.nest.flatten(vars(model).get("loss"))
    return all(getattr(loss, "reduction", None) == "sum" for loss in losses)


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


def all_layers(model: keras.Model) -> list[keras.Layer]:
    return list(model._flatten_layers())


def positions_in_keras_files(layer: keras.Layer) -> dict[int, str]:
    """Returns where Keras' own formats keep each variable, by its id: `layers/dense_1/vars/0`."""
    from keras.src.saving import saving_lib

    stores: dict[str, dict[str, Any]] = {}

    class Recorder(saving_lib.H5IOStore):
        def __init__(self) -> None:
            """Opens no file."""

        def __bool__(self) -> bool:
            return True

        def make(self, path: str, metadata: Any = None) -> dict[str, Any]:
            return stores.setdefault(path.replace("\\", "/"), {})

    with contextlib.ExitStack() as stack:
        for inner in all_layers(layer):
            stack.enter_context(without_lora(inner))
        saving_lib._save_state(layer, Recorder(), None, "", set())
    return {id(v): f"{path}/vars/{key}".lstrip("/") for path, store in stores.items() for key, v in store.items()}
