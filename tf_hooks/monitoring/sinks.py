"""Where a hook's summaries go: a folder, or a writer of the user's."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_hooks.common import checks
from tf_hooks.core.api.monitor import Monitor
from tf_hooks.core.api.session import Session
from tf_hooks.storage import event_files, files, summary_values, urls
from tf_hooks.storage.best_effort import BestEffort


class Sink:
    def __init__(self, output_dir: checks.PathLike | None, summary_writer: tf.summary.SummaryWriter | None) -> None:
        if summary_writer is not None and not isinstance(summary_writer, tf.summary.SummaryWriter):
            raise TypeError(
                f"summary_writer must come from tf.summary.create_file_writer. Received: {summary_writer!r}."
            )
        self._directory = urls.optional("output_dir", output_dir)
        self._writer = summary_writer
        self._flushed_by: Monitor | None = None
        self._best_effort = BestEffort("summaries with the summary_writer that was given")

    def require_access(self, session: Session) -> None:
        if self._writer is None and session.writes_summaries:
            files.require_access(self._directory or session.config.model_dir or "")

    def exists(self, session: Session) -> bool:
        return bool(self._writer or self._directory or session.config.model_dir or session.monitor.has_scalar_listeners)

    def write(self, session: Session, name: str, value: Any, kind: str | None = None) -> None:
        if self._writer is None:
            session.write_summary(name, value, kind=kind, directory=self._directory)
        elif session.writes_summaries:
            summary = event_files.Summary(value=summary_values.values_of(name, value, kind))
            session.monitor.publish_scalars(session.global_step, summary_values.scalars_among(summary.value))
            with self._best_effort, self._writer.as_default():
                tf.summary.experimental.write_raw_pb(summary.SerializeToString(), step=session.global_step)
            if self._flushed_by is not session.monitor:
                self._flushed_by = session.monitor
                session.monitor.at_close(self._flush)

    def _flush(self, error: BaseException | None) -> None:
        """Until the run ends, the user's writer flushes as it was made to."""
        assert self._writer is not None
        self._flushed_by = None
        with self._best_effort:
            self._writer.flush()
