"""TensorBoard event files, written and read without TensorBoard."""

from __future__ import annotations

import collections
import functools
import os
import socket
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.summary_pb2 import Summary
from tensorflow.core.util.event_pb2 import Event

from tf_hooks.common import checks, files, log
from tf_hooks.common.best_effort import BestEffort

KINDS = ("scalar", "histogram", "image")
#: Values by name and step.
Curves = dict[str, dict[int, float]]
_START = tf.compat.v1.SessionLog.START
#: In a value's `node_name`, which TensorBoard ignores: that it is a summary, and no result of an evaluation.
SUMMARY_MARK = "tf_hooks summary"
_BUCKETS = 30
_MAX_IMAGES = 3
# A store that hangs must not fill the memory.
_MOST_WAITING = 100_000
_LARGEST_UPLOAD = 4 * 2**20
_writers: weakref.WeakSet[EventWriter] = weakref.WeakSet()


class EventWriter:
    """Appends events to a new file in `directory`. An event that cannot be written is dropped, with one warning.

    Events wait in memory until `flush` or `close`, which any thread may call. On an object store, each flush uploads
    the whole file again.

    A run keeps one writer per folder, since TensorBoard follows only the newest file there.

    Args:
        directory: The folder.
        resumed_at: The step that the run started from. Readers then drop what earlier runs wrote about later
            steps, so a curve never doubles back.
        started: When the run started, if that was before now.
        publish: Gets the step and the scalars of each event that is given to `write_event`.
    """

    def __init__(
        self,
        directory: str,
        resumed_at: int | None = None,
        started: float | None = None,
        publish: Callable[[int, dict[str, float]], None] = lambda step, scalars: None,
    ) -> None:
        self.directory = directory
        self._publish = publish
        self._path = ""
        self._best_effort = BestEffort(f"summaries to {directory}")
        self._records: tf.io.TFRecordWriter | None = None
        self._restart: Event | None = None
        if resumed_at is not None:
            self._restart = Event(wall_time=started or time.time(), step=resumed_at + 1, session_log={"status": _START})
        self._waiting: collections.deque[bytes] = collections.deque(maxlen=_MOST_WAITING)
        self._flushing = threading.Lock()
        self._bytes_in_the_file = 0
        self._write([])
        _writers.add(self)

    def write_event(self, event: Event) -> None:
        """Takes an `Event` proto."""
        self._publish(event.step, scalars_among(event.summary.value))
        self._waiting.append(event.SerializeToString())

    def write_values(self, step: int, values: list[Any]) -> None:
        """Takes `Summary.Value` protos."""
        event = Event(wall_time=time.time(), step=step, summary=Summary(value=values))
        self._waiting.append(event.SerializeToString())

    def flush(self) -> None:
        with self._flushing:
            events = [self._waiting.popleft() for _ in range(len(self._waiting))]
            if events:
                self._write(events)

    def close(self) -> None:
        self.flush()
        with self._flushing:
            self._close_the_file()

    def _write(self, events: list[bytes]) -> None:
        with self._best_effort:
            if self._records is not None and files.is_local(self._path) and not files.exists(self._path):
                log.warn(f"The summaries in {self.directory} were deleted during the run. They go on in a new file.")
                self._close_the_file()
            if self._records is None:
                self._start_file(events)
            else:
                self._append(events)
        is_full = not files.is_local(self.directory) and self._bytes_in_the_file > _LARGEST_UPLOAD
        # After a failure the file may end in half a record, which no reader gets past. The next event starts another.
        if self._best_effort.failed or is_full:
            self._close_the_file()

    def _start_file(self, events: list[bytes]) -> None:
        files.gfile.makedirs(self.directory)
        # Readers go by the order of file names, so a later file must sort later even within a second.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        name = f"events.out.tfevents.{seconds}.{nanoseconds:09d}.{socket.gethostname()}.{uuid.uuid4().hex[:6]}"
        path = self._path = files.join(self.directory, name)
        head = [Event(wall_time=time.time(), file_version="brain.Event:2")]
        if self._restart is not None:
            head.append(self._restart)
        try:
            self._records = tf.io.TFRecordWriter(path)
            self._append([*(event.SerializeToString() for event in head), *events])
        except files.STORAGE_ERRORS:
            self._close_the_file()
            files.discard(path)
            raise
        self._restart = None

    def _append(self, events: list[bytes]) -> None:
        assert self._records is not None
        for event in events:
            self._records.write(event)
            self._bytes_in_the_file += len(event)
        self._records.flush()

    def _close_the_file(self) -> None:
        records, self._records, self._bytes_in_the_file = self._records, None, 0
        if records is not None:
            with self._best_effort:
                records.close()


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
    return [Summary.Value(tag=name, simple_value=float(array.item()), node_name=SUMMARY_MARK)]


def _is_scalar(value: Summary.Value) -> bool:
    return bool(value.HasField("simple_value") or value.metadata.plugin_data.plugin_name == "scalars")


def _number(value: Summary.Value) -> float:
    return float(value.simple_value if value.HasField("simple_value") else tf.make_ndarray(value.tensor))


def scalars_among(values: Iterable[Summary.Value]) -> dict[str, float]:
    return {value.tag: _number(value) for value in values if _is_scalar(value)}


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


def read_events(directory: str) -> Iterator[Event]:
    """Yields a folder's events, oldest file first, up to where a writer has got."""
    for writer in list(_writers):
        if os.path.abspath(writer.directory) == os.path.abspath(directory):
            writer.flush()
    for name in files.names_in(directory):
        if "tfevents" in name:
            path = files.join(directory, name)
            yield from map(Event.FromString, files.retried(f"read {path}", functools.partial(_records_in, path)))


def _records_in(path: str) -> list[bytes]:
    records: list[bytes] = []
    try:
        records.extend(tf.data.TFRecordDataset(path).as_numpy_iterator())
    except tf.errors.DataLossError:
        pass
    except tf.errors.NotFoundError:
        if files.exists(path):
            raise
    return records


def _scalars_in(directory: str) -> list[tuple[Event, Summary.Value]]:
    """Leaves out those of steps that a later run has gone back over."""
    kept: list[tuple[Event, Summary.Value]] = []
    for event in read_events(directory):
        if event.session_log.status == _START:
            # An older file can belong to the run that started here, such as that of a writer of the user's.
            kept = [(old, value) for old, value in kept if old.step < event.step or old.wall_time > event.wall_time]
        kept += [(event, value) for value in event.summary.value if _is_scalar(value)]
    return kept


def read_scalars(directory: str) -> dict[int, dict[str, float]]:
    """Returns a folder's scalars by step; where a step was written twice, the later value counts.

    Where evaluation results and summaries share a name, such as `loss`, it stands for the results alone.
    """
    kept = _scalars_in(directory)
    results = {value.tag for _, value in kept if value.node_name != SUMMARY_MARK}
    scalars: dict[int, dict[str, float]] = {}
    for event, value in kept:
        if value.node_name != SUMMARY_MARK or value.tag not in results:
            scalars.setdefault(event.step, {})[value.tag] = _number(value)
    return dict(sorted(scalars.items()))


def read_curves(directory: str) -> tuple[Curves, Curves]:
    """Returns a folder's summaries, and its evaluation results."""
    kept = _scalars_in(directory)
    unmarked = {value.tag for _, value in kept if value.node_name != SUMMARY_MARK}
    # Summaries had no mark in version 0.1.
    has_marks = unmarked.isdisjoint(("learning_rate", "global_step/sec"))
    summaries: Curves = {}
    results: Curves = {}
    for event, value in kept:
        is_result = has_marks and value.node_name != SUMMARY_MARK and value.HasField("simple_value")
        (results if is_result else summaries).setdefault(value.tag, {})[event.step] = _number(value)
    return summaries, results
