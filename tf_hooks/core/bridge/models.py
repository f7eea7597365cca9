"""The insides of Keras models and variables."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.utils.naming import to_snake_case

from tf_hooks.core.bridge import data, privates


def sublayers(layer: Any) -> list[Any]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def children(layer: Any) -> list[Any]:
    """Returns the layers directly inside `layer`, without the functional model that a Sequential hides."""
    hidden = getattr(layer, "_functional", None)
    return [child for child in sublayers(layer) if child is not hidden]


def own_weights(layer: Any) -> list[Any]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def own_seeds(layer: Any) -> list[Any]:
    return [generator.state for generator in layer._seed_generators]


def global_seed() -> Any:
    """Returns the state behind `keras.random` calls that have no seed, if any was made."""
    return getattr(global_state.get_global_attribute("global_seed_generator"), "state", None)


def automatic_name(layer: Any) -> str:
    """Returns the name that Keras numbers for layers of this class."""
    return str(to_snake_case(type(layer).__name__))


def raw(variable: Any) -> Any:
    """Returns the `tf.Variable` inside a Keras variable."""
    return variable._value if isinstance(variable, keras.Variable) else variable


def copies(variable: Any) -> tuple[tf.Variable, ...]:
    """Returns each local replica's own copy. Using these starts no collective."""
    value = raw(variable)
    return tuple(vars(value).get("_values", (value,)))


def read(copy: tf.Variable) -> tf.Tensor:
    """Returns a copy's value, which shares its memory until the next write. It is one op, on the copy's device."""
    return tf.raw_ops.ReadVariableOp(resource=copy.handle, dtype=copy.dtype)


def miscounts_metrics(model: keras.Model) -> bool:
    """Whether Keras adds up the replicas' whole totals on each update of a metric, as it did before 3.10."""
    variables = (raw(variable) for metric in model.metrics for variable in metric.variables)
    return model.distribute_strategy.num_replicas_in_sync > 1 and any(
        variable.aggregation == tf.VariableAggregation.SUM
        and variable.synchronization != tf.VariableSynchronization.ON_READ
        for variable in variables
    )


def has_stock_step(model: keras.Model) -> bool:
    return getattr(model.train_step, "__func__", None) is keras.Model.train_step


def build_symbolically(model: keras.Model, spec: Any) -> None:
    """Builds the layers, loss, metrics and optimizer from the shapes of a batch."""
    batch = tf.nest.map_structure(lambda leaf: None if data.stands_for_none(leaf) else leaf, spec)
    with scope(model):
        model._symbolic_build(data_batch=batch)


def scope(model: keras.Model) -> contextlib.AbstractContextManager[Any]:
    strategy = model._distribute_strategy
    return contextlib.nullcontext() if strategy is None else strategy.scope()


def sums_losses(model: keras.Model) -> bool:
    """Whether the compiled loss adds up its rows, in which case Keras does not divide it among replicas."""
    losses = tf.nest.flatten(vars(model).get("loss"))
    return all(getattr(loss, "reduction", None) == "sum" for loss in losses)


@contextlib.contextmanager
def localized(
    model: keras.Model, values: Iterable[tuple[Any, tf.Variable]], optimizers: Iterable[Any]
) -> Iterator[None]:
    """Makes the model an ordinary one on one device, each variable standing for the `tf.Variable` paired with it."""
    with contextlib.ExitStack() as stack:
        if tf.distribute.has_strategy():
            stack.enter_context(outside_strategy_scope())
        stack.enter_context(privates.patched(model, "_distribute_strategy", None))
        for variable, value in values:
            if isinstance(variable, keras.Variable):
                stack.enter_context(privates.patched(variable, "_value", value))
        for optimizer in optimizers:
            stack.enter_context(privates.patched(optimizer, "_distribution_strategy", tf.distribute.get_strategy()))
        yield


@contextlib.contextmanager
def outside_strategy_scope() -> Iterator[None]:
    """Leaves the `strategy.scope()` that a user has put around `fit`."""
    graph = tf.compat.v1.get_default_graph()
    before = graph._distribution_strategy_stack, graph._variable_creator_stack
    graph._distribution_strategy_stack, graph._variable_creator_stack = [], []
    try:
        yield
    finally:
        graph._distribution_strategy_stack, graph._variable_creator_stack = before


def reporting_assignments(variable: Any, report: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Calls `report` when Python code outside a step assigns to a Keras variable."""
    original, distributed = variable._direct_assign, variable._value

    def assign(value: Any) -> None:
        original(value)
        if tf.executing_eagerly() and variable._value is distributed and not _in_replica():
            report()

    return privates.patched(variable, "_direct_assign", assign)


def _in_replica() -> bool:
    return bool(tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context())


def positions_in_keras_files(layer: Any) -> dict[int, str]:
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

    saving_lib._save_state(layer, Recorder(), None, "", set())
    return {id(v): f"{path}/vars/{key}".lstrip("/") for path, store in stores.items() for key, v in store.items()}
