"""`tf-hooks launch`."""

from __future__ import annotations

import argparse
import contextlib
import shutil
import signal
import sys
import threading
from types import FrameType

from tf_hooks.cluster.launcher import LocalCluster, require_posix
from tf_hooks.common import checks, exit_status

# By name, since Windows lacks some of them.
_ENDING = ("SIGINT", "SIGTERM", "SIGHUP")
_PASSED_ON = (*_ENDING, "SIGUSR1", "SIGUSR2")
_REMINDER_SECS, _NOTICE_SECS = 60, 30


class _Launcher:
    def __init__(self, command: list[str], arguments: argparse.Namespace) -> None:
        self._command, self._arguments = command, arguments
        self._cluster: LocalCluster | None = None
        self._printing = threading.Lock()
        self._passed_on: set[int] = set()
        self.ending: int | None = None
        self.is_futile = False

    def pass_on(self, number: int, frame: FrameType | None) -> None:
        if signal.Signals(number).name in _ENDING:
            self.ending = number
        self._passed_on.add(number)
        if self._cluster is not None:
            self._cluster.send(number)

    def _print(self, task: str, line: str) -> None:
        label = f"[{task}] "
        with self._printing, contextlib.suppress(BrokenPipeError):
            print(label + line.removeprefix(label), flush=True)

    def run_once(self) -> int:
        """Returns the status of the first task to fail, or 0."""
        arguments = self._arguments
        with LocalCluster(
            self._command,
            arguments.workers,
            ps=arguments.ps,
            evaluator=arguments.evaluator,
            evaluator_gpus=arguments.evaluator_gpus,
            on_line=self._print,
        ) as cluster:
            self._cluster = cluster
            if self.ending:
                cluster.send(self.ending)
            failed = self._failures_with_servers(cluster) if arguments.ps else _first_failures(cluster)
            for status in failed.values():
                # The job was told to end, as by Slurm's SIGUSR1, and has not failed.
                if status - 128 in self._passed_on:
                    self.ending = status - 128
            if failed and not self.ending:
                name, status = next(iter(failed.items()))
                print(f"tf-hooks launch: {name} ended with status {status}, so all tasks end.", file=sys.stderr)
                cluster.send(signal.SIGTERM)
            if not self.ending:
                cluster.wait(arguments.grace_secs)
            # After a signal the tasks may be saving, for which they have a limit of their own.
            while self.ending and not cluster.wait(_REMINDER_SECS):
                running = ", ".join(name for name, status in cluster.statuses().items() if status is None)
                print(f"tf-hooks launch: waiting for {running} to end.", file=sys.stderr)
            self.is_futile = exit_status.RESTART_IS_FUTILE in cluster.statuses().values()
        return next(iter(failed.values()), 0)

    def _failures_with_servers(self, cluster: LocalCluster) -> dict[str, int]:
        """Waits for the job's end, which a lost worker is not. The first of the tasks has the job's status."""
        said: set[str] = set()

        def of(*jobs: str) -> dict[str, int | None]:
            return {name: status for name, status in cluster.statuses().items() if name.startswith(jobs)}

        def is_over() -> bool:
            if None not in of("chief").values():
                return any(of("chief").values()) or None not in of("evaluator").values()
            for name in _failed(of("worker")).keys() - said if not self.ending else ():
                said.add(name)
                print(f"tf-hooks launch: {name} has ended, and the job goes on without it.", file=sys.stderr)
            return any(of("ps", "evaluator").values()) or all(of("worker").values())

        def has_been_noticed() -> bool:
            (chiefs,) = of("chief").values()
            return chiefs is not None and (chiefs <= 128 or None not in of("ps").values())

        cluster.wait(until=is_over)
        if of("chief") == {"chief-0": 0}:
            return _failed(of("evaluator"))
        if any(of("chief", "ps").values()) and not self.ending:
            # The others notice a task that was killed, and end with the restart status.
            cluster.wait(_NOTICE_SECS, until=has_been_noticed)
        failed = _failed({**of("chief"), **of("evaluator"), **of("ps"), **of("worker")})
        return dict(sorted(failed.items(), key=lambda item: item[1] > 128 and item[1] - 128 not in self._passed_on))


def _first_failures(cluster: LocalCluster) -> dict[str, int]:
    cluster.wait(until=lambda: any(cluster.statuses().values()))
    return _failed(cluster.statuses())


def _failed(statuses: dict[str, int | None]) -> dict[str, int]:
    return {name: status for name, status in statuses.items() if status}


def run(arguments: argparse.Namespace) -> int:
    require_posix()
    command = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    checks.integer("--workers", arguments.workers)
    checks.integer("--ps", arguments.ps, minimum=0)
    checks.integer("--restarts", arguments.restarts, minimum=0)
    if checks.integer("--evaluator-gpus", arguments.evaluator_gpus, minimum=0) and not arguments.evaluator:
        raise ValueError(f"--evaluator-gpus is {arguments.evaluator_gpus}, and there is no evaluator. Add --evaluator.")
    checks.number("--grace-secs", arguments.grace_secs)
    if not command:
        raise ValueError("There is no command to run. Give one after --, as in: -- python train.py")
    if shutil.which(command[0]) is None:
        raise ValueError(f"Cannot run {command[0]!r}: it is not on the PATH, or not executable.")
    launcher = _Launcher(command, arguments)
    for name in _PASSED_ON:
        signal.signal(signal.Signals[name], launcher.pass_on)
    status = launcher.run_once()
    for restart in range(1, arguments.restarts + 1):
        if status == 0 or launcher.ending:
            break
        if launcher.is_futile:
            print("tf-hooks launch: the job has failed twice at one step, so it is not restarted.", file=sys.stderr)
            break
        print(f"tf-hooks launch: restart {restart} of {arguments.restarts}.", file=sys.stderr)
        status = launcher.run_once()
    return status
