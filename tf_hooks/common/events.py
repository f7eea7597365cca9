"""TensorBoard event files, written and read without TensorBoard."""

from __future__ import annotations

import socket
import time
import uuid
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_hooks.common import checks, files

Event = tf.compat.v1.Event
Summary = tf.compat.v1.Summary

KINDS = ("scalar", "histogram", "image")
_START = tf.compat.v1.SessionLog.START
_BUCKETS = 30
_MAX_IMAGES = 3


class EventWriter:
    """Appends events to a new file in `directory`.

    With `resumed_at`, readers drop what earlier files hold about later steps, so a curve never doubles back.
    """

    def __init__(self, directory: str, resumed_at: int | None = None) -> None:
        files.gfile.makedirs(directory)
        # Readers go by the order of file names, so a later file must sort later even within a second.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        name = f"events.out.tfevents.{seconds}.{nanoseconds:09d}.{socket.gethostname()}.{uuid.uuid4().hex[:6]}"
        self._records = tf.io.TFRecordWriter(files.join(directory, name))
        self.write_event(Event(wall_time=time.time(), file_version="brain.Event:2"))
        if resumed_at is not None:
            self.write_event(Event(wall_time=time.time(), step=resumed_at + 1, session_log={"status": _START}))
        self.flush()

    def write_event(self, event: Any) -> None:
        self._records.write(event.SerializeToString())

    def write_values(self, step: int, values: list[Any]) -> None:
        self.write_event(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))
        self.flush()

    def flush(self) -> None:
        self._records.flush()

    def close(self) -> None:
        self._records.close()


def summary_values(name: str, value: Any, kind: str | None = None) -> list[Any]:
    """Returns `value` as summaries: by default a scalar for one number, else a histogram."""
    array = np.asarray(value.values if isinstance(value, tf.IndexedSlices) else value)
    if array.dtype.kind in "OSU":
        raise ValueError(f"The summary {name!r} must be numeric. Received: {value!r}.")
    kind = checks.one_of("kind", kind or ("scalar" if array.size == 1 else "histogram"), KINDS)
    if kind == "image":
        return _images(name, array)
    if kind == "histogram":
        return [Summary.Value(tag=name, histo=_histogram(array))]
    if array.size != 1:
        raise ValueError(f"The scalar summary {name!r} has shape {array.shape}. Write it as a histogram.")
    return [Summary.Value(tag=name, simple_value=float(array.item()))]


def _histogram(array: np.ndarray) -> Any:
    values = array.astype(np.float64).ravel()
    values = values[np.isfinite(values)]
    if not values.size:
        return tf.compat.v1.HistogramProto(bucket_limit=[0], bucket=[0])
    low, high = values.min(), values.max()
    counts, edges = np.histogram(values, np.linspace(low, high, _BUCKETS + 1 if high > low else 2))
    return tf.compat.v1.HistogramProto(
        min=low,
        max=high,
        num=values.size,
        sum=values.sum(),
        sum_squares=values @ values,
        bucket_limit=edges[1:],
        bucket=counts,
    )


def _images(name: str, array: np.ndarray) -> list[Any]:
    shape = array.shape
    if array.ndim == 2 or (array.ndim == 3 and shape[-1] > 4):
        array = array[..., None]
    if array.ndim == 3:
        array = array[None]
    if array.ndim != 4 or array.shape[-1] not in (1, 3, 4):
        raise ValueError(
            f"The image summary {name!r} has shape {shape}. Give it as (images, height, width, 1, 3 or 4)."
        )
    array = array[:_MAX_IMAGES]
    if array.dtype != np.uint8:
        array = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
        low, high = array.min(initial=0), array.max(initial=1)
        array = np.round(255 * (array - low) / (high - low)).astype(np.uint8)
    return [
        Summary.Value(
            tag=name if index == 0 else f"{name}/{index}",
            image=Summary.Image(
                height=image.shape[0],
                width=image.shape[1],
                colorspace=image.shape[2],
                encoded_image_string=tf.io.encode_png(image).numpy(),
            ),
        )
        for index, image in enumerate(array)
    ]


def read_events(directory: str) -> Iterator[Any]:
    """Yields a folder's events, oldest file first, up to where a writer has got."""
    for name in files.names_in(directory):
        if "tfevents" not in name:
            continue
        try:
            for record in tf.data.TFRecordDataset(files.join(directory, name)).as_numpy_iterator():
                yield Event.FromString(record)
        except (tf.errors.DataLossError, tf.errors.NotFoundError):
            continue


def read_scalars(directory: str) -> dict[int, dict[str, float]]:
    """Returns a folder's scalars by step; where a step was written twice, the later value counts."""
    scalars: dict[int, dict[str, float]] = {}
    for event in read_events(directory):
        if event.session_log.status == _START:
            scalars = {step: values for step, values in scalars.items() if step < event.step}
        for value in event.summary.value:
            if value.HasField("simple_value"):
                scalars.setdefault(event.step, {})[value.tag] = value.simple_value
            elif value.metadata.plugin_data.plugin_name == "scalars":
                scalars.setdefault(event.step, {})[value.tag] = float(tf.make_ndarray(value.tensor))
    return dict(sorted(scalars.items()))
