"""Where the threads of this process are."""

from __future__ import annotations

import contextlib
import gc
import linecache
import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

_LIBRARIES = {"tensorflow", "keras", "tf_keras", "tf_hooks", "numpy", *sys.stdlib_module_names}
_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_looking = threading.Lock()


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Python 3.11 can start a collection in the middle of reading another thread's frames.

    Before 3.11.9 that can freeze the process. It can also let that thread go on, and end a frame under the reader.
    """
    with _looking:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


def _frames_by_thread() -> dict[int, list[FrameType]]:
    with _without_garbage_collection():
        return {thread_id: list(_outwards(frame)) for thread_id, frame in sys._current_frames().items()}


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def frames_of(thread_id: int) -> list[FrameType]:
    """Returns a thread's frames, the innermost first."""
    with _without_garbage_collection():
        return list(_outwards(sys._current_frames().get(thread_id)))


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Do not ask twice about a frame whose variables come and go, as a loop's tensors do.

    Python would free what it had kept from the first time. Freeing a tensor lets the frame's thread go on as well.
    """
    with _without_garbage_collection():
        return dict(frame.f_locals)


def is_seen_for_the_first_time(frame: FrameType) -> bool:
    """It marks the frame with a flag that only debuggers read. To remember the frame would keep its variables alive."""
    is_new, frame.f_trace_lines = frame.f_trace_lines, False
    return is_new


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def users_line(frames: list[FrameType]) -> str:
    """Returns `file:line` of the innermost frame that is no library's; empty if there is none."""
    for frame in frames:
        if module_of(frame).partition(".")[0] not in _LIBRARIES:
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
    return ""


def users_code(lines: Iterable[tuple[str, int]]) -> str | None:
    """Takes files and line numbers, the innermost last. Returns `file:line: code` of the last that is no library's."""
    for path, number in reversed(list(lines)):
        is_installed = "-packages" in path or path.startswith((sysconfig.get_path("stdlib"), _OWN_FOLDER))
        if not is_installed and "__autograph_generated" not in path and not path.startswith("<frozen"):
            return f"{path}:{number}: {linecache.getline(path, number).strip()}"
    return None


def of_all_threads() -> str:
    """Returns the stack of each thread but the caller's, as text."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    parts = []
    for thread_id, frames in reversed(_frames_by_thread().items()):
        if thread_id != threading.get_ident():
            parts.append(f"Thread {names.get(thread_id, thread_id)}, with its latest call last:\n")
            parts += traceback.format_stack(frames[0])
    return "".join(parts).rstrip()


if os.name == "posix":
    # A child that was forked during a look would never collect garbage.
    os.register_at_fork(before=_looking.acquire, after_in_parent=_looking.release, after_in_child=_looking.release)
