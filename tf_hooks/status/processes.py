"""Whether the process that wrote a status file is still there, for a reader on the same machine."""

from __future__ import annotations

import contextlib
import os
import socket


def this_machine() -> str:
    """Containers can share a host's name and still number their processes apart."""
    with contextlib.suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def is_alive(machine: str, pid: int) -> bool | None:
    """Returns None where that cannot be told from here."""
    if os.name != "posix" or machine != this_machine() or pid <= 0:
        return None
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, OverflowError):
        return False
    except PermissionError:
        return True
    return not _is_a_zombie(pid)


def _is_a_zombie(pid: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b") ")[2].startswith(b"Z")
    return False
