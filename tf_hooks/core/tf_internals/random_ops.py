"""Has `tf.random` make stateless ops, whose place in their stream of numbers the caller keeps.

A `tf.random` op keeps that place inside its kernel, where nothing can save it or set it back, and each function that
calls the step gets a kernel of its own. The stream is Philox's, from the op's two seeds. A stateless op that is given
the same key and counter draws the same numbers.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import function_context
from tensorflow.python.ops import gen_random_ops, resource_variable_ops

from tf_hooks.core.tf_internals import patches

_PHILOX = 1
# Most ops move on this far for each number that they give.
_STRIDE = 256

#: Takes how far the op moves on, and returns its two seeds and its place, as three integers.
Take = Callable[[tf.Tensor], tf.Tensor]


class Places(Protocol):
    #: If not None, a `tf.function` that is called is traced anew for each value of this.
    @property
    def trace_key(self) -> object: ...

    def stream_for(self, seeds: tuple[int, int], *, needs_tensorflow: bool) -> Take | None:
        """Returns None to leave the op as it is. With `needs_tensorflow`, XLA cannot compile the stateless op."""


def _philox(take: Take, distance: tf.Tensor) -> dict[str, Any]:
    seed, seed2, place = tf.unstack(tf.bitcast(take(distance), tf.uint64))
    return {"key": seed[None], "counter": tf.stack([place, seed2]), "alg": _PHILOX}


def _shape(shape: Any) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(shape, dtype_hint=tf.int32), tf.int64)


def _filling(op: Callable[..., tf.Tensor], take: Take, shape: Any, **arguments: Any) -> tf.Tensor:
    return op(shape=shape, **_philox(take, _STRIDE * tf.reduce_prod(_shape(shape))), **arguments)


def _shuffle(take: Take, value: tf.Tensor, name: str | None) -> tf.Tensor:
    """It takes 32 bits for each row but one, and a place has four times that."""
    rows = tf.concat([tf.shape(value, tf.int64), [1]], 0)[0]
    return tf.raw_ops.StatelessShuffle(value=value, **_philox(take, (rows + 2) // 4), name=name)


def _gamma(take: Take, shape: Any, alpha: tf.Tensor, name: str | None) -> tf.Tensor:
    whole = tf.concat([_shape(shape), tf.shape(alpha, tf.int64)], 0)
    return _filling(tf.raw_ops.StatelessRandomGammaV3, take, whole, alpha=alpha, name=name)


def _seed(take: Take) -> tf.Tensor:
    """For the ops whose stateless form takes no counter, and so draws other numbers."""
    seed, seed2, place = tf.unstack(take(tf.constant(1, tf.int64)))
    return tf.stack([tf.bitwise.bitwise_xor(seed, tf.bitwise.left_shift(seed2, 32)), place])


def _multinomial(take: Take, **arguments: Any) -> tf.Tensor:
    return tf.raw_ops.StatelessMultinomial(seed=_seed(take), **arguments)


def _poisson(take: Take, shape: Any, rate: tf.Tensor, **arguments: Any) -> tf.Tensor:
    whole = tf.concat([_shape(shape), tf.shape(rate, tf.int64)], 0)
    return tf.raw_ops.StatelessRandomPoisson(shape=whole, seed=_seed(take), lam=rate, **arguments)


#: By the name of the function that makes it: the op's type, what stands in for it, and whether XLA lacks that.
_STATELESS: dict[str, tuple[str, Callable[..., tf.Tensor], bool]] = {
    "random_uniform": ("RandomUniform", functools.partial(_filling, tf.raw_ops.StatelessRandomUniformV2), False),
    "random_uniform_int": (
        "RandomUniformInt",
        functools.partial(_filling, tf.raw_ops.StatelessRandomUniformIntV2),
        False,
    ),
    "random_standard_normal": (
        "RandomStandardNormal",
        functools.partial(_filling, tf.raw_ops.StatelessRandomNormalV2),
        False,
    ),
    "truncated_normal": ("TruncatedNormal", functools.partial(_filling, tf.raw_ops.StatelessTruncatedNormalV2), False),
    "multinomial": ("Multinomial", _multinomial, False),
    "random_shuffle": ("RandomShuffle", _shuffle, True),
    "random_gamma": ("RandomGamma", _gamma, True),
    "random_poisson_v2": ("RandomPoissonV2", _poisson, True),
}
REPLACEABLE = frozenset(op_type for op_type, _, _ in _STATELESS.values())


class _OfThisThread(threading.local):
    places: Places | None = None


_this_thread = _OfThisThread()
_lock = threading.Lock()
_users = 0
_patches = contextlib.ExitStack()


def _stand_in(original: Callable[..., tf.Tensor], stateless: Callable[..., tf.Tensor], needs_tensorflow: bool) -> Any:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def draw(*args: Any, **kwargs: Any) -> tf.Tensor:
        places = _this_thread.places
        if places is None or _is_being_vectorized():
            return original(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = dict(bound.arguments)
        seeds = arguments.pop("seed") or 0, arguments.pop("seed2") or 0
        take = places.stream_for(seeds, needs_tensorflow=needs_tensorflow)
        return original(*args, **kwargs) if take is None else stateless(take, **arguments)

    return draw


def _is_being_vectorized() -> bool:
    """`tf.vectorized_map` gives each row its own numbers only from an op with state."""
    frame: Any = sys._getframe()
    while frame is not None and "parallel_for" not in frame.f_globals.get("__name__", ""):
        frame = frame.f_back
    return frame is not None


def _with_trace_key(original: Callable[..., Any]) -> Callable[..., Any]:
    def make(*args: Any, **kwargs: Any) -> Any:
        context, places = original(*args, **kwargs), _this_thread.places
        if places is None or places.trace_key is None:
            return context
        return context._replace(context=(context.context, places.trace_key))

    return make


@contextlib.contextmanager
def kept_in(places: Places) -> Iterator[None]:
    """Applies to this thread alone. TensorFlow's functions are patched only while some thread is in such a block."""
    global _users
    with _lock:
        if not _users:
            for name, (_, stateless, needs_tensorflow) in _STATELESS.items():
                stand_in = _stand_in(getattr(gen_random_ops, name), stateless, needs_tensorflow)
                _patches.enter_context(patches.patched(gen_random_ops, name, stand_in))
            with_key = _with_trace_key(function_context.make_function_context)
            _patches.enter_context(patches.patched(function_context, "make_function_context", with_key))
        _users += 1
    before, _this_thread.places = _this_thread.places, places
    try:
        yield
    finally:
        _this_thread.places = before
        with _lock:
            _users -= 1
            if not _users:
                _patches.close()


def new_variable(value: tf.Tensor, name: str) -> tf.Variable:
    """Returns one that no strategy mirrors, and that the `tf.function` being traced does not take for its own."""
    return resource_variable_ops.ResourceVariable(value, trainable=False, name=name)


def is_in_a_function_inside(step_graph: tf.Graph) -> bool:
    graph = tf.compat.v1.get_default_graph()
    while graph is not step_graph and getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return graph is not step_graph
