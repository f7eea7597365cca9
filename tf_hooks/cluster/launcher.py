"""A cluster of processes on 127.0.0.1."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tf_hooks.cluster import gpus
from tf_hooks.common import checks

MAX_WORKERS = 256
# Leads a task's process group, and kills that when the launcher's pipe closes, however the launcher ended. While
# the keeper exists, nobody else can be given the group's id.
_KEEPER = """
import os, signal, sys
os.setpgid(0, 0)
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
print("ready", flush=True)
sys.stdin.read()
os.killpg(0, signal.SIGKILL)
"""


def require_posix() -> None:
    """Tasks are ended by their process groups."""
    if not hasattr(os, "killpg"):
        raise OSError("A local cluster needs POSIX, as on Linux or macOS. On Windows, start it inside WSL.")


def task_configs(workers: int, *, ps: int = 0, evaluator: bool = False) -> dict[str, dict[str, Any]]:
    """Returns a TF_CONFIG by task name, on free ports.

    The first of the workers is the chief. With parameter servers the chief takes no step, and so is one more.
    """
    for name, count, least in (("workers", workers, 1), ("ps", ps, 0)):
        if checks.integer(name, count, minimum=least) > MAX_WORKERS:
            raise ValueError(f"{name} can be at most {MAX_WORKERS} on one machine. Received: {name}={count}.")
    counts = {"chief": 1, "worker": workers if ps else workers - 1, "ps": ps}
    with contextlib.ExitStack() as stack:

        def free_address() -> str:
            return f"127.0.0.1:{stack.enter_context(socket.create_server(('127.0.0.1', 0))).getsockname()[1]}"

        cluster = {job: [free_address() for _ in range(count)] for job, count in counts.items() if count}
    tasks = [(job, index) for job, hosts in cluster.items() for index in range(len(hosts))]
    if evaluator:
        tasks.append(("evaluator", 0))
    return {f"{job}-{index}": {"cluster": cluster, "task": {"type": job, "index": index}} for job, index in tasks}


class LocalCluster:
    """Starts a command once per task, with its share of the GPUs.

    Leaving the `with` block ends the tasks and all that they started.
    """

    def __init__(
        self,
        command: Sequence[str],
        workers: int,
        *,
        ps: int = 0,
        evaluator: bool = False,
        evaluator_gpus: int = 0,
        on_line: Callable[[str, str], None],
        environment: Mapping[str, str] | None = None,
    ) -> None:
        require_posix()
        self.tasks: dict[str, subprocess.Popen[str]] = {}
        self._keepers: list[subprocess.Popen[bytes]] = []
        self._readers: list[threading.Thread] = []
        configs = task_configs(workers, ps=ps, evaluator=evaluator)
        common = {"PYTHONUNBUFFERED": "1", **os.environ, **(environment or {})}
        shares = gpus.share_out(gpus.visible(common), workers, evaluator_gpus)
        if ps:
            none = gpus.only([]) if gpus.visible(common) else {}
            shares = [none, *shares[:-1], *[none] * ps, shares[-1]]
        try:
            for (name, config), share in zip(configs.items(), shares, strict=False):
                self._start(name, command, {**common, **share, "TF_CONFIG": json.dumps(config)}, on_line)
        except BaseException:
            self.close()
            raise

    def _start(
        self, name: str, command: Sequence[str], variables: dict[str, str], on_line: Callable[[str, str], None]
    ) -> None:
        keeper = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _KEEPER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert keeper.stdout is not None
        keeper.stdout.readline()
        self._keepers.append(keeper)
        task = self.tasks[name] = subprocess.Popen(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            **_joining(keeper.pid),
        )

        def read() -> None:
            assert task.stdout is not None
            with task.stdout:
                for line in task.stdout:
                    on_line(name, line.rstrip("\n"))

        self._readers.append(threading.Thread(target=read, daemon=True))
        self._readers[-1].start()

    def __enter__(self) -> LocalCluster:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def statuses(self) -> dict[str, int | None]:
        """Returns each task's exit status as a shell gives it; None while it runs."""
        codes = {name: task.poll() for name, task in self.tasks.items()}
        return {name: 128 - code if code is not None and code < 0 else code for name, code in codes.items()}

    def send(self, number: int) -> None:
        """Sends a signal to each task and its children."""
        for keeper, task in zip(self._keepers, self.tasks.values(), strict=False):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(keeper.pid, number)
                # Some programs, such as `timeout`, move to a group of their own.
                if task.poll() is None and os.getpgid(task.pid) == task.pid:
                    os.killpg(task.pid, number)

    def wait(self, timeout_secs: float | None = None, until: Callable[[], Any] = lambda: False) -> bool:
        """Waits for all tasks to end, or for `until`; returns whether they have ended."""
        deadline = None if timeout_secs is None else time.monotonic() + timeout_secs
        while None in self.statuses().values():
            if until() or (deadline is not None and time.monotonic() > deadline):
                return False
            time.sleep(0.05)
        return True

    def close(self) -> None:
        self.send(signal.SIGKILL)
        keepers, self._keepers = self._keepers, []
        for keeper in keepers:
            keeper.communicate(timeout=30)
        for task in self.tasks.values():
            task.wait(timeout=30)
        for reader in self._readers:
            reader.join(timeout=5)


def _joining(group: int) -> dict[str, Any]:
    """Returns the arguments of `Popen` that put a process in a group."""
    if sys.version_info >= (3, 11):
        return {"process_group": group}
    return {"preexec_fn": lambda: os.setpgid(0, group)}
