"""The variables that a warm start may fill, by name."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import TypeAlias

import keras
import tensorflow as tf

from tf_hooks.common.unique_names import unique
from tf_hooks.core.api import fetches
from tf_hooks.core.api.state import RunState
from tf_hooks.core.api.values import Foreign, Variable, is_variable, stored
from tf_hooks.core.state.stable_names import Directory, split_number
from tf_hooks.frontends import keras_kinds
from tf_hooks.frontends.keras import layer_names, lookup_vocabularies, models
from tf_hooks.frontends.keras.flavors.choice import check_stack, flavor_of
from tf_hooks.frontends.keras.flavors.keras3 import file_layout as saving3
from tf_hooks.frontends.keras.flavors.shared import layers as insides
from tf_hooks.frontends.keras.model_subject import ModelSubject
from tf_hooks.warm_starting.warm_start_report import WarmStartError

#: What `warm_start` can fill. A layer may be a model, and of either Keras.
Fillable: TypeAlias = "keras.Layer | tf.Module | RunState | Variable | Iterable[Variable] | Mapping[str, Variable]"


@dataclasses.dataclass
class _TargetParts:
    root: Foreign
    variables: Mapping[str, Variable]
    layers: dict[str, keras.Layer] = dataclasses.field(default_factory=dict)
    optimizer: Foreign = None
    #: The weights that Keras does not know of, such as those in a `tf.Module`.
    unlisted: Collection[str] = ()
    layers_in_the_input: dict[str, keras.Layer] = dataclasses.field(default_factory=dict)


class Target:
    """A model, a layer, a `tf.Module`, a list or mapping of variables, or the state of a run.

    Attributes:
        root: The object itself; for a run, its model.
        root_path: Its path among `layers`, if it is a layer.
        layers: By path, outer ones first.
        variables: By name.
        optimizer: The optimizer whose slots a source can fill, if any.
        stems: The names that Keras numbers by itself.
        lora_factors: The variables that `enable_lora` has added.
        lookups: The layers that have a vocabulary, by path; for a run, also those in its input.
        scratch: The variables that only `adapt` uses.
        listed: The variables that Keras' own files hold. They lack those two kinds, and the weights in a `tf.Module`.
    """

    def __init__(self, given: Fillable) -> None:
        parts = _parts_of(given)
        if not parts.variables:
            raise WarmStartError("The target has no variables yet. Build it first, or pass a WarmStartHook to fit.")
        self.root, self.layers, self.optimizer = parts.root, parts.layers, parts.optimizer
        self._paths = {id(layer): path for path, layer in self.layers.items()}
        self.root_path = self._paths.get(id(self.root))
        self.stems = layer_names.automatic_stems(self.layers.values())
        self.variables = Directory(parts.variables, self.stems)

        layers = self.layers.values()
        self.lora_factors = self._names_of(factor for layer in layers for factor in saving3.lora_factors(layer))
        everything = {**parts.layers_in_the_input, **self.layers}
        self.lookups = {path: layer for path, layer in everything.items() if lookup_vocabularies.has_vocabulary(layer)}
        self.scratch = self._names_of(getattr(layer, "num_documents", None) for layer in self.lookups.values())
        unsaved = {*parts.unlisted, *self.lora_factors, *self.scratch}
        self.listed = {name: variable for name, variable in self.variables.items() if name not in unsaved}
        self._keys: dict[int, dict[str, str]] = {}

    def _names_of(self, variables: Iterable[Variable | None]) -> list[str]:
        return list(filter(None, map(self.variables.find, variables)))

    def shape_of(self, name: str) -> tuple[int, ...]:
        return tuple(self.variables[name].shape)

    def layer_of(self, name: str) -> keras.Layer | None:
        """Returns the layer whose own weight a variable is."""
        return self.layers.get(name.rpartition("/")[0])

    def label_of(self, name: str) -> str:
        """Returns what a variable is called within its layer. One that was given no name goes by its attribute."""
        label, layer = name.rpartition("/")[2], self.layer_of(name)
        if layer is None or split_number(label)[0].lower() != "variable":
            return label
        return next((key for key, value in vars(layer).items() if value is self.variables[name]), label)

    def is_automatic(self, layer_name: str) -> bool:
        """Whether it is a name that Keras gives, and not one that the user chose."""
        return split_number(layer_name)[0] in self.stems

    def has_an_automatic_layer(self, name: str) -> bool:
        """Whether Keras has named a variable's own layer."""
        return self.is_automatic(name.rpartition("/")[0].rpartition("/")[2])

    def without_models(self, name: str) -> str:
        """Returns a path without the names of the models on it."""
        parts = name.split("/")
        owners = [self.layers.get("/".join(parts[: depth + 1])) for depth in range(len(parts))]
        return "/".join(part for part, owner in zip(parts, owners, strict=True) if not keras_kinds.is_model(owner))

    def keys_of(self, layer: keras.Layer) -> dict[str, str]:
        """Returns the key of each of a layer's own weights in `.keras` and `.weights.h5` files."""
        if id(layer) not in self._keys:
            keys = flavor_of(layer).keys_in_keras_files(layer)
            variables = {name: self.variables[name] for name in self._own_weights(layer)}
            self._keys[id(layer)] = {name: keys[id(one)] for name, one in variables.items() if id(one) in keys}
        return self._keys[id(layer)]

    def key_of(self, name: str) -> str | None:
        layer = self.layer_of(name)
        return None if layer is None else self.keys_of(layer).get(name)

    def _own_weights(self, layer: keras.Layer) -> list[str]:
        names = self._names_of(
            [*flavor_of(layer).models.own_weights(layer), *flavor_of(layer).models.loose_weights(layer)]
        )
        return [name for name in names if name in self.listed]

    def weights_in_order(self, path: str) -> list[str]:
        """Returns a layer's listed weights: its own, and then those of each layer inside it."""
        names, seen = [], set()
        pending = [self.layers[path]]
        while pending:
            layer = pending.pop()
            if id(layer) not in seen:
                seen.add(id(layer))
                names += self._own_weights(layer)
                pending += reversed(insides.children(layer))
        return list(dict.fromkeys(names))

    def weights_by_layer(self) -> list[list[str]]:
        """Returns the weights of each of a model's layers that has any, and last those of the model itself."""
        if not keras_kinds.is_model(self.root):
            return []
        paths = [self._paths[id(layer)] for layer in self.root.layers if id(layer) in self._paths]
        return list(filter(None, [*map(self.weights_in_order, paths), self._own_weights(self.root)]))

    def parallel_weights(self, *, in_subclasses: bool) -> list[list[str]]:
        """Returns the groups of weights that change places in the model when its branches are written in another order.

        Args:
            in_subclasses: Whether all layers of a subclassed model count as branches.
        """
        groups: dict[object, list[str]] = collections.defaultdict(list)
        for path, model in self.layers.items():
            if not keras_kinds.is_model(model) or isinstance(model, keras_kinds.package_of(model).Sequential):
                continue
            levels = insides.layers_by_depth(model) or ([model.layers] if in_subclasses else [])
            for depth, level in enumerate(levels):
                for layer in level:
                    names = self.weights_in_order(self._paths[id(layer)])
                    shapes = tuple(map(self.shape_of, names))
                    for index, name in enumerate(names):
                        groups[path, depth, shapes, index].append(name)
        return [names for names in groups.values() if len(set(names)) > 1]

    def layers_around(self, variables: Iterable[Variable]) -> list[keras.Layer]:
        """Returns the layers that hold any of these, outer ones first. Loose variables do not lead to theirs."""
        layers = list(self.layers.values())
        if not layers and isinstance(self.root, tf.Module):
            layers = [layer for outer in _layers_in(self.root) for layer in layer_names.layers_of(outer).values()]
        wanted = {id(stored(variable)) for variable in variables}
        return [layer for layer in layers if any(id(stored(one)) in wanted for one in models.weights_inside(layer))]


def _parts_of(given: Foreign) -> _TargetParts:
    # `isinstance` would read every property of the protocol.
    if RunState in type(given).__mro__:
        return _parts_of_a_run(given)
    if keras_kinds.is_model(given):
        return _parts_of_a_model(given)
    if keras_kinds.is_layer(given):
        return _parts_of_a_layer(given)
    return _TargetParts(given, _loose_variables(given), optimizer=getattr(given, "optimizer", None))


def _parts_of_a_run(state: RunState) -> _TargetParts:
    layers = dict(state.layers.items())
    if keras_kinds.is_layer(state.model):
        layers = {"": state.model, **layers}
    variables = dict(state.weights.items())
    unlisted = list(filter(state.is_unlisted, variables))  # type: ignore[attr-defined]
    held = set(map(id, layers.values()))
    lookups = {name: entry.variable.layer for name, entry in state.entries.items() if entry.kind == "vocabulary"}
    outside = {name.partition("/")[2]: layer for name, layer in lookups.items() if id(layer) not in held}
    return _TargetParts(state.model, variables, layers, state.optimizers.get("optimizer"), unlisted, outside)


def _parts_of_a_model(model: keras.Model) -> _TargetParts:
    check_stack(model)
    if not (model.built or models.weights_inside(model)):
        return _TargetParts(model, {})
    found = ModelSubject(model).discover()
    optimizer = getattr(model, "optimizer", None)
    return _TargetParts(model, found.weights, {"": model, **found.layers}, optimizer, found.found_in_modules)


def _parts_of_a_layer(outer: keras.Layer) -> _TargetParts:
    """Its weights are `<layer>/<weight>`, as they would be in a model."""
    layers = {f"{outer.name}/{path}".rstrip("/"): layer for path, layer in layer_names.layers_of(outer).items()}
    return _TargetParts(outer, layer_names.weights_of(layers), layers, getattr(outer, "optimizer", None))


def _layers_in(module: tf.Module) -> list[keras.Layer]:
    return list(filter(keras_kinds.is_layer, vars(module).values()))


def _loose_variables(given: Foreign) -> dict[str, Variable]:
    if isinstance(given, Mapping):
        return _named(given.items())
    if isinstance(given, tf.Module):
        in_layers = [weight for layer in _layers_in(given) for weight in models.weights_inside(layer)]
        variables = list({id(stored(variable)): variable for variable in (*given.variables, *in_layers)}.values())
    elif isinstance(given, (list, tuple)):
        variables = list(given)
    else:
        variables = [given]
    return _named((None, variable) for variable in variables)


def _named(items: Iterable[tuple[str | None, Variable]]) -> dict[str, Variable]:
    found: dict[str, Variable] = {}
    for name, variable in items:
        if not is_variable(variable):
            raise TypeError(
                f"target must be a Keras model or layer, a tf.Module, or a list or mapping of variables. "
                f"Received: {variable!r}."
            )
        wanted = fetches.tag_of(variable) if name is None else name.removesuffix(":0")
        found[unique(wanted, found)] = variable
    return found
