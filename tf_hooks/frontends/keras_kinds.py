"""Tells what an object is in either Keras, and which of the two it belongs to. It never imports tf_keras."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from types import ModuleType
from typing import Any, TypeGuard

import keras

from tf_hooks.core.api.values import Foreign

#: How the names of the modules of both start.
MODULES = ("keras.", "tf_keras.")


def classes(*paths: str) -> tuple[type, ...]:
    """Returns the classes at paths such as "layers.Dense", from each Keras that is in use and has them."""
    return _classes(paths, sys.modules.get("tf_keras"))


@functools.cache
def _classes(paths: tuple[str, ...], tf_keras: ModuleType | None) -> tuple[type, ...]:
    found = []
    for package in (keras, tf_keras):
        for path in paths:
            with contextlib.suppress(AttributeError):
                found.append(operator.attrgetter(path)(package))
    return tuple(found)


def is_a(thing: object, *paths: str) -> TypeGuard[Foreign]:
    return isinstance(thing, classes(*paths))


def is_model(thing: object) -> bool:
    return is_a(thing, "Model")


def is_metric(thing: object) -> bool:
    return is_a(thing, "metrics.Metric")


def is_layer(thing: object) -> bool:
    """In tf_keras a metric is a layer too. For us it is none."""
    return is_a(thing, "layers.Layer") and not is_metric(thing)


def optimizers() -> tuple[type, ...]:
    own = classes("optimizers.Optimizer")
    # Under this path Keras 3 has only a class that raises.
    return own + tuple(kind for kind in classes("optimizers.legacy.Optimizer") if _is_of_tf_keras(kind))


def is_optimizer(thing: object) -> bool:
    return isinstance(thing, optimizers())


def callbacks() -> tuple[type, ...]:
    return classes("callbacks.Callback")


def is_keras2(thing: object) -> bool:
    return _is_of_tf_keras(type(thing))  # type: ignore[arg-type]


@functools.lru_cache(1024)
def _is_of_tf_keras(kind: type) -> bool:
    return any(base.__module__.startswith("tf_keras.") for base in kind.__mro__)


def package_of(thing: object) -> Any:
    return sys.modules["tf_keras"] if is_keras2(thing) else keras


class Callback(keras.callbacks.Callback):
    """A callback of Keras 3 that tf_keras takes too."""

    def _implements_train_batch_hooks(self) -> bool:
        return has_batch_methods(self, "train")

    def _implements_test_batch_hooks(self) -> bool:
        return has_batch_methods(self, "test")

    def _implements_predict_batch_hooks(self) -> bool:
        return has_batch_methods(self, "predict")


def has_batch_methods(callback: object, mode: str) -> bool:
    names = [f"on_{mode}_batch_begin", f"on_{mode}_batch_end"]
    if mode == "train":
        names += ["on_batch_begin", "on_batch_end"]
    return not all(getattr(getattr(callback, name), "_is_default", False) for name in names)
