"""What a run is: its data, its settings, its seed and its warm-start source."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from tf_hooks.core.api import values
from tf_hooks.core.api.state import RunState
from tf_hooks.core.data import digests
from tf_hooks.core.data.data_identity import DataIdentity
from tf_hooks.core.state.subject import Setting

DATA, VALIDATION, SETTINGS = "training data", "validation data", "settings"
SEED, SOURCE, WEIGHTS = "seed", "warm-start source", "initial weights"
_VALUES_OF_A_WEIGHT = 64

#: For each part of a run that differs, a clause that says how.
Differences = dict[str, str]
#: A digest of each part. None stands for one that is not known.
Summary = dict[str, str | None]


@dataclasses.dataclass(frozen=True)
class RunIdentity:
    """Paths, the number of workers and the devices are no part of it. A checkpoint holds the settings beside it.

    Attributes:
        data: One, or each worker's where they have their own.
        sources: A digest of each warm-start source; None for one that is no longer there.
    """

    data: list[DataIdentity]
    validation: DataIdentity | None
    seed: int | None
    sources: list[str | None]

    def differences_from(self, earlier: RunIdentity) -> Differences:
        found: dict[str, str | None] = {}
        if len(self.data) == len(earlier.data):
            pairs = zip(self.data, earlier.data, strict=True)
            found[DATA] = next(filter(None, (now.difference_from(then) for now, then in pairs)), None)
        if self.validation is not None and earlier.validation is not None:
            found[VALIDATION] = self.validation.difference_from(earlier.validation)
        elif self.validation is not earlier.validation:
            found[VALIDATION] = "is new" if earlier.validation is None else "is gone"
        if self.seed != earlier.seed:
            found[SEED] = f"is {self.seed}, and was {earlier.seed}"
        if None not in (*self.sources, *earlier.sources) and self.sources != earlier.sources:
            found[SOURCE] = "is another"
        return {part: f"the {part} {how}" for part, how in found.items() if how is not None}

    def doubts_about(self, earlier: RunIdentity) -> Differences:
        """Returns what may be a difference. That counts only where no batch will be read, which would tell."""
        pairs = zip(self.data, earlier.data, strict=False)
        if len(self.data) == len(earlier.data) and any(now.arguments != then.arguments for now, then in pairs):
            return {DATA: f"the code that makes the {DATA} is given other numbers or names"}
        return {}

    def summary(self, settings: Mapping[str, Setting]) -> Summary:
        is_known = len(self.data) == 1 and self.data[0].is_complete
        return {
            DATA: self.data[0].digest if is_known else None,
            VALIDATION: self.validation.digest if self.validation else "",
            SETTINGS: digests.of_text(sorted(settings.items())),
            SEED: str(self.seed),
            SOURCE: None if None in self.sources else digests.of_text(self.sources),
        }


def differences_between(now: Summary, earlier: Summary) -> Differences:
    known = [part for part, digest in now.items() if digest is not None and earlier.get(part) is not None]
    differing = [part for part in known if now[part] != earlier[part]]
    return {part: f"the {part} {'differ' if part == SETTINGS else 'differs'}" for part in differing}


def of_weights(state: RunState) -> str:
    """Returns a digest of the first few values of each."""
    copies = (values.copies(weight)[0] for _, weight in state.weights.items())
    return digests.of_text([digests.of_array(values.first_values(copy, _VALUES_OF_A_WEIGHT)) for copy in copies])
