"""A model's `train_function`, `test_function` and `predict_function`, for which a run stands in."""

from __future__ import annotations

import inspect
from typing import Any

import keras

from tf_hooks.frontends import keras_kinds

_NOT_THE_USERS = (*keras_kinds.MODULES, "tensorflow.", "tf_hooks.")


def is_keras_own(model: keras.Model, mode: str) -> bool:
    """Returns whether the function does nothing but run the model's step."""
    function = getattr(model, f"{mode}_function")
    if function is None:
        return True
    if not all(_module_of(layer).startswith(_NOT_THE_USERS) for layer in _layers_of(function)):
        return False
    maker = f"make_{mode}_function"
    if getattr(type(model), maker) is getattr(keras_kinds.package_of(model).Model, maker):
        return True
    step = _free_variable(_free_variable(function, "one_step_on_data"), "step_function")
    return step is None or step == getattr(model, f"{mode}_step")


def require_keras_own(model: keras.Model, mode: str) -> None:
    if not is_keras_own(model, mode):
        raise ValueError(
            f"{type(model).__name__} has a {mode}_function of its own, from make_{mode}_function or a callback. Hooks "
            f"run {mode}_step in its place, so it would never be called. Move what it does into {mode}_step, or into "
            "a callback's batch methods."
        )


def _layers_of(function: Any) -> list[Any]:
    """Returns a function and all those that it wraps."""
    inner = getattr(function, "__wrapped__", None)
    return [function] if inner is None else [function, *_layers_of(inner)]


def _module_of(function: Any) -> str:
    # `functools.wraps` copies `__module__`, and not the globals.
    return str(getattr(function, "__globals__", {}).get("__name__", type(function).__module__))


def _free_variable(function: Any, name: str) -> Any:
    if function is None:
        return None
    innermost = _layers_of(function)[-1]
    return inspect.getclosurevars(innermost).nonlocals.get(name) if inspect.isfunction(innermost) else None
