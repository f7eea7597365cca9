"""The state of Keras' own callbacks, which they reset at the start of each `fit`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import keras

_FIELDS = {
    keras.callbacks.EarlyStopping: ("wait", "stopped_epoch", "best", "best_epoch", "best_weights"),
    keras.callbacks.ReduceLROnPlateau: ("wait", "best", "cooldown_counter"),
    keras.callbacks.ModelCheckpoint: ("best", "_batches_seen_since_last_saving", "_last_batch_seen"),
}


class CallbackState:
    """Keeps some attributes of a callback in checkpoints."""

    def __init__(self, callback: keras.callbacks.Callback) -> None:
        self._callback = callback
        kinds = [kind for kind in _FIELDS if isinstance(callback, kind)]
        self._fields = [name for kind in kinds for name in _FIELDS[kind]]
        self.state_key = f"keras.{kinds[0].__name__}:{callback.monitor}"

    def get_state(self) -> dict[str, Any]:
        return {name: getattr(self._callback, name) for name in self._fields if hasattr(self._callback, name)}

    def set_state(self, state: dict[str, Any]) -> None:
        for name in self._fields:
            if name in state:
                setattr(self._callback, name, state[name])


def stateful_among(callbacks: Iterable[keras.callbacks.Callback]) -> list[CallbackState]:
    distinct = {id(callback): callback for callback in callbacks}.values()
    return [CallbackState(callback) for callback in distinct if isinstance(callback, tuple(_FIELDS))]


def out_of_patience(callback: keras.callbacks.Callback | None) -> str | None:
    """Returns why an `EarlyStopping` has stopped the run, if it has."""
    if (
        isinstance(callback, keras.callbacks.EarlyStopping)
        and callback.stopped_epoch
        and callback.wait >= callback.patience
    ):
        return f"{callback.monitor} has not improved for {callback.wait} epochs"
    return None
