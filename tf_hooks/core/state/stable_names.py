"""Names that stay the same between processes, though a framework numbers its layers as it makes them."""

from __future__ import annotations

import collections
import re
from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")
_NUMBERED = re.compile(r"(.*?)_([0-9]{1,9})", re.DOTALL)


def split_number(part: str) -> tuple[str, int]:
    """Returns `dense` and 2 for `dense_2`, and 0 where there is no number."""
    match = _NUMBERED.fullmatch(part)
    if match is None:
        return part, 0
    return match[1], int(match[2])


def renumbered(names: Iterable[str], stems: Collection[str]) -> dict[str, str]:
    """Maps each name to the one that it would have if its parent's automatic names counted from zero.

    Among `dense_2/kernel` and `dense_3/kernel`, these are `dense/kernel` and `dense_1/kernel`.
    """
    paths = {name: name.split("/") for name in names}
    siblings = collections.defaultdict(set)
    for parts in paths.values():
        for depth, part in enumerate(parts):
            stem, number = split_number(part)
            if stem in stems:
                siblings[(*parts[:depth], stem)].add(number)
    ranks = {key: {number: rank for rank, number in enumerate(sorted(group))} for key, group in siblings.items()}

    def renumber(parts: list[str], depth: int) -> str:
        stem, number = split_number(parts[depth])
        if stem not in stems:
            return parts[depth]
        rank = ranks[(*parts[:depth], stem)][number]
        return f"{stem}_{rank}" if rank else stem

    return {name: "/".join(renumber(parts, depth) for depth in range(len(parts))) for name, parts in paths.items()}


def paired(ours: Iterable[str], theirs: Iterable[str], stems: Collection[str]) -> dict[str, str]:
    """Maps each of our names to the one that another process has for the same thing, if it has any."""
    by_portable = {portable: name for name, portable in renumbered(theirs, stems).items()}
    return {name: by_portable[one] for name, one in renumbered(ours, stems).items() if one in by_portable}


def family(path: str, stems: Collection[str]) -> str:
    """Returns a path without the numbers of its automatic names."""
    return "/".join(split_number(part)[0] if split_number(part)[0] in stems else part for part in path.split("/"))


def by_position(pairs: Mapping[str, str], their_order: Iterable[str], stems: Collection[str]) -> dict[str, str]:
    """Pairs the same names anew, by where they stand in each model. A number says only when a layer was made.

    Args:
        pairs: Our names, in our model's order, each with theirs.
        their_order: Their names in their model's order.
        stems: The names that the framework numbers by itself.
    """
    places = {name: place for place, name in enumerate(their_order)}
    families = collections.defaultdict(list)
    for name in pairs:
        families[family(name, stems)].append(name)
    found: dict[str, str] = {}
    for names in families.values():
        found.update(zip(names, sorted((pairs[name] for name in names), key=places.__getitem__), strict=True))
    return found


class Directory(dict[str, T]):
    """Things by name, which also answers to `dense` for `dense_2`, and to the end of a path if that is unique.

    Args:
        things: By name.
        stems: The names that the framework numbers by itself.
        root: A name that may stand before any of the others.
    """

    def __init__(self, things: Mapping[str, T], stems: Collection[str], root: str = "") -> None:
        super().__init__(things)
        #: For each name, the one that it has in any process; and the other way round.
        self.portable = renumbered(things, stems)
        self.by_portable = {portable: name for name, portable in self.portable.items()}
        self._by_id = {id(thing): name for name, thing in things.items()}
        self._root = root

    def find(self, wanted: object) -> str | None:
        """Returns the name of a thing given as itself or by any of its names."""
        if not isinstance(wanted, str):
            return self._by_id.get(id(wanted))
        if wanted in self:
            return wanted
        if wanted in self.by_portable:
            return self.by_portable[wanted]
        endings = [name for name in self if name.endswith("/" + wanted)]
        if len(endings) == 1:
            return endings[0]
        if self._root and wanted.startswith(self._root + "/"):
            return self.find(wanted.removeprefix(self._root + "/"))
        return None
