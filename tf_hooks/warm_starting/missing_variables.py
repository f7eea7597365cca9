"""Says why variables are not in a source, and which argument would find them."""

from __future__ import annotations

import collections
import re
from collections.abc import Mapping, Sequence

from tf_hooks.common import checks
from tf_hooks.core.state.stable_names import split_number
from tf_hooks.warm_starting import problems
from tf_hooks.warm_starting.matching import matcher
from tf_hooks.warm_starting.matching.source_prefix import Portion
from tf_hooks.warm_starting.targets import Target

_MOST_PREFIXES_TRIED = 6


def explained(target: Target, portion: Portion, names: Sequence[str], renames: Mapping[str, str]) -> str:
    """Returns one message for all the variables that a source lacks.

    Args:
        target: What has the variables.
        portion: Where they were looked for.
        names: The variables.
        renames: The names that the user has given for some of them.
    """
    first = names[0]
    shown = f"{first} (as {renames[first]})" if first in renames else first
    where = portion.source.path
    if portion.prefix:
        where += f" under prefix={portion.prefix!r}"
    wanted = {name: renames.get(name, name) for name in names}
    return f"{shown} is not in {where}.{problems.likewise(names[1:])} {_remedy(target, portion, wanted)}"


def _remedy(target: Target, portion: Portion, wanted: Mapping[str, str]) -> str:
    prefixes = _better_prefixes(target, portion, wanted)
    if prefixes:
        return f"The source has such names after a prefix: pass {' or '.join(f'prefix={p!r}' for p in prefixes[:3])}."
    first = next(iter(wanted.values()))
    outer, _, rest = first.partition("/")
    if portion.find(rest):
        return (
            f"The source has {rest}: warm-start {outer} by itself, or pass "
            f"var_name_to_prev_var_name=lambda name: name.removeprefix({outer + '/'!r})."
        )
    hint = checks.nearest(first, portion.paths.values() or portion.source.weights)
    return f"{hint} Map names with var_name_to_prev_var_name, or use on_missing='skip'."


def _better_prefixes(target: Target, portion: Portion, wanted: Mapping[str, str]) -> list[str]:
    """Returns the prefixes under which the source has the most variables, if that is more than now."""

    def count_under(candidate: Portion) -> int:
        found = matcher.find(target, candidate, fill_gaps=False)
        renamed = [name for name, spelled in wanted.items() if spelled != name and candidate.find(spelled)]
        return len({*found, *renamed})

    source = portion.source
    counts = {prefix: count_under(Portion(source, prefix)) for prefix in _likely_prefixes(portion, wanted)}
    best = max(counts.values(), default=0)
    if best <= count_under(portion):
        return []
    return [prefix for prefix, count in counts.items() if count == best]


def _likely_prefixes(portion: Portion, wanted: Mapping[str, str]) -> list[str]:
    """Returns what stands, in the source's names, before the first part of a wanted name."""
    source = portion.source
    starts = {_first_stem(name) for name in wanted.values()}
    votes: collections.Counter[str] = collections.Counter()
    for path in (*source.weights, *source.layer_keys):
        for separator in re.finditer(r"[/.]", path):
            if _first_stem(path[separator.end() :]) in starts:
                votes[path[: separator.end()]] += 1
    # That one is a part of Keras' keys, and no name of a model.
    likely = [prefix for prefix, _ in votes.most_common() if not f"/{prefix}".endswith("/layers/")]
    if source.graph is not None:
        likely += [f"{attribute}/" for attribute in source.graph.children[0] if not attribute.startswith("layer")]
    return likely[:_MOST_PREFIXES_TRIED]


def _first_stem(path: str) -> str:
    return split_number(re.split(r"[/.]", path)[0])[0]
