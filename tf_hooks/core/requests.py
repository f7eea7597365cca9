"""What hooks ask of every step of a run, as opposed to one step."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

from tf_hooks.core.agreement import Agreement


@dataclasses.dataclass
class StandingRequests:
    check_numerics: bool = False
    #: Whether a batch that fails the numeric checks stays undone.
    refuse: bool = False
    #: Whether some hook saves when the run is interrupted or fails, and the signals to hold back for that.
    saves: bool = False
    signals: list[int] = dataclasses.field(default_factory=list)
    #: Whether some Keras callback is called around each stretch.
    batch_callbacks: bool = False
    #: By key, the fetches to test for NaN as this worker's hooks wrote them.
    nan_fetches: dict[str, list[Any]] = dataclasses.field(default_factory=dict)

    def agree(self, peers: Agreement) -> None:
        """Adds what the other workers' hooks have asked."""
        for asked in peers.exchange({**vars(self), "nan_fetches": list(self.nan_fetches)}):
            for key in asked.pop("nan_fetches"):
                self.nan_fetches.setdefault(key, [key])
            self.signals = sorted({*self.signals, *asked.pop("signals")})
            for name, wanted in asked.items():
                setattr(self, name, getattr(self, name) or wanted)

    def fetches_behind(self, keys: Iterable[str]) -> tuple[Any, ...]:
        return tuple(fetch for key in keys for fetch in self.nan_fetches[key])
