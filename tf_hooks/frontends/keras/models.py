"""The insides of a model or a layer of either Keras."""

from __future__ import annotations

import weakref

import keras

from tf_hooks.core.api.session import Data
from tf_hooks.core.api.values import Variable
from tf_hooks.core.data.training_input import Input
from tf_hooks.frontends.keras.flavors.keras2 import data as data2, models as models2
from tf_hooks.frontends.keras.flavors.keras3 import data as data3, models as models3
from tf_hooks.frontends.keras.flavors.shared import kinds, layers
from tf_hooks.frontends.keras.flavors.shared.kinds import either

own_weights = either(models3.own_weights, models2.own_weights)
loose_weights = either(models3.loose_weights, models2.loose_weights)
own_seeds = either(models3.own_seeds, models2.own_seeds)
#: The name of a layer, and that of a weight in it. They are the same in both.
name_of = either(models3.name_of, models2.name_of)
name_in = either(models3.name_in, models2.name_in)
#: In a `with` block, puts a wrapper around what computes a layer's output.
with_call_wrapped = either(models3.with_call_wrapped, models2.with_call_wrapped)

is_compiled = either(models3.is_compiled, models2.is_compiled)
settings_of = either(models3.settings_of, models2.settings_of)
#: Runs or traces `train_step`, `test_step` or `predict_step`.
step = either(models3.step, models2.step)
metrics_of = either(models3.metrics_of, models2.metrics_of)
#: The variables in which a model counts for itself, by name.
counters_of = either(models3.counters_of, models2.counters_of)
loss_weights = either(models3.loss_weights, models2.loss_weights)
#: An epoch's logs: the metrics over all replicas, unless the step returns logs of its own.
final_logs = either(models3.final_logs, models2.final_logs)
scope = either(models3.scope, models2.scope)
without_strategy = either(models3.without_strategy, models2.without_strategy)
skip_early_build = either(models3.skip_early_build, models2.skip_early_build)

_prepared_for_workers: weakref.WeakSet[keras.Model] = weakref.WeakSet()


def weights_inside(layer: keras.Layer) -> list[Variable]:
    """Returns a layer's own and those of its sublayers, whether or not it counts as built."""
    return [weight for inner in layers.all_layers(layer) for weight in (*own_weights(inner), *loose_weights(inner))]


def parts_of(data: Data) -> tuple[Data, Data, Data]:
    """Returns `x`, `y` and `sample_weight`, given anything that `evaluate` takes or a tuple of arrays."""
    if isinstance(data, tuple):
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        return x, y, sample_weight
    return data, None, None


def local_input(model: keras.Model, data: Data) -> Input:
    """Returns the same kinds of data as an undistributed input."""
    if kinds.is_keras2(model):
        return data2.local_input(model, *parts_of(data))
    return data3.local_input(model, *parts_of(data))


def note_prepared_for_workers(model: keras.Model) -> None:
    _prepared_for_workers.add(model)


def is_prepared_for_workers(model: keras.Model) -> bool:
    return model in _prepared_for_workers
