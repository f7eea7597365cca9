"""Replays a refused batch op by op, to name the cause."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_hooks.common import log
from tf_hooks.core.api import values
from tf_hooks.core.api.replayer import Replayer
from tf_hooks.core.api.state import RunState, Values
from tf_hooks.core.api.values import Nest
from tf_hooks.numerics import input_checks, spike_rows
from tf_hooks.numerics.evidence import Evidence, Scene
from tf_hooks.numerics.fault_report import FaultReport
from tf_hooks.numerics.invalid_values import InvalidValues
from tf_hooks.numerics.provenance import Origin, Provenance

# What a step shows, in the order in which one can cause another.
_SYMPTOM_ORDER = ("loss", "state", "gradient", "update")


def diagnose(replayer: Replayer, evidence: Evidence) -> FaultReport:
    """Replays each replica's share on the replayer's weights, which it leaves as they are."""
    scene = evidence.scene
    if scene.spikes:
        return spike_rows.diagnose(replayer, evidence)
    symptoms = [symptom for symptom in _SYMPTOM_ORDER if symptom in scene.symptoms]
    shares = [tf.nest.map_structure(values.as_tensor, share) for share in scene.shares]
    sizes = [int(values.rows_in(share)) for share in shares]
    errors: list[str] = []
    replays = [_replay(replayer, share, own, errors) for share, own in zip(shares, evidence.own_values, strict=True)]
    if len(sizes) > 1 and not any(symptom in found for found in replays for symptom in symptoms):
        # Gradients can overflow only once they are added up.
        replays, sizes = [_replay(replayer, replayer.joined(shares), evidence.own_values[0], errors)], [sum(sizes)]
    for symptom in symptoms:
        found = {index: origins[symptom] for index, origins in enumerate(replays) if symptom in origins}
        if found:
            return _report(replayer.state, scene, symptom, found, sizes)
    detail = (
        f"the {symptoms[0]} was not finite, but replaying the batch did not reproduce that, so the cause is unknown"
    )
    return FaultReport(scene.step, symptoms[0], detail=detail + (f" ({errors[0]})" if errors else ""), reproduced=False)


def _report(state: RunState, scene: Scene, symptom: str, found: dict[int, Origin], sizes: Sequence[int]) -> FaultReport:
    replica = min(found, key=lambda index: (found[index].phase != "input", found[index].order))
    first = found[replica]
    rows = []
    for index, origin in found.items():
        if (origin.phase, origin.layer, origin.op_type) == (first.phase, first.layer, first.op_type):
            rows += [sum(sizes[:index]) + row for row in origin.rows]
    phase = first.phase
    if symptom == "state" and phase != "input":
        phase = "state"
    elif symptom == "update" and phase == "loss":
        # The loss was finite, so this op is outside any layer and came after it: an update by hand.
        phase = "update"
    detail = first.detail
    if sizes[replica] == 0:
        detail += f", since replica {replica} got an empty share of a batch of {sum(sizes)}"
    scales_loss = any(hasattr(one, "dynamic_growth_steps") for one in state.optimizers.values())
    if symptom == "gradient" and scales_loss:
        detail += ", and the loss scale has collapsed"
    report = FaultReport(scene.step, phase, first.layer, first.op_type, rows, first.inputs, first.output, first.source)
    report.detail = detail
    if first.input_name is not None:
        bad_rows = input_checks.not_finite(scene.shares)
        report.inputs = list(dict.fromkeys([first.input_name, *bad_rows]))
        report.rows = sorted(set(rows).union(*bad_rows.values()))
    return report


def _replay(replayer: Replayer, share: Nest, own_values: Values, errors: list[str]) -> dict[str, Origin]:
    """Returns the origin of each symptom that one share shows, and adds to `errors` what the step raised."""
    with replayer.sandbox(own_values):
        provenance = Provenance(replayer, share, int(values.rows_in(share)))
        invalid = InvalidValues()

        def listen(op_type: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
            provenance(op_type, inputs, outputs)
            invalid(op_type, inputs)

        replayed = replayer.run(share, listen)
        wrong_value = invalid.origin(share, replayed)
        if wrong_value is not None:
            return dict.fromkeys(_SYMPTOM_ORDER, wrong_value)
        if replayed.error is not None:
            errors.append(f"the replay raised {type(replayed.error).__name__}: {log.first_line(replayed.error)}")
        entries = [entry for entry in replayer.state.entries.values() if entry.kind in ("weight", "optimizer", "state")]
        origins = {
            "loss": provenance.origin_of(replayed.losses),
            "gradient": provenance.origin_of(replayed.gradients),
            "state": provenance.origin_of([entry.copies[0] for entry in entries if entry.per_replica]),
            "update": provenance.origin_of([entry.copies[0] for entry in entries if not entry.per_replica]),
        }
    return {symptom: origin for symptom, origin in origins.items() if origin is not None}
