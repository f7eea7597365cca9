"""Health pills as a stream of `Event` protos."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_hooks.common import checks, log
from tf_hooks.health.alerts import NumericsAlert

DEFAULT_DEVICE = "/job:localhost/replica:0/task:0/cpu:0"
PILL_SUFFIX = ":DebugNumericSummary"
_PILL_LENGTH, _NAN, _NEG_INF, _POS_INF = 14, 2, 3, 7


def _json_field(text: str | bytes, key: str) -> Any:
    try:
        return json.loads(text)[key]
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


class DebuggerDataStreamHandler:
    """Takes health pills as a stream of `Event` protos, passes them on, and tells you of each bad one.

    ```python
    class Keep(list):
        write_event = list.append


    event = tf.compat.v1.Event()
    pill = tf.make_tensor_proto(tf_hooks.health_pill([float("nan")]).to_array())
    event.summary.value.add(node_name="Add:0:DebugNumericSummary", tensor=pill)
    tf_hooks.DebuggerDataStreamHandler(Keep(), print).on_value_event(event)
    ```

    Args:
        events_writer_manager: Its `write_event` gets each event that holds a pill.
        numerics_alert_callback: Gets a `NumericsAlert` for each pill that counts a NaN or an Inf.

    Raises:
        TypeError: If the writer has no `write_event`.
    """

    def __init__(
        self, events_writer_manager: Any, numerics_alert_callback: Callable[[NumericsAlert], Any] | None = None
    ) -> None:
        if not callable(getattr(events_writer_manager, "write_event", None)):
            raise TypeError(
                f"events_writer_manager must have a write_event method. Received: {events_writer_manager!r}."
            )
        self._writer = events_writer_manager
        self._callback = checks.function("numerics_alert_callback", numerics_alert_callback, optional=True)
        self._step: int | None = None
        self._stand_in = 0

    def on_core_metadata_event(self, event: Any) -> None:
        """Takes the step of the events that follow.

        Args:
            event: Its JSON message has that step as `session_run_index`.
        """
        index = _json_field(event.log_message.message, "session_run_index")
        self._step = index if type(index) is int and 0 <= index < 2**63 else None

    def on_value_event(self, event: Any) -> None:
        """Handles an event whose summary value is a pill, and passes over any other.

        Args:
            event: A `tf.compat.v1.Event`.
        """
        values = [value for value in event.summary.value if value.node_name.endswith(PILL_SUFFIX)]
        pills = [(value, _read_pill(value)) for value in values]
        pills = [(value, pill) for value, pill in pills if pill is not None]
        if not pills:
            return
        if self._step is None:
            # The time keeps such events in order, also across restarts.
            self._stand_in = max(self._stand_in + 1, int(time.time() * 1e6))
        event.step = self._stand_in if self._step is None else self._step
        self._writer.write_event(event)
        for value, pill in pills:
            counts = [int(pill[index]) if 0 < pill[index] < 2**63 else 0 for index in (_NAN, _NEG_INF, _POS_INF)]
            if self._callback is not None and any(counts):
                device = _json_field(value.metadata.plugin_data.content, "device") or DEFAULT_DEVICE
                self._callback(
                    NumericsAlert(device, value.node_name.removesuffix(PILL_SUFFIX), event.wall_time, *counts)
                )


def _read_pill(value: Any) -> Any:
    shape = [dimension.size for dimension in value.tensor.tensor_shape.dim]
    if len(shape) == 1 and _PILL_LENGTH <= shape[0] < 512 and value.tensor.dtype != tf.string.as_datatype_enum:
        try:
            return tf.make_ndarray(value.tensor)
        except (TypeError, ValueError):
            pass
    log.event(f"Passing over {value.node_name!r}: a health pill is at least {_PILL_LENGTH} numbers, not shape {shape}.")
    return None
