"""The checkpoints that are on their way to a folder, one after another on one thread."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tf_hooks.checkpoints import frozen_weights
from tf_hooks.checkpoints.store import CheckpointStore, Keep
from tf_hooks.common import log
from tf_hooks.core.api.state import Snapshot, Values

# What may wait in memory for a slow store, beside the latest snapshot.
_MOST_WAITING_BYTES, _MOST_WAITING = 2**28, 100
_POLL_SECS = 0.05


class Written(NamedTuple):
    prefix: str
    #: Without any outage of the store.
    secs: float


@dataclasses.dataclass(eq=False)
class Write:
    snapshot: Snapshot
    bytes: int
    future: concurrent.futures.Future[Written] = dataclasses.field(init=False)
    #: Is set once the snapshot's memory has been freed.
    has_let_go: threading.Event = dataclasses.field(default_factory=threading.Event)

    def let_go(self) -> None:
        self.snapshot.values.clear()
        self.has_let_go.set()


class WriteQueue:
    """
    Args:
        store: The folder.
        keep_max: That of the store, which would at once delete any older checkpoints.
        announce: Is called on the thread with each checkpoint's prefix and step, once that is durable.
    """

    def __init__(self, store: CheckpointStore, keep_max: int | None, announce: Callable[[str, int], None]) -> None:
        self.store, self._announce = store, announce
        self._most_waiting = min(keep_max or _MOST_WAITING, _MOST_WAITING)
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "tf_hooks-saver")
        self._writes: collections.deque[Write] = collections.deque()
        self._other_work: concurrent.futures.Future[None] | None = None
        #: The saved iterators of snapshots that were passed over. A later one may name them and not hold them.
        self._unwritten: dict[str, np.ndarray] = {}

    def __bool__(self) -> bool:
        return bool(self._writes)

    @property
    def latest_step(self) -> int:
        return self._writes[-1].snapshot.step

    @property
    def steps(self) -> set[int]:
        """Those of the checkpoints that are there, or on their way."""
        coming = {write.snapshot.step for write in self._writes}
        return coming | {one.step or 0 for one in self.store.checkpoints() if one.ours and not one.damage}

    def add(self, snapshot: Snapshot, vet: Callable[[Values], None], keep: Keep, *, again: bool) -> None:
        own = dataclasses.replace(snapshot, values=dict(snapshot.values), iterators=dict(snapshot.iterators))
        sizes = (frozen_weights.bytes_of(value) for values in own.values.values() for value in values)
        write = Write(own, sum(sizes) + sum(one.nbytes for one in own.iterators.values() if one is not None))
        write.future = self._thread.submit(self._save, write, vet, keep, again)
        self._writes.append(write)
        if snapshot.has_split_tables:
            write.has_let_go.wait()

    def also(self, action: Callable[[], None]) -> None:
        """Does something more on the thread, in its turn. It must not raise."""
        self._other_work = self._thread.submit(action)

    def _save(self, write: Write, vet: Callable[[Values], None], keep: Keep, again: bool) -> Written:
        started, snapshot = time.monotonic() - self.store.outage.secs, write.snapshot
        snapshot.iterators.update(
            {name: one for name, one in self._unwritten.copy().items() if name in snapshot.iterators}
        )
        try:
            prefix = self.store.save(snapshot, vet, keep, again=again, before_upload=write.let_go)
        finally:
            write.let_go()
        self._announce(prefix, snapshot.step)
        return Written(prefix, time.monotonic() - self.store.outage.secs - started)

    def make_room(self, *, is_urgent: bool = False) -> None:
        """Precedes a snapshot. It passes over the oldest that wait, and waits only for a write to local scratch."""
        waiting = self._waiting()
        while waiting and (
            is_urgent or len(waiting) >= self._most_waiting or sum(one.bytes for one in waiting) > _MOST_WAITING_BYTES
        ):
            self._pass_over(waiting.pop(0))
        for write in self._writes:
            if write.future.running():
                write.has_let_go.wait()

    def _waiting(self) -> list[Write]:
        """The first that is not done is as good as under way."""
        return [write for write in self._writes if not write.future.done()][1:]

    def _pass_over(self, write: Write) -> None:
        snapshot = write.snapshot
        held = {**self._unwritten, **{name: one for name, one in snapshot.iterators.items() if one is not None}}
        self._unwritten = {name: one for name, one in held.items() if name in snapshot.iterators}
        if write.future.cancel():
            self._writes.remove(write)
            write.let_go()
            snapshot.iterators.clear()
            if not self.store.outage.is_under_way:
                log.info(
                    f"Passing over the checkpoint of step {snapshot.step}, since a later one is due before its turn."
                )

    def wait(self, *, through_an_outage: bool) -> None:
        while self._writes and not self._writes[-1].future.done():
            if self.store.outage.is_under_way and not through_an_outage:
                return
            concurrent.futures.wait([self._writes[-1].future], _POLL_SECS)

    @property
    def has_a_result(self) -> bool:
        return bool(self._writes) and self._writes[0].future.done()

    def take_result(self) -> tuple[int, concurrent.futures.Future[Written]]:
        write = self._writes.popleft()
        return write.snapshot.step, write.future

    def close(self) -> None:
        self.store.outage.give_up()
        with contextlib.closing(self.store):
            if not self._writes and self._other_work is not None:
                self._other_work.result()
            self._thread.shutdown(cancel_futures=True)
