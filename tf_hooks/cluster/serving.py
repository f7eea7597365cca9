"""A worker or a parameter server: it runs what the chief sends, until the job ends."""

from __future__ import annotations

import math
import signal
import sys
import threading
import time
from typing import NoReturn

import tensorflow as tf

from tf_hooks.cluster import addresses, server_cluster, task_notes
from tf_hooks.cluster.run_config import RunConfig
from tf_hooks.cluster.server_cluster import Member
from tf_hooks.common import log

_POLL_SECS, _PROBE_SECS, _REMINDER_SECS = 0.1, 1.0, 10.0
_CHIEF_GONE_SECS, _CHIEF_EXIT_SECS = 10.0, 5.0
#: After a signal, a worker has time to end its step, and a server to give the chief its variables.
_SIGNAL_GRACE_SECS = {"worker": 2.0, "ps": 25.0}


def serve(config: RunConfig, members: list[Member], own: Member) -> NoReturn:
    """Raises `SystemExit`: with 0 if the chief has ended well, and else with the restart status or a signal's."""
    task_notes.write(task_notes.FROM_THE_TASK, 0)
    received: list[int] = []
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, frame: received.append(number))
    cluster = tf.train.ClusterSpec(server_cluster.addresses_by_job(members))
    # TensorFlow cannot stop a server, so this one is never dropped.
    _servers.append(tf.distribute.Server(cluster, own.job, own.number, protocol="grpc"))
    log.info(f"Serving at {own.address}.")
    status = _wait_for_the_end(config, _Chief(members[0], config.cluster_timeout_secs), own, received)
    sys.exit(128 + received[0] if received and status else status)


_servers: list[tf.distribute.Server] = []


def _wait_for_the_end(config: RunConfig, chief: _Chief, own: Member, received: list[int]) -> int:
    deadline = math.inf
    while (status := task_notes.read(task_notes.FROM_THE_CHIEF)) is None:
        if received and deadline == math.inf:
            task_notes.write(task_notes.FROM_THE_TASK, received[0])
            deadline = time.monotonic() + (_SIGNAL_GRACE_SECS[own.job] if chief.has_come else 0)
        if time.monotonic() > deadline:
            return config.restart_exit_status
        if chief.is_gone():
            log.event(f"{chief.name} is gone. Restart all tasks to resume.")
            return config.restart_exit_status
        time.sleep(_POLL_SECS)
    chief.wait_for_its_exit()
    return status


class _Chief:
    def __init__(self, member: Member, timeout_secs: float) -> None:
        self.name, self._address, self._timeout_secs = member.name, member.address, timeout_secs
        self.has_come = False
        self._seen_at = self._probed_at = self._reminded_at = time.monotonic()

    def wait_for_its_exit(self) -> None:
        """Its TensorFlow frees what it has on each task, and prints an error for each thing that it cannot."""
        deadline = time.monotonic() + _CHIEF_EXIT_SECS
        while time.monotonic() < deadline and addresses.answers(addresses.endpoint(self._address)):
            time.sleep(_POLL_SECS)

    def is_gone(self) -> bool:
        """Raises `TimeoutError` if it has never come."""
        now = time.monotonic()
        if now < self._probed_at + _PROBE_SECS:
            return False
        self._probed_at = now
        if addresses.answers(addresses.endpoint(self._address)):
            self.has_come, self._seen_at = True, now
        elif self.has_come:
            return now > self._seen_at + _CHIEF_GONE_SECS
        elif now > self._seen_at + self._timeout_secs:
            raise addresses.not_come(f"{self.name} at {self._address}", self._timeout_secs)
        elif now > self._reminded_at + _REMINDER_SECS:
            self._reminded_at = now
            log.info(f"Waiting for {self.name} at {self._address}.")
        return False
