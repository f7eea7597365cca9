"""What a warm start did, or why it could not."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from tf_hooks.common import tables


class WarmStartError(ValueError):
    """A warm start cannot be done whole, so nothing was changed. `problems` lists every reason."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = list(problems)

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n- ".join([f"{len(self.problems)} problems, and no variable has changed:", *self.problems])


class Remapped(NamedTuple):
    """How many tokens took their old values, and how many got the backup initializer's."""

    kept: int
    new: int


@dataclasses.dataclass
class WarmStartReport:
    """What was loaded from where. It prints as a table."""

    #: The name in the source, by variable.
    loaded: dict[str, str] = dataclasses.field(default_factory=dict)
    #: The loaded variables that went through a vocabulary.
    remapped: dict[str, Remapped] = dataclasses.field(default_factory=dict)
    #: Why each other variable was left as initialised.
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)
    #: The weights in the source that nothing took.
    unused: list[str] = dataclasses.field(default_factory=list)
    #: The path of the source, by loaded variable.
    sources: dict[str, str] = dataclasses.field(default_factory=dict)
    #: The global step taken over with `training_state`.
    step: int | None = None

    def __str__(self) -> str:
        rows = []
        for name, origin in self.loaded.items():
            remap = self.remapped.get(name)
            outcome = f"remapped: {remap.kept} kept, {remap.new} new" if remap else "loaded"
            rows.append((name, outcome, f"{origin} in {self.sources[name]}"))
        rows += [(name, "left as initialised", why) for name, why in self.skipped.items()]
        rows += [("-", "unused in the source", name) for name in self.unused]
        rows += [("global step", "loaded", str(self.step))] * (self.step is not None)
        return tables.table(("variable", "outcome", "detail"), rows)
