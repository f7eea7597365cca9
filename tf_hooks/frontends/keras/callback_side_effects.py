"""What callbacks have done to a run that no variable shows: compiling the model anew, and `stop_training`."""

from __future__ import annotations

from typing import Any, NamedTuple

import keras
import numpy as np

from tf_hooks.common import log
from tf_hooks.frontends import keras_kinds
from tf_hooks.frontends.keras import model_memo
from tf_hooks.frontends.keras.flavors.shared import calls

_METHODS = ("on_epoch_begin", "on_epoch_end", "on_train_batch_begin", "on_train_batch_end")


class _CallbackCall(NamedTuple):
    #: Its class, and its place among those of that class.
    callback: str
    method: str
    #: The epoch or the batch.
    number: int
    logs: dict[str, float]


class CallbackSideEffects:
    state_key = "keras.steering"

    def __init__(self, call: calls.FitCall) -> None:
        self._call, self._watched = call, call.watched
        self._memo = model_memo.of(call.model)
        self._recompiles: list[_CallbackCall] = []
        #: The callback that set `stop_training` in the last call, if one did.
        self._stopper: str | None = None
        #: Whether the callbacks have been seen to clear it again, and so to end only an epoch with it.
        self._stops_end_epochs = False

    def tell_callbacks(self, method: str, number: int, logs: dict[str, Any] | None = None) -> None:
        """Calls one of the four methods of each callback."""
        self._watched.recompiler = self._stopper = None
        was_stopping = self._call.model.stop_training
        arguments = [number] if logs is None else [number, logs]
        getattr(self._call.callbacks, method)(*arguments)
        if self._watched.recompiler is not None:
            recompile = _CallbackCall(self._name_of(self._watched.recompiler), method, number, _numbers_in(logs))
            # A resumed epoch begins a second time.
            if recompile not in self._recompiles[-1:]:
                self._recompiles.append(recompile)
            self._memo.recompiles = self._recompiles
        stopper = self._watched.stopper
        # The state of an EarlyStopping says by itself that it has stopped.
        if (
            self._call.model.stop_training
            and not was_stopping
            and not keras_kinds.is_a(stopper, "callbacks.EarlyStopping")
        ):
            self._stopper = type(stopper).__name__

    def note_cleared_stop(self) -> None:
        self._stops_end_epochs = True

    def resumes_in_an_ended_epoch(self, *, in_epoch: bool) -> bool:
        """Any other stop of a callback's is forgotten: it may have been a time limit."""
        if self._stopper is None:
            return False
        if in_epoch and self._stops_end_epochs:
            return True
        log.event(f"{self._stopper} had set stop_training at this checkpoint. Training goes on from here all the same.")
        return False

    def get_state(self) -> dict[str, Any]:
        state = {"recompiles": self._recompiles, "stopper": self._stopper, "stops_end_epochs": self._stops_end_epochs}
        return state if any(state.values()) else {}

    def set_state(self, state: dict[str, Any]) -> None:
        """No checkpoint can hold what a callback compiled, so that callback is called again as it was then."""
        self._stopper, self._stops_end_epochs = state["stopper"], state["stops_end_epochs"]
        self._recompiles = [_CallbackCall(*saved) for saved in state["recompiles"]]
        # This very model may have been through them.
        if self._memo.recompiles != self._recompiles:
            for recompile in self._recompiles:
                self._repeat(recompile)
            self._memo.recompiles = self._recompiles

    def _repeat(self, saved: _CallbackCall) -> None:
        for callback in self._watched:
            if self._name_of(callback) == saved.callback and saved.method in _METHODS:
                getattr(callback, saved.method)(saved.number, dict(saved.logs))

    def _name_of(self, callback: keras.callbacks.Callback) -> str:
        alike = [id(other) for other in self._watched[:] if type(other) is type(callback)]
        return f"{type(callback).__name__} {alike.index(id(callback))}"


def _numbers_in(logs: dict[str, Any] | None) -> dict[str, float]:
    arrays = {name: np.asarray(value) for name, value in (logs or {}).items() if not isinstance(value, (dict, list))}
    return {name: float(array) for name, array in arrays.items() if array.ndim == 0 and array.dtype.kind in "iuf"}
