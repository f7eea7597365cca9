"""`DumpingDebugHook`."""

from __future__ import annotations

from typing import Any

from tf_hooks.cluster import run_config
from tf_hooks.common import checks
from tf_hooks.core.api import cadence, fetches
from tf_hooks.core.api.faults import Fault
from tf_hooks.core.api.hook_base import RunContext, RunValues, SessionRunArgs
from tf_hooks.core.api.session import Session
from tf_hooks.dumps import budget, dump_writer
from tf_hooks.frontends.hook import Hook


class DumpingDebugHook(Hook):
    """Dumps the outputs of a step's ops to a folder, on a cadence and on a numeric fault.

    ```python
    hook = tf_hooks.DumpingDebugHook("dumps", lambda fetches, feeds: ("DebugIdentity", ".*hidden", "MatMul"))
    model.fit(x, y, callbacks=[hook])
    ```

    Args:
        session_root: The folder, or a URL.
        watch_fn: Takes the model's name and `{"step": n}`, and returns `(debug_ops, node_name_regex, op_type_regex)`.
            By default the values of all ops are dumped.
        every_n_steps: The steps between two dumps.
        on_fault_only: Whether to dump only a step that is not finite.
        max_bytes: The limit on the folder's tensor bytes; by default TFDBG_DISK_BYTES_LIMIT, or else 100 GiB.
        on_limit: What to do at the limit: "raise", "stop_dumping" or "keep_latest".
        log_usage: Is ignored. Estimator's hook took it.

    Raises:
        ValueError: If the folder is a file, or an argument is out of range.
        DumpLimitError: During the run, if a dump would pass the limit and `on_limit` is "raise".
    """

    def __init__(
        self,
        session_root: checks.PathLike,
        watch_fn: dump_writer.WatchFn | None = None,
        *,
        every_n_steps: int = 1,
        on_fault_only: bool = False,
        max_bytes: int | None = None,
        on_limit: str = "raise",
        log_usage: Any = None,
    ) -> None:
        super().__init__(every_n_steps=checks.integer("every_n_steps", every_n_steps))
        self._root = budget.checked_folder("session_root", session_root)
        self._watch_fn = checks.function("watch_fn", watch_fn, optional=True)
        self._on_fault_only = on_fault_only
        self._limit = budget.limit_from(max_bytes)
        self._on_limit = checks.one_of("on_limit", on_limit, dump_writer.ON_LIMIT)

    def after_create_session(self, session: Session, coord: Session) -> None:
        self._writer = dump_writer.DumpWriter(
            self._root, self._limit, self._on_limit, run_config.task_name(session.config)
        )
        session.check(fetches.Watch())
        if self._on_fault_only:
            # A mistake in watch_fn should show now, and not at the fault.
            self._ask(session)
            session.check_numerics(refuse=False)

    @cadence.can_wait
    def next_step(self, step: int) -> int | None:
        return None if self._on_fault_only or self._writer.stopped else super().next_step(step)

    def _ask(self, session: Session) -> tuple[tuple[str, ...], Any]:
        return dump_writer.ask(self._watch_fn, getattr(session.model, "name", "step"), {"step": session.step + 1})

    def before_run(self, run_context: RunContext) -> SessionRunArgs | None:
        self._debug_ops, watch = self._ask(run_context.session)
        return SessionRunArgs(watch) if self._debug_ops else None

    def after_run(self, run_context: RunContext, run_values: RunValues) -> None:
        if not self._writer.stopped:
            self._writer.write(run_context.step, self._debug_ops, run_values.results or {})

    def after_fault(self, run_context: RunContext, fault: Fault) -> None:
        if fault.symptoms and not self._writer.stopped:
            debug_ops, watch = self._ask(run_context.session)
            self._writer.write(fault.step, debug_ops, run_context.session.run(watch))
