"""`Hook`: the base of hooks that serve every front end."""

from __future__ import annotations

from typing import Any

import keras

from tf_hooks.core.api.hook_base import HookBase
from tf_hooks.frontends import keras_kinds
from tf_hooks.frontends.keras import driver_callback
from tf_hooks.frontends.keras.flavors.choice import check_stack


class Hook(HookBase, keras_kinds.Callback):
    """A Keras callback that sees inside the training step, on exactly the steps that it asks for.

    Override the methods that you need. It also runs in a `MonitoredSession`. With no cadence it runs on every step. A
    subclass may skip `__init__`.

    ```python
    class PrintLoss(tf_hooks.Hook):
        def before_run(self, run_context):
            return tf_hooks.SessionRunArgs("loss")

        def after_run(self, run_context, run_values):
            print(run_context.step, run_values.results)


    model.fit(x, y, callbacks=[PrintLoss(every_n_steps=2)])
    ```

    Args:
        every_n_steps: Runs it on the multiples of this.
        every_n_secs: Runs it each time that this long has passed.

    Raises:
        ValueError: If both cadences are given, or one is out of range.
    """

    # Keras' constructor would set this, and ours does not call it.
    params: dict[str, Any] | None = None

    def set_model(self, model: keras.Model) -> None:
        check_stack(model)
        self._note_model(model)
        driver_callback.attach(self)

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        driver_callback.join_call(self, "fit")

    def on_test_begin(self, logs: dict[str, Any] | None = None) -> None:
        driver_callback.join_call(self, "evaluate")

    def on_predict_begin(self, logs: dict[str, Any] | None = None) -> None:
        driver_callback.join_call(self, "predict")


SessionRunHook = Hook
