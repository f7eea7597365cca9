"""Keeps the place of each `tf.random` op of a step in a variable, so that it is saved, undone and shared by fetches."""

from __future__ import annotations

import contextlib
import functools
import secrets
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from tf_hooks.core.api.state import Snapshot
from tf_hooks.core.state.training_state import TrainingState
from tf_hooks.core.step.batches import Shapes
from tf_hooks.core.tf_internals import graphs, random_ops

#: A variable holds an op's two seeds, and then a place for each trace: TensorFlow gives each a kernel of its own.
_SEEDS, _TRACES = 2, 5


class RandomStreams:
    """The ops go by the order in which the step makes them. Their variables are `TrainingState.random_streams`."""

    def __init__(self, state: TrainingState) -> None:
        self._state, self._streams = state, state.random_streams
        #: The shapes of batch that have a trace of their own.
        self.static_shapes: list[Shapes] = []
        #: Whether the trace is the one that the framework alone would run, and so gives the ops their seeds.
        self.takes_seeds = True
        #: Whether the step calls a `tf.function` that draws.
        self.enters_functions = False
        self._seeded_by = graphs.generator_of_op_seeds()
        self._awaited: Sequence[np.ndarray] = ()

    def tracing(self, shapes: Shapes | None, replica: int, *, for_xla: bool) -> contextlib.AbstractContextManager[None]:
        """Surrounds the trace of one replica's step."""
        if shapes is not None and shapes not in self.static_shapes:
            self.static_shapes.append(shapes)
        slot = 0 if shapes is None else min(1 + self.static_shapes.index(shapes), _TRACES - 1)
        return random_ops.kept_in(_TracedStreams(self, replica, slot, for_xla))

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """Surrounds an eager run of the step, which then draws what the trace that has run most would."""
        with random_ops.kept_in(_EagerStreams([stream[0] for stream in self._streams])):
            yield

    def variable(self, index: int, replica: int, seeds: tuple[int, int]) -> tf.Variable:
        if index == len(self._streams):
            self._streams.append([])
        stream = self._streams[index]
        if replica < len(stream) and not self.takes_seeds:
            return stream[replica]
        places = self._awaited[index] if index < len(self._awaited) else np.zeros(_TRACES)
        with tf.init_scope():
            value = tf.constant([*(seeds if any(seeds) else (secrets.randbits(63), 0)), *map(int, places)], tf.int64)
            if replica < len(stream):
                stream[replica].assign(value)
            else:
                stream.append(random_ops.new_variable(value, "random_stream"))
        return stream[min(replica, len(stream) - 1)]

    def follow_the_global_seed(self) -> None:
        """`tf.random.set_seed` drops all kernels, so that each op starts its stream again."""
        if graphs.generator_of_op_seeds() is not self._seeded_by:
            self._seeded_by = graphs.generator_of_op_seeds()
            self._set_places([np.zeros(_TRACES, np.int64)] * len(self._streams))

    # For a step whose variables no checkpoint holds.

    def places(self) -> list[np.ndarray]:
        return [stream[0].numpy()[_SEEDS:] for stream in self._streams] or list(self._awaited)

    def go_to(self, places: Sequence[np.ndarray]) -> None:
        """Holds for the ops that have yet to be traced too."""
        self._seeded_by, self._awaited = graphs.generator_of_op_seeds(), places
        self._set_places(places)

    def _set_places(self, places: Sequence[np.ndarray]) -> None:
        for stream, its_places in zip(self._streams, places, strict=False):
            for copy in stream:
                copy.assign([*copy.numpy()[:_SEEDS], *its_places])

    def take_up_format_2(self, snapshot: Snapshot) -> None:
        """It held a place and two seeds for each op of tf_keras' layers, under the layer's name."""
        seeds = [
            np.asarray(one) for name, kind in snapshot.kinds.items() if kind == "seed" for one in snapshot.values[name]
        ]
        places = {(one[2], one[1]): one[0] for one in seeds if one.shape == (3,) and one.dtype == np.int64}
        for copy in (copy for stream in self._streams for copy in stream if places):
            value = copy.numpy()
            value[_SEEDS] = places.get(tuple(value[:_SEEDS]), value[_SEEDS])
            copy.assign(value)


def _take(variable: tf.Variable, slot: int, distance: tf.Tensor) -> tf.Tensor:
    value = variable.read_value()
    taken = tf.concat([value[:_SEEDS], value[_SEEDS + slot, None]], 0)
    variable.assign_add(distance * np.eye(_SEEDS + _TRACES, dtype=np.int64)[_SEEDS + slot], read_value=False)
    return taken


class _TracedStreams:
    def __init__(self, streams: RandomStreams, replica: int, slot: int, for_xla: bool) -> None:
        self._streams, self._replica, self._slot, self._for_xla = streams, replica, slot, for_xla
        self._graph = tf.compat.v1.get_default_graph()
        self._count = 0
        # A `tf.function` outlives the run, so the traces that hold our variables must serve no one else.
        self.trace_key = object() if streams.enters_functions else None

    def stream_for(self, seeds: tuple[int, int], *, needs_tensorflow: bool) -> random_ops.Take | None:
        # What runs eagerly during a trace initializes a variable.
        if tf.executing_eagerly() or (needs_tensorflow and self._for_xla):
            return None
        if random_ops.is_in_a_function_inside(self._graph):
            if self.trace_key is None:
                return None
            # Each call of a function has kernels of its own.
            self.trace_key = object()
        self._count += 1
        return functools.partial(_take, self._streams.variable(self._count - 1, self._replica, seeds), self._slot)


class _EagerStreams:
    trace_key = None

    def __init__(self, variables: list[tf.Variable]) -> None:
        self._variables, self._count = variables, 0

    def stream_for(self, seeds: tuple[int, int], *, needs_tensorflow: bool) -> random_ops.Take | None:
        if not self._variables or not tf.executing_eagerly():
            return None
        # A loop that was one op in the graph comes by again and again.
        variable, self._count = self._variables[min(self._count, len(self._variables) - 1)], self._count + 1
        return functools.partial(_take, variable, int(np.argmax(variable.numpy()[_SEEDS:])))
