"""What a step is checked for, and its one more output for that: the status row, which the host reads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_hooks.core.api import fetches, values
from tf_hooks.core.api.faults import Spike, SpikeRule
from tf_hooks.core.api.fetches import Key, Kind
from tf_hooks.core.api.values import Nest
from tf_hooks.core.guard import finite_checks, spike_detection
from tf_hooks.core.guard.finite_checks import SYMPTOMS, CheckResult
from tf_hooks.core.step.fetch_catalog import FetchCatalog
from tf_hooks.core.step.replica_step import Outputs
from tf_hooks.core.workers import collectives

# A status row has these, then a flag per symptom, a flag per key that is watched for NaN, and the numbers of any
# judgement of spikes.
_HALT, _UNDECIDED, _LOSS, _GRADIENT_NORM, _FIRST_FLAG = range(5)


class Checks(NamedTuple):
    """What every step of a run is checked for."""

    numerics: bool = False
    nan_keys: tuple[Key, ...] = ()
    #: Only with `numerics`.
    spikes: SpikeRule | None = None
    #: Whether to hold the old value of all that the step writes, even in a large model.
    copies: bool = False

    def __bool__(self) -> bool:
        return self.numerics or bool(self.nan_keys)

    @property
    def status_width(self) -> int:
        if not self:
            return 0
        return _FIRST_FLAG + len(SYMPTOMS) + len(self.nan_keys) + (spike_detection.WIDTH if self.spikes else 0)


NO_CHECKS = Checks()


class Status(NamedTuple):
    """A status row, on the host."""

    row: Sequence[float]
    checks: Checks

    @property
    def failed(self) -> bool:
        return bool(self.row[_HALT])

    @property
    def is_undecided(self) -> bool:
        """Whether the step has been undone without a verdict. It must run again, with `Checks.copies`."""
        return bool(self.row[_UNDECIDED])

    @property
    def loss(self) -> float:
        """NaN for a step that has no single loss."""
        return self.row[_LOSS]

    @property
    def gradient_norm(self) -> float:
        """NaN for a step that shows no optimizer its gradients."""
        return self.row[_GRADIENT_NORM]

    @property
    def symptoms(self) -> tuple[str, ...]:
        """If there is any, the step has been undone."""
        flags = self.row[_FIRST_FLAG : _FIRST_FLAG + len(SYMPTOMS)]
        found = tuple(symptom for symptom, flag in zip(SYMPTOMS, flags, strict=True) if flag > 0)
        # An infinity is above any limit too.
        return tuple(symptom for symptom in found if symptom != "spike") or found

    @property
    def spikes(self) -> tuple[Spike, ...]:
        if self.symptoms != ("spike",):
            return ()
        return spike_detection.spikes_in(list(self.row[-spike_detection.WIDTH :]))

    @property
    def nan_keys(self) -> list[Key]:
        flags = self.row[_FIRST_FLAG + len(SYMPTOMS) :][: len(self.checks.nan_keys)]
        return [key for key, flag in zip(self.checks.nan_keys, flags, strict=True) if flag > 0]


def passed(row: tf.Tensor | Sequence[float]) -> tf.Tensor | bool:
    """Reads a status row, inside the graph or on the host."""
    return row[_HALT] == 0


def status_row(outputs: Outputs, catalog: FetchCatalog, checks: Checks, verdict: CheckResult | None) -> tf.Tensor:
    """Returns the row of a step that has run.

    Args:
        outputs: The step's.
        catalog: What they are.
        checks: What to look for.
        verdict: That of the numeric checks, if `checks.numerics`.
    """
    unknown = tf.constant(math.nan)
    flags, norm, judgement, is_undecided = verdict or CheckResult(tf.zeros(len(SYMPTOMS)), unknown)
    if checks.nan_keys:
        nans = tf.stack([finite_checks.has_nan(_watched(key, outputs, catalog)) for key in checks.nan_keys])
        if not all(_is_the_same_everywhere(key, catalog) for key in checks.nan_keys):
            nans = collectives.sum_over_workers(catalog.state.subject.strategy, nans)
        flags = tf.concat([flags, nans], 0)
    loss = tf.cast(outputs.get(fetches.LOSS, unknown), tf.float32)
    undecided = tf.cast(is_undecided, tf.float32)
    parts = [tf.stack([tf.reduce_max(flags) + undecided, undecided, loss, norm]), flags]
    if judgement is not None:
        parts.append(judgement.numbers)
    return tf.concat(parts, 0)


def row_of_an_error(checks: Checks) -> tf.Tensor:
    """Returns that of an eager step which a record has made raise."""
    flagged = _HALT, _FIRST_FLAG + SYMPTOMS.index("loss")
    return tf.constant([float(place in flagged) for place in range(checks.status_width)])


def _is_the_same_everywhere(key: Key, catalog: FetchCatalog) -> bool:
    return key.kind is Kind.LOSS and catalog.expand(key) == [fetches.LOSS]


def _watched(key: Key, outputs: Outputs, catalog: FetchCatalog) -> Nest:
    if key.kind is Kind.VARIABLE:
        weights = catalog.state.weights
        return [copy.read_value() for copy in values.copies(weights[weights.by_portable[key.name]])]
    return [outputs[found] for found in catalog.expand(key)]
