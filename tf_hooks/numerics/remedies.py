"""The likely cure for a fault."""

from __future__ import annotations

from tf_hooks.core.api.faults import BadRecord
from tf_hooks.numerics.fault_report import FaultReport

_BY_OP = {
    ("Log", "Log1p", "Xlogy"): "Keep its argument above 0, as in log(x + 1e-7), or compute the loss from logits.",
    ("RealDiv", "Div", "Reciprocal", "Inv"): "Add an epsilon to the divisor, or use keras.ops.divide_no_nan.",
    ("Exp", "Expm1"): "Subtract the maximum or clip before exp, and compute it in float32.",
    ("Softmax", "LogSoftmax"): "Leave at least one position of each row unmasked, or mask with -1e9 and not -inf.",
    ("Sqrt", "Rsqrt"): "Keep its argument above 0, as in sqrt(maximum(x, 1e-12)).",
    ("SqrtGrad", "RsqrtGrad"): "The slope of sqrt is infinite at 0. Use sqrt(x + 1e-12), also inside a norm.",
}
_BY_PHASE = {
    "input": "Mend or filter these rows in the input pipeline.",
    "forward": "Bound the values that enter this op.",
    "loss": "Bound the values that enter this op; for probabilities, use from_logits=True.",
    "gradient": "Keep this op away from where its slope is infinite. tf.where does not shield the branch not taken.",
    "update": "The gradient is finite but too large for the optimizer. Scale the inputs, or set clipvalue.",
    "state": "Check what this layer averages: no replica's share may be empty (drop_remainder=True) or overflow.",
}
_DIVERGING = "The run had been diverging. Lower the learning rate or set global_clipnorm."
_GROWTH = 100


def remedy(report: FaultReport) -> str:
    if report.record is not None:
        return _for_a_record(report.record, is_skipped=report.action == "skip")
    if report.phase == "spike" and not report.has_diverged:
        return _for_a_spike(report)
    if not report.reproduced:
        return "Dump the step itself with DumpingDebugHook(on_fault_only=True), or try without jit_compile."
    growing = any(
        len(series) > 1 and abs(series[-1]) > _GROWTH * abs(series[0]) > 0
        for series in (report.recent_losses, report.recent_gradient_norms)
    )
    if report.has_diverged or (growing and report.phase != "input"):
        return _DIVERGING if report.action == "rollback" else f"{_DIVERGING} on_fault='rollback' goes back."
    if report.phase == "input" and report.action not in ("skip", "rollback"):
        return f"{_BY_PHASE['input']} on_fault='skip' gets past them meanwhile."
    by_op = (text for ops, text in _BY_OP.items() if report.op_type in ops and report.phase not in ("update", "state"))
    return next(by_op, _BY_PHASE[report.phase])


def _for_a_record(record: BadRecord, *, is_skipped: bool) -> str:
    advice = "Replace this file, or leave it out." if record.file else "Mend or filter this record."
    if record.offset == 0:
        advice = f"If the file is compressed, give the dataset its compression_type. Else: {advice}"
    if record.ends_the_input:
        return f"{advice} A generator ends when it raises, so it cannot be skipped: catch the error in there."
    return advice if is_skipped else f"{advice} on_fault='skip' gets past it meanwhile."


def _for_a_spike(report: FaultReport) -> str:
    advice = "Check these rows and their labels." if report.rows else "Check this batch."
    if report.inputs:
        advice = f"Check the units and the source of {report.inputs[0]} in these rows."
    advice += " If the data is right, raise spike_sigmas or the limit."
    return advice
