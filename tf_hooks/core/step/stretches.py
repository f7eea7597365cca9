"""The loop that runs a traced step on a stretch of batches, inside the graph."""

from __future__ import annotations

import time
from typing import NamedTuple

import tensorflow as tf

from tf_hooks.core.api import values
from tf_hooks.core.runtime import graphs, variables
from tf_hooks.core.step import batches, checks, running
from tf_hooks.core.step.batches import BatchLayout, Flat
from tf_hooks.core.step.tracing import Traced

_IN_STEP = -1


class InputError(Exception):
    """The input raised `error` inside a stretch, after `batches` whole steps."""

    def __init__(self, batches: int, error: BaseException) -> None:
        super().__init__(batches, error)
        self.batches, self.error = batches, error


class Carried(NamedTuple):
    """What goes from each turn of the loop to the next, and is its result."""

    done: tf.Tensor
    #: Whether `batch` is yet to be used. At the end, it is the last one that was.
    has_batch: tf.Tensor
    batch: Flat
    #: Examples seen and seconds spent waiting for them, added to the totals passed in.
    totals: tf.Tensor
    #: The last step's outputs, flat.
    outputs: Flat
    #: A status row per batch.
    statuses: tf.Tensor


class GraphLoop:
    """Runs a step up to `count` times, until the data ends or a status says to halt.

    Args:
        step: The step, traced for any batch.
        layout: That of the batches.
        status_width: The length of the step's status row; 0 if it has none.
    """

    def __init__(self, step: Traced, layout: BatchLayout, status_width: int) -> None:
        self._step = step
        self._layout = layout
        self._status_width = status_width
        # An error takes the loop's results with it. This outlives it: the steps done, while the input is being
        # asked for a batch.
        with variables.outside_strategy_scope(), tf.device("CPU:0"):
            self._asking_after = tf.Variable(_IN_STEP, trainable=False)
        self._function = tf.function(self._loop, autograph=False)

    def __call__(self, iterator: tf.data.Iterator, count: int, totals: tf.Tensor) -> Carried:
        try:
            result: Carried = self._function(iterator, tf.convert_to_tensor(count), totals)
        except tf.errors.OpError as error:
            done = int(self._asking_after.numpy())
            if done == _IN_STEP:
                raise
            self._asking_after.assign(_IN_STEP)
            raise InputError(done, error) from None
        return result

    def _loop(self, iterator: tf.data.Iterator, count: tf.Tensor, totals: tf.Tensor) -> Carried:
        output_specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in self._step.concrete.outputs]
        has_batch, batch, totals = self._pull(
            iterator, tf.constant(0), [batches.empty(spec) for spec in self._layout.specs], totals
        )
        start = Carried(
            done=tf.constant(0),
            has_batch=has_batch,
            batch=batch,
            totals=totals,
            outputs=[batches.empty(spec) for spec in output_specs],
            statuses=tf.zeros((0, self._status_width)),
        )
        shapes = Carried(
            done=tf.TensorShape(()),
            has_batch=tf.TensorShape(()),
            batch=[spec.shape for spec in self._layout.specs],
            totals=tf.TensorShape([2]),
            outputs=[spec.shape for spec in output_specs],
            statuses=tf.TensorShape([None, self._status_width]),
        )
        (end,) = tf.while_loop(
            lambda carried: carried.has_batch,
            lambda carried: [self._turn(carried, iterator, count)],
            [start],
            shape_invariants=[shapes],
            parallel_iterations=1,
        )
        return Carried(*end)

    def _turn(self, carried: Carried, iterator: tf.data.Iterator, count: tf.Tensor) -> Carried:
        outputs = graphs.call_flat(self._step.concrete, carried.batch)
        # An error of the input would cancel what is left of a step that ran beside it.
        calls = [op for op in tf.compat.v1.get_default_graph().get_operations() if "PartitionedCall" in op.type]
        with tf.control_dependencies(calls):
            done = carried.done + 1
        more, statuses = done < count, carried.statuses
        if self._status_width:
            status = self._step.pack(outputs)[running.STATUS]
            statuses = tf.concat([statuses, status[None]], 0)
            more &= checks.passed(status)
        # The next batch is pulled only if it will be used, so the iterator never runs ahead of the steps.
        has_batch, batch, totals = tf.cond(
            more,
            lambda: self._pull(iterator, done, carried.batch, carried.totals),
            lambda: (tf.constant(False), carried.batch, carried.totals),
        )
        return Carried(done, has_batch, batch, totals, outputs, statuses)

    def _pull(
        self, iterator: tf.data.Iterator, done: tf.Tensor, previous: Flat, totals: tf.Tensor
    ) -> tuple[tf.Tensor, Flat, tf.Tensor]:
        """Returns whether there is a batch, that or else the previous one, and the new totals."""
        with tf.control_dependencies([self._asking_after.assign(done, read_value=False)]):
            started = _now()
        with tf.control_dependencies([started]):
            optional = iterator.get_next_as_optional()
            found = optional.has_value()

        def unpack() -> tuple[Flat, tf.Tensor]:
            # A distributed iterator knows its static shapes only in its spec.
            pairs = zip(self._layout.flatten(optional.get_value()), self._layout.specs, strict=True)
            flat = [tf.ensure_shape(tensor, spec.shape) for tensor, spec in pairs]
            return flat, tf.cast(sum(map(values.rows_in, self._layout.shares(flat))), tf.float64)

        flat, rows = tf.cond(found, unpack, lambda: (previous, tf.zeros((), tf.float64)))
        with tf.control_dependencies([rows]):
            waited = _now() - started
            answered = self._asking_after.assign(_IN_STEP, read_value=False)
        with tf.control_dependencies([answered]):
            return tf.identity(found), flat, totals + tf.stack([rows, waited])


def _now() -> tf.Tensor:
    if graphs.ops_are_deterministic():
        # Op determinism forbids `tf.timestamp`. The time reaches no variable.
        return tf.reshape(tf.numpy_function(time.perf_counter, [], tf.float64), ())
    return tf.timestamp()
