"""Patches that undo themselves, and the check that a private part is there to be used."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import tensorflow as tf

SUPPORTED = "TensorFlow 2.18 to 2.22 with Keras 3.10 to 3.16"
_ABSENT = object()


def unsupported(missing: str, installed: str = f"TensorFlow {tf.__version__}") -> RuntimeError:
    return RuntimeError(f"tf_hooks needs {missing}, which {installed} does not have. It works with {SUPPORTED}.")


@contextlib.contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    """Shadows an attribute on one instance, out of sight of Keras' and TensorFlow's attribute tracking.

    Raises:
        RuntimeError: If there is no such attribute, since the patch would then do nothing.
    """
    if name not in vars(owner) and not hasattr(type(owner), name) and not hasattr(owner, name):
        raise unsupported(f"{type(owner).__name__}.{name}", "the installed TensorFlow or Keras")
    attributes = vars(owner)
    before = attributes.get(name, _ABSENT)
    attributes[name] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            attributes.pop(name, None)
        else:
            attributes[name] = before
