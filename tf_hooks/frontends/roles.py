"""Choosing callbacks by this process's role."""

from __future__ import annotations

from collections.abc import Iterable

import keras

from tf_hooks.cluster import run_config
from tf_hooks.cluster.run_config import RunConfig
from tf_hooks.core.api.hook_base import HookBase, listed
from tf_hooks.frontends import keras_kinds


def select_hooks(
    training_hooks: Iterable[keras.callbacks.Callback] | None = (),
    training_chief_hooks: Iterable[keras.callbacks.Callback] | None = (),
    config: RunConfig | None = None,
) -> list[keras.callbacks.Callback]:
    """Returns the callbacks for this task.

    ```python
    callbacks = tf_hooks.select_hooks(
        [tf_hooks.StopAtStepHook(last_step=3)], [tf_hooks.LoggingTensorHook(["loss"], every_n_iter=1)]
    )
    model.fit(x, y, callbacks=callbacks)
    ```

    Args:
        training_hooks: Those for every task.
        training_chief_hooks: Those that the chief gets too.
        config: The role and the settings; by default those of the environment.

    Raises:
        TypeError: If one of them is no callback.
    """
    everywhere = listed("training_hooks", training_hooks, keras_kinds.callbacks())
    on_chief = listed("training_chief_hooks", training_chief_hooks, keras_kinds.callbacks())
    chosen = everywhere
    if run_config.is_chief(config):
        chosen = everywhere + on_chief
    selected = list({id(hook): hook for hook in chosen}.values())
    if config is not None:
        for hook in selected:
            if isinstance(hook, HookBase):
                hook.use_config(config)
    return selected


def chief_only(callback: keras.callbacks.Callback, config: RunConfig | None = None) -> keras.callbacks.Callback:
    """Returns `callback` on the chief, and elsewhere a callback that does nothing.

    ```python
    model.fit(x, y, callbacks=[tf_hooks.chief_only(keras.callbacks.CSVLogger("log.csv"))])
    ```

    Args:
        callback: A hook or a Keras callback.
        config: The role and the settings; by default those of the environment.

    Raises:
        TypeError: If `callback` is no callback.
    """
    if not isinstance(callback, keras_kinds.callbacks()):
        raise TypeError(f"callback must be a Keras callback. Received: callback={callback!r}.")
    return next(iter(select_hooks((), [callback], config)), keras_kinds.Callback())
