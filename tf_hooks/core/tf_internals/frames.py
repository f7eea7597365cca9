"""What a thread's stack shows of TensorFlow's work."""

from __future__ import annotations

from types import FrameType

from tf_hooks.common import stacks


def is_tracing(frames: list[FrameType]) -> bool:
    return any(frame.f_code.co_name == "func_graph_from_py_func" for frame in frames)


def is_in_a_collective(frames: list[FrameType]) -> bool:
    """Returns whether the thread is in an eager reduction across replicas, as a read of a metric is."""
    return any(stacks.module_of(frame) == "tensorflow.python.distribute.cross_device_ops" for frame in frames)
