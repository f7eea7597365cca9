"""The settings of Keras' optimizers, layers and losses that a restart can change."""

from __future__ import annotations

import collections
import contextlib
import dis
import inspect
import json
import zlib
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType

import keras
import numpy as np
import tensorflow as tf

from tf_hooks.core.api.values import Foreign
from tf_hooks.core.state.subject import Inventory, Setting
from tf_hooks.frontends import keras_kinds
from tf_hooks.frontends.keras import optimizers
from tf_hooks.frontends.keras.flavors.choice import flavor_of
from tf_hooks.frontends.keras.flavors.shared import calls

# These differ between two runs of one script.
_NOT_SETTINGS = ("name", "seed")


def settings_of(model: Foreign, inventory: Inventory) -> dict[str, Setting]:
    found: dict[str, Setting] = {}
    for name, optimizer in inventory.optimizers.items():
        found.update({f"{name}/{key}": value for key, value in _of_optimizer(optimizers.inner(optimizer)).items()})
    for path, layer in inventory.layers.items():
        found.update({f"{path}/{key}": value for key, value in _of_layer(layer).items()})
    layers = [layer for layer in inventory.layers.values() if not keras_kinds.is_a(layer, "layers.InputLayer")]
    counts = collections.Counter(type(layer).__name__ for layer in layers)
    prefix = max((flavor_of(layer).settings_prefix for layer in layers), default="")
    found[f"{prefix}layers"] = ", ".join(f"{count} {kind}" for kind, count in sorted(counts.items()))
    found[f"{prefix}compute_dtype"] = ", ".join(sorted({str(layer.compute_dtype) for layer in layers}))
    if keras_kinds.is_model(model) and flavor_of(model).models.is_compiled(model):
        losses = tf.nest.flatten(vars(model).get("loss"))
        found["loss"] = ", ".join(map(described, losses))
        found.update(_numbers_of("loss", losses))
        weights = flavor_of(model).models.loss_weights(model)
        found["loss_weights"] = ", ".join(map(described, tf.nest.flatten(weights)))
    return found


def of_the_call(call: calls.FitCall) -> dict[str, Setting]:
    class_weight = call.given.get("class_weight")
    schedulers = [
        one for one in calls.members(call.callbacks) if keras_kinds.is_a(one, "callbacks.LearningRateScheduler")
    ]
    return {
        "steps_per_epoch": call.given.get("steps_per_epoch"),
        "class_weight": class_weight and str({str(key): float(one) for key, one in sorted(class_weight.items())}),
        "LearningRateScheduler": ", ".join(described(one.schedule) for one in schedulers) or None,
        **_numbers_of("LearningRateScheduler", [one.schedule for one in schedulers]),
    }


def _of_optimizer(optimizer: keras.Optimizer) -> dict[str, Setting]:
    found: dict[str, Setting] = {"class": type(optimizer).__name__}
    if not flavor_of(optimizer).optimizers.is_group(optimizer):
        found.update(_plain_config(optimizer))
        if not optimizers.keeps_averages(optimizer):
            # These then do nothing, and the two Kerases have different defaults for them.
            found = {key: value for key, value in found.items() if not key.startswith("ema_")}
        schedule = flavor_of(optimizer).optimizers.schedule_of(optimizer)
        if schedule is None:
            found["learning_rate"] = float(flavor_of(optimizer).optimizers.learning_rate(optimizer))
        else:
            found["learning_rate"] = described(schedule)
        found["gradient_accumulation_steps"] = flavor_of(optimizer).optimizers.calls_per_update(optimizer)
    return found


def _of_layer(layer: keras.Layer) -> dict[str, Setting]:
    """Returns those that people tune and that change no weight's shape. A layer's whole config can be large."""
    found: dict[str, Setting] = {}
    is_of_keras = type(layer).__module__.startswith(keras_kinds.MODULES)
    for name, value in vars(layer).items():
        if is_of_keras and isinstance(value, float) and not name.startswith("_"):
            found[name] = value
        elif name == "lora_alpha" and value is not None:
            found[name] = float(value)
        elif name == "activation" or name.endswith("_regularizer"):
            found[name] = described(value)
            found.update(_numbers_of(name, [value]))
    return found


def _plain_config(thing: Foreign) -> dict[str, Setting]:
    config = {}
    # A class of the user's need not have a config.
    with contextlib.suppress(Exception):
        config = thing.get_config()
    # The legacy optimizers of tf_keras give what their variables hold.
    config = {key: float(str(value)) if isinstance(value, np.floating) else value for key, value in config.items()}
    return {key: value for key, value in config.items() if key not in _NOT_SETTINGS and isinstance(value, Setting)}


def described(thing: Foreign) -> str:
    """Returns a function, a schedule, a loss or a regularizer in words that are the same in any process."""
    if isinstance(thing, Setting):
        return str(thing)
    if _is_own_function(thing):
        return _own_function(thing)
    if hasattr(thing, "__name__"):
        return str(thing.__name__)
    config: dict[str, object] = dict(_plain_config(thing))
    if keras_kinds.is_a(thing, "optimizers.schedules.PiecewiseConstantDecay"):
        config = {"boundaries": list(map(float, thing.boundaries)), "values": list(map(float, thing.values))}
    return f"{type(thing).__name__}({json.dumps(config, sort_keys=True)})"


def _is_own_function(thing: Foreign) -> bool:
    return inspect.isfunction(thing) and not thing.__module__.startswith((*keras_kinds.MODULES, "tensorflow."))


def _numbers_of(name: str, things: Iterable[Foreign]) -> dict[str, Setting]:
    """They are a setting of their own, which a checkpoint of format 2 lacks and so is not compared by."""
    found = []
    for function in filter(_is_own_function, things):
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        used = [defaults, *_constants_and_globals(function.__code__, function.__globals__)]
        # Python's versions differ in how often a constant is loaded, and in which order.
        found.append(str(sorted(set(_numbers_in(used)))))
    return {f"{name}/numbers": ", ".join(found)} if found else {}


def _constants_and_globals(code: CodeType, namespace: dict[str, object]) -> Iterator[object]:
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            yield from _constants_and_globals(instruction.argval, namespace)
        elif instruction.opname in ("LOAD_CONST", "RETURN_CONST", "LOAD_SMALL_INT"):
            yield instruction.argval
        elif instruction.opname == "LOAD_GLOBAL":
            yield namespace.get(instruction.argval)


def _numbers_in(things: Iterable[Foreign]) -> Iterator[float]:
    for thing in things:
        if isinstance(thing, (tuple, frozenset)):
            yield from _numbers_in(thing)
        elif isinstance(thing, slice):
            yield from _numbers_in((thing.start, thing.stop, thing.step))
        elif _is_number(thing):
            yield thing


def _own_function(function: FunctionType) -> str:
    """Returns its name, a checksum of its code, and the numbers that it has been made with."""
    code = function.__code__
    # Bytecode differs between versions of Python, and the names and numbers in it do not.
    constants = [constant for constant in code.co_consts if isinstance(constant, float)]
    checksum = zlib.crc32(repr([code.co_names, constants]).encode())
    numbers = {}
    # A cell is empty until its variable has been assigned.
    with contextlib.suppress(ValueError):
        numbers = {name: one for name, one in inspect.getclosurevars(function).nonlocals.items() if _is_number(one)}
    return f"{function.__name__} {checksum:08x}{f' with {numbers}' if numbers else ''}"


def _is_number(value: object) -> bool:
    return type(value) in (int, float)
