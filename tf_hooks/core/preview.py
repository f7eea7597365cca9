"""Tensors from inside a training step, computed just ahead of it.

TensorFlow fuses and regroups ops around the tensors that nobody else needs. A step that returned one of those would
round differently, and the run would drift from a bare `fit`.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import tensorflow as tf

from tf_hooks.core import step, tracing
from tf_hooks.core.bridge import models, slices
from tf_hooks.core.state import TrainingState


def is_interior(key: str) -> bool:
    """Returns whether a key is a layer's output, a tap or an op watch, and so not among the step's results."""
    return key.startswith(("layer:", "tap:", "ops:")) and key != "tap:predictions"


class Preview:
    """Runs the part of a step that leads to some tensors, and puts back the variables that it wrote on the way."""

    def __init__(self, traced: tracing.Traced, written: Sequence[tf.Variable]) -> None:
        self._traced = traced
        self._written = written

    @classmethod
    def of(cls, whole: tracing.Traced, keys: Collection[str], state: TrainingState, *, jit: bool) -> Preview | None:
        """Returns None where a second run would give other values than the step's, or be noticed."""
        wanted = {key: whole.symbolic[key] for key in keys}
        leaves = [leaf for leaf in tf.nest.flatten(wanted, expand_composites=True) if tf.is_symbolic_tensor(leaf)]
        if (run := slices.leading_to(whole.concrete, leaves)) is None:
            return None

        def preview(flat: list[tf.Tensor]) -> step.Tensors:
            found = dict(zip(map(id, leaves), run(flat), strict=True))
            return dict(tf.nest.map_structure(lambda leaf: found.get(id(leaf), leaf), wanted, expand_composites=True))

        traced = tracing.Traced(preview, whole.specs, jit=jit)
        return cls(traced, [item.copy for item in step.written_by(traced.concrete, state, whole.concrete.variables)])

    def __call__(self, flat: list[tf.Tensor]) -> step.Tensors:
        before = [(copy, models.read(copy)) for copy in self._written]
        try:
            return dict(self._traced(flat))
        finally:
            for copy, value in before:
                copy.assign(value, read_value=False)
