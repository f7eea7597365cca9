"""Finds the call of either Keras that a callback is in."""

from __future__ import annotations

from collections.abc import Sequence

from tf_hooks.core.api.hook_base import HookBase
from tf_hooks.frontends.keras.flavors.choice import check_stack, flavor_of
from tf_hooks.frontends.keras.flavors.shared import calls


def call(method: str, wrapped: Sequence[HookBase] = ()) -> calls.Call:
    """Returns the innermost `evaluate` or `predict`. `wrapped` are hooks that its list need not show."""
    given = calls.locals_of(method)
    check_stack(given["self"])
    return flavor_of(given["self"]).call(given, wrapped)


def fit(wrapped: Sequence[HookBase]) -> calls.FitCall:
    given = calls.locals_of("fit")
    check_stack(given["self"])
    return flavor_of(given["self"]).fit_call(given, wrapped)
