"""Makes the draws of tf_keras' layers, such as dropout masks, a part of the run's state.

By default those layers use `tf.random` ops, which keep their place in a stream where nothing can save it or set it
back. That stream is Philox's, from two seeds. So each such op is traced as a stateless one that draws the same numbers,
and keeps its place in a variable.
"""

from __future__ import annotations

import collections
import contextlib
import secrets
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_hooks.core.api import values
from tf_hooks.core.api.values import Foreign, Variable
from tf_hooks.core.runtime import patches
from tf_hooks.core.step import recording

# A `tf.random` op moves on this far for each number that it gives.
_STRIDE = 256
_WAYS_TO_DRAW = ("dropout", "random_normal", "random_uniform", "truncated_normal")


#: By a layer's `RandomGenerator`, a variable for each time that a step draws from it. It holds the place in the stream,
#: the op's seed and the graph's. Each replica has its own.
_streams: weakref.WeakKeyDictionary[object, list[tf.Variable]] = weakref.WeakKeyDictionary()


def states_of(layer: keras.Layer) -> list[Variable]:
    source = vars(layer).get("_random_generator")
    if source is None:
        return []
    generator = getattr(source, "_generator", None)
    if generator is not None and not isinstance(generator, _Generator):
        return [generator.state]
    return list(_streams.get(source, ()))


@contextlib.contextmanager
def kept_in_variables(layers: Iterable[keras.Layer], *, from_the_start: bool) -> Iterator[None]:
    """Is for the trace of one training step, or its replay. A step that only ever runs eagerly is left alone.

    Args:
        layers: Those of the model.
        from_the_start: Whether tf_keras would trace the step now, and so make new ops with new streams.
    """
    with contextlib.ExitStack() as stack:
        for source in {vars(layer).get("_random_generator") for layer in layers} - {None}:
            if source._rng_type != source.RNG_LEGACY_STATEFUL or (tf.executing_eagerly() and source not in _streams):
                continue
            generator = _Generator(_Draws(source, from_the_start))
            for name in _WAYS_TO_DRAW:
                stack.enter_context(patches.patched(source, name, _drawing_from(generator, source, name)))
        yield


def _drawing_from(generator: _Generator, source: Foreign, method: str) -> Callable[..., tf.Tensor]:
    original, step_graph = getattr(source, method), tf.compat.v1.get_default_graph()

    @tf.autograph.experimental.do_not_convert
    def draw(*args: Any, **kwargs: Any) -> tf.Tensor:
        # A `tf.function` of the user's outlives the run, and could not be exported with a variable of ours in it.
        if _is_in_a_function_inside(step_graph):
            return original(*args, **kwargs)
        with (
            patches.patched(source, "_generator", generator),
            patches.patched(source, "_rng_type", source.RNG_STATEFUL),
            patches.patched(source, "_built", True),
        ):
            return original(*args, **kwargs)

    return draw


def _is_in_a_function_inside(step_graph: tf.Graph) -> bool:
    graph = tf.compat.v1.get_default_graph()
    while graph is not step_graph and getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return graph is not step_graph and not tf.executing_eagerly()


class _Draws:
    """Those of one step from one source."""

    def __init__(self, source: Foreign, from_the_start: bool) -> None:
        self._source, self._from_the_start = source, from_the_start
        self._counts: collections.Counter[int] = collections.Counter()

    def next_state(self) -> tf.Variable:
        """Returns this replica's copy for the next op."""
        streams, replica = _streams.setdefault(self._source, []), id(recording.current())
        index = self._counts[replica]
        self._counts[replica] += 1
        if tf.executing_eagerly():
            # A loop that was one op in the graph comes by again and again.
            return _own_copy(streams[min(index, len(streams) - 1)])
        with tf.init_scope():
            if index == len(streams):
                streams.append(_new_state())
            copy = _own_copy(streams[index])
            begins = self._from_the_start or not copy.numpy().any()
        # A layer counts its own seed up with each trace, and a graph counts those of the ops that have none.
        own_seed = self._source.make_legacy_seed() if begins else self._source._seed
        graph_seed, op_seed = tf.compat.v1.random.get_seed(own_seed)
        if graph_seed is None:
            graph_seed, op_seed = secrets.randbits(63), 0
        if begins:
            with tf.init_scope():
                copy.assign([0, op_seed, graph_seed])
        return copy


def _new_state() -> tf.Variable:
    return tf.Variable(
        tf.zeros(3, tf.int64),
        trainable=False,
        name="random_stream",
        synchronization=tf.VariableSynchronization.ON_READ,
        aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
    )


def _own_copy(variable: tf.Variable) -> tf.Variable:
    return next(copy for copy in values.copies(variable) if copy.handle is variable.handle)


class _Generator(tf.random.Generator):
    def __init__(self, draws: _Draws) -> None:
        self._alg, self._draws = tf.random.Algorithm.PHILOX.value, draws

    def _prepare_key_counter(self, shape: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        variable = self._draws.next_state()
        state = tf.bitcast(variable.read_value(), tf.uint64)
        variable.assign_add([_STRIDE * tf.reduce_prod(tf.cast(shape, tf.int64)), 0, 0], read_value=False)
        return state[2:], state[:2]
