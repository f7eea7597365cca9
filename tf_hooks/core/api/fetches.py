"""Fetches: what hooks ask of a step, and the keys that stand for them inside a run."""

from __future__ import annotations

import dataclasses
import enum
import json
import re
from collections.abc import KeysView, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from tf_hooks.common.unique_names import unique
from tf_hooks.core.api import values
from tf_hooks.core.api.values import Nest

#: A name, a variable, a layer, a metric, a `Watch` or an `OnDevice`.
Fetch: TypeAlias = Any


class Kind(str, enum.Enum):
    """What a key stands for."""

    # Read on the host, at any time.
    NOTHING = "nothing"
    GLOBAL_STEP = "global_step"
    LEARNING_RATE = "learning_rate"
    VARIABLE = "variable"
    METRIC = "metric"
    # Read from the batch.
    FEATURES = "features"
    LABELS = "labels"
    # Computed by the step.
    LOSS = "loss"
    GRADIENT = "gradient"
    GRADIENT_NORM = "gradient_norm"
    LAYER = "layer"
    TAP = "tap"
    #: An item of what the step returns.
    RESULT = "result"
    #: A tap, a result or a layer. Which one shows only once the step has been traced.
    NAME = "name"
    OPS = "ops"
    # Outputs of the step that no hook asks for.
    LOSS_SCALE = "loss_scale"
    ROWS = "rows"
    INVALID = "invalid"
    RETURNED = "returned"
    STATUS = "status"


_ON_HOST = frozenset({Kind.NOTHING, Kind.GLOBAL_STEP, Kind.LEARNING_RATE, Kind.VARIABLE, Kind.METRIC})


class Key(NamedTuple):
    """A fetch in a form that means the same on every worker."""

    kind: Kind
    name: str = ""
    #: Whether it stands for all of its kind, as a dict by name.
    every: bool = False

    @classmethod
    def from_message(cls, sent: Sequence[Any]) -> Key:
        """Returns a key that has come from another worker as a plain tuple."""
        return cls(Kind(sent[0]), sent[1], sent[2])

    @property
    def needs_step(self) -> bool:
        return self.kind not in _ON_HOST


LOSS = Key(Kind.LOSS)
ROWS = Key(Kind.ROWS)
FEATURES = Key(Kind.FEATURES)
LABELS = Key(Kind.LABELS)
GRADIENT_NORM = Key(Kind.GRADIENT_NORM)
EVERY_GRADIENT = Key(Kind.GRADIENT, every=True)
PREDICTIONS = Key(Kind.TAP, "predictions")

#: The fetches whose names are the same in any model.
BUILT_IN = {
    "global_step": Key(Kind.GLOBAL_STEP),
    "learning_rate": Key(Kind.LEARNING_RATE),
    "loss": LOSS,
    "gradient_norm": GRADIENT_NORM,
    "features": FEATURES,
    "labels": LABELS,
    "losses/*": Key(Kind.LOSS, every=True),
    "gradients/*": EVERY_GRADIENT,
    "outputs/*": Key(Kind.LAYER, every=True),
    "variables/*": Key(Kind.VARIABLE, every=True),
    "metrics/*": Key(Kind.METRIC, every=True),
}


@dataclasses.dataclass(frozen=True)
class Watch:
    """A fetch of every op whose name and type match from their start; None matches all."""

    node_name_regex: str | None = None
    op_type_regex: str | None = None

    def __post_init__(self) -> None:
        for name, pattern in dataclasses.asdict(self).items():
            try:
                re.compile(pattern or "")
            except (re.error, TypeError) as error:
                raise ValueError(f"{name} must be a regular expression ({error}). Received: {pattern!r}.") from None

    @property
    def key(self) -> Key:
        return Key(Kind.OPS, json.dumps([self.node_name_regex, self.op_type_regex]))

    @classmethod
    def from_key(cls, key: Key) -> Watch:
        return cls(*json.loads(key.name))

    def matches(self, node_name: str, op_type: str) -> bool:
        """A node matches as it is, or as its twin on the first replica."""
        twin = re.sub(r"replica_[0-9]+/", "", node_name, count=1)
        by_name = any(re.match(self.node_name_regex or "", name) for name in (node_name, twin))
        return by_name and bool(re.match(self.op_type_regex or "", op_type))


@dataclasses.dataclass(frozen=True, eq=False)
class OnDevice:
    """A fetch whose value stays a tensor if it lies on an accelerator, so that a hook can sum it up there.

    ```python
    class LargestGradient(tf_hooks.Hook):
        def before_run(self, run_context):
            return tf_hooks.SessionRunArgs(tf_hooks.OnDevice("gradients/*"))

        def after_run(self, run_context, run_values):
            self.largest = max(float(tf.reduce_max(one)) for one in run_values.results.values())
    ```

    Args:
        fetch: Any one fetch. A value on the host comes as a read-only array.
    """

    fetch: Fetch

    def __post_init__(self) -> None:
        if tf.nest.is_nested(self.fetch):
            raise TypeError(f"OnDevice takes one fetch. Give each its own. Received: {self.fetch!r}.")


def checked(argument: str, fetch: Fetch) -> Fetch:
    """Returns an argument that must be one fetch."""
    if (
        isinstance(fetch, (str, Watch))
        or values.is_variable(fetch)
        or values.is_layer(fetch)
        or values.is_metric(fetch)
    ):
        return fetch
    raise TypeError(
        f"{argument} must be a name, a variable, a layer or a metric. Received: {fetch!r}. "
        "To fetch a tensor, name it with tf_hooks.tap."
    )


def tagged(argument: str, given: Nest) -> dict[str, Nest]:
    """Returns a hook's argument, a fetch or a list or dict of them, as a dict by tag."""
    if isinstance(given, Mapping):
        result = {str(tag): fetch for tag, fetch in given.items()}
    else:
        if not isinstance(given, (list, tuple, set, KeysView)):
            given = [given]
        result = {}
        for fetch in given:
            result[unique(tag_of(checked(argument, fetch)), result)] = fetch
    if not result:
        raise ValueError(f"{argument} is empty. Give it fetches, such as ['loss'].")
    for fetch in tf.nest.flatten(result):
        checked(f"Each item of {argument}", fetch)
    return result


def tag_of(fetch: Fetch) -> str:
    if isinstance(fetch, str):
        return fetch
    if values.is_variable(fetch) and hasattr(fetch, "path"):
        return "/".join(fetch.path.split("/")[-2:])
    return values.plain_name(fetch)
