"""From the fetches that hooks write to keys, and from those to what a step computes."""

from __future__ import annotations

import dataclasses

from tf_hooks.common import checks
from tf_hooks.core.api import fetches, values
from tf_hooks.core.api.fetches import Fetch, Key, Kind, Watch
from tf_hooks.core.api.values import Foreign
from tf_hooks.core.state.training_state import TrainingState
from tf_hooks.core.step.recording import Update
from tf_hooks.core.step.replica_values import Reduce

_NESTED = "Hooks cannot see into a tf.function that the step calls: if there is one, call it undecorated."
_NO_LOSS = (
    'Cannot fetch "loss": this step has none. Return it under that name, or name it with tf_hooks.tap("loss", loss).'
)


def key_of(fetch: Fetch, state: TrainingState) -> Key:
    """Returns the key for a fetch. A variable that is not part of the run gets one with no name."""
    if fetch is None:
        return Key(Kind.NOTHING)
    if isinstance(fetch, fetches.OnDevice):
        return key_of(fetch.fetch, state)
    if isinstance(fetch, str):
        return _key_of_name(fetch.removesuffix(":0"), state)
    fetches.checked("A fetch", fetch)
    if isinstance(fetch, Watch):
        return fetch.key
    if values.is_variable(fetch):
        return Key(Kind.VARIABLE, state.weights.portable.get(state.weights.find(fetch) or "", ""))
    if values.is_metric(fetch):
        return Key(Kind.METRIC, state.subject.name_of_metric(fetch))
    if fetch is state.model:
        return Key(Kind.NAME, "predictions")
    path = state.layers.find(fetch)
    if path is None:
        raise ValueError(f"Cannot fetch the layer {fetch.name!r}: it is not part of the model being run.")
    return Key(Kind.LAYER, state.layers.portable[path])


def _key_of_name(name: str, state: TrainingState) -> Key:
    if name in fetches.BUILT_IN:
        return fetches.BUILT_IN[name]
    if name.startswith("gradients/"):
        weight = state.weights.find(name.removeprefix("gradients/"))
        if weight is None:
            known = [f"gradients/{weight}" for weight in state.weights]
            raise ValueError(f"Cannot fetch {name!r}: there is no such variable. {checks.nearest(name, known)}")
        return Key(Kind.GRADIENT, state.weights.portable[weight])
    if name in state.subject.metric_names():
        return Key(Kind.METRIC, name)
    if name not in state.layers:
        weight = state.weights.find(name)
        if weight is not None:
            return Key(Kind.VARIABLE, state.weights.portable[weight])
    return Key(Kind.NAME, name)


@dataclasses.dataclass
class FetchCatalog:
    """What a step turned out to compute."""

    state: TrainingState
    #: How the replicas' values under each key combine.
    reductions: dict[Key, Reduce]
    enclosed: set[Key]
    #: Those of the first replica.
    updates: list[Update]
    #: The step's loss, or else the results that are losses.
    losses: list[Key]

    @property
    def applied(self) -> list[Foreign]:
        """The optimizer of each update."""
        return [update.optimizer for update in self.updates]

    def expand(self, wanted: Key) -> list[Key]:
        """Returns the outputs of the step that a key needs, or raises an error that offers the nearest."""
        if wanted in (fetches.FEATURES, fetches.LABELS):
            return []
        if wanted == fetches.GRADIENT_NORM:
            return self._all_gradients()
        if wanted.every and wanted.kind is Kind.LOSS:
            if not self.losses:
                raise ValueError(_NO_LOSS)
            return self.losses
        if wanted.every:
            return [key for key in self.reductions if key.kind is wanted.kind]
        candidates = self._candidates(wanted)
        for key in candidates:
            if key in self.reductions:
                return [key]
        raise ValueError(self._why_not(wanted, candidates))

    def _all_gradients(self) -> list[Key]:
        found = self.expand(fetches.EVERY_GRADIENT)
        if not found:
            raise ValueError(
                'Cannot fetch "gradient_norm": no optimizer gets gradients in this step. '
                f"{_NESTED} "
                'Compute the norm there, and name it with tf_hooks.tap("norm", norm).'
            )
        return found

    def _candidates(self, wanted: Key) -> list[Key]:
        if wanted.kind is not Kind.NAME:
            return [wanted]
        candidates = [Key(Kind.TAP, wanted.name), Key(Kind.RESULT, wanted.name)]
        layer = self.state.layers.find(wanted.name)
        if layer is not None:
            candidates.append(Key(Kind.LAYER, self.state.layers.portable[layer]))
        return candidates

    def _why_not(self, wanted: Key, candidates: list[Key]) -> str:
        name = wanted.name
        if self.enclosed.intersection(candidates):
            return (
                f"Cannot fetch {name!r}: it is computed inside a loop or a branch, or in a tf.function of its own. "
                "Tap a tensor outside it."
            )
        if wanted.kind is Kind.LOSS:
            return _NO_LOSS
        if wanted.kind is Kind.GRADIENT:
            return f"Cannot fetch the gradient of {name!r}: no optimizer gets one in this step. {_NESTED}"
        if wanted.kind is Kind.LAYER or self.state.layers.find(name):
            return f"Cannot fetch the output of {name!r}: this step does not call that layer. {_NESTED}"
        if name == "predictions":
            return 'Cannot fetch "predictions": the step calls no one model. Name them with tf_hooks.tap.'
        built_in = [name for name, key in fetches.BUILT_IN.items() if not key.every]
        named = [key.name for key in self.reductions if key.kind in (Kind.TAP, Kind.RESULT)]
        known = [*built_in, *named, *self.state.layers, *self.state.weights]
        return f"Cannot fetch {name!r}: nothing in the step has that name. {checks.nearest(name, known)} {_NESTED}"
