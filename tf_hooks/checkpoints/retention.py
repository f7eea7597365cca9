"""Which checkpoints stay beside the newest: the best, and those that an evaluator has yet to come to."""

from __future__ import annotations

import functools
import math
import numbers
import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from tf_hooks.checkpoints import results
from tf_hooks.checkpoints.results import Results
from tf_hooks.common import checks, log
from tf_hooks.core.api.hook_base import RunDescription
from tf_hooks.storage import files
from tf_hooks.storage.best_effort import BestEffort

_LOWER_IS_BETTER = re.compile(r"loss|error|entropy|perplexity|divergence|hinge|false_|(^|_)(r?ms|ma|map|msl)e(_|$)")
_HIGHER_IS_BETTER = re.compile(r"acc|auc|precision|recall|score|io_?u|similarity|true_|(^|_)(f1|r2|bleu|ndcg|mrr)(_|$)")
# The log says so when this many checkpoints wait for an evaluator.
_MANY_WAITING = 20
#: The sources of results beside evaluations.
_EPOCHS, _VALIDATION = "the epochs", "the validation"


class Ranking(NamedTuple):
    size: int
    monitor: str
    #: 1 if lower is better, else -1.
    sign: int

    @classmethod
    def from_arguments(cls, keep_best: object, monitor: object, mode: object) -> Ranking:
        size, mode = (
            checks.integer("keep_best", keep_best, minimum=0),
            checks.one_of("mode", mode, ("auto", "min", "max")),
        )
        if not isinstance(monitor, str) or not monitor:
            raise TypeError(f"monitor must be the name of a result, such as 'val_loss'. Received: monitor={monitor!r}.")
        name = monitor.rpartition("/")[2].lower()
        if mode == "auto" and _LOWER_IS_BETTER.search(name):
            mode = "min"
        elif mode == "auto" and size and not _HIGHER_IS_BETTER.search(name):
            raise ValueError(f"mode='auto' cannot tell whether a higher {monitor!r} is better. Pass 'min' or 'max'.")
        return cls(size, monitor, 1 if mode == "min" else -1)

    def name_among(self, known: Results) -> str | None:
        """`loss` means an evaluation's if there is one, and so does `val_loss` where `fit` has no validation."""
        names = {name for its in known.values() for name in its}
        if self.monitor in names and (self.monitor.startswith("val_") or "/" in self.monitor):
            return self.monitor
        plain = self.monitor.removeprefix("val_")
        evaluated = [name for name in names if name.partition("/")[2] == plain]
        if f"eval/{plain}" in evaluated or len(evaluated) == 1:
            return min(evaluated, key=len)
        return self.monitor if self.monitor in names and not evaluated else None

    def best(self, known: Results, steps: Collection[int]) -> list[int]:
        """Of two equal results, the earlier is the better."""
        name = self.name_among(known) or ""
        values = {step: known.get(step, {}).get(name, math.nan) for step in sorted(steps)}
        ranked = sorted(
            (step for step in values if math.isfinite(values[step])), key=lambda step: self.sign * values[step]
        )
        return ranked[: self.size]


class Retention:
    """The chief has one. `steps_to_keep` and the function from `writer` are for the thread that writes.

    Args:
        directory: The folder.
        ranking: How many of the best stay, and by what.
        description: Says which results there will be.
        known: Those of earlier runs.
    """

    def __init__(self, directory: str, ranking: Ranking, description: RunDescription, known: Results) -> None:
        self._directory, self._ranking, self._evaluations = directory, ranking, description.evaluations
        self._own = known
        #: Those that only an evaluator task's folder has.
        self._of_others: Results = {}
        self._awaited = {one.folder for one in self._evaluations} | ({_VALIDATION} if description.validates else set())
        if results.evaluations_among([ranking.monitor.partition("/")[0]]) and "/" in ranking.monitor:
            self._awaited.add(ranking.monitor.partition("/")[0])
        self._heard: set[str] = set()
        self._start = self._first_step = 0
        self._has_told_of_the_wait = False
        self._best_effort = BestEffort(f"the results of checkpoints to {directory}")

    @property
    def needs_each_save(self) -> bool:
        """Whether no checkpoint may be passed over for a later one."""
        return bool(self._ranking.size) or any(one.needs_every_checkpoint for one in self._evaluations)

    def start_at(self, step: int, data_step: int) -> None:
        """Forgets the results of later steps. Those from before `data_step` are on other data, and do not count."""
        self._own = {past: its for past, its in self._own.items() if past <= step}
        self._start, self._first_step = step, data_step and data_step + 1

    def next_evaluation(self, step: int) -> int | None:
        """Returns the next step that may turn out to be among the best."""
        due = [one.next_step(step) for one in self._evaluations if one.next_step and self._ranking.size]
        return min(filter(None, due), default=None)

    def note_epoch(self, step: int, logs: Mapping[str, object]) -> None:
        self._note(step, {name: float(value) for name, value in logs.items() if isinstance(value, numbers.Real)})
        self._heard |= {_EPOCHS, *(_VALIDATION for name in logs if name.startswith("val_"))}

    def note_scalars(self, step: int, scalars: Mapping[str, float]) -> bool:
        """Returns whether they were an evaluation's."""
        folders = {one.folder for one in self._evaluations} & {name.partition("/")[0] for name in scalars}
        if folders:
            self._note(step, scalars)
            self._heard |= folders
        return bool(folders)

    def _note(self, step: int, values: Mapping[str, float]) -> None:
        # A new dict, since the other thread may be reading the old one.
        self._own = {**self._own, step: {**self._own.get(step, {}), **values}}

    def require_the_monitor(self, *, has_epochs: bool) -> None:
        """Raises once every source of results has spoken, and none has the name."""
        known = self._known()
        awaited = self._awaited | ({_EPOCHS} if has_epochs else set())
        heard = self._heard | {name.partition("/")[0] for its in self._of_others.values() for name in its}
        if self._ranking.size and awaited <= heard and self._ranking.name_among(known) is None:
            names = ", ".join(sorted({name for its in known.values() for name in its}))
            there = f"There are: {names}" if names else "Give the run validation data or an evaluator"
            raise ValueError(f"monitor={self._ranking.monitor!r} names no one result of this run. {there}.")

    def _known(self) -> Results:
        return {
            step: its for step, its in results.merged(self._own, self._of_others).items() if step >= self._first_step
        }

    def is_among_the_best(self, step: int, saved: Collection[int]) -> bool:
        return bool(self._ranking.size) and step in self._ranking.best(self._known(), {*saved, step})

    def writer(self, steps: Collection[int], latest: int) -> Callable[[], None] | None:
        """Forgets all results but those of these steps. Returns what writes them, if the `latest` has any."""
        self._own = {step: its for step, its in self._own.items() if step in steps}
        return functools.partial(self._write, self._own) if latest in self._own else None

    def _write(self, own: Results) -> None:
        with self._best_effort:
            results.write(self._directory, own)

    def steps_to_keep(self, steps: list[int]) -> set[int]:
        kept = set()
        for evaluation in self._evaluations:
            if evaluation.needs_every_checkpoint:
                kept |= self._waiting_for(evaluation.folder, steps)
        if not self._ranking.size:
            return kept
        folders = [one for one in results.evaluations_among(files.names_in(self._directory)) if one not in self._heard]
        # The claims come first, since what is no longer claimed has its results by then.
        claims = [(step, folder) for folder in folders for step in results.claimed(files.join(self._directory, folder))]
        self._of_others = results.of_evaluations(self._directory, folders, only_comparable=True)
        done = {(step, name.partition("/")[0]) for step, its in self._of_others.items() for name in its}
        kept |= {step for step, folder in claims if (step, folder) not in done}
        known = self._known()
        if self._ranking.name_among(known) is None:
            # The name may be a slip, which must not cost the best of earlier runs.
            return kept | {step for step in known if step <= self._start}
        return kept.union(self._ranking.best(known, steps))

    def _waiting_for(self, folder: str, steps: list[int]) -> set[int]:
        last = max(results.of_evaluations(self._directory, [folder]), default=-1)
        waiting = {step for step in steps if step > last}
        if len(waiting) >= _MANY_WAITING and not self._has_told_of_the_wait:
            self._has_told_of_the_wait = True
            log.event(f"{len(waiting)} checkpoints wait for the evaluator of {folder}, and are kept until it comes.")
        return waiting
