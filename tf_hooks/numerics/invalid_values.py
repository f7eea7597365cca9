"""Names the label, the id or the assertion that a step has failed on."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_hooks.core.api.replayer import Replayed
from tf_hooks.core.api.values import Nest
from tf_hooks.health import pills
from tf_hooks.numerics import input_checks
from tf_hooks.numerics.provenance import Origin

_LABEL_ERROR = re.compile(r"label value of (-?[0-9]+) which is outside the valid range of \[0, ([0-9]+)\)")
_ID_ERROR = re.compile(r"indices(?:\[[0-9,]*\])? = (-?[0-9]+) is not in \[0, ([0-9]+)\)")
_WRAPPING = re.compile(
    r"(?s)\{\{.*?\}\}|\x1b\[[0-9]m|Exception encountered when calling .*?\n|(\[Op:|(Call a|A)rguments received).*"
)
_LONGEST_ERROR = 300
_WORDS = {
    "labels": "the label {} is outside the classes 0 to {}",
    "features": "the id {} is outside the table's rows 0 to {}",
}


class InvalidValues:
    """An op listener. A CPU's kernel raises for such a value, and a GPU's goes on."""

    def __init__(self) -> None:
        #: The part of the batch, the value, and the number that it must be below.
        self._found: list[tuple[str, int, int]] = []

    def __call__(self, op_type: str, inputs: Sequence[Any]) -> None:
        if op_type == "SparseSoftmaxCrossEntropyWithLogits":
            self._note("labels", inputs[1], inputs[0].shape[-1])
        elif op_type == "GatherV2" and int(inputs[2]) == 0:
            self._note("features", inputs[1], np.shape(inputs[0])[0])
        elif op_type == "ResourceGather":
            self._note("features", inputs[1], int(tf.raw_ops.VariableShape(input=inputs[0])[0]))

    def _note(self, part: str, indices: Any, limit: int) -> None:
        array = np.asarray(indices)
        self._found += [(part, int(value), limit) for value in array[(array < 0) | (array >= limit)][:1]]

    def origin(self, share: Nest, replayed: Replayed) -> Origin | None:
        for part, pattern in (("labels", _LABEL_ERROR), ("features", _ID_ERROR)):
            self._found += [(part, int(value), int(limit)) for value, limit in pattern.findall(str(replayed.error))]
        if not self._found and not isinstance(replayed.error, tf.errors.InvalidArgumentError):
            return None
        for name, rows in input_checks.not_finite([share]).items():
            detail = f"the batch's {name} came with a NaN or an Inf"
            return Origin(0, "input", detail, input_checks.pill_of(name, [share]), rows, input_name=name)
        if self._found:
            return _out_of_range(share, *self._found[0], replayed.error_source)
        assert replayed.error is not None
        detail = "the step raised: " + " ".join(_WRAPPING.sub("", str(replayed.error)).split())[:_LONGEST_ERROR]
        return Origin(0, "input", detail, None, [], source=replayed.error_source)


def _out_of_range(share: Nest, part: str, value: int, limit: int, source: str | None) -> Origin:
    """Keras counts a negative id from the table's end, so the op may have got another number than the batch has."""
    arrays = {name: leaf for name, leaf in input_checks.by_name(share).items() if isinstance(leaf, tf.Tensor)}
    for name in sorted(arrays, key=lambda name: not name.startswith(part)):
        array = pills.as_array(arrays[name])
        if not pills.is_real(array) or not array.ndim or not np.isin(array, [value, value - limit * (value < 0)]).any():
            continue
        lowest = 0 if part == "labels" else -limit * (value not in array or value >= 0)
        wrong = (array < lowest) | (array >= limit)
        if wrong.any():
            rows = np.flatnonzero(wrong.reshape(len(array), -1).any(axis=1)).tolist()
            detail = _WORDS[part].format(int(array[wrong][0]), limit - 1)
            return Origin(0, "input", detail, pills.health_pill(array), rows, source=source, input_name=name)
    return Origin(0, "input", _WORDS[part].format(value, limit - 1), None, [], source=source)
