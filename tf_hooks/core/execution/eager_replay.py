"""Runs a step again eagerly, on one replica's variables."""

from __future__ import annotations

import contextlib
import math
import traceback
import warnings
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np
import tensorflow as tf

from tf_hooks.common import stacks
from tf_hooks.core.api import values
from tf_hooks.core.api.replayer import OpListener, Replayed, Replayer
from tf_hooks.core.api.state import Snapshot, Values
from tf_hooks.core.api.values import Nest
from tf_hooks.core.execution.step_program import StepProgram
from tf_hooks.core.state.training_state import TrainingState
from tf_hooks.core.step import gradients, recording, replica_values
from tf_hooks.core.tf_internals import graphs


class EagerReplayer(Replayer):
    def __init__(self, program: StepProgram) -> None:
        self._program = program

    @property
    def state(self) -> TrainingState:
        return self._program.state

    def restore(self, snapshot: Snapshot) -> dict[str, str]:
        return self._program.restore(snapshot)

    @contextlib.contextmanager
    def sandbox(self, own_values: Values) -> Iterator[None]:
        state = self.state
        with state.preserved_through_a_step(), graphs.op_seeds_kept():
            state.restore(own_values)
            with state.localized(), _everything_eager(), self._program.adapter.observing(state):
                yield

    def run(self, share: Nest, listener: OpListener | None = None) -> Replayed:
        record, error, source = recording.Recording(), None, None
        results: Nest = None
        listening = contextlib.nullcontext() if listener is None else graphs.listening_to_ops(listener)
        with listening, record.active(), self._program.streams.replaying():
            try:
                results = tf.nest.map_structure(values.as_tensor, self._program.adapter.step(share))
            except Exception as raised:
                frames = traceback.extract_tb(raised.__traceback__)
                source = stacks.users_code((frame.filename, frame.lineno or 0) for frame in frames)
                # Its traceback would keep this frame, and so the whole run, alive.
                error = raised.with_traceback(None)
            loss = record.loss(results, replicas=1)
        losses = [loss] if loss is not None else [results[name] for name in recording.names_of_losses(results)]
        given = [gradient for update in record.updates for gradient in update.gradients.values()]
        return Replayed(losses, list(map(gradients.dense_values, given)), error, self._norms_in(record), source)

    def _norms_in(self, record: recording.Recording) -> dict[str, float]:
        """A weight that is updated twice counts with its first gradient, as it does in a fetch."""
        first = {variable: one for update in reversed(record.updates) for variable, one in update.gradients.items()}
        named = {name: first.get(id(values.stored(weight))) for name, weight in self.state.weights.items()}
        halves = {name: gradients.half_squared_norm(one) for name, one in named.items() if one is not None}
        return {name: math.sqrt(2 * float(half)) for name, half in halves.items()}

    def joined(self, shares: Sequence[Nest]) -> Nest:
        return replica_values.join_nests(shares, replica_values.Reduce.CONCAT)

    def identify(self, value: object) -> int | None:
        return graphs.tensor_id(value)

    def differentiated_op(self, frame: FrameType) -> tuple[str, Sequence[Any], Sequence[Any]] | None:
        return graphs.differentiated_op(frame)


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
