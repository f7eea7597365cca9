"""The insides of tf_keras' models and layers. Their variables are TensorFlow's own."""

from __future__ import annotations

import contextlib
import re
from typing import Any

import keras
import tensorflow as tf

from tf_hooks.core.api.values import Foreign, Nest, Variable, plain_name
from tf_hooks.core.step.step_adapter import Settings
from tf_hooks.core.tf_internals import graphs, patches, server_strategy
from tf_hooks.frontends import keras_kinds
from tf_hooks.frontends.keras.flavors.shared import layers


def own_weights(layer: keras.Layer) -> list[Variable]:
    """Leaves out the stand-in for a table, and the summary that only `Discretization.adapt` uses."""
    listed = [*layer._trainable_weights, *layer._non_trainable_weights]
    return [one for one in listed if isinstance(one, tf.Variable) and one.shape.is_fully_defined()]


def loose_weights(layer: keras.Layer) -> list[tf.Variable]:
    """A variable that is made an attribute is a weight."""
    return []


def name_of(layer: keras.Layer) -> str:
    """Keras 3 gives a functional model another automatic name."""
    if type(layer).__name__ == "Functional":
        return re.sub(r"^model(?=(_[0-9]+)?$)", "functional", layer.name)
    return str(layer.name)


def name_in(layer: keras.Layer, weight: Variable) -> str:
    """Returns the name that a weight has in Keras 3."""
    name = plain_name(weight).rpartition("/")[2]
    if name == "depthwise_kernel" and not hasattr(layer, "pointwise_kernel"):
        return "kernel"
    if name == "Variable":
        return _automatic_name(layer, weight)
    return name


def _automatic_name(layer: keras.Layer, weight: Variable) -> str:
    """Keras 3 numbers the weights that have no name in the order in which they were made."""
    unnamed = [one for one in own_weights(layer) if plain_name(one).rpartition("/")[2] == "Variable"]
    number = sum(_serial_number(one) < _serial_number(weight) for one in unnamed)
    return f"variable_{number}" if number else "variable"


def _serial_number(weight: Foreign) -> int:
    return int(weight._unique_id.rpartition("_")[2])


def own_seeds(layer: keras.Layer) -> list[Variable]:
    """A layer has a generator only after `enable_tf_random_generator`, and otherwise draws from `tf.random`."""
    generator = getattr(vars(layer).get("_random_generator"), "_generator", None)
    return [] if generator is None else [generator.state]


def with_call_wrapped(layer: keras.Layer, wrap: layers.Wrap) -> contextlib.AbstractContextManager[None]:
    """In a graph, the wrapper goes around what AutoGraph has made of `call`."""
    if tf.executing_eagerly():
        return patches.patched(layer, "call", wrap(layer.call))
    converted = layer._autographed_call
    return patches.patched(layer, "_autographed_call", lambda: wrap(converted()))


def scope(model: keras.Model) -> contextlib.AbstractContextManager[Any]:
    return model.distribute_strategy.scope()


def without_strategy(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    return patches.patched(model, "_distribution_strategy", None)


def settings_of(model: keras.Model) -> Settings:
    steps, strategy = model._steps_per_execution, model.distribute_strategy
    return Settings(
        eager=bool(model.run_eagerly or tf.config.functions_run_eagerly()),
        # One compiled function cannot span devices.
        jit_compile=bool(model.jit_compile)
        and strategy.num_replicas_in_sync == 1
        and not server_strategy.has_servers(strategy),
        steps_per_execution=1 if steps is None else int(steps.numpy()),
        sums_losses=layers.sums_losses(model),
        sums_results=model.distribute_reduction_method in ("auto", "sum"),
    )


def step(model: keras.Model, mode: str, share: Nest) -> Nest:
    with contextlib.nullcontext() if tf.executing_eagerly() else graphs.autograph_enabled():
        results = getattr(model, f"{mode}_step")(share)
    if mode == "train":
        model._train_counter.assign_add(1, read_value=False)
    elif mode == "predict":
        # tf_keras' count waits for the outputs. That keeps their last op from being fused, which rounds otherwise.
        outputs = [one for one in tf.nest.flatten(results, expand_composites=True) if tf.is_symbolic_tensor(one)]
        with tf.control_dependencies(outputs):
            model._predict_counter.assign_add(1, read_value=False)
    return results


def is_compiled(model: keras.Model) -> bool:
    return bool(model._is_compiled)


def metrics_of(model: keras.Model) -> list[keras.Metric]:
    """A subclass that overrides `metrics` hides the others, and that of the loss is not listed before it is used."""
    of_the_loss = [model.compiled_loss._total_loss_mean] if is_compiled(model) else []
    return [*of_the_loss, *model.metrics, *keras_kinds.package_of(model).Model.metrics.fget(model)]


def holds_metrics(metric: keras.Metric) -> bool:
    """Each metric is a layer, and so has a list of metrics, which says nothing."""
    return False


def counters_of(model: keras.Model) -> dict[str, Variable]:
    """`TensorBoard` numbers its batches by this one."""
    return {"batches": model._train_counter}


def loss_weights(model: keras.Model) -> Nest:
    return model.compiled_loss._user_loss_weights


def final_logs(model: keras.Model, last_logs: Nest) -> dict[str, Any]:
    return dict(tf.nest.map_structure(_as_plain_value, model._validate_and_get_metrics_result(last_logs)))


def _as_plain_value(value: Any) -> Any:
    if not isinstance(value, (tf.Tensor, tf.Variable)):
        return value
    array = value.numpy()
    return array.item() if value.shape.rank == 0 and hasattr(array, "item") else array


def skip_early_build(model: keras.Model) -> None:
    """tf_keras builds nothing before its first step."""
