"""Notes what one replica computes during a step: taps, layer outputs, the loss and gradients."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import keras
import tensorflow as tf

from tf_hooks.common import checks
from tf_hooks.core.bridge import models, privates
from tf_hooks.core.state import TrainingState

T = TypeVar("T")
_local = threading.local()


class Update(NamedTuple):
    """One call of an optimizer's `apply`."""

    optimizer: Any
    #: Unscaled, by the id of their variable.
    gradients: dict[int, Any]
    #: Whether the gradients are already summed over all replicas.
    reduced: bool
    loss_scale: Any


class Recording:
    """What one replica has computed so far."""

    def __init__(self, share: Any, loss_weight: Any = None) -> None:
        self.share = share
        #: What makes this replica's mean count for its rows, where shares are uneven.
        self.loss_weight = loss_weight
        #: By fetch key: the value, and how replicas combine.
        self.values: dict[str, tuple[Any, str]] = {}
        #: Keys computed inside a loop or a branch, from where no tensor can be taken.
        self.enclosed: set[str] = set()
        self.updates: list[Update] = []
        self.computed_losses: list[Any] = []
        self.tracked_losses: list[Any] = []
        self._graph: Any = None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        self._graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        before, _local.recording = current(), self
        try:
            yield
        finally:
            _local.recording = before

    def in_step_graph(self) -> bool:
        return self._graph is (None if tf.executing_eagerly() else tf.compat.v1.get_default_graph())

    def note(self, key: str, value: Any, reduce: str = "auto") -> None:
        """Keeps the first value seen under `key`."""
        if not self.in_step_graph():
            self.enclosed.add(key)
        elif key not in self.values:
            self.values[key] = tf.nest.map_structure(as_tensor, value), reduce


def as_tensor(value: Any) -> Any:
    if isinstance(value, tf.__internal__.CompositeTensor) and not isinstance(value, tf.Variable):
        return value
    try:
        return None if value is None else tf.convert_to_tensor(value)
    except (TypeError, ValueError):
        return None


def current() -> Recording | None:
    return getattr(_local, "recording", None)


def tap(name: str, tensor: T, reduce: str | None = None) -> T:
    """Names a tensor inside `call` or `train_step` so that hooks can fetch it, and returns it.

    `reduce` joins replicas: "mean", "sum" or "concat". By default scalars are averaged and rows joined.

    ```python
    class Gate(keras.layers.Layer):
        def call(self, inputs):
            return inputs * tf_hooks.tap("gate", keras.ops.sigmoid(inputs))
    ```
    """
    if not isinstance(name, str) or not name:
        raise ValueError(f"A tap's name must be text. Received: name={name!r}.")
    if reduce is not None:
        checks.one_of("reduce", reduce, ("mean", "sum", "concat"))
    if (recording := current()) is not None:
        recording.note(f"tap:{name.removesuffix(':0')}", tensor, reduce or "auto")
    return tensor


@contextlib.contextmanager
def observing(state: TrainingState) -> Iterator[None]:
    """Makes the model report to the active `Recording` of whichever replica runs it."""
    model = state.model
    with contextlib.ExitStack() as stack:

        def wrap(owner: Any, method: str, observe: Callable[[Recording, Any, tuple[Any, ...]], Any]) -> None:
            original = getattr(owner, method)

            @functools.wraps(original)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                result, recording = original(*args, **kwargs), current()
                return result if recording is None else observe(recording, result, (*args, *kwargs.values()))

            stack.enter_context(privates.patched(owner, method, wrapper))

        for path, layer in state.layers.items():
            wrap(layer, "call", functools.partial(_note_output, f"layer:{state.layers.portable[path]}"))
        wrap(model, "call", functools.partial(_note_output, "tap:predictions"))
        wrap(model, "compute_loss", functools.partial(_note_computed_loss, models.sums_losses(model)))
        for metric in {id(metric): metric for metric in model.metrics if metric.name == "loss"}.values():
            if isinstance(metric, keras.metrics.Mean):
                wrap(metric, "update_state", _note_tracked_loss)
        yield


def _note_output(key: str, recording: Recording, output: Any, arguments: Any) -> Any:
    recording.note(key, output)
    return output


def _note_computed_loss(summed: bool, recording: Recording, loss: Any, arguments: Any) -> Any:
    if not recording.in_step_graph() or not tf.is_tensor(loss):
        return loss
    recording.computed_losses.append(loss)
    if recording.loss_weight is None or summed:
        return loss

    # Keras divides each replica's mean by the number of replicas, which is wrong for uneven shares. Only the
    # gradient is put right, since the loss tracker weighs the value by its rows already.
    @tf.custom_gradient
    def weighted(value: tf.Tensor) -> tuple[tf.Tensor, Any]:
        return tf.identity(value), lambda upstream: upstream * tf.cast(recording.loss_weight, upstream.dtype)

    return weighted(loss)


def _note_tracked_loss(recording: Recording, result: Any, arguments: tuple[Any, ...]) -> Any:
    if recording.in_step_graph():
        recording.tracked_losses.append(arguments[0])
    return result


def loss_of(recording: Recording, logs: Any, replicas: int) -> tf.Tensor | None:
    """Returns the mean loss of one replica's rows, by the most direct evidence that the step gave."""
    tapped = recording.values.get("tap:loss")
    if tapped is not None:
        loss, factor = tapped[0], replicas if tapped[1] == "sum" else 1
    elif len(recording.computed_losses) == 1 or (recording.computed_losses and not recording.tracked_losses):
        loss, factor = recording.computed_losses[-1], replicas
    elif recording.tracked_losses:
        loss, factor = recording.tracked_losses[-1], 1
    elif isinstance(logs, dict) and logs.get("loss") is not None:
        loss, factor = logs["loss"], 1
    else:
        return None
    loss = tf.cast(loss, tf.float64 if getattr(loss, "dtype", None) == tf.float64 else tf.float32)
    if loss.shape.rank != 0:
        loss = tf.reduce_sum(loss) / tf.cast(tf.maximum(tf.size(loss), 1), loss.dtype)
    return loss if factor == 1 else loss * factor
