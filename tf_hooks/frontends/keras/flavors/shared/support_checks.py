"""Checks that Keras is one we can drive."""

from __future__ import annotations

import keras
import tensorflow as tf

from tf_hooks.core.tf_internals import patches, server_strategy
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
    if "ParameterServerStrategy" in type(strategy).__name__ and not server_strategy.has_servers(strategy):
        raise RuntimeError(
            "tf_hooks cannot train under a ParameterServerStrategy that the script has made itself. Call "
            "tf_hooks.make_strategy() on every task, in place of that and of tf.distribute.Server."
        )


def forget_the_swap(callback: keras.callbacks.Callback) -> None:
    """Tells a `SwapEMAWeights` that the model has its raw weights."""
    callback._ema_weights_in_model = False
