"""What the training thread is doing, how long it has got nowhere, and where its time has gone."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Literal, NamedTuple

#: "workers" is a wait for their messages, and "collective" one for them in a collective op outside a step.
Kind = Literal["step", "input", "tracing", "hooks", "save", "evaluation", "workers", "collective"]
Account = Literal["steps", "start-up", "input", "saves", "evaluation", "hooks", "other workers"]

_ACCOUNTS: dict[Kind, Account] = {
    "step": "steps",
    "input": "input",
    "tracing": "start-up",
    "hooks": "hooks",
    "save": "saves",
    "evaluation": "evaluation",
    "workers": "other workers",
    "collective": "other workers",
}
_PLACES: dict[Kind, str] = {
    "step": "the step",
    "input": "the input",
    "tracing": "tracing and compiling",
    "hooks": "the code between two steps",
    "save": "a save",
    "evaluation": "an evaluation",
    "workers": "a wait for the other workers",
    "collective": "a collective op",
}
#: These take all the time that is spent inside them, whatever it is spent on.
_WHOLE_ACCOUNTS = ("saves", "evaluation")
#: The run has got further when one of these ends.
_PROGRESS = ("step", "tracing", "save")


class Whereabouts(NamedTuple):
    """Where one task is. It prints as a sentence.

    Attributes:
        task: A name such as `worker-1`; empty where the process is alone.
        step: The steps that it has done.
        kind: "step", "input", "tracing", "hooks", "save", "evaluation", "workers" or "collective".
        place: The same in words, with the name of any hook.
        idle_secs: The time since it last got further.
        may_take_long: Whether it is starting, tracing or saving, which show no progress until they are done.
    """

    task: str
    step: int
    kind: Kind
    place: str
    idle_secs: float
    may_take_long: bool

    def __str__(self) -> str:
        return f"{self.task or 'the run'} is in {self.place}, after step {self.step}"


class Sighting(NamedTuple):
    """What another thread sees of the training thread."""

    kind: Kind
    #: Words for it, if there are better ones than those of the kind.
    place: str = ""
    #: Changes whenever the work gets further, if there is such a thing to be seen.
    mark: object = None


class _Block(NamedTuple):
    kind: Kind
    place: str
    account: Account


class Activity:
    """The training thread enters and leaves blocks, and any thread may read."""

    def __init__(self) -> None:
        self.thread_id = threading.get_ident()
        #: Whether a step has been finished outside any evaluation.
        self.has_stepped = False
        self._blocks = [_Block("hooks", "", "start-up")]
        self._seconds: dict[str, float] = dict.fromkeys(_ACCOUNTS.values(), 0.0)
        self._entered_at = self._advanced_at = time.monotonic()
        self._lock = threading.Lock()
        self._is_held = False

    # The training thread.

    def enter(self, kind: Kind, place: str) -> None:
        account = self._blocks[-1].account
        if account not in _WHOLE_ACCOUNTS and (self.has_stepped or kind not in ("workers", "collective")):
            account = _ACCOUNTS[kind]
        self._close_the_account()
        self._blocks.append(_Block(kind, place, account))

    def leave(self) -> None:
        now = self._close_the_account()
        if self._blocks.pop().kind in _PROGRESS:
            self._advanced_at = now

    def _close_the_account(self) -> float:
        if self._is_held:
            threading.Event().wait()
        with self._lock:
            now = time.monotonic()
            self._seconds[self._blocks[-1].account] += now - self._entered_at
            self._entered_at = now
        return now

    def end_start_up(self) -> None:
        self.has_stepped = True
        self._blocks[0] = _Block("hooks", "", "hooks")

    # Any thread.

    def note_progress(self, good_for_secs: float = 0.0) -> None:
        """The run does not count as idle until `good_for_secs` from now."""
        self._advanced_at = time.monotonic() + good_for_secs

    def hold_for_good(self) -> None:
        """Keeps the training thread at the next edge of a block, until the process ends."""
        self._is_held = True

    @property
    def idle_secs(self) -> float:
        return max(0.0, time.monotonic() - self._advanced_at)

    @property
    def secs_in_block(self) -> float:
        return time.monotonic() - self._entered_at

    def sighting(self) -> Sighting:
        """Returns the innermost block."""
        block = self._blocks[-1]
        return Sighting(block.kind, block.place)

    def whereabouts(self, task: str, step: int, seen: Sighting) -> Whereabouts:
        place = seen.place or _PLACES[seen.kind]
        if self._blocks[-1].account == "evaluation" and seen.kind in ("step", "input"):
            place += " of an evaluation"
        may_take_long = not self.has_stepped or seen.kind in ("tracing", "save")
        return Whereabouts(task, step, seen.kind, place, self.idle_secs, may_take_long)

    def seconds(self, seen: Sighting) -> dict[str, float]:
        """Returns the time so far. What has passed since the last progress goes to the place where it is `seen`."""
        with self._lock:
            seconds, block = dict(self._seconds), self._blocks[-1]
            open_secs = self.secs_in_block
        idle_secs = 0.0
        if block.account == "steps":
            idle_secs = min(open_secs, self.idle_secs)
        seconds[block.account] += open_secs - idle_secs
        seconds[_ACCOUNTS[seen.kind]] += idle_secs
        return seconds


class _OfThisThread(threading.local):
    activity: Activity | None = None


_this_thread = _OfThisThread()


def use(activity: Activity | None) -> None:
    """Makes `activity` the one to which this thread reports."""
    _this_thread.activity = activity


def of_this_thread() -> Activity | None:
    return _this_thread.activity


class Doing:
    """A `with` block in which the training thread does one kind of thing. Outside a run it has no effect.

    Args:
        kind: What it does.
        place: Completes "the run is in", if there are better words than those of the kind.
    """

    __slots__ = ("_activity", "_kind", "_place")

    def __init__(self, kind: Kind, place: str = "") -> None:
        self._kind, self._place = kind, place
        self._activity = _this_thread.activity

    def __enter__(self) -> None:
        if self._activity is not None:
            self._activity.enter(self._kind, self._place)

    def __exit__(self, *error: object) -> None:
        if self._activity is not None:
            self._activity.leave()


def note_progress(good_for_secs: float = 0.0) -> None:
    """Says that this thread's run has got further, though it has finished no step."""
    if _this_thread.activity is not None:
        _this_thread.activity.note_progress(good_for_secs)


@contextlib.contextmanager
def excused(secs: float) -> Iterator[None]:
    """A block in which a healthy run may wait for `secs`. Only the time beyond that counts as idle."""
    note_progress(good_for_secs=secs)
    try:
        yield
    finally:
        note_progress()
