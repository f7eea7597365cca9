"""The version that each of our formats carries."""

from __future__ import annotations


class FormatVersionError(Exception):
    """A file comes from a later release. It is no `ValueError`, so that nothing takes it for damage."""


def check_version(found: int, supported: int, path: str) -> None:
    if found > supported:
        raise FormatVersionError(
            f"{path} has format version {found}, and this release reads up to {supported}. Upgrade tf_hooks."
        )
