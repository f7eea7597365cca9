"""Finds the call of either Keras that a callback is in."""

from __future__ import annotations

from collections.abc import Sequence

from tf_hooks.core.api.hook_base import HookBase
from tf_hooks.frontends.keras.flavors.keras2 import calls as calls2
from tf_hooks.frontends.keras.flavors.keras3 import calls as calls3
from tf_hooks.frontends.keras.flavors.shared import calls, kinds


def call(method: str, wrapped: Sequence[HookBase] = ()) -> calls.Call:
    """Returns the innermost `evaluate` or `predict`. `wrapped` are hooks that its list need not show."""
    given = calls.locals_of(method)
    if kinds.is_keras2(given["self"]):
        return calls2.Call(given, wrapped)
    return calls3.Call(given, wrapped)


def fit(wrapped: Sequence[HookBase]) -> calls.FitCall:
    given = calls.locals_of("fit")
    if kinds.is_keras2(given["self"]):
        return calls2.FitCall(given, wrapped)
    return calls3.FitCall(given, wrapped)
