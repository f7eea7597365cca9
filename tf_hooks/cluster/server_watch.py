"""The chief's care for the other tasks: it notices a lost server, and tells every task when the job has ended."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Protocol

import tensorflow as tf

from tf_hooks.cluster import addresses, run_config
from tf_hooks.cluster.run_config import RunConfig
from tf_hooks.cluster.server_cluster import Member
from tf_hooks.cluster.task_notes import Line
from tf_hooks.common import exit_status, exit_timer, log, threads

_PROBE_SECS, _SILENT_SECS, _FAREWELL_SECS, _SHUTDOWN_SECS = 1.0, 15.0, 5.0, 20.0
# A lost server makes the training thread raise, unless that is stuck. It has this long.
_RAISE_SECS = 4.0
_GRPC_OPTIONS = "TF_GRPC_DEFAULT_OPTIONS"


def drop_silent_connections() -> None:
    """Comes before TensorFlow connects. It tells every task of each new function, and would wait for a frozen one."""
    options = {
        "grpc.keepalive_time_ms": _SILENT_SECS / 3,
        "grpc.keepalive_timeout_ms": _SILENT_SECS,
        "grpc.http2.ping_timeout_ms": _SILENT_SECS,
        # This is also how long a new connection may take.
        "grpc.min_reconnect_backoff_ms": _SILENT_SECS / 5,
    }
    given = os.environ.get(_GRPC_OPTIONS, "")
    ours = [f"{name}={1000 * secs:.0f}" for name, secs in options.items() if name not in given]
    os.environ[_GRPC_OPTIONS] = ",".join(filter(None, [given, *ours]))


class Listener(Protocol):
    """An open run."""

    def hear_of_signal(self, number: int) -> None: ...

    def hear_of_a_lost_server(self, reason: str) -> None: ...


class ServerWatch:
    """It lasts as long as the process."""

    def __init__(self, config: RunConfig, members: list[Member]) -> None:
        self.config, self._others = config, members[1:]
        self.worker_names = [one.name for one in members if one.job == "worker"]
        self._servers = [one for one in members if one.job == "ps"]
        self.server_names = [one.name for one in self._servers]
        self._listeners: list[Listener] = []
        self._loss = ""
        self._is_lost, self._ending = threading.Event(), threading.Lock()
        self._last_run_failed = False
        atexit.register(self._end_the_job)

    def start(self) -> None:
        """Comes once TensorFlow has reached every task."""
        for server in self._servers:
            threads.start(f"watch of {server.name}", functools.partial(self._watch, server))
        for worker in (one for one in self._others if one.job == "worker"):
            threads.start(f"line to {worker.name}", functools.partial(self._keep_in_touch, worker))

    def _keep_in_touch(self, worker: Member) -> None:
        """A task hangs up if it gets pings and has nothing to say, as it would during a long step."""
        while True:
            with contextlib.suppress(tf.errors.OpError):
                line = Line(worker.job, worker.number, worker.address, _SILENT_SECS)
                while True:
                    line.signal_received()
                    time.sleep(2 * _PROBE_SECS)
            time.sleep(_PROBE_SECS)

    @property
    def has_a_run(self) -> bool:
        return bool(self._listeners)

    @contextlib.contextmanager
    def telling(self, listener: Listener) -> Iterator[None]:
        self._listeners.append(listener)
        self._last_run_failed = True
        try:
            yield
            self._last_run_failed = False
        except SystemExit as leaving:
            self._last_run_failed = bool(leaving.code)
            raise
        finally:
            self._listeners.remove(listener)

    def loss_behind(self, error: BaseException) -> str | None:
        """Returns words for a lost server, if that has caused the error."""
        if isinstance(error, (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError)):
            for server in self._servers:
                if not addresses.answers(addresses.endpoint(server.address)):
                    return _gone(server)
            self._is_lost.wait(3 * _PROBE_SECS)
        return self._loss or None

    def _watch(self, server: Member) -> None:
        with contextlib.suppress(tf.errors.OpError):
            line = Line(server.job, server.number, server.address, _SILENT_SECS)
            while True:
                number = line.signal_received()
                for listener in list(self._listeners) if number else ():
                    listener.hear_of_signal(number)
                time.sleep(_PROBE_SECS)
        if not self._ending.locked() and not self._is_lost.is_set():
            self._give_up(server)

    def _give_up(self, server: Member) -> None:
        self._loss = _gone(server)
        self._is_lost.set()
        time.sleep(_RAISE_SECS)
        self._tell_all(self.config.restart_exit_status)
        for listener in self._listeners[:1]:
            listener.hear_of_a_lost_server(self._loss)
            return
        with log.context(run_config.task_name(self.config)):
            log.event(f"{self._loss} Exiting with status {self.config.restart_exit_status}.")
        exit_timer.exit_now(self.config.restart_exit_status)

    def _end_the_job(self) -> None:
        error = getattr(sys, "last_value", None)
        if error is not None and self.loss_behind(error):
            exit_status.use_if_uncaught(error, self.config.restart_exit_status)
        has_failed = error is not None or self._last_run_failed
        status = self.config.restart_exit_status if has_failed else 0
        if not self._tell_all(status):
            # As Python shuts down, TensorFlow talks to every task, and would wait for one that is frozen.
            exit_timer.arm(self, _SHUTDOWN_SECS, status)

    def _tell_all(self, status: int) -> bool:
        """Returns whether each task has answered."""
        told = []

        def tell(task: Member) -> None:
            with contextlib.suppress(tf.errors.OpError):
                if addresses.answers(addresses.endpoint(task.address)):
                    Line(task.job, task.number, task.address, _FAREWELL_SECS).tell_to_exit(status)
                told.append(task)

        if self._ending.acquire(blocking=False):
            deadline = time.monotonic() + _FAREWELL_SECS
            for thread in [threads.start("farewell", functools.partial(tell, task)) for task in self._others]:
                thread.join(max(0.0, deadline - time.monotonic()))
        return len(told) == len(self._others)


def _gone(server: Member) -> str:
    return f"{server.name} is gone: its process has ended, is frozen or cannot be reached."
