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

from tf_hooks.common import checks

MAX_WORKERS = 256
# Runs beside each task, and kills its process group when the launcher's pipe closes, however it ended.
_KEEPER = (
    "import os,signal,sys\n"
    "for s in (signal.SIGINT,signal.SIGTERM,signal.SIGHUP): signal.signal(s,signal.SIG_IGN)\n"
    "sys.stdin.read()\n"
    "os.killpg(int(sys.argv[1]),signal.SIGKILL)"
)


def task_configs(workers: int, *, evaluator: bool = False) -> dict[str, dict[str, Any]]:
    """Returns a TF_CONFIG by task name, on free ports. The first of the workers is the chief."""
    if checks.integer("workers", workers) > MAX_WORKERS:
        raise ValueError(f"workers can be at most {MAX_WORKERS} on one machine. Received: workers={workers}.")
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(workers)]
        addresses = [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]
    cluster = {job: hosts for job, hosts in (("chief", addresses[:1]), ("worker", addresses[1:])) if hosts}
    tasks = [(job, index) for job, hosts in cluster.items() for index in range(len(hosts))]
    if evaluator:
        tasks.append(("evaluator", 0))
    return {f"{job}-{index}": {"cluster": cluster, "task": {"type": job, "index": index}} for job, index in tasks}


class LocalCluster:
    """Starts a command once per task. Leaving the `with` block ends the tasks and all that they started."""

    def __init__(
        self,
        command: Sequence[str],
        workers: int,
        *,
        evaluator: bool = False,
        on_line: Callable[[str, str], None],
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.tasks: dict[str, subprocess.Popen[str]] = {}
        self._keepers: list[subprocess.Popen[bytes]] = []
        self._readers: list[threading.Thread] = []
        try:
            for name, config in task_configs(workers, evaluator=evaluator).items():
                variables = {
                    "PYTHONUNBUFFERED": "1",
                    **os.environ,
                    **(environment or {}),
                    "TF_CONFIG": json.dumps(config),
                }
                self._start(name, command, variables, on_line)
        except BaseException:
            self.close()
            raise

    def _start(self, name: str, command: Sequence[str], variables: dict[str, str], on_line: Any) -> None:
        task = self.tasks[name] = subprocess.Popen(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        keeper = [sys.executable, "-I", "-S", "-c", _KEEPER, str(task.pid)]
        self._keepers.append(
            subprocess.Popen(keeper, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True)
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
        """Sends a signal to each running task and its children."""
        for task in self.tasks.values():
            if task.poll() is None:
                with contextlib.suppress(ProcessLookupError):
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
        for keeper in self._keepers:
            keeper.communicate(timeout=30)
        for task in self.tasks.values():
            task.wait(timeout=30)
        for reader in self._readers:
            reader.join(timeout=5)
        self._keepers.clear()
