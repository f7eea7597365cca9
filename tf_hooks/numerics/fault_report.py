"""`FaultReport`: what went wrong in a step, where, and what to try."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from tf_hooks.common.formatting import printable, strict_json
from tf_hooks.common.unique_names import few_of
from tf_hooks.core.api.faults import BadRecord, Spike
from tf_hooks.health.pills import HealthPill

_SHOWN_ROWS, _SHOWN_INPUTS = 12, 3


@dataclasses.dataclass
class FaultReport:
    """The diagnosis of one refused update. It prints as a few readable lines.

    Attributes:
        step: The update that was refused.
        phase: "input", "forward", "loss", "gradient", "update", "state" or "spike".
        layer: The first layer that made a bad value out of good ones, if there is one and the replay found it.
        op_type: The op in which that happened.
        rows: The rows to blame, as indices in the global batch.
        input_pills: Those of the op's inputs.
        output_pill: That of the first bad value.
        source: Your own line nearest to the op, as `file:line: code`.
        detail: What happened, in words.
        remedy: What to try.
        reproduced: False if the replay gave no fault, or there was none. Then `phase` is only where the step showed it.
        recent_losses: Those of the last good batches.
        recent_gradient_norms: Those of the same batches.
        action: What the guard did: "raise", "stop", "skip" or "rollback".
        bundle: The folder of the evidence, if it was kept.
        inputs: The features and labels that are not finite or out of range, under names such as `features['age']`.
        spikes: For a spike, each figure that was too high.
        gradient_growth: For a spike, the layers whose gradients grew most, each with how many times.
        has_diverged: For a spike, whether the weights now make one of an earlier batch too.
        repeats_step: In a flood of faults, the step of the one whose diagnosis stands for this, which was not replayed.
        source_rows: The indices of `rows` in the arrays that `fit` was given. It is empty for other data.
        epoch: The epoch, counting from 0.
        batch: The batch's place in that, counting from 0.
        record: What the input raised, if it made no batch. For a corrupt file it has the `file` and the `offset`.
    """

    step: int
    phase: str
    layer: str | None = None
    op_type: str | None = None
    rows: list[int] = dataclasses.field(default_factory=list)
    input_pills: list[HealthPill] = dataclasses.field(default_factory=list)
    output_pill: HealthPill | None = None
    source: str | None = None
    detail: str = ""
    remedy: str = ""
    reproduced: bool = True
    recent_losses: list[float] = dataclasses.field(default_factory=list)
    recent_gradient_norms: list[float] = dataclasses.field(default_factory=list)
    action: str | None = None
    bundle: str | None = None
    inputs: list[str] = dataclasses.field(default_factory=list)
    spikes: list[Spike] = dataclasses.field(default_factory=list)
    gradient_growth: dict[str, float] = dataclasses.field(default_factory=dict)
    has_diverged: bool = False
    repeats_step: int | None = None
    source_rows: list[int] = dataclasses.field(default_factory=list)
    epoch: int | None = None
    batch: int | None = None
    record: BadRecord | None = None

    @property
    def is_in_the_batch(self) -> bool:
        """Whether the data is to blame, and not the weights."""
        return self.phase == "input" or (self.phase == "spike" and not self.has_diverged)

    @property
    def listed_rows(self) -> str:
        """The first few of the rows, as text."""
        if not self.rows:
            return ""
        in_the_data = f", which is {_indices(self.source_rows)} in your data" if self.source_rows else ""
        return f"at {_indices(self.rows)} in the batch{in_the_data}"

    def facts(self) -> list[tuple[str, str]]:
        """Returns the labelled lines of the report."""
        facts = [
            ("what", self.detail),
            *[(spike.figure.replace("_", " "), _against_its_range(spike)) for spike in self.spikes],
            ("layer", self.layer),
            ("op", self.op_type),
            *[("input", str(pill)) for pill in self.input_pills[:_SHOWN_INPUTS]],
            ("output" if self.op_type else "values", self.output_pill and str(self.output_pill)),
            ("file", self.record and _place_in_the_file(self.record)),
            ("where", None if self.batch is None else f"batch {self.batch + 1} of epoch {(self.epoch or 0) + 1}"),
            ("bad row" if len(self.rows) == 1 else "bad rows", self.listed_rows),
            ("inputs", few_of(self.inputs) if len(self.inputs) > 1 else None),
            ("gradients grew", ", ".join(f"{layer} {times:.3g}x" for layer, times in self.gradient_growth.items())),
            ("source", self.source),
            ("recent losses", " ".join(f"{value:.3g}" for value in self.recent_losses)),
            ("gradient norms", " ".join(f"{value:.3g}" for value in self.recent_gradient_norms)),
            ("try", self.remedy),
            ("bundle", self.bundle),
        ]
        return [(label, text) for label, text in facts if text]

    def __str__(self) -> str:
        lines = [f"  {label + ':':<16}{printable(text)}" for label, text in self.facts()]
        if self.record is not None:
            return "\n".join([f"Bad record in the input, before step {self.step}. Its batch was not made.", *lines])
        head = f"Numeric fault at step {self.step}, in phase {self.phase!r}. The update was refused."
        return "\n".join([head, *lines])

    def to_json(self) -> dict[str, Any]:
        """Returns the report as strict JSON, in which a number that is not finite is text."""
        named = {"spikes": [spike._asdict() for spike in self.spikes], "record": self.record and self.record._asdict()}
        return dict(strict_json({**dataclasses.asdict(self), **named}))

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> FaultReport:
        """Returns the report that JSON stands for.

        Args:
            fields: What `to_json` gave.
        """

        def pill(given: dict[str, Any]) -> HealthPill:
            moments = {name: float(given[name]) for name in ("min", "max", "mean", "variance")}
            return HealthPill(**{**given, **moments, "shape": tuple(given["shape"])})

        report = cls(**fields)
        report.input_pills = list(map(pill, fields["input_pills"]))
        report.output_pill = fields["output_pill"] and pill(fields["output_pill"])
        report.recent_losses = list(map(float, report.recent_losses))
        report.recent_gradient_norms = list(map(float, report.recent_gradient_norms))
        report.spikes = [
            Spike(given["figure"], *(float(given[name]) for name in Spike._fields[1:]))
            for given in fields.get("spikes", ())
        ]
        report.record = BadRecord(**fields["record"]) if fields.get("record") else None
        report.gradient_growth = {layer: float(times) for layer, times in report.gradient_growth.items()}
        return report


def _indices(rows: list[int]) -> str:
    shown = ", ".join(map(str, rows[:_SHOWN_ROWS]))
    if len(rows) > _SHOWN_ROWS:
        shown += f", ... ({len(rows)} in all)"
    return f"{'index' if len(rows) == 1 else 'indices'} {shown}"


def _place_in_the_file(record: BadRecord) -> str | None:
    if record.file is None:
        return None
    rest = "" if record.bytes_lost is None else f", {record.bytes_lost:,} bytes from there,"
    return f"{record.file}, in the record at byte {record.offset}. The rest of this file{rest} is lost in this pass"


def _against_its_range(spike: Spike) -> str:
    if math.isnan(spike.usual):
        return f"{spike.value:.4g}, in the run's first batch"
    return f"{spike.value:.4g}; lately about {spike.usual:.3g}, from {spike.low:.3g} to {spike.high:.3g}"


class NumericsError(ArithmeticError):
    """`NumericsGuard` refused an update and will not go on.

    Args:
        report: The diagnosis, which is also the attribute `report`.
        why: The limit that was passed, if one was.
    """

    def __init__(self, report: FaultReport, why: str = "") -> None:
        super().__init__(report, why)
        self.report = report

    def __str__(self) -> str:
        return f"{self.args[1]}\n{self.report}".strip()
