"""What every reader gives: tensors by name, read one at a time."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tf_hooks.common import files

MAX_JSON_BYTES = 100 * 2**20


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], np.ndarray]
    #: False for an optimizer's, a metric's or a seed's state.
    is_weight: bool = True


@dataclasses.dataclass
class Source:
    path: str
    format: str
    tensors: dict[str, Stored] = dataclasses.field(default_factory=dict)
    step: int | None = None
    #: Other names for tensors, such as their keys in the file.
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)
    #: "plain"; "keras2", whose paths have the outer model and no inner ones; "indexed", as in `dense/0`; or "none".
    naming: str = "plain"
    #: Weights in the model's own order, where the format keeps that.
    sequences: list[list[str]] = dataclasses.field(default_factory=list)
    #: A weight's optimizer slots, by the slot's name in the source.
    slots: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    #: For an object-based checkpoint: each object's children by attribute, and the tensor of each variable.
    children: list[dict[str, int]] = dataclasses.field(default_factory=list)
    variables: dict[int, str] = dataclasses.field(default_factory=dict)
    #: For each lookup layer, a function that returns its tokens, one on each line.
    vocabularies: list[Callable[[], str]] = dataclasses.field(default_factory=list)

    @property
    def weights(self) -> list[str]:
        return [name for name, stored in self.tensors.items() if stored.is_weight]

    def find(self, name: str) -> str | None:
        """Returns a tensor's name, given that or an alias, with or without `:0`."""
        for spelling in (name, name.removesuffix(":0")):
            if spelling in self.tensors or spelling in self.aliases:
                return spelling if spelling in self.tensors else self.aliases[spelling]
        return None

    def mark_as_state(self, name: str) -> None:
        self.tensors[name] = self.tensors[name]._replace(is_weight=False)


def natural_order(name: str) -> list[Any]:
    """A sort key that puts `dense_2` before `dense_10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,18})", name))]


def shards_of(index_path: str) -> list[str]:
    """Returns the files that a shard index names, which must lie beside it."""
    raw = files.read(index_path, MAX_JSON_BYTES + 1)
    if len(raw) > MAX_JSON_BYTES:
        raise ValueError(f"its index is over the limit of {MAX_JSON_BYTES:,} bytes")
    entries = json.loads(raw)["weight_map"].values()
    names = dict.fromkeys(name for entry in entries for name in (entry if isinstance(entry, list) else [entry]))
    for name in names:
        if not isinstance(name, str) or re.search(r"[/\\:]", name) or name in ("", ".", ".."):
            raise ValueError(f"its index names the shard {name!r}, which is not a file beside it")
    return [files.join(os.path.dirname(index_path) or ".", name) for name in names]
