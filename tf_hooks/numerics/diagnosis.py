"""Replays a refused batch op by op, to name the cause."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_hooks.common import log
from tf_hooks.core import batches, fetches, interceptor, recording
from tf_hooks.core.bridge import graphs, optimizers
from tf_hooks.core.state import TrainingState, Values
from tf_hooks.health import pills
from tf_hooks.numerics.provenance import Origin, Provenance
from tf_hooks.numerics.report import FaultReport

# What a step shows, in the order in which one can cause another.
_SYMPTOM_ORDER = ("loss", "state", "gradient", "update")


class Evidence(NamedTuple):
    """All that a replay needs beside the model."""

    step: int
    symptoms: tuple[str, ...]
    #: Each replica's share of the batch, in the order of the rows.
    shares: list[Any]
    #: For each share, the values that were its replica's own: statistics and seeds.
    own_values: list[Values]


def diagnose(state: TrainingState, evidence: Evidence) -> FaultReport:
    """Replays each replica's share on the state's weights, which it leaves as they are."""
    symptoms = [symptom for symptom in _SYMPTOM_ORDER if symptom in evidence.symptoms]
    sizes = [int(batches.rows_in(_tensors(share))) for share in evidence.shares]
    errors: list[str] = []
    replays = [
        _replay(state, share, own, errors) for share, own in zip(evidence.shares, evidence.own_values, strict=True)
    ]
    if len(sizes) > 1 and not any(symptom in found for found in replays for symptom in symptoms):
        # Gradients can overflow only once they are added up.
        whole = tf.nest.map_structure(lambda *parts: fetches.join_tensors(parts, "concat"), *evidence.shares)
        replays, sizes = [_replay(state, whole, evidence.own_values[0], errors)], [sum(sizes)]
    for symptom in symptoms:
        found = {index: origins[symptom] for index, origins in enumerate(replays) if symptom in origins}
        if found:
            return _report(state, evidence.step, symptom, found, sizes)
    detail = (
        f"the {symptoms[0]} was not finite, but replaying the batch did not reproduce that, so the cause is unknown"
    )
    return FaultReport(
        evidence.step, symptoms[0], detail=detail + (f" ({errors[0]})" if errors else ""), reproduced=False
    )


def _report(
    state: TrainingState, step: int, symptom: str, found: dict[int, Origin], sizes: Sequence[int]
) -> FaultReport:
    replica = min(found, key=lambda index: (found[index].phase != "input", found[index].order))
    first = found[replica]
    alike = {
        i: o for i, o in found.items() if (o.phase, o.layer, o.op_type) == (first.phase, first.layer, first.op_type)
    }
    rows = [sum(sizes[:index]) + row for index, origin in alike.items() for row in origin.rows]
    phase = "state" if symptom == "state" and first.phase != "input" else first.phase
    detail = first.detail
    if sizes[replica] == 0:
        detail += f", since replica {replica} got an empty share of a batch of {sum(sizes)}"
    if symptom == "gradient" and any(map(optimizers.scales_loss, state.optimizers.values())):
        detail += ", and the loss scale has collapsed"
    return FaultReport(step, phase, first.layer, first.op_type, rows, first.inputs, first.output, first.source, detail)


def _tensors(share: Any) -> Any:
    return tf.nest.map_structure(recording.as_tensor, share)


@contextlib.contextmanager
def _everything_eager() -> Iterator[None]:
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            yield
    finally:
        tf.config.run_functions_eagerly(before)


def _replay(state: TrainingState, share: Any, own_values: Values, errors: list[str]) -> dict[str, Origin]:
    """Returns the origin of each symptom that one share shows."""
    share = _tensors(share)
    record, logs = recording.Recording(share), None
    with contextlib.ExitStack() as stack:
        for context in (state.preserved(), graphs.op_seeds_kept(), state.localized(), _everything_eager()):
            stack.enter_context(context)
        state.restore(own_values)
        stack.enter_context(recording.observing(state))
        stack.enter_context(interceptor.intercepting(state.optimizers.values(), replicas=1, workers=1))
        provenance = Provenance(state, share, int(batches.rows_in(share)))
        with graphs.listening_to_ops(provenance), record.active():
            try:
                logs = state.model.train_step(share)
            except Exception as error:
                if origin := _label_out_of_range(error, share):
                    return dict.fromkeys(_SYMPTOM_ORDER, origin)
                errors.append(f"the replay raised {type(error).__name__}: {log.first_line(error)}")
            loss = recording.loss_of(record, logs, 1)
        variables = [entry for entry in state.entries.values() if entry.kind in ("weight", "optimizer")]
        watched = {
            "loss": [loss],
            "gradient": [interceptor.dense_values(g) for update in record.updates for g in update.gradients.values()],
            "state": [entry.copies[0] for entry in variables if entry.per_replica],
            "update": [entry.copies[0] for entry in variables if not entry.per_replica],
        }
        return {symptom: origin for symptom, values in watched.items() if (origin := provenance.origin_of(values))}


def _label_out_of_range(error: Exception, share: Any) -> Origin | None:
    """On a GPU and under XLA such a label gives a NaN. The eager CPU kernel says what is wrong."""
    match = re.search(r"label value of -?[0-9]+ which is outside the valid range of \[0, ([0-9]+)\)", str(error))
    if match is None:
        return None
    for array in map(np.asarray, tf.nest.flatten(keras.utils.unpack_x_y_sample_weight(share)[1])):
        wrong = ~((array >= 0) & (array < int(match.group(1))))
        if wrong.any():
            rows = np.flatnonzero(wrong.reshape(len(array), -1).any(axis=1)).tolist()
            detail = f"the label {array[wrong][0]} is outside the classes 0 to {int(match.group(1)) - 1}"
            return Origin(0, "input", detail, pills.health_pill(array), rows)
    return None
