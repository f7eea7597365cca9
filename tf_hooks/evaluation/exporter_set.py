"""Offers an evaluation's results to the exporters."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from tf_hooks.common import log
from tf_hooks.core.api import pieces
from tf_hooks.core.api.finite_state import FiniteCheck
from tf_hooks.core.api.hook_base import listed
from tf_hooks.core.api.state import RunState, Values
from tf_hooks.evaluation.exporters import Exporter, Metrics
from tf_hooks.storage import files


def checked_exporters(given: Exporter | Iterable[Exporter]) -> list[Exporter]:
    exporters = [given] if isinstance(given, Exporter) else listed("exporters", given, Exporter)
    names = [exporter.name for exporter in exporters]
    if len(set(names)) < len(names):
        raise ValueError(f"exporters must have different names, since each gets a folder. Received: {names}.")
    return exporters


class ExporterSet:
    """The exporters of one evaluator, none of which is offered weights that have gone bad."""

    def __init__(self, exporters: list[Exporter]) -> None:
        self._exporters = exporters
        self._finite = FiniteCheck()
        self._noted: Values = {}

    def start_from(self, state: RunState) -> None:
        """Notes the weights as they were built or loaded."""
        for exporter in self._exporters:
            exporter.check(state.model)
        if self._exporters:
            self._finite.accept(state)

    def note_weights(self, state: RunState) -> None:
        """Notes those that the last evaluation was of."""
        if self._exporters:
            with state.localized(averaged=True):
                self._noted = {name: [pieces.kept(parts[0])] for name, parts in state.snapshot(["weight"]).items()}

    def weights_have_changed(self, state: RunState) -> bool:
        """Returns whether an export would now hold other weights than those noted."""
        noted, self._noted = self._noted, {}
        now = state.snapshot(["weight"]) if noted else {}
        return any(np.asarray(noted[name][0]).tobytes() != np.asarray(now[name][0]).tobytes() for name in noted)

    def export(self, state: RunState, root: str, step: int, metrics: Metrics, *, final: bool) -> list[str | None]:
        """Returns what each exporter wrote under `root`."""
        if not self._exporters:
            return []
        with state.localized(averaged=True):
            problem = self._finite.problem(state, state.snapshot(["weight"]))
        if problem is not None:
            log.event(f"step {step}: not exporting, since {problem}. The earlier exports stay.")
            return [None] * len(self._exporters)
        folder = files.join(root, "export")
        return [exporter.export(state, folder, step, metrics, final=final) for exporter in self._exporters]
