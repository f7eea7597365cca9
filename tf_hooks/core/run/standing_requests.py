"""What hooks ask of every step of a run, as opposed to one step."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tf_hooks.core.api.faults import Fault, SpikeRule
from tf_hooks.core.api.fetches import Fetch, Key
from tf_hooks.core.guard.step_checks import NO_CHECKS, Checks
from tf_hooks.core.workers.rounds import Rounds


class _Asked(NamedTuple):
    """What one worker's hooks have asked. It arrives as plain tuples."""

    numerics: bool
    refuse: bool
    saves: bool
    signals: list[int]
    grace_secs: float
    nan_keys: list[Key]
    spike_rules: list[SpikeRule]
    catches_bad_records: bool


class StandingRequests:
    """Hooks add to these until the run starts. Then the workers pool theirs, and they are fixed."""

    def __init__(self) -> None:
        self._fixed = False
        self._numerics = False
        self._spike_rules: list[SpikeRule] = []
        #: By key, the fetches to test for NaN as this worker's hooks wrote them.
        self._nan_fetches: dict[Key, list[Fetch]] = {}
        self.checks = NO_CHECKS
        #: Whether a batch that fails the numeric checks stays undone.
        self.refuse = False
        self.catches_bad_records = False
        #: Those of this worker's hooks. Each says whether a batch that has spiked is to be applied all the same.
        self.excuses: list[Callable[[Fault], bool]] = []
        #: Whether some hook saves when the run is interrupted or fails, and the signals to hold back for that.
        self.saves = False
        self.signals: set[int] = set()
        self.grace_secs = math.inf

    def check_numerics(self, *, refuse: bool) -> None:
        if not self._numerics or (refuse and not self.refuse):
            self._must_be_in_time("check_numerics")
        self._numerics = True
        self.refuse |= refuse

    def catch_bad_records(self) -> None:
        self._must_be_in_time("catch_bad_records")
        self.catches_bad_records = True

    def refuse_spikes(self, rule: SpikeRule, unless: Callable[[Fault], bool] | None) -> None:
        self._must_be_in_time("refuse_spikes")
        self.excuses += filter(None, [unless])
        self._spike_rules.append(rule)

    def watch_for_nan(self, key: Key, fetch: Fetch) -> None:
        if key not in self._nan_fetches:
            self._must_be_in_time("watch_for_nan")
        self._nan_fetches.setdefault(key, []).append(fetch)

    def hold_signals(self, numbers: Iterable[int], grace_secs: float) -> None:
        wanted = self.signals.union(numbers)
        if not self.saves or wanted != self.signals:
            self._must_be_in_time("hold_signals")
        self.saves, self.signals, self.grace_secs = True, wanted, min(self.grace_secs, grace_secs)

    def _must_be_in_time(self, method: str) -> None:
        if self._fixed:
            raise RuntimeError(f"{method} came too late: the steps have begun. Call it from after_create_session.")

    def fix(self, peers: Rounds) -> None:
        """Adds what the other workers' hooks have asked."""
        mine = _Asked(
            self._numerics,
            self.refuse,
            self.saves,
            sorted(self.signals),
            self.grace_secs,
            list(self._nan_fetches),
            self._spike_rules,
            self.catches_bad_records,
        )
        rules = []
        for message in peers.exchange(mine):
            asked = _Asked(*message)
            self._numerics |= asked.numerics
            self.refuse |= asked.refuse
            self.saves |= asked.saves
            self.catches_bad_records |= asked.catches_bad_records
            self.signals.update(asked.signals)
            self.grace_secs = min(self.grace_secs, asked.grace_secs)
            for key in map(Key.from_message, asked.nan_keys):
                self._nan_fetches.setdefault(key, [key])
            rules += [SpikeRule(*rule) for rule in asked.spike_rules]
        self.checks = Checks(self._numerics, tuple(sorted(self._nan_fetches)), _strictest(rules))
        self._fixed = True

    def fetches_behind(self, keys: Iterable[Key]) -> tuple[Fetch, ...]:
        return tuple(fetch for key in keys for fetch in self._nan_fetches[key])


def _strictest(rules: list[SpikeRule]) -> SpikeRule | None:
    if not rules:
        return None
    sigmas, windows, losses, norms = zip(*rules, strict=True)
    return SpikeRule(min(sigmas), max(windows), min(losses), min(norms))
