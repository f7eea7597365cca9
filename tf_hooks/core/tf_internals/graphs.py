"""The insides of TensorFlow's graphs and of its eager execution."""

from __future__ import annotations

import contextlib
import ctypes
import random
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, TypeAlias, TypeVar

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.eager import context, record
from tensorflow.python.framework import auto_control_deps_utils, config, op_callbacks
from tensorflow.python.ops import control_flow_util_v2

from tf_hooks.core.api.replayer import OpListener

T = TypeVar("T")
Concrete: TypeAlias = tf.types.experimental.ConcreteFunction


def written_handles(function: Concrete) -> set[int]:
    """Returns the ids of the resource handles that a concrete function may write to."""
    graph = function.graph
    read_only = {id(graph.inputs[i]) for i in auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph)}
    return {id(outer) for outer, inside in graph.captures if outer.dtype == tf.resource and id(inside) not in read_only}


def ops_so_far() -> int:
    """Returns the number that the last op of the graph being traced has got; 0 outside one."""
    if tf.executing_eagerly():
        return 0
    return max(map(number_of, tf.compat.v1.get_default_graph().get_operations()), default=0)


def number_of(op: tf.Operation) -> int:
    return int(op._id)


def as_plain_function(function: Callable[..., T]) -> Callable[..., T]:
    """Returns the Python inside a `tf.function`, so that it becomes part of the caller's graph."""
    return getattr(function, "python_function", function)


def asks_for_xla(function: Callable[..., object]) -> bool:
    return bool(getattr(function, "_jit_compile", False))


def xla_barrier(tensor: tf.Tensor) -> tf.Tensor:
    """Returns the same tensor, through an op that XLA moves nothing across. Only XLA can run it."""
    return xla.optimization_barrier(tensor)[0]


def autograph_enabled() -> contextlib.AbstractContextManager[object]:
    """Converts nothing itself, but has code that asks, such as a layer of tf_keras, convert what it calls."""
    return ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)


def with_autograph(function: Callable[..., T]) -> Callable[..., T]:
    """Returns a function whose `if` and `for` work on tensors, as they do in a `tf.function`."""
    return autograph.convert(recursive=True, user_requested=False, conversion_ctx=autograph_enabled())(function)


def ops_are_deterministic() -> bool:
    return bool(config.is_op_determinism_enabled())


@contextlib.contextmanager
def deterministic_ops() -> Iterator[None]:
    """`enable_op_determinism`, which has no public undo, for the length of a block."""
    before = ops_are_deterministic()
    config.enable_op_determinism()
    try:
        yield
    finally:
        if not before:
            config.disable_op_determinism()


def call_flat(function: Concrete, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    """Calls a concrete function on a flat list, without binding and checking arguments on every step."""
    outputs = function._call_flat(tensors, function.captured_inputs)
    return outputs if isinstance(outputs, list) else []


def global_seed() -> int | None:
    """Returns what `tf.random.set_seed` was last given."""
    seed = context.global_seed()
    return None if seed is None else int(seed)


def generator_of_op_seeds() -> random.Random | None:
    """Returns that from which eager random ops get their seeds. Each `tf.random.set_seed` makes a new one."""
    return None if global_seed() is None else getattr(context.context(), "_rng", None)


@contextlib.contextmanager
def op_seeds_kept() -> Iterator[None]:
    """Puts that generator back."""
    generator = generator_of_op_seeds()
    before = generator.getstate() if generator else ()
    try:
        yield
    finally:
        if generator:
            generator.setstate(before)


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    """Does the same for Python's and NumPy's global generators too."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with op_seeds_kept():
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextlib.contextmanager
def conds_as_single_ops() -> Iterator[None]:
    """Keeps a `tf.cond` one op. Lowered, it costs a Switch per captured tensor even on the branch not taken."""
    before = control_flow_util_v2._DISABLE_LOWER_USING_SWITCH_MERGE
    control_flow_util_v2._DISABLE_LOWER_USING_SWITCH_MERGE = True
    try:
        yield
    finally:
        control_flow_util_v2._DISABLE_LOWER_USING_SWITCH_MERGE = before


def call_unless(condition: tf.Tensor, method: Callable[..., None], *arguments: tf.Tensor) -> tf.Tensor:
    """Adds a call of a bound method to the graph, and returns a tensor that follows it.

    Unlike a branch with ops on several devices, it sends nothing between them while the condition holds.
    """
    # TensorFlow keeps such a function for as long as the process lives.
    weak = weakref.WeakMethod(method)

    def call_if_alive(*given: tf.Tensor) -> None:
        if (alive := weak()) is not None:
            alive(*given)

    def call() -> tf.Tensor:
        tf.py_function(tf.autograph.experimental.do_not_convert(call_if_alive), arguments, [])
        return tf.zeros(())

    with conds_as_single_ops():
        return tf.cond(condition, lambda: tf.zeros(()), call)


@contextlib.contextmanager
def listening_to_ops(listener: OpListener) -> Iterator[None]:
    """Calls `listener(op_type, inputs, outputs)` after each eager op of this thread, but for its own."""
    busy = threading.Lock()

    def callback(op_type: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None) -> None:
        if graph is None and busy.acquire(blocking=False):
            try:
                with record.stop_recording():
                    listener(tf.compat.as_str(op_type), inputs, outputs or ())
            finally:
                busy.release()

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def differentiated_op(frame: FrameType) -> tuple[str, Sequence[Any], Sequence[Any]] | None:
    """For the frame in which a tape takes one op's gradient, returns that op's type, inputs and outputs."""
    if frame.f_code.co_name != "_gradient_function":
        return None
    return frame.f_locals["op_name"], frame.f_locals["inputs"] or (), frame.f_locals["outputs"] or ()


def eager_name_scope() -> str:
    return str(context.context().scope_name or "")


def tensor_id(tensor: object) -> int | None:
    """Returns a number that no other eager tensor ever has; a variable goes by its handle's."""
    if isinstance(tensor, tf.Variable):
        tensor = tensor.handle
    return getattr(tensor, "_id", None)


def view(tensor: tf.Tensor) -> np.ndarray:
    """Returns a read-only array on a tensor's own memory, if that is the host's."""
    array = np.asarray(tensor._numpy())
    array.flags.writeable = False
    return array


def blank_tensor(shape: tuple[int, ...], dtype: np.dtype) -> tuple[tf.Tensor, np.ndarray]:
    """Returns a new tensor of floats on the CPU, and an array through which to fill it while the tensor is held."""
    with tf.device("CPU:0"):
        tensor = tf.raw_ops.Empty(shape=shape, dtype=tf.as_dtype(dtype))
    values = view(tensor)
    memory = memoryview((ctypes.c_byte * values.nbytes).from_address(values.ctypes.data))
    return tensor, np.frombuffer(memory, dtype).reshape(shape)
