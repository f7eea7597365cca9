"""Runs the step program on batches, and keeps what the host knows of the last one."""

from __future__ import annotations

import collections
import time
from collections.abc import Collection
from typing import Any

import numpy as np
import tensorflow as tf

from tf_hooks.core import batches, faults, fetches, tracing
from tf_hooks.core.agreement import Agreement
from tf_hooks.core.clock import StepClock
from tf_hooks.core.program import StepProgram

_RECENT_STEPS = 4096


class Stepper:
    """Copies nothing to the host but a checked step's status."""

    def __init__(self, program: StepProgram, clock: StepClock, peers: Agreement) -> None:
        self._program = program
        self._clock = clock
        self._peers = peers
        self.checks = faults.Checks()
        self.logs: Any = {}
        self.batch: list[tf.Tensor] | None = None
        self.values = fetches.StepValues()
        self.recent: collections.deque[faults.StepRecord] = collections.deque(maxlen=_RECENT_STEPS)
        #: The shapes that get a trace of their own: the job's first batch's, as in Keras.
        self.static_shapes: batches.Shapes | None = None
        self._host_totals = [0.0, 0.0]
        self._device_totals = tf.zeros(2, tf.float64)

    def totals(self) -> tuple[int, float]:
        """Returns the examples that this worker has seen, and the seconds that it has waited for them."""
        examples, waited = self._device_totals.numpy() + self._host_totals
        return int(examples), float(waited)

    def pull(self, iterator: Any) -> list[tf.Tensor] | None:
        started = time.perf_counter()
        batch = next(iterator, None)
        self._host_totals[1] += time.perf_counter() - started
        if batch is None:
            return None
        flat = self._program.layout.flatten(batch)
        self._host_totals[0] += self._program.layout.count_rows(flat)
        return flat

    def _is_static(self, flat: list[tf.Tensor]) -> bool:
        if not self._program.prefers_static_shapes:
            return False
        shapes = batches.shapes_of(flat)
        self.static_shapes = self.static_shapes or shapes
        return shapes == self.static_shapes

    def run_batch(self, flat: list[tf.Tensor], keys: Collection[str], *, checked: bool = True) -> np.ndarray | None:
        """Runs one batch, and returns its status row if it failed a check."""
        checks = self.checks if checked else self.checks._replace(numerics=False)
        if self._clock.calls_per_step == 1 or self._clock.exact_calls % self._clock.calls_per_step == 0:
            self.values = fetches.StepValues()
        tensors, catalog = self._program.run(flat, fetches.from_program(keys), checks, self._is_static(flat))
        self.batch = flat
        failed, undone = self._account(1, tensors, tensors["status"].numpy()[None] if checks else None)
        if not undone:
            self.values.add_loss(tensors)
            if keys:
                self.values.add(keys, tensors, catalog, self._program.layout.shares(flat), self._peers)
        return failed

    def run_stretch(self, iterator: Any, count: int, *, dependable: bool) -> tuple[int, np.ndarray | None]:
        """Runs up to `count` batches; returns how many, and the last one's status row if it failed a check."""
        try:
            result, tensors = self._program.run_stretch(iterator, count, self.checks, self._device_totals)
        except tracing.InputError as failure:
            if failure.batches:
                self._clock.advance(failure.batches)
                self.batch = None
            raise
        self._device_totals = result.totals
        statuses = result.statuses.numpy() if self.checks else None
        done = len(statuses) if statuses is not None else count if dependable else int(result.batches)
        if done == 0:
            return 0, None
        self.batch, self.values = list(result.batch), fetches.StepValues()
        failed, undone = self._account(done, tensors, statuses)
        if not undone:
            self.values.add_loss(tensors)
        return done, failed

    def _account(self, count: int, tensors: Any, statuses: np.ndarray | None) -> tuple[np.ndarray | None, bool]:
        failed = statuses[-1] if statuses is not None and statuses[-1, faults.Column.HALT] else None
        undone = failed is not None and bool(failed[faults.Column.SYMPTOMS : faults.Column.NANS].any())
        if statuses is not None and self.checks.numerics:
            first, per_step = self._clock.exact_calls, self._clock.calls_per_step
            rows = statuses[:, [faults.Column.LOSS, faults.Column.GRADIENT_NORM]].tolist()
            self.recent.extend(
                faults.StepRecord((first + index) // per_step + 1, *row)
                for index, row in enumerate(rows[: count - undone])
            )
        self._clock.advance(count - undone)
        if undone:
            # The step's own logs hold the bad value.
            metrics = self._program.state.model.get_metrics_result()
            own = tensors["logs"] if isinstance(tensors["logs"], dict) else {}
            self.logs = {name: value for name, value in {**self.logs, **metrics}.items() if name in own}
        else:
            self.logs = tensors["logs"]
        return failed, undone

    def run_again(self, keys: Collection[str]) -> fetches.StepValues:
        """Computes fetches on the last batch without changing any variable."""
        assert self.batch is not None
        values = fetches.StepValues()
        with self._program.state.preserved():
            wanted = fetches.from_program(keys)
            tensors, catalog = self._program.run(self.batch, wanted, faults.Checks(), self._is_static(self.batch))
        values.add_loss(tensors)
        values.add(keys, tensors, catalog, self._program.layout.shares(self.batch), self._peers)
        return values
