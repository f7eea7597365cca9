"""Checks the paths and URLs that users give, and takes the secrets out of them.

A URL's password and query are kept here, and only a driver gets them back. So no message or file of ours can hold them.
"""

from __future__ import annotations

import importlib.util
import os
import re
import sys
import urllib.parse
from typing import Any, NamedTuple

from tf_hooks.common import redaction

_TENSORFLOWS_SCHEMES = ("file", "gs", "ram")
_PACKAGES = {
    "s3": "s3fs",
    "s3a": "s3fs",
    "abfs": "adlfs",
    "az": "adlfs",
    "gcs": "gcsfs",
    "http": "aiohttp",
    "https": "aiohttp",
}
# A secret key may hold a slash, and a port is no password. Without a colon, what precedes "@" is a name.
_URL = re.compile(
    r"(?s)(?P<scheme>[^/]*?)://(?:(?P<user>[^/:@]*:(?![0-9]+/)[^@?]*)@)?(?P<rest>.*?)(?:\?(?P<query>[\w.%-]+=.*))?"
)


class _Secrets(NamedTuple):
    user: str
    query: str


#: By the URL that they came with. They hold for all that lies under it, and else for all on its host.
_secrets: dict[str, _Secrets] = {}


def is_local(path: str) -> bool:
    return "://" not in path


def scheme_of(path: str) -> str:
    return "" if is_local(path) else path.partition("://")[0]


def is_tensorflows(scheme: str) -> bool:
    """Plug-ins can add schemes, once TensorFlow has been imported."""
    tensorflow = sys.modules.get("tensorflow")
    return scheme in _TENSORFLOWS_SCHEMES or (
        hasattr(tensorflow, "io") and scheme in tensorflow.io.gfile.get_registered_schemes()  # type: ignore[union-attr]
    )


def checked(name: str, value: Any) -> str:
    """Returns a `str` or `Path` as text, without any secrets.

    Raises:
        ValueError: If it is no path, or no installed driver knows its scheme.
    """
    text = os.fspath(value) if isinstance(value, (str, os.PathLike)) else None
    if not isinstance(text, str) or not text.strip():
        shown = redaction.redacted(repr(value))
        raise ValueError(f"{name} must be a path, as a str or a Path. Received: {name}={shown}.")
    if re.match(r"(s3|gs|gcs|az|abfs|memory):/[^/]", text):
        raise ValueError(
            f"{name} looks like a URL that has lost a slash, as pathlib.Path makes it. Give it as a str. "
            f"Received: {name}={without_secrets(text.replace(':/', '://', 1)).replace('://', ':/', 1)!r}."
        )
    if is_local(text) or text.startswith("file://"):
        return os.path.expanduser(text.removeprefix("file://"))
    url = without_secrets(text)
    if not url.partition("://")[2].strip("/") and scheme_of(url) != "memory":
        raise ValueError(
            f"{name} names no bucket or host. Give a URL such as {url}bucket/run. Received: {name}={url!r}."
        )
    problem = missing_driver(scheme_of(url))
    if problem is not None and not is_tensorflows(scheme_of(url)):
        raise ValueError(f"{problem} Received: {name}={url!r}.")
    return url


def optional(name: str, value: Any) -> str | None:
    return None if value is None else checked(name, value)


def missing_driver(scheme: str) -> str | None:
    """Returns what to install, unless fsspec can reach such URLs."""
    package = _PACKAGES.get(scheme, "its driver")
    install = 'pip install "tf_hooks[s3]"' if package == "s3fs" else f"pip install fsspec {_PACKAGES.get(scheme, '')}"
    advice = f"{scheme}:// needs fsspec and {package}. Run `{install.strip()}`."
    if "::" in scheme:
        return "A chained URL cannot be used, since a cache would hide what other tasks write. Give the store's own."
    if "fsspec" not in sys.modules and importlib.util.find_spec("fsspec") is None:
        return advice
    try:
        importlib.import_module("fsspec").get_filesystem_class(scheme)
    except ImportError as error:
        return advice if scheme in _PACKAGES else f"{scheme}:// needs a driver: {error}."
    except ValueError:
        return f"Neither TensorFlow nor fsspec knows the scheme {scheme}://. Check its spelling, or install its driver."
    return None


def without_secrets(path: str) -> str:
    match = _URL.fullmatch(path)
    if match is None:
        return path
    # As on a disk, and unlike in a store's keys, two slashes in a row are one.
    rest = match["rest"] if match["scheme"].startswith("http") else re.sub(r"(?<=[^/])//+", "/", match["rest"])
    url, secrets = f"{match['scheme']}://{rest}", _Secrets(match["user"] or "", match["query"] or "")
    if any(secrets):
        _secrets[url.rstrip("/")] = secrets
        parts = [*secrets.user.split(":", 1), *(pair.partition("=")[2] for pair in secrets.query.split("&"))]
        redaction.remember(*parts, *map(urllib.parse.unquote, parts))
    return url


def _secrets_of(url: str) -> _Secrets:
    host = "/".join(url.split("/")[:3])
    above = [known for known in _secrets if f"{url}/".startswith(f"{known}/")]
    if above:
        return _secrets[max(above, key=len)]
    users = [secrets.user for known, secrets in _secrets.items() if f"{known}/".startswith(f"{host}/")]
    return _Secrets(next(filter(None, users), ""), "")


def user_of(url: str) -> str:
    """Returns `name:password`, if the URL came with those."""
    return _secrets_of(url).user


def with_secrets(url: str) -> str:
    user, query = _secrets_of(url)
    return url.replace("://", f"://{user}@" if user else "://", 1) + (query and f"?{query}")


def canonical(path: str) -> str:
    """Returns the same text for any two names of a folder."""
    return os.path.realpath(path) if is_local(path) else path.rstrip("/")
