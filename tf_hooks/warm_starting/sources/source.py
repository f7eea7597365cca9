"""What every reader gives: tensors by name, read one at a time."""

from __future__ import annotations

import dataclasses
import enum
import json
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tf_hooks.storage import files
from tf_hooks.warm_starting.sources.object_graph import ObjectGraph
from tf_hooks.warm_starting.warm_start_report import WarmStartError

MAX_JSON_BYTES = 100 * 2**20


class Format(str, enum.Enum):
    """The kinds of source, as `tf-hooks inspect` prints them."""

    OURS = "tf_hooks"
    BY_NAME = "TensorFlow, by name"
    BY_OBJECT = "TensorFlow, by object"
    KERAS_2 = "Keras 2 HDF5"
    #: `.keras` and `.weights.h5`, which tf_keras writes too.
    KERAS_3 = "Keras 3"
    SAFETENSORS = "safetensors"
    NPZ = "npz"


class Naming(enum.Enum):
    """How far a source's names say which variable a tensor belongs to."""

    #: They are to be taken as they are written.
    PLAIN = enum.auto()
    #: They are scopes, which may have or lack the names of models and of a layer's inner layers.
    SCOPED = enum.auto()
    #: A layer's path and a number, as in `dense/0`.
    NUMBERED = enum.auto()
    NONE = enum.auto()


class SourceTensor(NamedTuple):
    """One tensor of a source, which has not been read yet."""

    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], np.ndarray]
    #: False for an optimizer's, a metric's or a seed's state.
    is_weight: bool = True
    #: What its layer called it, such as "kernel", if the file says.
    label: str = ""
    #: False for a dtype that we cannot decode. Then `read` raises.
    is_readable: bool = True
    #: Returns it as `InPieces`, where the format allows.
    read_in_pieces: Callable[[], Any] | None = None


def unreadable(shape: tuple[int, ...], dtype: str, message: str) -> SourceTensor:
    """Returns a tensor that can be listed, and fails only if it is needed."""

    def refuse() -> np.ndarray:
        raise WarmStartError(message)

    return SourceTensor(shape, dtype, refuse, is_readable=False)


@dataclasses.dataclass
class Source:
    """An open file of weights.

    Attributes:
        path: The file or checkpoint prefix.
        format: Its kind.
        tensors: All that it holds, by name.
        step: The global step, if it has one.
        aliases: Other names for tensors, such as their keys in the file.
        naming: What its names are good for.
        order: The weights in the order in which their layers made them, where the format keeps that.
        layers: For Keras 2's HDF5: the weights of each of the model's layers, both in the model's order.
        keys: For Keras 3's formats: each weight's place, such as `layers/dense/vars/0`.
        layer_keys: For the same: each layer's place by its path of names, where the file has names.
        graph: For an object-based checkpoint: its objects.
        slots: Each weight's optimizer slots, by the slot's name in the source.
        steps: Where there are several optimizers: by weight, the count of the one that trains it.
        optimizer: The class of the optimizer, where its slots do not tell.
        vocabularies: By the path of each lookup layer, a function that returns its tokens.
        idf_weights: By the same paths, a function that returns those of a layer of tf_keras.
        lora_alphas: By layer, the `lora_alpha` that the file records.
        is_from_keras1: Whether Keras 1 wrote it.
        is_from_theano: Whether Keras wrote it on the Theano backend.
        is_an_average: Whether `average_checkpoints` wrote it.
    """

    path: str
    format: Format
    tensors: dict[str, SourceTensor] = dataclasses.field(default_factory=dict)
    step: int | None = None
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)
    naming: Naming = Naming.PLAIN
    order: list[str] = dataclasses.field(default_factory=list)
    layers: list[list[str]] = dataclasses.field(default_factory=list)
    keys: dict[str, str] = dataclasses.field(default_factory=dict)
    layer_keys: dict[str, str] = dataclasses.field(default_factory=dict)
    graph: ObjectGraph | None = None
    slots: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    steps: dict[str, int] = dataclasses.field(default_factory=dict)
    optimizer: str | None = None
    vocabularies: dict[str, Callable[[], list[str]]] = dataclasses.field(default_factory=dict)
    idf_weights: dict[str, Callable[[], np.ndarray]] = dataclasses.field(default_factory=dict)
    lora_alphas: dict[str, float] = dataclasses.field(default_factory=dict)
    is_from_keras1: bool = False
    is_from_theano: bool = False
    is_an_average: bool = False

    @property
    def weights(self) -> list[str]:
        return [name for name, stored in self.tensors.items() if stored.is_weight]

    def find(self, name: str) -> str | None:
        """Returns a tensor's name, given that or an alias, with or without `:0`."""
        for spelling in (name, name.removesuffix(":0")):
            if spelling in self.tensors:
                return spelling
            if spelling in self.aliases:
                return self.aliases[spelling]
        return None

    def label_of(self, name: str) -> str:
        """Returns what a tensor is called within its layer."""
        return self.tensors[name].label or name.rpartition("/")[2]

    def beside(self, name: str, label: str) -> str | None:
        """Returns the tensor that is called `label` in the same layer as the tensor `name`."""
        scope, slash, _ = name.rpartition("/")
        return self.find(scope + slash + label)


def natural_order(name: str) -> list[int | str]:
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
