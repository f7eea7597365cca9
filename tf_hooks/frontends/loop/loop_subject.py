"""The `state` of a loop as the subject of a run."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from tf_hooks.core.api import values
from tf_hooks.core.api.values import Foreign
from tf_hooks.core.data import python_random
from tf_hooks.core.state.subject import Inventory, Memo
from tf_hooks.core.tf_internals import patches, server_strategy
from tf_hooks.frontends import keras_kinds
from tf_hooks.frontends.keras import layer_names, optimizers, state_discovery
from tf_hooks.frontends.keras.flavors.choice import flavor_of
from tf_hooks.frontends.keras.model_subject import KerasParts


@dataclasses.dataclass
class LoopMemo(Memo):
    #: Those of a lone optimizer, when the last session ended.
    updates: int | None = None


#: By the ids of a state's objects, for as long as all of them live. So no note may refer to one of those.
_memos: dict[frozenset[int], LoopMemo] = {}


class LoopSubject(KerasParts):
    """Names variables as `fit` would: a lone model has no prefix, and a lone optimizer is "optimizer".

    Args:
        state: What `checked_state` returned.
        strategy: By default that of the variables, or else the current one.
    """

    def __init__(self, state: Mapping[str, Foreign], strategy: tf.distribute.Strategy | None) -> None:
        self._root_name = _lone_model(state)
        self.model = state.get(self._root_name)
        self._things = _under_the_names_of_fit(state, self._root_name)
        self._contents = state_discovery.contents_of(self._things)
        self.strategy = _checked_strategy(self.discover(), strategy)
        self.memo = _memo_of(state)
        #: Is equal for subjects with the same objects under the same names.
        self.identity = tuple((name, id(thing)) for name, thing in self._things.items())

    def discover(self) -> Inventory:
        found = self._contents = state_discovery.contents_of(self._things)
        return state_discovery.inventory_of(found, found.metrics.values(), self._root_name)

    def metric_names(self) -> list[str]:
        names = []
        for name, metric in self._contents.metrics.items():
            names += layer_names.metric_names([metric]) if flavor_of(metric).models.holds_metrics(metric) else [name]
        return names

    def name_of_metric(self, metric: keras.Metric) -> str:
        for name, known in self._contents.metrics.items():
            if known is metric:
                return name
        return str(metric.name)

    def metric_results(self) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for name, metric in self._contents.metrics.items():
            result = metric.result()
            results.update(result if isinstance(result, dict) else {name: result})
        return results

    def reset_metrics(self) -> None:
        """A loop has no epochs, and resets its metrics when it likes."""

    @contextlib.contextmanager
    def localized(self, inventory: Inventory, *, averaged: bool, detached: bool) -> Iterator[None]:
        with (
            super().localized(inventory, averaged=averaged, detached=detached),
            patches.patched(self, "strategy", tf.distribute.get_strategy()),
        ):
            yield

    @contextlib.contextmanager
    def counting_on(self) -> Iterator[None]:
        """Goes on from the last session's step, unless a lone optimizer has been used or reset since."""
        found = optimizers.outermost(self._contents.optimizers.values())
        if len(found) != 1:
            yield
            return
        if self.memo.updates != optimizers.updates(found[0]):
            self.memo.own_step_count = optimizers.updates(found[0])
        try:
            yield
        finally:
            self.memo.updates = optimizers.updates(found[0])


def _lone_model(state: Mapping[str, Foreign]) -> str:
    """Returns the name of the one Keras model, or else of the one module; an empty one if there is no such."""
    models = [name for name, thing in state.items() if keras_kinds.is_model(thing)]
    if not models:
        trainable = (keras.Layer, tf.Module)
        holders = [
            name
            for name, thing in state.items()
            if isinstance(thing, trainable)
            and not state_discovery.is_optimizer(thing)
            and not keras_kinds.is_metric(thing)
        ]
        if len(holders) == 1 and not keras_kinds.is_layer(state[holders[0]]):
            models = holders
    return models[0] if len(models) == 1 else ""


def _under_the_names_of_fit(state: Mapping[str, Foreign], root_name: str) -> dict[str, Foreign]:
    new_names = {root_name: ""}
    keras_optimizers = [name for name, thing in state.items() if keras_kinds.is_optimizer(thing)]
    if len(keras_optimizers) == 1 and "optimizer" not in state:
        new_names[keras_optimizers[0]] = "optimizer"
    # The model comes first, so that what it shares with another item has the name that it has under `fit`.
    order = sorted(state, key=lambda name: name != root_name)
    return {new_names.get(name, name): state[name] for name in order}


def _checked_strategy(found: Inventory, given: tf.distribute.Strategy | None) -> tf.distribute.Strategy:
    if given is not None and not isinstance(given, tf.distribute.Strategy):
        raise TypeError(f"strategy must be a tf.distribute.Strategy. Received: strategy={given!r}.")
    made_under = {}
    for name, variable in {**found.weights, **found.slots}.items():
        stored = values.stored(variable)
        is_mirrored = isinstance(stored, tf.distribute.DistributedValues)
        made_under[name] = stored.distribute_strategy if is_mirrored else server_strategy.strategy_of(stored)
    # Under OneDeviceStrategy variables are plain ones, and only an optimizer knows where it was made.
    of_optimizers = map(optimizers.one_device_strategy_of, found.optimizers.values())
    strategy = given or next(filter(None, [*made_under.values(), *of_optimizers]), tf.distribute.get_strategy())
    for name, own in made_under.items():
        if own is not strategy and (
            own is not None or strategy.num_replicas_in_sync > 1 or server_strategy.has_servers(strategy)
        ):
            raise ValueError(
                f"{name} was not made under the session's strategy, a {type(strategy).__name__}. "
                "Make all of state inside `with strategy.scope():`."
            )
    return strategy


def _memo_of(state: Mapping[str, Foreign]) -> LoopMemo:
    things = [thing for thing in state.values() if not python_random.is_generator(thing)]
    if not things:
        return LoopMemo()
    key = frozenset(map(id, things))
    if key not in _memos:
        _memos[key] = LoopMemo()
        for thing in things:
            weakref.finalize(thing, _memos.pop, key, None)
    return _memos[key]
