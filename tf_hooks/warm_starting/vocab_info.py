"""Vocabularies from files, lists and Keras layers, and the mapping from an old one to a new one."""

from __future__ import annotations

import collections
import dataclasses
import os
import reprlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tf_hooks.common import checks
from tf_hooks.storage import urls
from tf_hooks.warm_starting import vocabulary_files
from tf_hooks.warm_starting.warm_start_report import WarmStartError

Tokens: TypeAlias = "checks.PathLike | Iterable[str | bytes | int] | keras.Layer"


@dataclasses.dataclass(frozen=True)
class VocabInfo:
    """How the rows (`axis=0`) or columns (`axis=1`) of a table follow a change of vocabulary.

    A vocabulary is a list, a Keras lookup or `TextVectorization` layer, or a file. A file has one token on each
    line, spaces included, or is JSON: a list of tokens, or a map from each token to its index. It is UTF-8 or UTF-16.

    A layer's mask slot and OOV slots keep their values, the latter only if their number is the same. New rows get the
    scale that the initializer would give the whole table. Two vocabularies that share no token are an error.

    ```python
    np.savez("old.npz", table=np.float32([[1], [2]]))
    table = tf.Variable(tf.zeros((3, 1)), name="table")
    info = tf_hooks.VocabInfo(["b", "c", "a"], 3, 0, ["a", "b"])
    tf_hooks.warm_start([table], "old.npz", var_name_to_vocab_info={"table": info})
    assert table.numpy().tolist() == [[2], [0], [1]]
    ```

    Attributes:
        new_vocab: The vocabulary of the variable.
        new_vocab_size: How many of its tokens the variable has. A layer's size counts its mask and OOV slots.
        num_oov_buckets: How many more rows or columns follow those.
        old_vocab: The vocabulary of the table in the source.
        old_vocab_size: How many of its tokens to use, or -1 for all. A table with spare rows needs it, which
            declares that they are at the end.
        backup_initializer: What gives the values of new tokens and of the buckets. None means zeros.
        axis: 0 for the rows of an embedding, or 1 for the columns of an output layer's kernel.

    Raises:
        ValueError: If a size or the axis is out of range.
        TypeError: If a vocabulary or the initializer is of the wrong type.
    """

    new_vocab: Tokens
    new_vocab_size: int
    num_oov_buckets: int
    old_vocab: Tokens
    old_vocab_size: int = -1
    backup_initializer: str | Callable[..., object] | None = None
    axis: int = 0

    def __post_init__(self) -> None:
        for name in ("new_vocab", "old_vocab"):
            vocabulary = getattr(self, name)
            ordered = isinstance(vocabulary, (os.PathLike, Iterable)) and not isinstance(vocabulary, (set, dict))
            if not (ordered or hasattr(vocabulary, "get_vocabulary")):
                raise TypeError(
                    f"{name} must be a path, a list of tokens or a lookup layer. Received: {name}={vocabulary!r}."
                )
        checks.integer("new_vocab_size", self.new_vocab_size)
        checks.integer("num_oov_buckets", self.num_oov_buckets, minimum=0)
        checks.integer("old_vocab_size", self.old_vocab_size, minimum=-1)
        if not isinstance(self.backup_initializer, str):
            checks.function("backup_initializer", self.backup_initializer, optional=True)
        if self.axis not in (0, 1):
            raise ValueError(f"axis must be 0 for rows or 1 for columns. Received: axis={self.axis!r}.")


class _TokenList(NamedTuple):
    label: str
    tokens: list[Any]
    #: For a layer: the index of its "mask" and its single "oov" slot, and how many special slots it has.
    roles: dict[str, int]
    specials: int | None = None


def _text(token: Any) -> str:
    return token.decode("utf-8", "surrogateescape") if isinstance(token, bytes) else str(token)


def _load(argument: str, vocabulary: Any) -> _TokenList:
    if isinstance(vocabulary, (str, os.PathLike)):
        path = urls.checked(argument, vocabulary)
        return _TokenList(path, vocabulary_files.read_tokens(path), {})
    if not hasattr(vocabulary, "get_vocabulary"):
        return _TokenList(
            argument, list(map(_text, vocabulary.numpy() if tf.is_tensor(vocabulary) else vocabulary)), {}
        )
    tokens: list[Any] = list(map(_text, vocabulary.get_vocabulary()))
    specials = len(tokens) - len(vocabulary.get_vocabulary(include_special_tokens=False))
    oov = min(specials, getattr(vocabulary, "num_oov_indices", 1))
    roles = {"mask": 0} if specials > oov else {}
    if oov == 1:
        roles["oov"] = specials - 1
    else:
        # Unknown tokens are hashed into these, so they keep their meaning only among as many again.
        tokens[specials - oov : specials] = [("oov", index, oov) for index in range(oov)]
    return _TokenList(f"{argument} ({vocabulary.name})", tokens, roles, specials)


class _Index:
    """Tokens sorted by their hashes, which takes half the time of a dict of a million, and less memory."""

    def __init__(self, vocabulary: _TokenList, tokens: list[Any]) -> None:
        self.tokens = np.fromiter(tokens, object, len(tokens))
        hashes = np.fromiter(map(hash, tokens), np.int64, len(tokens))
        self.order = np.argsort(hashes)
        self.hashes = hashes[self.order]
        self.collides = bool((self.hashes[1:] == self.hashes[:-1]).any())
        if not self.collides:
            return
        for token, count in collections.Counter(tokens).items():
            if count > 1:
                first = tokens.index(token)
                raise WarmStartError(
                    f"{vocabulary.label} has the token {token!r} on line {first + 1} and again on line "
                    f"{tokens.index(token, first + 1) + 1}. Each token may stand once."
                )

    def places_of(self, other: _Index) -> np.ndarray:
        """Returns where each of the other's tokens is here, or -1."""
        if self.collides or not len(self.tokens):
            places = {token: place for place, token in enumerate(self.tokens)}
            return np.array([places.get(token, -1) for token in other.tokens], np.int64)
        nearest = np.empty_like(other.order)
        nearest[other.order] = self.order[np.searchsorted(self.hashes, other.hashes).clip(max=len(self.order) - 1)]
        return np.where(self.tokens[nearest] == other.tokens, nearest, -1)


def _first(vocabulary: _TokenList, size: int, argument: str) -> list[Any]:
    if size > len(vocabulary.tokens):
        raise WarmStartError(
            f"{argument} is {size}, and {vocabulary.label} ends at line {len(vocabulary.tokens)}. Make them agree."
        )
    return vocabulary.tokens[:size]


def old_positions(info: VocabInfo, new_length: int, old_length: int) -> np.ndarray:
    """Returns each new position's place in the old table, or -1.

    Args:
        info: The vocabularies.
        new_length: The length of the variable along the vocabulary's axis.
        old_length: The same for the table in the source.
    """
    old = _load("old_vocab", info.old_vocab)
    old_tokens = old.tokens if info.old_vocab_size < 0 else _first(old, info.old_vocab_size, "old_vocab_size")
    if len(old_tokens) > old_length:
        raise WarmStartError(
            f"{old.label} has {len(old_tokens)} tokens, and the old table has {old_length} along axis {info.axis}, "
            f"so line {old_length + 1} has no values. Give the vocabulary that it was trained with, or old_vocab_size."
        )
    is_whole = old.specials is not None or info.old_vocab_size >= 0
    if not is_whole and old_length - len(old_tokens) not in (0, info.num_oov_buckets):
        raise WarmStartError(
            f"{old.label} has {len(old_tokens)} tokens, and the old table has {old_length} along axis {info.axis}. "
            "If the first of those are for a mask or for unknown tokens, add them to the vocabulary. If the last are "
            f"spare, pass old_vocab_size={len(old_tokens)}."
        )
    new = _load("new_vocab", info.new_vocab)
    size, buckets = info.new_vocab_size, info.num_oov_buckets
    if new.specials is not None and len(new.tokens) == new_length and 0 <= new_length - size <= new.specials:
        # The layer has placed its own special slots, however the caller counted them.
        size, buckets = new_length, 0
    tokens = _first(new, size, "new_vocab_size")
    if size + buckets != new_length:
        raise WarmStartError(
            f"new_vocab_size {size} (to line {size} of {new.label}) and num_oov_buckets {buckets} "
            f"make {size + buckets}, "
            f"and the variable has {new_length} along axis {info.axis}. Make them agree."
        )
    positions = np.full(new_length, -1, np.int64)
    positions[:size] = _Index(old, old_tokens).places_of(_Index(new, tokens))
    _require_a_shared_token(old._replace(tokens=old_tokens), new._replace(tokens=tokens), positions)
    for role in new.roles.keys() & old.roles.keys():
        positions[new.roles[role]] = old.roles[role]
    return positions


def _require_a_shared_token(old: _TokenList, new: _TokenList, positions: np.ndarray) -> None:
    """Mask and OOV slots, and the indices that a JSON map leaves out, do not count."""
    specials = new.specials or 0
    kept = specials + np.flatnonzero(positions[specials:] >= 0)
    if any(isinstance(new.tokens[position], str) for position in kept):
        return
    advice = "Give the vocabulary that the table was trained with."
    if old.tokens:
        ends = " and ".join(reprlib.repr(vocabulary.tokens[-1]) for vocabulary in (old, new))
        advice = f"They end with {ends}: look for stray spaces or another column."
    raise WarmStartError(f"{old.label} and {new.label} share no token, so no old value would be kept. {advice}")
