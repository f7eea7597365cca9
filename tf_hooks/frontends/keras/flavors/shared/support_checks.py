"""Checks that Keras is one we can drive, and the notes that we keep on a model."""

from __future__ import annotations

import inspect
from typing import Any

import keras
import tensorflow as tf

from tf_hooks.core.tf_internals import patches
from tf_hooks.frontends.keras.flavors.shared import private_names


def unsupported(missing: str) -> RuntimeError:
    return patches.unsupported(missing, f"Keras {keras.__version__} on TensorFlow {tf.__version__}")


def check_backend() -> None:
    if keras.backend.backend() != "tensorflow":
        raise RuntimeError(
            f"tf_hooks needs Keras' TensorFlow backend. Received: {keras.backend.backend()!r}. "
            "Set KERAS_BACKEND=tensorflow before importing keras."
        )
    private_names.check_keras()


def check_strategy(strategy: tf.distribute.Strategy) -> None:
    if "ParameterServerStrategy" in type(strategy).__name__:
        raise RuntimeError(
            "tf_hooks cannot train under ParameterServerStrategy. Use tf_hooks.make_strategy(). For tables that "
            'fit on no one worker, see "Large embeddings" in docs/migrating.md.'
        )


def remake_functions(model: keras.Model) -> None:
    """Makes Keras trace anew, and keeps the memo."""
    notes = memo(model, create=False)
    for mode in ("train", "test", "predict"):
        function = getattr(model, f"{mode}_function", None)
        # A method is a run of ours that stands in for the function.
        if function is not None and not inspect.ismethod(function):
            getattr(type(model), f"make_{mode}_function")(model, force=True)
    if notes:
        keep_memo(model, notes)


def keep_memo(model: keras.Model, notes: dict[str, Any]) -> None:
    vars(model.train_function)["_tf_hooks"] = notes


def memo(model: keras.Model, *, create: bool = True) -> dict[str, Any]:
    """Returns what we remember about a model between runs.

    It hangs on Keras' own train function, so it dies with the model, is dropped by `compile`, and is never
    saved, pickled or cloned.
    """
    if getattr(model, "train_function", None) is None:
        if not create:
            return {}
        type(model).make_train_function(model)
    return dict.setdefault(vars(model.train_function), "_tf_hooks", {})


def forget_the_swap(callback: keras.callbacks.Callback) -> None:
    """Tells a `SwapEMAWeights` that the model has its raw weights."""
    callback._ema_weights_in_model = False
