"""Notes what one replica computes during a step: taps, layer outputs, the loss and gradients."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import tensorflow as tf

from tf_hooks.common import checks
from tf_hooks.core.api.fetches import Key, Kind
from tf_hooks.core.api.values import Foreign, Nest, Variable, as_tensor
from tf_hooks.core.step.gradients import Gradient
from tf_hooks.core.step.replica_values import Reduce

T = TypeVar("T")
_local = threading.local()


class UpdateBound(NamedTuple):
    """An optimizer's word that moderate gradients and slots cannot make these variables other than finite."""

    weights: list[Variable]
    slots: list[Variable]
    #: Traces the test of what can change from step to step, such as the learning rate.
    holds_now: Callable[[], tf.Tensor]


class Update(NamedTuple):
    """One call of an optimizer."""

    optimizer: Foreign
    #: Unscaled, by the id of their `tf.Variable`.
    gradients: dict[int, Gradient]
    #: Whether the gradients are already summed over all replicas.
    reduced: bool
    #: The loss scale, if it adapts itself to overflows.
    dynamic_scale: tf.Tensor | None
    #: The numbers of the ops that it has added to the graph.
    ops: range = range(0)
    bound: UpdateBound | None = None


class Noted(NamedTuple):
    value: Nest
    reduce: Reduce


class Recording:
    """What one replica has computed so far.

    Args:
        loss_weight: What makes this replica's mean count for its rows, where shares can be uneven.
        is_for_xla: Whether the trace will be compiled.
    """

    def __init__(self, loss_weight: tf.Tensor | None = None, *, is_for_xla: bool = False) -> None:
        self.loss_weight = loss_weight
        self.is_for_xla = is_for_xla
        self.values: dict[Key, Noted] = {}
        #: Keys computed inside a loop or a branch, from where no tensor can be taken.
        self.enclosed: set[Key] = set()
        self.updates: list[Update] = []
        self._computed_losses: list[tf.Tensor] = []
        self._tracked_losses: list[tf.Tensor] = []
        self._graph: tf.Graph | None = None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        self._graph = _current_graph()
        before, _local.recording = current(), self
        try:
            yield
        finally:
            _local.recording = before

    def in_step_graph(self) -> bool:
        return self._graph is _current_graph()

    def note(self, key: Key, value: Nest, reduce: Reduce = Reduce.AUTO) -> None:
        """Keeps the first value seen under `key`."""
        if not self.in_step_graph():
            self.enclosed.add(key)
        elif key not in self.values:
            self.values[key] = Noted(tf.nest.map_structure(as_tensor, value), reduce)

    def note_update(self, update: Update) -> None:
        self.updates.append(update)

    def note_computed_loss(self, loss: tf.Tensor) -> None:
        """Takes a loss that has been divided by the number of replicas."""
        self._computed_losses.append(loss)

    def note_tracked_loss(self, loss: tf.Tensor) -> None:
        """Takes what a metric named `loss` was given."""
        self._tracked_losses.append(loss)

    def loss(self, results: Nest, replicas: int) -> tf.Tensor | None:
        """Returns the mean loss of this replica's rows, by the most direct evidence that the step gave."""
        tapped = self.values.get(Key(Kind.TAP, "loss"))
        if tapped is not None:
            return _mean_loss(tapped.value, replicas if tapped.reduce is Reduce.SUM else 1)
        if len(self._computed_losses) == 1 or (self._computed_losses and not self._tracked_losses):
            return _mean_loss(self._computed_losses[-1], replicas)
        if self._tracked_losses:
            return _mean_loss(self._tracked_losses[-1], 1)
        if isinstance(results, dict) and results.get("loss") is not None:
            return _mean_loss(results["loss"], 1)
        return None


def _mean_loss(loss: tf.Tensor, factor: int) -> tf.Tensor:
    is_double = getattr(loss, "dtype", None) == tf.float64
    loss = tf.cast(loss, tf.float64 if is_double else tf.float32)
    if loss.shape.rank != 0:
        loss = tf.reduce_sum(loss) / tf.cast(tf.maximum(tf.size(loss), 1), loss.dtype)
    if factor == 1:
        return loss
    return loss * factor


def names_of_losses(results: Nest) -> list[str]:
    """Returns the results that stand for the loss in a step that has no single one, such as `d_loss` and `g_loss`."""
    if not isinstance(results, dict):
        return []
    return [name for name, value in results.items() if "loss" in str(name) and isinstance(value, tf.Tensor)]


def _current_graph() -> tf.Graph | None:
    if tf.executing_eagerly():
        return None
    return tf.compat.v1.get_default_graph()


def current() -> Recording | None:
    return getattr(_local, "recording", None)


@tf.autograph.experimental.do_not_convert
def tap(name: str, tensor: T, reduce: str | None = None) -> T:
    """Names a tensor inside `call` or `train_step`, so that hooks can fetch it.

    ```python
    class Gate(keras.layers.Layer):
        def call(self, inputs):
            return inputs * tf_hooks.tap("gate", keras.ops.sigmoid(inputs))
    ```

    Args:
        name: What hooks fetch it by.
        tensor: The tensor, outside any loop, branch or inner `tf.function`.
        reduce: How to join the replicas' values: "mean", "sum" or "concat". By default scalars are averaged, and rows
            are joined.

    Returns:
        The same tensor.

    Raises:
        ValueError: If `name` is no text, or `reduce` is none of those.
    """
    if not isinstance(name, str) or not name:
        raise ValueError(f"A tap's name must be text. Received: name={name!r}.")
    if reduce is not None:
        checks.one_of("reduce", reduce, ("mean", "sum", "concat"))
    recording = current()
    if recording is not None:
        recording.note(Key(Kind.TAP, name.removesuffix(":0")), tensor, Reduce(reduce or "auto"))
    return tensor
