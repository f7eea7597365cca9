"""Keeps keys, tokens and signed queries out of what we print and store."""

from __future__ import annotations

import os
import re

_SECRET_VARIABLE = re.compile(r"(KEY|KEY_ID|SECRET|TOKEN|PASSWORD|CONNECTION_STRING)$")
_USER = re.compile(r"(?<=://)[^\s/@]+@")
_QUERY = re.compile(r"(://[^\s?]*)\?[\w.%-]+=[^\s'\"]*")
# Anything shorter would match ordinary words.
_SHORTEST = 8
_HIDDEN = "***"
_secrets: set[str] = set()


def remember(*secrets: str) -> None:
    _secrets.update(secrets)


def redacted(text: str) -> str:
    of_the_environment = [os.environ.get(name, "") for name in list(os.environ) if _SECRET_VARIABLE.search(name)]
    for secret in sorted([*_secrets, *of_the_environment], key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, _HIDDEN)
    return _QUERY.sub(rf"\1?{_HIDDEN}", _USER.sub(f"{_HIDDEN}@", text))
