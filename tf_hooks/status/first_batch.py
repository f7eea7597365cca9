"""Watches the time before a run begins, in which Keras reads the first batches and has told no callback of anything."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable, Sequence
from types import FrameType

from tf_hooks.common import stacks, threads

_LONGEST_POLL_SECS = 10.0
#: The hooks of each call that starts a run; none unless the watchdog is among them.
_Calls = dict[FrameType, Sequence[object]]


def watch(hook: object, limit_secs: float, on_stall: Callable[[Sequence[object]], None]) -> Callable[[], None]:
    """Calls `on_stall` with the hooks of a call that was given `hook`, if this thread stays in that for so long.

    Returns:
        What ends the watch.
    """
    is_over, thread_id, reference = threading.Event(), threading.get_ident(), weakref.ref(hook)
    weakref.finalize(hook, is_over.set)

    def poll() -> None:
        last_outside = time.monotonic()
        calls: _Calls = {}
        while not is_over.wait(min(_LONGEST_POLL_SECS, limit_secs / 10)):
            calls = _calls_under_way(thread_id, reference(), calls)
            if not any(calls.values()):
                last_outside = time.monotonic()
            elif time.monotonic() - last_outside > limit_secs:
                on_stall([one for hooks in calls.values() for one in hooks])
                return

    threads.start("watchdog", poll)
    return is_over.set


def _calls_under_way(thread_id: int, hook: object, known: _Calls) -> _Calls:
    """The `known` ones are not read again."""
    calls = {}
    for frame in filter(_starts_a_run, stacks.frames_of(thread_id)):
        calls[frame] = known[frame] if frame in known else _hooks_with(hook, frame)
    return calls


def _starts_a_run(frame: FrameType) -> bool:
    """Returns whether a frame is that of a `fit` or the like, or of a session being entered."""
    function, module = frame.f_code.co_name, stacks.module_of(frame)
    if module.startswith(("keras.", "tf_keras.")):
        return function in ("fit", "evaluate", "predict")
    return module.startswith("tf_hooks.") and function == "__enter__"


def _hooks_with(hook: object, frame: FrameType) -> Sequence[object]:
    variables = stacks.locals_of(frame)
    if frame.f_code.co_name == "__enter__":
        given = getattr(variables.get("self"), "_hooks", None)
    else:
        given = variables.get("callbacks")
        given = getattr(given, "callbacks", given)
    return given if isinstance(given, (list, tuple)) and any(one is hook for one in given) else ()
