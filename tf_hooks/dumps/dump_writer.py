"""Turns what a `watch_fn` asks for into records within a budget."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tf_hooks.common import checks, log
from tf_hooks.core.api.fetches import Watch
from tf_hooks.dumps import budget, dump_format
from tf_hooks.health import pills
from tf_hooks.storage import files
from tf_hooks.storage.best_effort import BestEffort
from tf_hooks.storage.outages import Impatience

DEBUG_OPS = ("DebugIdentity", "DebugNumericSummary")
ON_LIMIT = ("raise", "stop_dumping", "keep_latest")
_FILE_BYTES = 64 * 2**20

WatchFn = Callable[[Any, Any], Any]


def ask(watch_fn: WatchFn | None, fetches: Any, feeds: Any) -> tuple[tuple[str, ...], Watch]:
    """Returns the debug ops and the watch that `watch_fn` wants; with none, every value."""
    answer = ("DebugIdentity", None, None) if watch_fn is None else watch_fn(fetches, feeds)
    if not isinstance(answer, (tuple, list)) or len(answer) != 3:
        raise ValueError(f"watch_fn must return (debug_ops, node_name_regex, op_type_regex). Received: {answer!r}.")
    debug_ops = answer[0] if isinstance(answer[0], (list, tuple)) else [answer[0]]
    patterns = [getattr(pattern, "pattern", pattern) for pattern in answer[1:]]
    return tuple(dict.fromkeys(checks.one_of("debug_ops", op, DEBUG_OPS) for op in debug_ops)), Watch(*patterns)


class DumpWriter:
    """Appends one record per step to numbered files in `root`, or in a task's folder there."""

    def __init__(self, root: str, limit: int, on_limit: str = "raise", task: str = "") -> None:
        self._budget = budget.Budget(root, limit)
        self._folder = files.join(root, task)
        self._on_limit = on_limit
        self._path: str | None = None
        self._warned_of_nothing = self._warned_of_a_gap = False
        self._best_effort = BestEffort(f"dumps to {root}")
        self._impatience = Impatience(root)
        self.stopped = False

    def write(self, step: int, debug_ops: tuple[str, ...], outputs: Mapping[str, Any]) -> None:
        tensors = []
        for key, value in outputs.items():
            name, _, op_type = key.rpartition(" ")
            for debug_op in debug_ops:
                if debug_op == "DebugIdentity" or pills.is_real(pills.as_array(value)):
                    tensors.append(dump_format.tensor(name, op_type, value, debug_op))
        if not tensors:
            if debug_ops and not self._warned_of_nothing:
                self._warned_of_nothing = True
                log.warn("watch_fn matches no tensor. Its patterns must match from the start: try '.*name'.")
            return
        try:
            with self._best_effort:
                self._impatience.call(lambda: self._append(dump_format.DumpRecord(step, tensors)))
        except budget.DumpLimitError as error:
            if self._on_limit == "raise":
                raise
            if self._on_limit == "stop_dumping":
                self.stopped = True
                log.warn(f"No more dumps from step {step} on. {error}")
            elif not self._warned_of_a_gap:
                self._warned_of_a_gap = True
                log.warn(f"No dumps from step {step} until there is room, which deleting ours would not make. {error}")

    def _append(self, record: dump_format.DumpRecord) -> None:
        evict = self._on_limit == "keep_latest"
        with self._budget.held():
            # Eviction goes file by file, so there each step has its own.
            can_append = self._budget.is_on_a_disk and not evict and self._path is not None
            if not can_append or not 0 < (files.size(str(self._path)) or 0) <= _FILE_BYTES:
                self._path = files.join(self._folder, self._budget.new_file_name())
            path = str(self._path)
            with self._budget.admitting(record, path, lambda: files.remove(path), evict=evict):
                files.make_folder(self._folder)
                if self._budget.is_on_a_disk:
                    record.append_to(path)
                else:
                    files.write(path, record.as_bytes())
