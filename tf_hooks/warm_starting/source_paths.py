"""Checks the path of a source of weights."""

from __future__ import annotations

from tf_hooks.storage import urls
from tf_hooks.warm_starting.warm_start_report import WarmStartError


def checked(name: str, value: object) -> str:
    """Like `urls.checked`, with advice for the handle of a model hub."""
    scheme, _, rest = str(value).partition("://")
    if rest and scheme == "hf":
        repository = "/".join(rest.split("/")[:2])
        raise WarmStartError(
            f"{value} is on the Hugging Face Hub. Download it first, and give the folder that "
            f"huggingface_hub.snapshot_download({repository!r}) returns."
        )
    if rest and scheme == "kaggle":
        raise WarmStartError(
            f"{value} is not a file. Download it first, and give the path that kagglehub.model_download returns."
        )
    return urls.checked(name, value)
