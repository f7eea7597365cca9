"""Makes the draws of tf_keras' layers, such as dropout masks, a part of the run's state.

By default those layers use `tf.random` ops, which keep their place in a stream where nothing can save it or set it
back. That stream is Philox's, from two seeds. So each such op is traced as a stateless one that draws the same numbers,
and keeps its place in a variable.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import secrets
import weakref
from collections.abc import Iterable, Iterator

import keras
import tensorflow as tf

from tf_hooks.core.api import values
from tf_hooks.core.api.values import Foreign, Variable
from tf_hooks.core.runtime import patches
from tf_hooks.core.step import recording

# A `tf.random` op moves on this far for each number that it gives.
_STRIDE = 256


@dataclasses.dataclass
class _Stream:
    """That of one op. Each replica has a place and seeds of its own."""

    #: The place, the op's seed and the graph's.
    state: tf.Variable
    #: The ids of the copies that have their seeds.
    seeded: set[int] = dataclasses.field(default_factory=set)


#: By a layer's `RandomGenerator`: one for each time that a step draws from it.
_streams: weakref.WeakKeyDictionary[object, list[_Stream]] = weakref.WeakKeyDictionary()


def states_of(layer: keras.Layer) -> list[Variable]:
    source = vars(layer).get("_random_generator")
    if source is None:
        return []
    generator = getattr(source, "_generator", None)
    if generator is not None and not isinstance(generator, _Generator):
        return [generator.state]
    return [stream.state for stream in _streams.get(source, ())]


@contextlib.contextmanager
def kept_in_variables(layers: Iterable[keras.Layer]) -> Iterator[None]:
    """Is for the trace of one training step, or its replay. A step that only ever runs eagerly is left alone."""
    with contextlib.ExitStack() as stack:
        for source in {vars(layer).get("_random_generator") for layer in layers} - {None}:
            if source._rng_type != source.RNG_LEGACY_STATEFUL or (tf.executing_eagerly() and source not in _streams):
                continue
            stack.enter_context(patches.patched(source, "_generator", _Generator(_Draws(source))))
            stack.enter_context(patches.patched(source, "_rng_type", source.RNG_STATEFUL))
            stack.enter_context(patches.patched(source, "_built", True))
        yield


class _Draws:
    """Those of one step from one source."""

    def __init__(self, source: Foreign) -> None:
        self._source = source
        self._counts: collections.Counter[int] = collections.Counter()

    def next_state(self) -> tf.Variable:
        """Returns this replica's copy for the next op."""
        streams, replica = _streams.setdefault(self._source, []), id(recording.current())
        index = self._counts[replica]
        self._counts[replica] += 1
        if tf.executing_eagerly():
            # A loop that was one op in the graph comes by again and again.
            return _own_copy(streams[min(index, len(streams) - 1)].state)
        graph_seed, op_seed = tf.compat.v1.random.get_seed(self._source.make_legacy_seed())
        with tf.init_scope():
            if index == len(streams):
                streams.append(_Stream(_new_state()))
            stream, copy = streams[index], _own_copy(streams[index].state)
            if id(copy) not in stream.seeded:
                stream.seeded.add(id(copy))
                copy.assign([0, op_seed, graph_seed] if graph_seed is not None else [0, 0, secrets.randbits(63)])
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
