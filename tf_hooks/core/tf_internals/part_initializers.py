"""Makes some rows of a table's initial value, without making the rest."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_hooks.core.tf_internals import graphs, subgraphs

_ELEMENTWISE = frozenset({"AddV2", "Cast", "Identity", "Maximum", "Minimum", "Mul", "Neg", "RealDiv", "Sub"})
_FILLS = ("Fill", "RandomUniform", "RandomStandardNormal", "TruncatedNormal")
#: How far each of these ops moves the counter of its generator, Philox, for a value of four bytes.
_COUNTS = {"StatelessRandomUniformV2": 1 / 4, "StatelessRandomNormalV2": 1 / 4, "StatelessTruncatedNormalV2": 64}
#: Parts that start at a multiple of this many rows get the very values that the whole table would.
ALIGNMENT = 4


class InitialRows:
    """Traces an initializer for the whole table, which makes no values, and runs that graph with a part's shape.

    So a scale that depends on the table's shape stays as it is. An initializer that is not elementwise is run whole.

    Args:
        initial_value: A value, or a function that returns one.
        dtype: The variable's, if it has been given one.
    """

    def __init__(self, initial_value: Any, dtype: tf.DType | None) -> None:
        self._traced: graphs.Concrete | None = None
        if callable(initial_value):
            traced = tf.function(lambda: tf.convert_to_tensor(initial_value(), dtype), autograph=False)
            self._traced = traced.get_concrete_function()
            self._whole = self._traced.outputs[0]
        else:
            self._whole = tf.convert_to_tensor(initial_value, dtype)
        self.shape, self.dtype = self._whole.shape, self._whole.dtype

    def whole(self) -> tf.Tensor:
        if self._traced is not None:
            self._whole, self._traced = self._traced(), None
        return self._whole

    def of(self, rows: range) -> Callable[[], tf.Tensor]:
        """Returns a function that makes these rows on the current device. A value of one row stands for all."""
        fills = self._fills()
        if fills is not None:
            return tf.function(lambda: self._filled(fills, rows), autograph=False).get_concrete_function()
        if self.shape[0] == 1:
            return lambda: tf.tile(self.whole(), [len(rows), 1])
        with tf.device(None):
            part = self.whole()[rows.start : rows.stop]
        return lambda: part

    def _fills(self) -> list[tf.Operation] | None:
        """Returns the ops that make values of the table's shape, if all that follow them are elementwise."""
        if self._traced is None or self._traced.captured_inputs:
            return None
        fills, pending = {}, [self._whole]
        while pending:
            op = pending.pop().op
            if op.type in (*_FILLS, *_COUNTS):
                fills[op.name] = op
            elif op.type in _ELEMENTWISE:
                pending += [tensor for tensor in op.inputs if tensor.shape.rank != 0]
            else:
                return None
        return list(fills.values()) if all(op.outputs[0].shape == self.shape for op in fills.values()) else None

    def _filled(self, fills: list[tf.Operation], rows: range) -> tf.Tensor:
        nodes, given = subgraphs.Nodes(self._traced), {}
        for op in fills:
            node = nodes.by_name[op.name]
            node.input[0] = f"{op.name}/part_shape:0"
            given[node.input[0]] = tf.constant([len(rows), *self.shape[1:]], op.inputs[0].dtype)
            if op.type in _COUNTS:
                values_before = rows.start * self.shape[1] * max(1, op.outputs[0].dtype.size // 4)
                counter = _computed(nodes, op.inputs[2].name, given)
                node.input[2] = f"{op.name}/part_counter:0"
                given[node.input[2]] = counter + np.array([values_before * _COUNTS[op.type], 0], np.uint64)
            elif op.type != "Fill" and (node.attr["seed"].i or node.attr["seed2"].i):
                node.attr["seed2"].i += rows.start
        return _computed(nodes, self._whole.name, given)


def _computed(nodes: subgraphs.Nodes, name: str, given: dict[str, tf.Tensor]) -> tf.Tensor:
    part = nodes.part(nodes.leading_to([subgraphs.node_of(name)]))
    for node in part.graph.node:
        node.device = ""
        node.attr.pop("_output_shapes", None)
    return part.add_to_the_trace(given, [name])[name]
