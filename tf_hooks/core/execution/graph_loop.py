"""The loop that runs a traced step on a stretch of batches, inside the graph."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import NamedTuple

import tensorflow as tf

from tf_hooks.core.api import values
from tf_hooks.core.execution.batch_loop import InputError, LoopEnd, LoopPosition, Order, Phase
from tf_hooks.core.guard import step_checks
from tf_hooks.core.step import batches, replica_step
from tf_hooks.core.step.batches import BatchLayout, Flat
from tf_hooks.core.step.tracing import Traced
from tf_hooks.core.tf_internals import batch_barrier, graphs, variables


class _Carried(NamedTuple):
    """What goes from each turn of the loop to the next, and is its result."""

    done: tf.Tensor
    #: Whether `batch` is yet to be used. At the end, it is the last one that was, unless it is of another shape.
    has_batch: tf.Tensor
    batch: Flat
    #: Whether the step is traced for its shape.
    fits: tf.Tensor
    #: Whether the data has ended, and whether any worker has been told to end the stretch.
    ran_out: tf.Tensor
    ends_soon: tf.Tensor
    #: Examples seen and seconds spent waiting for them.
    totals: tf.Tensor
    #: The last step's outputs, flat.
    outputs: Flat
    #: A status row per batch.
    statuses: tf.Tensor


_PULLED = ("has_batch", "batch", "fits", "ran_out", "ends_soon", "totals")


class GraphLoop:
    """A `BatchLoop` that leaves the host nothing to do between two steps.

    Args:
        step: The step. If it is traced for one shape of batch, the loop ends at any other, and gives that back.
        layout: That of the batches.
        status_width: The length of the step's status row; 0 if it has none.
    """

    def __init__(self, step: Traced, layout: BatchLayout, status_width: int) -> None:
        self._step = step
        self._layout = layout
        self._status_width = status_width
        # The place outlives an error, which takes the loop's results with it, and other threads can read it.
        with variables.outside_strategy_scope(), tf.device("CPU:0"):
            self._place = tf.Variable([int(Phase.STEP), 0], trainable=False)
            self._order = tf.Variable(int(Order.GO_ON), trainable=False)
        self._last_order = Order.GO_ON
        self._ordering = threading.Lock()
        self._function = tf.function(self._loop, autograph=False)

    def __call__(self, iterator: tf.data.Iterator, count: int, *, end_soon: bool = False) -> LoopEnd:
        if end_soon or self._last_order is Order.END_SOON:
            self._give(Order.END_SOON if end_soon else Order.GO_ON)
        try:
            end: _Carried = self._function(iterator, tf.convert_to_tensor(count))
        except tf.errors.OpError as error:
            place = self.place()
            if place.phase is Phase.STEP:
                raise
            self._place.assign([int(Phase.STEP), 0])
            raise InputError(place.done, error) from None
        examples, waited = end.totals.numpy().tolist()
        flags = bool(end.has_batch), bool(end.ran_out), bool(end.ends_soon)
        outputs = dict(self._step.pack(end.outputs))
        statuses = end.statuses.numpy().tolist()
        return LoopEnd(int(end.done), list(end.batch), *flags, int(examples), waited, outputs, statuses)

    # For other threads.

    def place(self) -> LoopPosition:
        phase, done = values.read(self._place).numpy().tolist()
        return LoopPosition(Phase(phase), done)

    def end_soon(self) -> None:
        self._give(Order.END_SOON)

    def halt_for_good(self) -> LoopPosition:
        self._give(Order.HALT)
        return self.place()

    def _give(self, order: Order) -> None:
        with self._ordering:
            if self._last_order is not Order.HALT:
                self._last_order = order
                with tf.device(values.HOST):
                    self._order.assign(int(order), read_value=False)

    # The graph.

    def _loop(self, iterator: tf.data.Iterator, count: tf.Tensor) -> _Carried:
        output_specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in self._step.concrete.outputs]
        before_any = _Carried(
            done=tf.constant(0),
            has_batch=tf.constant(False),
            batch=[batches.empty(spec) for spec in self._layout.specs],
            fits=tf.constant(False),
            ran_out=tf.constant(False),
            ends_soon=tf.constant(False),
            totals=tf.zeros(2, tf.float64),
            outputs=[batches.empty(spec) for spec in output_specs],
            statuses=tf.zeros((0, self._status_width)),
        )
        scalar = tf.TensorShape(())
        shapes = _Carried(
            done=scalar,
            has_batch=scalar,
            batch=[spec.shape for spec in self._layout.specs],
            fits=scalar,
            ran_out=scalar,
            ends_soon=scalar,
            totals=tf.TensorShape([2]),
            outputs=[spec.shape for spec in output_specs],
            statuses=tf.TensorShape([None, self._status_width]),
        )
        (end,) = tf.while_loop(
            lambda carried: carried.has_batch & carried.fits,
            lambda carried: [self._turn(carried, iterator, count)],
            [before_any._replace(**self._pull(iterator, before_any))],
            shape_invariants=[shapes],
            parallel_iterations=1,
        )
        return _Carried(*end)

    def _fits(self, batch: Flat) -> tf.Tensor:
        """Ask this where the batch arrives. Of one that goes into the step, TensorFlow assumes that it fits."""
        triples = zip(batch, self._step.specs, self._layout.specs, strict=True)
        fixed = [(tensor, spec) for tensor, spec, general in triples if spec.shape != general.shape]
        if any(tensor.shape.rank is None for tensor, _ in fixed):
            return tf.constant(False)
        same = [tf.reduce_all(tf.shape(tensor) == spec.shape.as_list()) for tensor, spec in fixed]
        return tf.reduce_all(same) if same else tf.constant(True)

    def _turn(self, carried: _Carried, iterator: tf.data.Iterator, count: tf.Tensor) -> _Carried:
        pairs = zip(carried.batch, self._step.specs, strict=True)
        outputs = graphs.call_flat(self._step.concrete, [tf.ensure_shape(tensor, spec.shape) for tensor, spec in pairs])
        # An error of the input would cancel what is left of a step that ran beside it.
        calls = [op for op in tf.compat.v1.get_default_graph().get_operations() if "PartitionedCall" in op.type]
        with tf.control_dependencies(calls):
            done = carried.done + 1
        more, statuses = (done < count) & ~carried.ends_soon, carried.statuses
        if self._status_width:
            status = self._step.pack(outputs)[replica_step.STATUS]
            statuses = tf.concat([statuses, status[None]], 0)
            more &= step_checks.passed(status)
        after = carried._replace(done=done, has_batch=tf.constant(False), outputs=outputs, statuses=statuses)
        # The next batch is pulled only if it will be used, so the iterator never runs ahead of the steps.
        pulled = tf.cond(
            more, lambda: self._pull(iterator, after), lambda: {name: getattr(after, name) for name in _PULLED}
        )
        return after._replace(**pulled)

    def _pull(self, iterator: tf.data.Iterator, carried: _Carried) -> dict[str, tf.Tensor | Flat]:
        """Returns the fields that are new once the input has been asked for a batch."""
        with self._in(Phase.INPUT, carried.done):
            started = _now()
        with tf.control_dependencies([started]):
            if batch_barrier.is_shared(iterator):
                optional = batch_barrier.LocalBatch(iterator)
                answer = optional.state
            else:
                optional = iterator.get_next_as_optional()
                answer = optional.has_value()
        with tf.control_dependencies([answer]):
            waited = _now() - started
            found, ends_soon = answer, self._order.read_value() > int(Order.GO_ON)
            if isinstance(optional, batch_barrier.LocalBatch):
                with self._in(Phase.BARRIER, carried.done):
                    found, ends_soon, _ = optional.pass_barrier(ends_soon)

        def unpack() -> tuple[Flat, tf.Tensor, tf.Tensor]:
            # A distributed iterator knows its static shapes only in its spec.
            pairs = zip(self._layout.flatten(optional.get_value()), self._layout.specs, strict=True)
            flat = [tf.ensure_shape(tensor, spec.shape) for tensor, spec in pairs]
            return flat, self._fits(flat), tf.cast(sum(map(values.rows_in, self._layout.shares(flat))), tf.float64)

        flat, fits, rows = tf.cond(found, unpack, lambda: (carried.batch, carried.fits, tf.zeros((), tf.float64)))
        # The order is read after the place is set, so a thread that has halted the loop sees any step that follows.
        with tf.control_dependencies([rows]), self._in(Phase.STEP, carried.done):
            has_batch = found & (self._order.read_value() < int(Order.HALT))
        totals = carried.totals + tf.stack([rows, waited])
        return dict(zip(_PULLED, (has_batch, flat, fits, ~found, ends_soon, totals), strict=True))

    def _in(self, phase: Phase, done: tf.Tensor) -> contextlib.AbstractContextManager[None]:
        """The ops of the block run after the place has been set."""
        return tf.control_dependencies([self._place.assign([int(phase), done], read_value=False)])


def _now() -> tf.Tensor:
    if graphs.ops_are_deterministic():
        # Op determinism forbids `tf.timestamp`. The time reaches no variable.
        return tf.reshape(tf.numpy_function(time.perf_counter, [], tf.float64), ())
    return tf.timestamp()
