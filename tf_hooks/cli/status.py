"""`tf-hooks status`."""

from __future__ import annotations

import argparse
import json
import sys
import time
from typing import Any

from tf_hooks.cli import output
from tf_hooks.common.formatting import duration, printable, table
from tf_hooks.status import time_account
from tf_hooks.status.status_reader import WELL, read_status
from tf_hooks.storage import urls

Status = dict[str, Any]
_WATCH_SECS = 2.0
_MOST_TASKS, _MOST_NUMBERS = 8, 4
_CLEAR = "\033[H\033[J"


def run(arguments: argparse.Namespace) -> int:
    if arguments.watch:
        status = _watch(arguments)
    else:
        status = read_status(arguments.directory)
        if arguments.json:
            output.print_json(status)
        else:
            print(screen(arguments.directory, status))
    return int(status["state"] not in WELL)


def _watch(arguments: argparse.Namespace) -> Status:
    status = _first_status(arguments.directory)
    while True:
        if arguments.json:
            print(json.dumps(status), flush=True)
        else:
            clear = _CLEAR if sys.stdout.isatty() else ""
            print(f"{clear}{screen(arguments.directory, status)}\n", flush=True)
        if status["state"] not in ("running", "stalled"):
            return status
        time.sleep(_WATCH_SECS)
        status = _first_status(arguments.directory)


def _first_status(directory: str) -> Status:
    """Waits for a job that has yet to write one."""
    has_said_so = False
    while True:
        try:
            return read_status(directory)
        except FileNotFoundError:
            if not has_said_so:
                print(
                    f"tf-hooks status: waiting for a status in {printable(urls.without_secrets(directory))}.",
                    file=sys.stderr,
                )
            has_said_so = True
        time.sleep(_WATCH_SECS)


def screen(directory: str, status: Status) -> str:
    facts = [f"  {label:<12}{printable(text)}" for label, text in facts_of(status)]
    parts = ["\n".join([f"{printable(urls.without_secrets(directory))}: {status['state']}", *facts]), _tasks(status)]
    spent = [
        (label, duration(secs), f"{share:.1%}") for label, secs, share in time_account.shares(status["seconds"]) if secs
    ]
    if spent:
        parts.append(table(("where the time has gone", "time", "share"), spent))
    return "\n\n".join(parts)


def facts_of(status: Status) -> list[tuple[str, str]]:
    """Returns the labelled lines that head the screen."""
    evaluation, fault = status["evaluation"], status["last_fault"]
    facts = {
        "why": status["reason"],
        "step": _pace(status),
        "loss": _losses(status),
        "metrics": _numbers(status["metrics"]),
        "checkpoint": _when(status["checkpoint"]) if status["checkpoint"] else "none",
        "evaluation": f"{_when(evaluation)}: {_numbers(evaluation['metrics'])}" if evaluation else "none",
        "faults": f"{status['faults']}, the last at {_when(fault)}" if fault else "none",
        "restarts": str(status["restarts"]),
    }
    return [(label, text) for label, text in facts.items() if text]


def _pace(status: Status) -> str:
    text = f"{status['step']:,}"
    if status["last_step"] is not None:
        text += f" of {status['last_step']:,}"
    if status["steps_per_sec"]:
        text += f", {status['steps_per_sec']:.4g} steps/s"
    if status["seconds_left"] is not None:
        text += f", {duration(status['seconds_left'])} left"
    return text


def _losses(status: Status) -> str:
    if status["loss"] is not None:
        return f"{float(status['loss']):.5g}"
    return _numbers(status["losses"])


def _numbers(numbers: dict[str, float | str]) -> str:
    return ", ".join(f"{name} = {float(number):.5g}" for name, number in list(numbers.items())[:_MOST_NUMBERS])


def _when(event: dict[str, Any]) -> str:
    return f"step {event['step']:,}, {duration(max(0.0, time.time() - event['time']))} ago"


def _tasks(status: Status) -> str:
    """Of a large cluster, it shows the slowest and those in trouble first."""
    tasks = status["tasks"]
    if len(tasks) > _MOST_TASKS:
        tasks = sorted(tasks, key=lambda task: (task["name"] != status["slowest"], task["state"] in WELL))
    rows = []
    for task in tasks[:_MOST_TASKS]:
        name = f"{task['name']} (slowest)" if task["name"] == status["slowest"] else task["name"]
        where = task["place"] or (task["reason"] if task["reason"] != status["reason"] else "")
        rows.append((name, task["state"], f"{task['step']:,}", f"{duration(task['last_seen_secs'])} ago", where))
    text = table(("task", "state", "step", "last sign of life", "where"), rows)
    if len(tasks) > _MOST_TASKS:
        text += f"\nand {len(tasks) - _MOST_TASKS} more, which --json lists"
    return text
