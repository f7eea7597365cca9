"""The variables that a warm start may fill, by name."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import keras
import tensorflow as tf

from tf_hooks.common import checks
from tf_hooks.common.names import unique
from tf_hooks.core.api import fetches
from tf_hooks.core.api.state import RunState
from tf_hooks.core.api.values import is_variable, stored
from tf_hooks.core.state.naming import Directory
from tf_hooks.frontends.any_keras import naming, vocabularies
from tf_hooks.frontends.any_keras.subject import ModelSubject
from tf_hooks.frontends.keras3 import models as models3
from tf_hooks.frontends.keras_base import privates
from tf_hooks.warm_starting.report import WarmStartError


class Target:
    """A model, a layer, a `tf.Module`, a list or mapping of variables, or the state of a run."""

    def __init__(self, given: Any) -> None:
        self.root = given
        self.layers: dict[str, Any] = {}
        #: The optimizer whose slots a source can fill.
        self.optimizer = getattr(given, "optimizer", None)
        unlisted: Collection[str] = ()
        if isinstance(given, keras.Model) and (given.built or given.weights):
            privates.check_stack(given)
            found = ModelSubject(given).discover()
            self.layers, variables, unlisted = {"": given, **found.layers}, found.weights, found.found_in_modules
        elif RunState in type(given).__mro__:
            self.root, self.optimizer = given.model, given.optimizers.get("optimizer")
            self.layers = dict(given.layers.items())
            if isinstance(given.model, keras.Layer):
                self.layers = {"": given.model, **self.layers}
            variables = dict(given.weights.items())
            unlisted = list(filter(given.is_unlisted, variables))
        elif isinstance(given, keras.Layer) or type(given).__module__.startswith("tf_keras"):
            if not isinstance(given, keras.Layer) or isinstance(given, keras.Model):
                privates.check_stack(given)
            self.layers = naming.layers_of(given if isinstance(given, keras.Model) else _Holder(given))
            variables = naming.weights_of(self.layers) if given.built or given.weights else {}
        else:
            variables = _loose_variables(given)
        if not variables:
            raise WarmStartError("The target has no variables yet. Build it first, or pass a WarmStartHook to fit.")
        self.stems = naming.automatic_stems(self.layers.values())
        self.variables = Directory(variables, self.stems)
        factors = [factor for layer in self.layers.values() for factor in models3.lora_factors(layer)]
        self.lora_factors = {self.variables.find(factor) for factor in factors}
        #: Those that Keras' own files hold. They lack LoRA factors, and the weights in a `tf.Module`.
        lookups = filter(vocabularies.has_vocabulary, self.layers.values())
        #: Variables that only `adapt` uses.
        self.scratch = {self.variables.find(getattr(layer, "num_documents", None)) for layer in lookups}
        lacking = {*unlisted, *self.lora_factors, *self.scratch}
        self.listed = {name: variable for name, variable in variables.items() if name not in lacking}

    def layers_around(self, variables: Iterable[Any]) -> list[keras.Layer]:
        """Returns the layers that hold any of these, outer ones first. Loose variables do not lead to theirs."""
        layers = list(self.layers.values())
        if not layers and isinstance(self.root, tf.Module):
            held = [value for value in vars(self.root).values() if isinstance(value, keras.Layer)]
            layers = [layer for outer in held for layer in naming.layers_of(outer).values()]
        wanted = {id(stored(variable)) for variable in variables}
        return [layer for layer in layers if any(id(stored(weight)) in wanted for weight in layer.weights)]

    def resolve(self, argument: str, keys: Iterable[Any], problems: list[str]) -> dict[Any, str]:
        """Returns the variable that each key of a mapping means."""
        spelled = {key: key.removesuffix(":0") if isinstance(key, str) else key for key in keys}
        # `dense` and `dense_1` are the first and second, even where those are really dense_1 and dense_2.
        by_order = any(isinstance(key, str) and key not in self.variables for key in spelled.values())
        found = {}
        for key, name in spelled.items():
            ordinal = self.variables.by_portable.get(name) if by_order and isinstance(name, str) else None
            if (match := ordinal or self.variables.find(name)) is not None:
                found[key] = match
            else:
                problems.append(
                    f"{argument} has {key!r}, which is no variable. {checks.nearest(str(key), self.variables)}"
                )
        return found

    def select(self, selectors: list[Any], problems: list[str]) -> set[str]:
        chosen = set()
        for selector in selectors:
            if is_variable(selector):
                matches = [name for name, v in self.variables.items() if stored(v) is stored(selector)]
            else:
                matches = [name for name in self.variables if _matches(selector, name)] or [
                    name for name, portable in self.variables.portable.items() if _matches(selector, portable)
                ]
            if not matches:
                shown = getattr(selector, "pattern", getattr(selector, "name", selector))
                problems.append(
                    f"vars_to_warm_start has {shown!r}, which matches no variable. "
                    f"{checks.nearest(shown, self.variables)}"
                )
            chosen.update(matches)
        return chosen


def _matches(pattern: Any, name: str) -> bool:
    # Patterns written for Estimator may count on a trailing `:0`.
    return bool(re.match(pattern, name) or re.match(pattern, f"{name}:0"))


class _Holder(keras.Layer):
    """Puts a lone layer inside another, so that its weights are `<layer>/<weight>` as in a model."""

    def __init__(self, layer: keras.Layer) -> None:
        super().__init__(name="holder")
        self.layer = layer


def _loose_variables(given: Any) -> dict[str, Any]:
    items: list[tuple[Any, Any]]
    if isinstance(given, Mapping):
        items = list(given.items())
    elif isinstance(given, tf.Module):
        inside = [
            weight for layer in vars(given).values() if isinstance(layer, keras.Layer) for weight in layer.weights
        ]
        items = [(None, variable) for variable in {id(stored(v)): v for v in (*given.variables, *inside)}.values()]
    else:
        items = [(None, variable) for variable in (given if isinstance(given, (list, tuple)) else [given])]
    found: dict[str, Any] = {}
    for name, variable in items:
        if not is_variable(variable):
            raise TypeError(
                f"target must be a Keras model or layer, a tf.Module, or a list or mapping of variables. "
                f"Received: {variable!r}."
            )
        found[unique(fetches.tag_of(variable) if name is None else name.removesuffix(":0"), found)] = variable
    return found
