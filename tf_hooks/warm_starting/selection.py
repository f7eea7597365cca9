"""Works out which variables the arguments of a warm start mean."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TypeVar, cast

from tf_hooks.common import checks
from tf_hooks.core.api.values import is_variable, stored
from tf_hooks.warm_starting.problems import Problem
from tf_hooks.warm_starting.targets import Target
from tf_hooks.warm_starting.warm_start_settings import Selector, WarmStartSettings

T = TypeVar("T")


class Selection:
    """The settings for one source, by the names of the target's variables.

    Attributes:
        names: The variables to load, in the target's order.
        vocabularies: The `VocabInfo` of those that have one.
        renames: The name in the source of those that were given one.
        problems: What is wrong with the arguments.
    """

    def __init__(self, target: Target, settings: WarmStartSettings) -> None:
        self._target = target
        self.problems: list[Problem] = []
        self.vocabularies = self._by_variable("var_name_to_vocab_info", settings.var_name_to_vocab_info or {})
        chosen = {name for selector in settings.selectors for name in self._selected_by(selector)}
        if settings.vars_to_warm_start is None:
            chosen = set(self.vocabularies)
        if not chosen and not self.problems:
            fact = f"vars_to_warm_start={settings.vars_to_warm_start!r} selects nothing."
            self.problems.append(Problem("vars_to_warm_start", fact, "Use '.*' for all."))
        self.names = [name for name in target.variables if name in chosen]
        self.renames = self._renames(settings)
        self._require_chosen("var_name_to_vocab_info", [name for name in self.vocabularies if name not in chosen])
        self._require_chosen("var_name_to_prev_var_name", [name for name in self.renames if name not in chosen])

    def _require_chosen(self, argument: str, left_out: list[str]) -> None:
        for name in left_out:
            fact = f"{argument} has {name!r}, which vars_to_warm_start leaves out."
            self.problems.append(Problem(name, fact, f"Add it there, or drop it from {argument}."))

    def _by_variable(self, argument: str, given: Mapping[str, T]) -> dict[str, T]:
        """Takes a mapping whose keys are names or variables, and returns it by name."""
        variables = self._target.variables
        keys = [key.removesuffix(":0") if isinstance(key, str) else key for key in given]
        # `dense` and `dense_1` are the first and second, even where those are really dense_1 and dense_2.
        by_order = any(isinstance(key, str) and key not in variables for key in keys)
        found: dict[str, T] = {}
        unknown = []
        for key, value in zip(keys, given.values(), strict=True):
            name = variables.find(key)
            if by_order and isinstance(key, str):
                name = variables.by_portable.get(key, name)
            if name is None:
                unknown.append(str(getattr(key, "name", key)))
            else:
                found[name] = value
        for key in unknown[:1]:
            remedy = checks.nearest(key, variables)
            self.problems += [Problem(one, f"{argument} has {one!r}, which is no variable.", remedy) for one in unknown]
        return found

    def _selected_by(self, selector: Selector) -> list[str]:
        variables = self._target.variables
        if is_variable(selector):
            names = [name for name, variable in variables.items() if stored(variable) is stored(selector)]
            shown = selector.name
        else:
            pattern = re.compile(cast(str, selector))
            names = [name for name in variables if _matches(pattern, name)]
            if not names:
                names = [name for name, portable in variables.portable.items() if _matches(pattern, portable)]
            shown = pattern.pattern
        if not names:
            fact = f"vars_to_warm_start has {shown!r}, which matches no variable."
            self.problems.append(Problem(shown, fact, checks.nearest(shown, variables)))
        return names

    def _renames(self, settings: WarmStartSettings) -> dict[str, str]:
        given = settings.var_name_to_prev_var_name or {}
        if not callable(given):
            return self._by_variable("var_name_to_prev_var_name", given)
        renames = {}
        for name in self.names:
            answer = given(name)
            if answer is not None and not isinstance(answer, str):
                raise TypeError(
                    f"var_name_to_prev_var_name must return a name or None. Received: {answer!r} for {name!r}."
                )
            if answer is not None and answer != name:
                renames[name] = answer
        return renames


def _matches(pattern: re.Pattern[str], name: str) -> bool:
    # Patterns written for Estimator may count on a trailing `:0`.
    return bool(pattern.match(name) or pattern.match(f"{name}:0"))
