"""Reads the tokens of lookup layers out of Keras' files."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_LOOKUPS = ("StringLookup", "IntegerLookup", "TextVectorization")


def as_texts(tokens: Any) -> list[str]:
    listed = np.asarray(tokens).tolist()
    return [token.decode(errors="surrogateescape") if isinstance(token, bytes) else str(token) for token in listed]


def in_config(model: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, list[str]]]:
    """Yields the path and the tokens of each layer that was given a list of them. One that was adapted has a file."""
    for layer in model.get("config", {}).get("layers", ()):
        config = layer["config"]
        yield from in_config(layer, f"{path}{config.get('name')}/")
        listed = config.get("vocabulary") if layer["class_name"] in _LOOKUPS else None
        if isinstance(listed, Mapping):
            listed = listed["config"]["value"]
        if isinstance(listed, list) and listed:
            tokens, specials = list(map(str, listed)), _special_tokens(layer["class_name"], config)
            yield f"{path}{config.get('name')}", tokens if tokens[: len(specials)] == specials else specials + tokens


def _special_tokens(kind: str, config: Mapping[str, Any]) -> list[str]:
    mask = "" if kind == "TextVectorization" else config.get("mask_token")
    masks = [str(mask)] if mask is not None and config.get("output_mode") == "int" else []
    return masks + [str(config.get("oov_token", "[UNK]"))] * config.get("num_oov_indices", 1)
