"""Turns the bytes of a file that a person has saved into text."""

from __future__ import annotations

import json


def decode(content: bytes) -> str:
    """Reads UTF-8 or UTF-16, with or without a byte-order mark.

    Raises:
        UnicodeDecodeError: If it is neither.
    """
    return content.decode(json.detect_encoding(content))
