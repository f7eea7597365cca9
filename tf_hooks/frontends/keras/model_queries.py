"""What users ask about a model between runs."""

from __future__ import annotations

import keras

from tf_hooks.core.api.hook_base import StopReason
from tf_hooks.frontends import keras_kinds
from tf_hooks.frontends.keras import layer_names, model_memo, optimizers
from tf_hooks.frontends.keras.flavors.choice import check_stack


def global_step(model: keras.Model) -> int:
    """Returns the optimizer updates done; for a `train_step` with optimizers of its own, its calls.

    ```python
    model.fit(x, y, callbacks=[tf_hooks.StopAtStepHook(num_steps=3)])
    assert tf_hooks.global_step(model) == 3
    ```

    Args:
        model: A model of Keras 3 or tf_keras.

    Raises:
        TypeError: If it is neither.
    """
    check_stack(model)
    memo = model_memo.existing(model) or model_memo.ModelMemo()
    if memo.own_step_count is not None:
        return int(memo.own_step_count)
    updates = {
        name: optimizers.updates(one) for name, one in layer_names.optimizers_of(layer_names.layers_of(model)).items()
    }
    offset = int(memo.step_offset)
    if keras_kinds.is_optimizer(getattr(model, "optimizer", None)) and optimizers.updates(model.optimizer) + offset:
        return optimizers.updates(model.optimizer) + offset
    return min((count for count in updates.values() if count), default=0)


def stop_reason(model: keras.Model) -> StopReason | None:
    """Returns what stopped the model's last `fit` with hooks, or None if it ran to its end.

    ```python
    model.fit(x, y, callbacks=[tf_hooks.StopAtStepHook(num_steps=3)])
    print(tf_hooks.stop_reason(model))
    ```

    Args:
        model: A model of Keras 3 or tf_keras.

    Raises:
        TypeError: If it is neither.
    """
    check_stack(model)
    memo = model_memo.existing(model)
    return None if memo is None else memo.stop_reason
