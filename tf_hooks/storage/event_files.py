"""TensorBoard event files, written and read without TensorBoard."""

from __future__ import annotations

import collections
import functools
import os
import pathlib
import socket
import tempfile
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator

import tensorflow as tf
from tensorflow.core.framework.summary_pb2 import Summary
from tensorflow.core.util.event_pb2 import Event

from tf_hooks.common import log, threads
from tf_hooks.storage import files, summary_values, urls
from tf_hooks.storage.best_effort import BestEffort

#: Values by name and step.
Curves = dict[str, dict[int, float]]
_START = tf.compat.v1.SessionLog.START
FLUSH_SECS, REMOTE_FLUSH_SECS = 10.0, 120.0
# A store that hangs must not fill the memory.
_MOST_WAITING = 100_000
_LONGEST_WAIT_SECS = 10.0
_LARGEST_UPLOAD, _MOST_BYTES_BEHIND = 2**20, 2**26
_writers: weakref.WeakSet[EventWriter] = weakref.WeakSet()


class _EventFile:
    """A disk's is closed after each write, since a mounted store shows a file to other machines only then."""

    def __init__(self, folder: str) -> None:
        # Readers go by the order of file names, so a later file must sort later even within a second.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        name = f"events.out.tfevents.{seconds}.{nanoseconds:09d}.{socket.gethostname()}.{uuid.uuid4().hex[:6]}"
        self.path = files.join(folder, name)
        self.can_append = files.abilities(folder).append
        #: All that a store is to have, and how much of that it has.
        self._content, self._uploaded = bytearray(), 0

    @property
    def is_behind(self) -> bool:
        return self._uploaded < len(self._content)

    @property
    def is_full(self) -> bool:
        return self._uploaded > _LARGEST_UPLOAD and not self.is_behind

    def add(self, records: list[bytes]) -> None:
        """On a store, what a failure leaves unwritten goes up with the next records."""
        with tempfile.TemporaryDirectory() as scratch:
            framed = pathlib.Path(scratch, "records")
            with tf.io.TFRecordWriter(str(framed)) as writer:
                for record in records:
                    writer.write(record)
            content = framed.read_bytes()
        if self.can_append:
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            with open(self.path, "ab") as file:
                file.write(content)
            return
        if len(self._content) - self._uploaded < _MOST_BYTES_BEHIND:
            self._content += content
        files.write(self.path, bytes(self._content))
        self._uploaded = len(self._content)


class EventWriter:
    """Appends events to a new file in `directory`. An event that cannot be written is dropped, with one warning.

    Events wait in memory until `flush` or `close`, which any thread may call. Those write on a thread of their own, so
    a folder that hangs holds the caller up only once, and briefly. On an object store, each flush uploads the whole
    file again, and so what an outage has held back.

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
        self._best_effort = BestEffort(
            f"summaries to {directory}", "is lost" if files.is_local(directory) else "waits in memory"
        )
        self._file: _EventFile | None = None
        self._restart: Event | None = None
        if resumed_at is not None:
            self._restart = _restart_after(resumed_at, started or time.time())
        self._waiting: collections.deque[bytes] = collections.deque(maxlen=_MOST_WAITING)
        self._flushing = threading.Lock()
        self._hung: threading.Thread | None = None
        files.require_access(directory)
        self._aside(lambda: self._write([]))
        _writers.add(self)

    @property
    def flush_secs(self) -> float:
        """How often to flush it."""
        return FLUSH_SECS if self._file is None or self._file.can_append else REMOTE_FLUSH_SECS

    def write_event(self, event: Event) -> None:
        """Takes an `Event` proto."""
        self._publish(event.step, summary_values.scalars_among(event.summary.value))
        self._waiting.append(event.SerializeToString())

    def go_back_to(self, step: int) -> None:
        """Has readers drop what has been written about later steps."""
        self._waiting.append(_restart_after(step, time.time()).SerializeToString())

    def write_values(self, step: int, values: list[Summary.Value]) -> None:
        event = Event(wall_time=time.time(), step=step, summary=Summary(value=values))
        self._waiting.append(event.SerializeToString())

    def flush(self, *, wait: bool = True) -> None:
        """Writes the events that are waiting.

        Args:
            wait: Whether to wait for that.
        """
        if self._waiting or self.is_behind or (wait and self._flushing.locked()):
            self._aside(self._write_what_waits, wait=wait)

    def close(self) -> None:
        self.flush()

    def catch_up(self) -> None:
        """Uploads what an outage has held back, and raises if the store is still down."""
        with self._flushing:
            if self._file is not None and self._file.is_behind:
                self._file.add([])

    @property
    def is_behind(self) -> bool:
        """Whether a store lacks events that have been flushed."""
        file = self._file
        return file is not None and file.is_behind

    def _aside(self, action: Callable[[], None], *, wait: bool = True) -> None:
        def act() -> None:
            with self._flushing:
                action()

        if (self._hung is not None and self._hung.is_alive()) or (not wait and self._flushing.locked()):
            return
        thread = threads.start("summaries", act)
        thread.join(_LONGEST_WAIT_SECS if wait else 0)
        if wait and thread.is_alive():
            self._hung = thread
            log.event(f"A write of summaries to {self.directory} has hung. Training goes on, and later ones wait.")

    def _write_what_waits(self) -> None:
        events = [self._waiting.popleft() for _ in range(len(self._waiting))]
        if events or self.is_behind:
            self._write(events)

    def _write(self, events: list[bytes]) -> None:
        with self._best_effort:
            if self._file is not None and self._file.can_append and not files.exists(self._file.path):
                log.warn(f"The summaries in {self.directory} were deleted during the run. They go on in a new file.")
                self._file = None
            if self._file is None or self._file.is_full:
                self._start_file(events)
            else:
                self._file.add(events)
        # After a failure the file may end in half a record, which no reader gets past. The next event starts another.
        if self._best_effort.failed and self._file is not None and self._file.can_append:
            self._file = None

    def _start_file(self, events: list[bytes]) -> None:
        head = [Event(wall_time=time.time(), file_version="brain.Event:2"), *filter(None, [self._restart])]
        file = self._file = _EventFile(self.directory)
        if not file.can_append:
            self._restart = None
        try:
            file.add([*(event.SerializeToString() for event in head), *events])
        except OSError:
            if file.can_append:
                files.discard(file.path)
            raise
        self._restart = None


def _restart_after(step: int, wall_time: float) -> Event:
    return Event(wall_time=wall_time, step=step + 1, session_log={"status": _START})


def read_events(directory: str) -> Iterator[Event]:
    """Yields a folder's events, oldest file first, up to where a writer has got."""
    for writer in list(_writers):
        if urls.canonical(writer.directory) == urls.canonical(directory):
            writer.flush()
    for name in files.names_in(directory):
        if "tfevents" in name:
            path = files.join(directory, name)
            yield from map(Event.FromString, files.retried(f"read {path}", functools.partial(_records_in, path)))


def _records_in(path: str) -> list[bytes]:
    records: list[bytes] = []
    try:
        with files.local_copy(path) as copy:
            records.extend(tf.data.TFRecordDataset(copy).as_numpy_iterator())
    except tf.errors.DataLossError:
        pass
    except (tf.errors.NotFoundError, FileNotFoundError):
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
        kept += [(event, value) for value in event.summary.value if summary_values.is_scalar(value)]
    return kept


def read_scalars(directory: str, *, only_comparable: bool = False) -> dict[int, dict[str, float]]:
    """Returns a folder's scalars by step; where a step was written twice, the later value counts.

    Where evaluation results and summaries share a name, such as `loss`, it stands for the results alone.

    Args:
        directory: The folder.
        only_comparable: Leaves out the results on other data than the latest are on, which their descriptions tell.
    """
    kept = _scalars_in(directory)
    if only_comparable:
        described = [value.metadata.summary_description for _, value in kept if value.HasField("simple_value")]
        latest = next(filter(None, reversed(described)), "")
        kept = [(event, value) for event, value in kept if value.metadata.summary_description in ("", latest)]
    results = {value.tag for _, value in kept if value.node_name != summary_values.MARK}
    scalars: dict[int, dict[str, float]] = {}
    for event, value in kept:
        if value.node_name != summary_values.MARK or value.tag not in results:
            scalars.setdefault(event.step, {})[value.tag] = summary_values.number_in(value)
    return dict(sorted(scalars.items()))


def read_curves(directory: str) -> tuple[Curves, Curves]:
    """Returns a folder's summaries, and its evaluation results."""
    kept = _scalars_in(directory)
    unmarked = {value.tag for _, value in kept if value.node_name != summary_values.MARK}
    # Summaries had no mark in version 0.1.
    has_marks = unmarked.isdisjoint(("learning_rate", "global_step/sec"))
    curves: Curves = {}
    results: Curves = {}
    for event, value in kept:
        is_result = has_marks and value.node_name != summary_values.MARK and value.HasField("simple_value")
        (results if is_result else curves).setdefault(value.tag, {})[event.step] = summary_values.number_in(value)
    return curves, results
