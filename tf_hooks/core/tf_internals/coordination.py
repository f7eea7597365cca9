"""The key-value store that TensorFlow keeps for a multi-worker job."""

from __future__ import annotations

import functools
import itertools
import queue
import threading
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from tf_hooks.common import threads

# A process answers this from a thread of gRPC's, so only one that is frozen or cut off takes so long.
_PING_SECS = 15
_WORDS_AT_ONCE = 2**21


def rank_and_size(strategy: tf.distribute.Strategy) -> tuple[int, int]:
    """Returns this worker's number and how many workers train together."""
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return 0, 1
    extended = strategy.extended
    return int(extended._id_in_cluster), int(extended._num_workers)


def ordering_tokens(strategy: tf.distribute.Strategy) -> list[tf.Tensor]:
    """Returns the handles that a strategy's collective ops take to stay in order. They stand for no state."""
    reducers = [getattr(strategy.extended, name, None) for name in ("_cross_device_ops", "_host_cross_device_ops")]
    tokens = [launcher._ordering_token for reducer in reducers for launcher in getattr(reducer, "_launchers", ())]
    return [token.handle for token in tokens if token is not None]


def _tasks(strategy: tf.distribute.Strategy) -> list[tuple[str, int]]:
    cluster = strategy.extended._cluster_spec
    jobs = [job for job in ("chief", "worker") if job in cluster.jobs]
    return [(job, index) for job in jobs for index in cluster.task_indices(job)]


def task_names(strategy: tf.distribute.Strategy) -> list[str]:
    """Returns names such as `worker-1`, by rank."""
    return [f"{job}-{index}" for job, index in _tasks(strategy)]


def abort_collectives(reason: str) -> None:
    """Makes every collective op of this process raise, now and from now on."""
    context.context().abort_collective_ops(tf.errors.UNAVAILABLE, reason)


class CoordinationMailbox:
    """Messages between the workers of one run, kept by the first worker's process.

    A write to a frozen process never returns, so a thread of the mailbox's does the writing.
    """

    # Every worker opens the same runs. Each has keys of its own, so none finds what a failed one has left.
    _serials = itertools.count()

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy = strategy
        self.rank, self.size = rank_and_size(strategy)
        self.names = task_names(strategy)
        self._devices = [f"/job:{job}/replica:0/task:{index}" for job, index in _tasks(strategy)]
        self._prefix = f"tf_hooks/{next(self._serials)}/"
        self._rounds = itertools.count()
        self._writes: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._failure: tf.errors.OpError | None = None
        threads.start("mailbox", self._write_in_order)

    def _write_in_order(self) -> None:
        for write in iter(self._writes.get, None):
            try:
                write()
            except tf.errors.OpError as error:
                self._failure = error

    def next_round(self) -> int:
        return next(self._rounds)

    def put(self, key: str, value: str) -> None:
        self._writes.put(functools.partial(context.context().set_config_key_value, self._prefix + key, value))

    def delete(self, key: str) -> None:
        self._writes.put(functools.partial(context.context().delete_config_key_value, self._prefix + key))

    def get(self, key: str, timeout_secs: float) -> str | None:
        """Returns None if nothing has come in time."""
        try:
            return str(context.context().get_config_key_value(self._prefix + key, max(1, int(1000 * timeout_secs))))
        except tf.errors.DeadlineExceededError:
            if self._failure is not None:
                raise self._failure from None
            return None

    def broadcast(self, content: bytes | None, length: int) -> bytes:
        words = np.zeros(-(-length // 8), np.int64)
        if content is not None:
            words.view(np.uint8)[:length] = np.frombuffer(content, np.uint8)
        for start in range(0, len(words), _WORDS_AT_ONCE):
            piece = words[start : start + _WORDS_AT_ONCE]
            with tf.device("CPU:0"):
                piece[:] = self._strategy.reduce("SUM", tf.constant(piece), axis=None)
        return words.view(np.uint8)[:length].tobytes()

    def is_gone(self, rank: int) -> bool:
        try:
            context.context().check_collective_ops_peer_health(self._devices[rank], timeout_in_ms=1000 * _PING_SECS)
        except (tf.errors.UnavailableError, tf.errors.FailedPreconditionError, tf.errors.DeadlineExceededError):
            return True
        return False

    def close(self, wait_secs: float) -> None:
        """Waits for what has been put to arrive, since the process may end next."""
        arrived = threading.Event()
        self._writes.put(arrived.set)
        self._writes.put(None)
        arrived.wait(wait_secs)
