"""Tensors from inside a training step, computed just ahead of it.

TensorFlow fuses and regroups ops around the tensors that nobody else needs. A step that returned one of those would
round differently, and the run would drift from one without hooks.
"""

from __future__ import annotations

from collections.abc import Collection

import tensorflow as tf

from tf_hooks.core.api import fetches
from tf_hooks.core.api.fetches import Key, Kind
from tf_hooks.core.guard import undo
from tf_hooks.core.state.training_state import TrainingState
from tf_hooks.core.step.batches import Flat
from tf_hooks.core.step.replica_step import Outputs
from tf_hooks.core.step.tracing import Traced
from tf_hooks.core.tf_internals import subgraphs


def is_interior(key: Key) -> bool:
    """Returns whether a key is a layer's output, a tap or an op watch, and so not among the step's results."""
    return key.kind in (Kind.LAYER, Kind.TAP, Kind.OPS) and key != fetches.PREDICTIONS


class Preview:
    """Runs the part of a step that leads to some tensors, and puts back the variables that it wrote on the way."""

    def __init__(self, traced: Traced, writes: undo.Writes) -> None:
        self._traced = traced
        self._writes = writes

    @classmethod
    def of(cls, whole: Traced, keys: Collection[Key], state: TrainingState, *, jit: bool) -> Preview | None:
        """Returns None where a second run would give other values than the step's, or be noticed.

        Args:
            whole: The step, with every output.
            keys: The outputs to preview.
            state: The step's variables.
            jit: Whether to compile with XLA.
        """
        wanted = {key: whole.symbolic[key] for key in keys}
        leaves = [leaf for leaf in tf.nest.flatten(wanted, expand_composites=True) if tf.is_symbolic_tensor(leaf)]
        run_slice = subgraphs.leading_to(whole.concrete, leaves)
        if run_slice is None:
            return None

        def preview(flat: Flat) -> Outputs:
            found = dict(zip(map(id, leaves), run_slice(flat), strict=True))
            return dict(tf.nest.map_structure(lambda leaf: found.get(id(leaf), leaf), wanted, expand_composites=True))

        traced = Traced(preview, whole.specs, jit=jit)
        return cls(traced, undo.writes_of(traced.concrete, state))

    def __call__(self, flat: Flat) -> Outputs:
        before = undo.Undo(self._writes)
        try:
            return dict(self._traced(flat))
        finally:
            before.put_back()
