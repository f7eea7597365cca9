"""What the front end asks of Keras 3 and of tf_keras. The modules in `keras3` and `keras2` implement it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

import keras
import numpy as np
import tensorflow as tf

from tf_hooks.core.api.session import Data
from tf_hooks.core.api.values import Nest, Variable
from tf_hooks.core.data.training_input import Input
from tf_hooks.core.step.step_adapter import Settings
from tf_hooks.frontends.keras.flavors.shared import calls
from tf_hooks.frontends.keras.flavors.shared.layers import Wrap


class ModelAccess(Protocol):
    def own_weights(self, layer: keras.Layer) -> list[Variable]: ...

    def loose_weights(self, layer: keras.Layer) -> list[tf.Variable]:
        """Returns the plain variables that a layer holds, which Keras does not list."""

    def own_seeds(self, layer: keras.Layer) -> list[Variable]: ...

    def name_of(self, layer: keras.Layer) -> str:
        """Returns a name that is the same in either Keras, as `name_in` does for a weight."""

    def name_in(self, layer: keras.Layer, weight: Variable) -> str: ...

    def with_call_wrapped(self, layer: keras.Layer, wrap: Wrap) -> AbstractContextManager[None]:
        """Puts a wrapper around what computes a layer's output."""

    def is_compiled(self, model: keras.Model) -> bool: ...

    def settings_of(self, model: keras.Model) -> Settings: ...

    def step(self, model: keras.Model, mode: str, share: Nest) -> Nest:
        """Runs or traces `train_step`, `test_step` or `predict_step`."""

    def metrics_of(self, model: keras.Model) -> list[keras.Metric]: ...

    def holds_metrics(self, metric: keras.Metric) -> bool: ...

    def counters_of(self, model: keras.Model) -> dict[str, Variable]:
        """Returns the variables in which a model counts for itself, by name."""

    def loss_weights(self, model: keras.Model) -> Nest: ...

    def final_logs(self, model: keras.Model, last_logs: Nest) -> dict[str, Any]:
        """Returns an epoch's logs: the metrics over all replicas, unless the step returns logs of its own."""

    def scope(self, model: keras.Model) -> AbstractContextManager[Any]: ...

    def without_strategy(self, model: keras.Model) -> AbstractContextManager[None]: ...

    def skip_early_build(self, model: keras.Model) -> None: ...


class OptimizerAccess(Protocol):
    def is_group(self, optimizer: keras.Optimizer) -> bool:
        """Whether it hands each gradient on to one of several others, as `MultiOptimizer` does."""

    def workers_of(self, optimizer: keras.Optimizer) -> list[keras.Optimizer]:
        """Returns the optimizers that update the weights: those inside it, or else the one itself."""

    def held_by(self, optimizer: keras.Optimizer) -> list[keras.Optimizer]:
        """Returns the optimizers that only this one calls."""

    def is_built(self, optimizer: keras.Optimizer) -> bool: ...

    def build(self, optimizer: keras.Optimizer, weights: list[Variable]) -> None: ...

    def belongs_to(self, optimizer: keras.Optimizer | None, strategy: tf.distribute.Strategy) -> bool: ...

    def without_strategy(self, optimizer: keras.Optimizer) -> AbstractContextManager[None]: ...

    def slots_of(self, optimizer: keras.Optimizer, weights: Mapping[str, Variable]) -> dict[str, Variable]:
        """Returns an optimizer's variables, a slot as `<weight>/<slot>`: `dense/kernel/momentum`."""

    def averages(self, optimizer: keras.Optimizer, weights: Mapping[str, Variable]) -> list[tuple[Variable, Variable]]:
        """Returns each weight with its moving average, once there has been an update to average."""

    def learning_rate(self, optimizer: keras.Optimizer) -> np.floating:
        """Returns the rate now, also where it follows a schedule."""

    def schedule_of(self, optimizer: keras.Optimizer) -> object | None:
        """Returns the schedule or function that gives the rate; None if a variable holds it."""

    def calls_variable(self, optimizer: keras.Optimizer) -> tf.Variable:
        """Returns the count of batches applied, of which several make one update under accumulation."""

    def set_calls(self, optimizer: keras.Optimizer, calls: int) -> None: ...

    def calls_per_update(self, optimizer: keras.Optimizer) -> int: ...

    def may_refuse(self, optimizer: keras.Optimizer) -> bool:
        """Whether a batch can leave that count as it was."""


@dataclasses.dataclass(frozen=True)
class Flavor:
    models: ModelAccess
    optimizers: OptimizerAccess
    #: Raises if the installed version lacks something that we use.
    check_version: Callable[[], None]
    call: type[calls.Call]
    fit_call: type[calls.FitCall]
    #: In a `with` block, has an optimizer show its gradients to the active `Recording`.
    intercepting: Callable[[keras.Optimizer, tf.distribute.Strategy], AbstractContextManager[None]]
    #: Makes `x`, `y` and `sample_weight` an undistributed input for a model.
    local_input: Callable[[keras.Model, Data, Data, Data], Input]
    #: Returns the key under which a `.keras` file has each of a layer's own weights, by its id.
    keys_in_keras_files: Callable[[keras.Layer], dict[int, str]]
    #: Replaces all that a `CSVLogger` has written.
    replace_csv_rows: Callable[[keras.callbacks.Callback, bytes], None]
    #: Builds a model from the spec of a batch. None where only its first step does.
    build_from_spec: Callable[[keras.Model, Nest], None] | None
    #: Whether we correct the gradient for uneven shares. tf_keras trains on several workers, so we equal it instead.
    weighs_shares: bool
    #: Whether a lookup layer's idf weights are among its weights.
    lists_idf_weights: bool
    #: Whether a subclassed model lists its layers in the order of its attributes, as `.keras` files of Keras 3 do.
    has_attribute_paths: bool
    #: Sets apart the settings that describe the layers, since the two make one model out of different ones.
    settings_prefix: str
