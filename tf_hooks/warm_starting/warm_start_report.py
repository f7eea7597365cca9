"""What a warm start did, or why it could not."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from tf_hooks.common import formatting

_MOST_SHOWN = 8


class WarmStartError(ValueError):
    """A warm start cannot be done whole, so nothing was changed.

    Args:
        problems: One message for each cause.

    Attributes:
        problems: The same, as a list. The error's text has the first eight.
    """

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = list(problems)

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        lines = [f"{len(self.problems)} problems, and no variable has changed:", *self.problems[:_MOST_SHOWN]]
        if len(self.problems) > _MOST_SHOWN:
            lines.append(f"And {len(self.problems) - _MOST_SHOWN} more, which are in this error's `problems`.")
        return "\n- ".join(lines)


class Remapped(NamedTuple):
    """How many tokens took their old values, and how many got the backup initializer's."""

    kept: int
    new: int


@dataclasses.dataclass
class WarmStartReport:
    """What was loaded from where. It prints as a table.

    Attributes:
        loaded: The name in the source, by variable.
        remapped: For each variable that went through a vocabulary, how many tokens were `kept` and how many are `new`.
        skipped: Why each other variable was left as initialised.
        unused: The weights in the source that nothing took.
        sources: The path of the source, by loaded variable.
        step: The global step taken over with `training_state`, or None.
    """

    loaded: dict[str, str] = dataclasses.field(default_factory=dict)
    remapped: dict[str, Remapped] = dataclasses.field(default_factory=dict)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)
    unused: list[str] = dataclasses.field(default_factory=list)
    sources: dict[str, str] = dataclasses.field(default_factory=dict)
    step: int | None = None

    def __str__(self) -> str:
        rows = []
        for name, origin in self.loaded.items():
            remap = self.remapped.get(name)
            outcome = f"remapped: {remap.kept} kept, {remap.new} new" if remap else "loaded"
            rows.append((name, outcome, f"{origin} in {self.sources[name]}"))
        rows += [(name, "left as initialised", why) for name, why in self.skipped.items()]
        rows += [("-", "unused in the source", name) for name in self.unused]
        if self.step is not None:
            rows.append(("global step", "loaded", str(self.step)))
        return formatting.table(("variable", "outcome", "detail"), rows)
