"""Where the threads of this process are."""

from __future__ import annotations

import sys
import threading
import traceback
from types import FrameType

_LIBRARIES = {"tensorflow", "keras", "tf_keras", "tf_hooks", "numpy", *sys.stdlib_module_names}


def frames_of(thread_id: int) -> list[FrameType]:
    """Returns a thread's frames, the innermost first."""
    frames, frame = [], sys._current_frames().get(thread_id)
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def users_line(frames: list[FrameType]) -> str:
    """Returns `file:line` of the innermost frame that is no library's; empty if there is none."""
    for frame in frames:
        if module_of(frame).partition(".")[0] not in _LIBRARIES:
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
    return ""


def of_all_threads() -> str:
    """Returns the stack of each thread but the caller's, as text."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    parts = []
    for thread_id, frame in reversed(sys._current_frames().items()):
        if thread_id != threading.get_ident():
            parts.append(f"Thread {names.get(thread_id, thread_id)}, with its latest call last:\n")
            parts += traceback.format_stack(frame)
    return "".join(parts).rstrip()
