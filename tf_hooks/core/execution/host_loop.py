"""The loop that runs a traced step on a stretch of batches, from Python.

It is for a step on an accelerator. A loop in the graph would span the host and the device, and wait for the device
several times in each turn. This one only queues the steps, unless it has a status to read.

It is also for a cluster with a guard. A worker whose input raises leaves the loop, and comes back for its next batch.
The collective ops of a loop in the graph would not meet it again, since they go by the number of the turn.
"""

from __future__ import annotations

import threading
import time

import tensorflow as tf

from tf_hooks.core.execution.batch_loop import InputError, LoopEnd, LoopPosition, Order, Phase
from tf_hooks.core.guard import step_checks
from tf_hooks.core.step import replica_step
from tf_hooks.core.step.batches import BatchLayout, Flat
from tf_hooks.core.step.tracing import Traced
from tf_hooks.core.tf_internals import batch_barrier


class HostLoop:
    """A `BatchLoop` that calls the step once for each batch.

    Args:
        step: The step. If it is traced for one shape of batch, the loop ends at any other, and gives that back.
        layout: That of the batches.
    """

    def __init__(self, step: Traced, layout: BatchLayout) -> None:
        self._step, self._layout = step, layout
        pairs = enumerate(zip(step.specs, layout.specs, strict=True))
        self._fixed_shapes = {index: spec.shape for index, (spec, general) in pairs if spec.shape != general.shape}
        self._place = LoopPosition(Phase.STEP, 0)
        self._order = Order.GO_ON
        self._ordering = threading.Lock()

    def __call__(self, iterator: tf.data.Iterator, count: int, *, end_soon: bool = False) -> LoopEnd:
        self._give(Order.END_SOON if end_soon else Order.GO_ON)
        done, examples, waited = 0, 0, 0.0
        flat: Flat = []
        outputs: replica_step.Outputs = {}
        statuses: list[list[float]] = []
        has_batch = ran_out = ends_soon = False
        while done < count:
            batch, secs, ends_soon = self._pull(iterator, done)
            waited += secs
            ran_out = batch is None
            if batch is None or self._order is Order.HALT:
                break
            flat = batch
            examples += self._layout.count_rows(flat)
            has_batch = any(flat[index].shape != shape for index, shape in self._fixed_shapes.items())
            if has_batch:
                break
            outputs = self._step(flat)
            done += 1
            if replica_step.STATUS in outputs:
                statuses.append(outputs[replica_step.STATUS].numpy().tolist())
            if ends_soon or (statuses and not step_checks.passed(statuses[-1])):
                break
        return LoopEnd(done, flat, has_batch, ran_out, ends_soon, examples, waited, outputs, statuses)

    def _pull(self, iterator: tf.data.Iterator, done: int) -> tuple[Flat | None, float, bool]:
        """Returns the batch, the seconds spent waiting for it, and whether any worker is to end the stretch.

        The caller reads the order after this, so a thread that has halted the loop sees any step that follows.
        """
        self._place, started = LoopPosition(Phase.INPUT, done), time.perf_counter()
        try:
            batch = batch_barrier.LocalBatch(iterator) if batch_barrier.is_shared(iterator) else next(iterator, None)
            waited, ends_soon = time.perf_counter() - started, self._order is not Order.GO_ON
            if isinstance(batch, batch_barrier.LocalBatch):
                self._place = LoopPosition(Phase.BARRIER, done)
                verdict = batch.pass_barrier(ends_soon)
                batch, ends_soon = batch.get_value() if verdict.has_batch else None, bool(verdict.flag)
        except tf.errors.OpError as error:
            raise InputError(done, error) from None
        finally:
            self._place = LoopPosition(Phase.STEP, done)
        return None if batch is None else self._layout.flatten(batch), waited, ends_soon

    def place(self) -> LoopPosition:
        return self._place

    def end_soon(self) -> None:
        self._give(Order.END_SOON)

    def halt_for_good(self) -> LoopPosition:
        self._give(Order.HALT)
        return self._place

    def _give(self, order: Order) -> None:
        with self._ordering:
            if self._order is not Order.HALT:
                self._order = order
