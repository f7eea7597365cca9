"""The state of Keras' own callbacks, which they reset at the start of each `fit`."""

from __future__ import annotations

from typing import Any

import keras

_FIELDS = {
    keras.callbacks.EarlyStopping: ("wait", "stopped_epoch", "best", "best_epoch", "best_weights"),
    keras.callbacks.ReduceLROnPlateau: ("wait", "best", "cooldown_counter"),
    keras.callbacks.ModelCheckpoint: ("best", "_batches_seen_since_last_saving", "_last_batch_seen"),
}


def state_key(callback: Any) -> str | None:
    """Returns a name for the callback's state, or None if it keeps none that we know."""
    return next((f"keras.{kind.__name__}:{callback.monitor}" for kind in _FIELDS if isinstance(callback, kind)), None)


def _fields(callback: Any) -> list[str]:
    return [name for kind, names in _FIELDS.items() if isinstance(callback, kind) for name in names]


def get_state(callback: Any) -> dict[str, Any]:
    return {name: getattr(callback, name) for name in _fields(callback) if hasattr(callback, name)}


def set_state(callback: Any, state: dict[str, Any]) -> None:
    for name in _fields(callback):
        if name in state:
            setattr(callback, name, state[name])


def out_of_patience(callback: Any) -> str | None:
    """Returns why an `EarlyStopping` has stopped the run, if it has."""
    if (
        isinstance(callback, keras.callbacks.EarlyStopping)
        and callback.stopped_epoch
        and callback.wait >= callback.patience
    ):
        return f"{callback.monitor} has not improved for {callback.wait} epochs"
    return None
