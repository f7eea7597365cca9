"""A run's loss and gradient norm, with its faults, as lines of JSON."""

from __future__ import annotations

import bisect
import json
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from tf_hooks.common.format_versions import check_version
from tf_hooks.core.api.faults import StepRecord
from tf_hooks.storage import files

VERSION = 1
_LONGEST_LINE = 2**24
NAME = "history.jsonl"
# Every step is kept at first and ever fewer later, so that a run of any length fits in about a megabyte.
_DENSE_STEPS = 1000
_ALWAYS_KEPT = 10


def _is_sampled(record: StepRecord) -> bool:
    return record.step % max(1, record.step // _DENSE_STEPS) == 0


class Journal:
    def __init__(self, folder: str) -> None:
        self._path = os.path.join(folder, NAME)
        self._last: StepRecord | None = None

    def add_steps(self, recent: list[StepRecord]) -> None:
        """Writes the records that came since the last call."""
        start = next((index + 1 for index in reversed(range(len(recent))) if recent[index] is self._last), 0)
        fresh = recent[start:]
        # The last few stay whatever their number, since they may lead up to a fault.
        kept = [*filter(_is_sampled, fresh[:-_ALWAYS_KEPT]), *fresh[-_ALWAYS_KEPT:]]
        self._append(record._asdict() for record in kept)
        self.pass_over(recent)

    def pass_over(self, recent: list[StepRecord]) -> None:
        self._last = recent[-1] if recent else None

    def add_fault(self, step: int, action: str, phase: str) -> None:
        self._append([{"step": step, "action": action, "phase": phase}])

    def _append(self, entries: Iterable[dict[str, Any]]) -> None:
        # The leading newline ends any line that a killed writer left half done.
        lines = "".join("\n" + json.dumps({"version": VERSION, **entry}) for entry in entries)
        files.append(self._path, lines.encode())


class JournalContents(NamedTuple):
    steps: list[StepRecord]
    #: The step and the guard's action.
    faults: list[tuple[int, str]]
    damaged_lines: int


def read(path: str) -> JournalContents:
    steps: list[StepRecord] = []
    faults: list[tuple[int, str]] = []
    damaged_lines = 0
    with files.opened(path) as file:
        for line in filter(bytes.strip, iter(lambda: file.readline(_LONGEST_LINE), b"")):
            if len(line) == _LONGEST_LINE:
                raise ValueError(f"{path} is damaged: it has a line of over {_LONGEST_LINE:,} characters. Remove it.")
            try:
                entry = json.loads(line)
                check_version(entry["version"], VERSION, path)
                if "action" in entry:
                    faults.append((int(entry["step"]), str(entry["action"])))
                else:
                    record = StepRecord(int(entry["step"]), float(entry["loss"]), float(entry["gradient_norm"]))
                    if steps and steps[-1].step > record.step:
                        # The run has gone back. A rollback stays marked, since it is why.
                        del steps[bisect.bisect_right(steps, record.step, key=lambda one: one.step) :]
                        faults = [(step, action) for step, action in faults if step <= record.step or action != "skip"]
                    steps.append(record)
            except (ValueError, KeyError, TypeError, OverflowError):
                damaged_lines += 1
    return JournalContents(steps, faults, damaged_lines)
