"""The callback through which a `fit`, `evaluate` or `predict` gets its one runner."""

from __future__ import annotations

from typing import Any

import keras

from tf_hooks.core import passes
from tf_hooks.core.bridge import calls, privates
from tf_hooks.core.runner import Runner


class _Driver(keras.callbacks.Callback):
    """Comes last in its list, so that every other callback has begun, and reset its state, before it does."""

    _runner: Runner | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        self._runner = Runner(calls.FitCall())
        try:
            self._runner.run()
        finally:
            self._runner = None

    def on_test_begin(self, logs: Any = None) -> None:
        passes.KerasPass.join(calls.Call("evaluate"), "test", self._runner.engine if self._runner else None)

    def on_predict_begin(self, logs: Any = None) -> None:
        passes.KerasPass.join(calls.Call("predict"), "predict", None)


def attach() -> list[Any]:
    """Adds a driver to the callback list that is calling, if it has none, and returns the list's entries."""
    callbacks = calls.calling_list()
    if callbacks is None:
        return []
    if not any(isinstance(callback, _Driver) for callback in callbacks.callbacks):
        callbacks.callbacks.append(_Driver())
    return list(callbacks.callbacks)


def prepare_multi_worker(model: keras.Model) -> keras.Model:
    """Makes a compiled model's `fit`, `evaluate` and `predict` work under `MultiWorkerMirroredStrategy`.

    Call it on every worker, with hooks or without. Under other strategies it does no harm.

    ```python
    with tf_hooks.make_strategy().scope():
        model = build_model()
    tf_hooks.prepare_multi_worker(model).fit(x, y)
    ```
    """
    privates.check_stack(model)
    if not model.compiled:
        raise ValueError(f"prepare_multi_worker needs a compiled model. Call compile on {model.name!r} first.")
    calls.skip_early_build(model)
    for mode in ("train", "test", "predict"):
        calls.after_each_call(model, f"make_{mode}_function", attach)
    return model
