"""Traced functions over flat lists of tensors, and the loop that runs one on a stretch of batches."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_hooks.core import batches
from tf_hooks.core.bridge import graphs, models

_IN_STEP = -1


class Traced:
    """A function from a flat list of tensors to any nest of them, traced once."""

    def __init__(self, function: Callable[[list[tf.Tensor]], Any], specs: Sequence[Any], *, jit: bool = False) -> None:
        def flat_function(*flat: tf.Tensor) -> list[tf.Tensor]:
            #: The result as tensors of the graph.
            self.symbolic = function(list(flat))
            self._pack = _packer(self.symbolic)
            return [leaf for leaf in tf.nest.flatten(self.symbolic, expand_composites=True) if leaf is not None]

        self.specs = specs
        self.concrete = tf.function(flat_function, autograph=False, jit_compile=jit or None).get_concrete_function(
            *specs
        )

    def __call__(self, flat: list[tf.Tensor]) -> Any:
        return self.pack(graphs.call_flat(self.concrete, flat))

    def pack(self, outputs: Sequence[tf.Tensor]) -> Any:
        return self._pack(iter(outputs))


def _packer(template: Any) -> Callable[[Iterator[Any]], Any]:
    """Returns a function that builds a nest like `template`; `tf.nest` is too slow for that on every step."""
    if isinstance(template, tf.Tensor):
        return next
    if type(template) is list:
        items = list(map(_packer, template))
        return lambda leaves: [item(leaves) for item in items]
    if type(template) is dict:
        keys, values = list(template), {key: _packer(template[key]) for key in sorted(template)}

        def pack(leaves: Iterator[Any]) -> Any:
            packed = dict.fromkeys(keys)
            for key, value in values.items():
                packed[key] = value(leaves)
            return packed

        return pack
    present = [leaf is not None for leaf in tf.nest.flatten(template, expand_composites=True)]
    return lambda leaves: tf.nest.pack_sequence_as(template, [next(leaves) if p else None for p in present], True)


class LoopResult(NamedTuple):
    batches: Any
    #: The last step's outputs, flat, and its batch.
    outputs: Any
    batch: Any
    #: A status row per batch.
    statuses: Any
    #: Examples seen and seconds spent waiting for them, added to the totals passed in.
    totals: Any


class InputError(Exception):
    """The input raised `error` inside a stretch, after `batches` whole steps."""

    def __init__(self, batches: int, error: BaseException) -> None:
        super().__init__(batches, error)
        self.batches, self.error = batches, error


class Loop:
    """Runs `step` up to `count` times in the graph, until the data ends or a status says to halt."""

    def __init__(self, step: Traced, layout: batches.BatchLayout, status_width: int, deterministic: bool) -> None:
        # An error takes the loop's results with it. This outlives it: the steps done while the input is being
        # asked for a batch, and else -1.
        with models.outside_strategy_scope(), tf.device("CPU:0"):
            self._asking_after = tf.Variable(_IN_STEP, trainable=False)
        clock = _host_clock if deterministic else tf.timestamp
        self._function = _trace_loop(step, layout, status_width, clock, self._asking_after)

    def __call__(self, iterator: Any, count: int, totals: tf.Tensor) -> LoopResult:
        try:
            result: LoopResult = self._function(iterator, tf.convert_to_tensor(count), totals)
        except tf.errors.OpError as error:
            done = int(self._asking_after.numpy())
            if done == _IN_STEP:
                raise
            self._asking_after.assign(_IN_STEP)
            raise InputError(done, error) from None
        return result


def _host_clock() -> tf.Tensor:
    """Stands in for `tf.timestamp`, which op determinism forbids. The time reaches no variable."""
    return tf.reshape(tf.numpy_function(time.perf_counter, [], tf.float64), ())


def _trace_loop(
    step: Traced,
    layout: batches.BatchLayout,
    status_width: int,
    clock: Callable[[], tf.Tensor],
    asking_after: tf.Variable,
) -> Any:
    output_specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in step.concrete.outputs]

    @tf.function(autograph=False)
    def loop(iterator: Any, count: tf.Tensor, totals: tf.Tensor) -> LoopResult:
        def pull(done: tf.Tensor, previous: list[tf.Tensor], totals: tf.Tensor) -> tuple[Any, ...]:
            with tf.control_dependencies([asking_after.assign(done, read_value=False)]):
                started = clock()
            with tf.control_dependencies([started]):
                optional = iterator.get_next_as_optional()
                found = optional.has_value()

            def unpack() -> tuple[Any, ...]:
                # A distributed iterator knows its static shapes only in its spec.
                flat = [
                    tf.ensure_shape(t, s.shape)
                    for t, s in zip(layout.flatten(optional.get_value()), layout.specs, strict=True)
                ]
                return flat, tf.cast(sum(map(batches.rows_in, layout.shares(flat))), tf.float64)

            flat, rows = tf.cond(found, unpack, lambda: (previous, tf.zeros((), tf.float64)))
            with tf.control_dependencies([rows]):
                waited = clock() - started
                answered = asking_after.assign(_IN_STEP, read_value=False)
            with tf.control_dependencies([answered]):
                return tf.identity(found), flat, totals + tf.stack([rows, waited])

        def body(done: Any, _: Any, flat: Any, totals: Any, outputs: Any, statuses: Any) -> tuple[Any, ...]:
            graph = tf.compat.v1.get_default_graph()
            outputs = graphs.call_flat(step.concrete, flat)
            # An error of the input would cancel what is left of a step that ran beside it.
            with tf.control_dependencies([op for op in graph.get_operations() if "PartitionedCall" in op.type]):
                more = done + 1 < count
            if status_width:
                status = step.pack(outputs)["status"]
                statuses = tf.concat([statuses, status[None]], 0)
                more &= status[0] == 0
            # The next batch is pulled only if it will be used, so the iterator never runs ahead of the steps.
            pulled = tf.cond(more, lambda: pull(done + 1, flat, totals), lambda: (tf.constant(False), flat, totals))
            return done + 1, *pulled, outputs, statuses

        done, _, flat, totals, outputs, statuses = tf.while_loop(
            lambda done, found, *_: found,
            body,
            (
                tf.constant(0),
                *pull(tf.constant(0), [batches.empty(spec) for spec in layout.specs], totals),
                [batches.empty(spec) for spec in output_specs],
                tf.zeros((0, status_width)),
            ),
            shape_invariants=(
                tf.TensorShape(()),
                tf.TensorShape(()),
                [spec.shape for spec in layout.specs],
                tf.TensorShape([2]),
                [spec.shape for spec in output_specs],
                tf.TensorShape([None, status_width]),
            ),
            parallel_iterations=1,
        )
        return LoopResult(done, outputs, flat, statuses, totals)

    return loop
