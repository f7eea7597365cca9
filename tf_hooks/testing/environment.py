"""TF_CONFIG for the length of a test."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock


@contextlib.contextmanager
def tf_config(config: str | Mapping[str, Any] | None = "chief", index: int = 0, *, workers: int = 2) -> Iterator[None]:
    """Sets TF_CONFIG for the length of a `with` block.

    ```python
    with tf_hooks.testing.tf_config("worker", 1):
        assert not tf_hooks.is_chief()
    ```

    Args:
        config: A mapping, JSON text, or None to unset it. Or "chief", "worker" or "evaluator" in a made-up cluster.
        index: The task's index in that cluster.
        workers: How many workers it has beside its chief.
    """
    if config in ("chief", "worker", "evaluator"):
        cluster = {"chief": ["127.0.0.1:2222"], "worker": [f"127.0.0.1:{2223 + i}" for i in range(workers)]}
        config = {"cluster": cluster, "task": {"type": config, "index": index}}
    with mock.patch.dict(os.environ):
        os.environ.pop("TF_CONFIG", None)
        if config is not None:
            os.environ["TF_CONFIG"] = config if isinstance(config, str) else json.dumps(dict(config))
        yield
