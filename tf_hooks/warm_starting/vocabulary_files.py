"""Reads a vocabulary from a file of lines or of JSON."""

from __future__ import annotations

import json
import re
import reprlib
from typing import NamedTuple

from tf_hooks.common.text import decode
from tf_hooks.storage import files
from tf_hooks.warm_starting.warm_start_report import WarmStartError

MAX_FILE_BYTES = 2 * 2**30
MAX_GAPS = 1_000_000
_FORMS = "Give one token on each line, a JSON list of tokens, or a JSON map from each token to its index."
_WITH_A_NUMBER = re.compile(r"\S+[ \t,]-?[0-9][0-9.eE+-]*")


class Gap(NamedTuple):
    """Stands at an index that a JSON map gives to no token, such as 0 for padding."""

    place: int


def read_tokens(path: str) -> list[str | Gap]:
    """Returns a file's tokens in the order of their indices.

    Raises:
        WarmStartError: If the file is missing, empty or in none of the forms.
    """
    text = _text_of(path)
    tokens: list[str | Gap] = []
    document = _as_json(path, text)
    if isinstance(document, tuple):
        tokens += _of_a_map(path, document)
    elif isinstance(document, list):
        tokens += _of_a_list(path, document)
    elif isinstance(document, str) and document.lstrip().startswith(("{", "[")):
        raise WarmStartError(f"{path} is JSON inside a JSON string, as a Keras Tokenizer's is. {_FORMS}")
    elif text.strip():
        tokens += _lines(text)
        if len(tokens) > 1 and all(map(_WITH_A_NUMBER.fullmatch, map(str, tokens))):
            raise WarmStartError(f"Each line of {path} ends in a number, as {tokens[0]!r} does. {_FORMS}")
    if not tokens:
        raise WarmStartError(f"The vocabulary {path} is empty. {_FORMS}")
    return tokens


def _text_of(path: str) -> str:
    size = files.size(path)
    if size is None or files.is_folder(path):
        raise WarmStartError(f"Cannot read the vocabulary file {path}. {_FORMS}")
    if size > MAX_FILE_BYTES:
        raise WarmStartError(f"The vocabulary {path} is over the limit of {MAX_FILE_BYTES:,} bytes.")
    raw = files.read(path)
    try:
        return decode(raw)
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise WarmStartError(f"{path}, line {line}, is not UTF-8 or UTF-16. Save the file as UTF-8.") from None


def _as_json(path: str, text: str) -> object:
    """Returns None for text that is not JSON. A map comes as a tuple of pairs, so a repeated token is not lost."""
    try:
        return json.loads(text, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        if path.lower().endswith(".json") and text.strip():
            raise WarmStartError(f"The vocabulary {path} is not valid JSON ({error}). {_FORMS}") from None
        return None


def _lines(text: str) -> list[str]:
    # Not splitlines, which would also cut a token at a form feed or U+2028.
    lines = text.replace("\r\n", "\n").split("\n" if "\n" in text else "\r")
    while lines and not lines[-1]:
        lines.pop()
    return lines


def _of_a_list(path: str, items: list[object]) -> list[str]:
    for index, item in enumerate(items):
        if type(item) not in (str, int):
            raise WarmStartError(f"{path} has {reprlib.repr(item)} at index {index}, which is no token. {_FORMS}")
    return list(map(str, items))


def _of_a_map(path: str, pairs: tuple[tuple[str, object], ...]) -> list[str | Gap]:
    by_index: dict[int, str] = {}
    for token, index in pairs:
        if type(index) is not int or not 0 <= index < len(pairs) + MAX_GAPS:
            raise WarmStartError(
                f"{path} maps {reprlib.repr(token)} to {reprlib.repr(index)}, which is no index. {_FORMS}"
            )
        if index in by_index:
            raise WarmStartError(
                f"{path} gives the index {index} to {reprlib.repr(by_index[index])} and to {reprlib.repr(token)}. "
                "Each index may stand once."
            )
        by_index[index] = token
    return [by_index.get(index, Gap(index)) for index in range(max(by_index, default=-1) + 1)]
