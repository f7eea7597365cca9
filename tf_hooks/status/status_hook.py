"""`StatusHook`."""

from __future__ import annotations

import numbers
import time
import weakref
from typing import Any

from tf_hooks.cluster import run_config
from tf_hooks.common import checks, log
from tf_hooks.core.api import cadence
from tf_hooks.core.api.faults import Fault
from tf_hooks.core.api.hook_base import RunContext, RunValues
from tf_hooks.core.api.monitor import Monitor, current_monitor
from tf_hooks.core.api.news import EvaluationNews
from tf_hooks.core.api.session import Session
from tf_hooks.frontends.hook import Hook
from tf_hooks.status.status_history import StatusHistory
from tf_hooks.status.status_writer import StatusFile
from tf_hooks.storage import files, urls

EVERY_SECS = 10
#: By the run and the folder. A hook of the user's may stand beside that of `standard_hooks`, and shares its file.
_open: dict[tuple[int, str], tuple[StatusFile, StatusHistory]] = {}
_ASKED = "tf-hooks stop, or request_stop, has asked for it"
#: The models whose last run has ended on such a request.
_stopped: weakref.WeakSet[object] = weakref.WeakSet()


class StatusHook(Hook):
    """Keeps a small file up to date, from which `tf-hooks status` and `read_status` tell how the job is doing.

    A thread of its own does the writing, also while the run is stuck. Give it to every task; `standard_hooks` does.
    The chief's also takes the requests of `request_save` and `request_stop`.

    ```python
    model.fit(x, y, callbacks=[tf_hooks.StatusHook("runs/a")])
    print(tf_hooks.read_status("runs/a")["goodput"])
    ```

    Args:
        output_dir: The folder; by default the config's `model_dir`.
        every_n_secs: The time between two writes; 10 by default.

    Raises:
        ValueError: If `every_n_secs` is not above 0. As the run starts, if there is no folder.
    """

    # Before any hook that may raise in `after_fault`, or take long to start.
    run_order = -20
    training_only = True

    def __init__(self, output_dir: checks.PathLike | None = None, *, every_n_secs: float = EVERY_SECS) -> None:
        super().__init__()
        self._directory = urls.optional("output_dir", output_dir)
        self._every_secs = checks.positive("every_n_secs", every_n_secs)
        self._history: StatusHistory | None = None
        self._session: Session | None = None

    def begin(self) -> None:
        if self.model in _stopped:
            # The script's next fit would build on one that is not finished, and a restart would leave that so.
            _stopped.discard(self.model)
            log.info("The job was asked to stop, so it exits before this fit. Start it again to resume.")
            raise SystemExit(0)
        monitor = current_monitor()
        directory = self._directory or run_config.model_dir_of(monitor.config, "StatusHook without output_dir")
        key = id(monitor), urls.canonical(directory)
        if key not in _open:
            self._open_file(key, monitor, directory)
        file, history = _open[key]
        file.every_secs = min(file.every_secs, self._every_secs)
        monitor.every(self._every_secs, lambda: file.write(history.record), at_once=True)

    def _open_file(self, key: tuple[int, str], monitor: Monitor, directory: str) -> None:
        files.require_access(directory)
        file = StatusFile(directory, monitor.config, self._every_secs)
        history = self._history = StatusHistory(monitor, file)
        _open[key] = file, history

        def close(error: BaseException | None) -> None:
            del _open[key]
            self._history = self._session = None
            # Each worker has the chief's reason.
            if self.model is not None and _ASKED in (monitor.news.stop or ""):
                _stopped.add(self.model)
            file.close(lambda: history.last_record(error))

        monitor.at_close(close)

    def after_create_session(self, session: Session, coord: Session) -> None:
        if self._history is not None:
            self._session = session
            self._history.note_start(session.global_step)

    @cadence.can_wait
    def next_step(self, step: int) -> int | None:
        return step + 1 if self._history is not None and self._history.is_asked_to_stop else None

    def after_run(self, run_context: RunContext, run_values: RunValues) -> None:
        run_context.request_stop(_ASKED)

    def after_fault(self, run_context: RunContext, fault: Fault) -> None:
        if self._history is not None:
            self._history.note_fault(fault)

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        """Keras' validation is an evaluation too."""
        validated = {name: value for name, value in (logs or {}).items() if name.startswith("val_")}
        metrics = {name: float(value) for name, value in validated.items() if isinstance(value, numbers.Real)}
        if metrics and self._session is not None:
            evaluation = EvaluationNews(step=self._session.global_step, time=time.time(), metrics=metrics)
            self._session.monitor.news.evaluation = evaluation
