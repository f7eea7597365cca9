"""The summaries that `standard_hooks` writes at the end of each epoch."""

from __future__ import annotations

import numbers
from typing import Any

from tf_hooks.core.api.session import Session
from tf_hooks.frontends.hook import Hook
from tf_hooks.monitoring.sinks import Sink


class EpochSummaryHook(Hook):
    """Writes the validation's results, the metrics and the learning rate, at the global step."""

    def after_epoch(self, session: Session, logs: dict[str, Any]) -> None:
        sink = Sink(None, None)
        if not (session.writes_summaries and sink.exists(session)):
            return
        # The curve "loss" is that of single batches.
        values = {"epoch/loss" if name == "loss" else name: value for name, value in logs.items()}
        if session.state.optimizers:
            values["learning_rate"] = session.run("learning_rate")
        for name, value in values.items():
            if isinstance(value, numbers.Real):
                sink.write(session, name, value)
