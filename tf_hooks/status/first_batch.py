"""Watches the time before a run begins, in which Keras reads the first batches and has told no callback of anything."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable
from types import FrameType

from tf_hooks.common import stacks, threads

_LONGEST_POLL_SECS = 10.0


def watch(hook: object, limit_secs: float, on_stall: Callable[[], None]) -> Callable[[], None]:
    """Calls `on_stall` if this thread stays so long in a call that it has given `hook`. Returns what ends the watch."""
    is_over, thread_id, reference = threading.Event(), threading.get_ident(), weakref.ref(hook)
    weakref.finalize(hook, is_over.set)

    def poll() -> None:
        last_outside = time.monotonic()
        calls: dict[FrameType, bool] = {}
        while not is_over.wait(min(_LONGEST_POLL_SECS, limit_secs / 10)):
            calls = _calls_under_way(thread_id, reference(), calls)
            if not any(calls.values()):
                last_outside = time.monotonic()
            elif time.monotonic() - last_outside > limit_secs:
                on_stall()
                return

    threads.start("watchdog", poll)
    return is_over.set


def _calls_under_way(thread_id: int, hook: object, known: dict[FrameType, bool]) -> dict[FrameType, bool]:
    """Returns for each call that starts a run whether it was given `hook`. The `known` ones are not read again."""
    calls = {}
    for frame in filter(_starts_a_run, stacks.frames_of(thread_id)):
        calls[frame] = known[frame] if frame in known else _was_given(hook, frame)
    return calls


def _starts_a_run(frame: FrameType) -> bool:
    """Returns whether a frame is that of a `fit` or the like, or of a session being entered."""
    function, module = frame.f_code.co_name, stacks.module_of(frame)
    if module.startswith(("keras.", "tf_keras.")):
        return function in ("fit", "evaluate", "predict")
    return module.startswith("tf_hooks.") and function == "__enter__"


def _was_given(hook: object, frame: FrameType) -> bool:
    variables = stacks.locals_of(frame)
    if frame.f_code.co_name == "__enter__":
        given = getattr(variables.get("self"), "_hooks", None)
    else:
        given = variables.get("callbacks")
        given = getattr(given, "callbacks", given)
    return isinstance(given, (list, tuple)) and any(one is hook for one in given)
