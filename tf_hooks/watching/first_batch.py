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
        while not is_over.wait(min(_LONGEST_POLL_SECS, limit_secs / 10)):
            if not any(_was_given(reference(), frame) for frame in stacks.frames_of(thread_id)):
                last_outside = time.monotonic()
            elif time.monotonic() - last_outside > limit_secs:
                on_stall()
                return

    threads.start("watchdog", poll)
    return is_over.set


def _was_given(hook: object, frame: FrameType) -> bool:
    """Returns whether a frame is that of a `fit` or the like, or of a session being entered, with this hook."""
    function, module = frame.f_code.co_name, stacks.module_of(frame)
    if module.startswith(("keras.", "tf_keras.")) and function in ("fit", "evaluate", "predict"):
        given = frame.f_locals.get("callbacks")
        given = getattr(given, "callbacks", given)
    elif module.startswith("tf_hooks.") and function == "__enter__":
        given = getattr(frame.f_locals.get("self"), "_hooks", None)
    else:
        return False
    return isinstance(given, (list, tuple)) and any(one is hook for one in given)
