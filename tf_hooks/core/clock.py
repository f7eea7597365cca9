"""The global step, counted on the host."""

from __future__ import annotations

from typing import Any

import keras

from tf_hooks.core import naming
from tf_hooks.core.bridge import optimizers, privates
from tf_hooks.core.hook import StopReason

_OWN_COUNT = "own_step_count"


class StepClock:
    """Counts applied batches, and reads the device only when loss scaling may have refused some.

    Args:
        optimizer: The one whose updates are the steps. With None, each batch is one.
        memo: Where a count that no optimizer holds outlives the run.
    """

    def __init__(self, optimizer: Any, memo: dict[str, Any]) -> None:
        self._optimizer = optimizer
        self._memo = memo
        self._may_refuse = optimizers.scales_loss(optimizer)
        self._exact = True
        self.calls_per_step = 1 if optimizer is None else optimizers.calls_per_update(optimizer)
        #: Never below the true count.
        self.calls = 0
        self.reread()

    @property
    def exact_calls(self) -> int:
        if not self._exact:
            self.reread()
        return self.calls

    @property
    def step(self) -> int:
        return self.exact_calls // self.calls_per_step

    @property
    def highest_possible_step(self) -> int:
        return self.calls // self.calls_per_step

    def advance(self, calls: int) -> None:
        self.set(self.calls + calls)
        self._exact = not self._may_refuse

    def set(self, calls: int) -> None:
        self.calls = calls
        if self._optimizer is None:
            self._memo[_OWN_COUNT] = calls

    def reread(self) -> None:
        if self._optimizer is None:
            self._memo.setdefault(_OWN_COUNT, self.calls)
            self.calls = self._memo[_OWN_COUNT]
        else:
            self.calls = int(optimizers.calls_variable(self._optimizer).numpy())
        self._exact = True


def _updates(optimizer: Any) -> int:
    return int(optimizers.calls_variable(optimizer).numpy()) // optimizers.calls_per_update(optimizer)


def global_step(model: keras.Model) -> int:
    """Returns the optimizer updates done; for a `train_step` with optimizers of its own, its calls.

    ```python
    model.fit(x, y, callbacks=[tf_hooks.StopAtStepHook(num_steps=3)])
    assert tf_hooks.global_step(model) == 3
    ```
    """
    privates.check_stack(model)
    if (count := privates.memo(model, create=False).get(_OWN_COUNT)) is not None:
        return int(count)
    found = naming.optimizers_of(naming.layers_of(model))
    main = _updates(found["optimizer"]) if "optimizer" in found else 0
    return main or min(filter(None, map(_updates, found.values())), default=0)


def stop_reason(model: keras.Model) -> StopReason | None:
    """Returns what stopped the model's last `fit` with hooks, or None if it ran to its end.

    ```python
    model.fit(x, y, callbacks=[tf_hooks.StopAtStepHook(num_steps=3)])
    print(tf_hooks.stop_reason(model))
    ```
    """
    privates.check_stack(model)
    return privates.memo(model, create=False).get("stop_reason")
