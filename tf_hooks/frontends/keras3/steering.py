"""The calls in which a callback has compiled the model anew, or stopped the run.

No checkpoint can hold what a callback did then. So it holds the call, and a resume makes that call again.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import keras
import numpy as np

from tf_hooks.frontends.keras3 import calls, privates

_METHODS = ("on_epoch_begin", "on_epoch_end", "on_train_batch_begin", "on_train_batch_end")


class _Call(NamedTuple):
    #: Its class, and its place among those of that class.
    callback: str
    method: str
    #: The epoch or the batch.
    number: int
    logs: dict[str, float]


class Steering:
    state_key = "keras.steering"

    def __init__(self, call: calls.FitCall) -> None:
        self._call, self._watched = call, call.watched
        self._memo = privates.memo(call.model)
        self._recompiles: list[_Call] = []
        self._stop: _Call | None = None

    def tell_callbacks(self, method: str, number: int, logs: dict[str, Any] | None = None) -> None:
        """Calls one of the four methods of each callback."""
        self._watched.recompiler = self._stop = None
        was_stopping = self._call.model.stop_training
        arguments = [number] if logs is None else [number, logs]
        getattr(self._call.callbacks, method)(*arguments)
        if self._watched.recompiler is not None:
            recompile = _Call(self._name_of(self._watched.recompiler), method, number, _numbers_in(logs))
            # A resumed epoch begins a second time.
            if recompile not in self._recompiles[-1:]:
                self._recompiles.append(recompile)
            self._memo["recompiles"] = self._recompiles
        stopper = self._watched.stopper
        has_stopped = method == "on_epoch_end" and self._call.model.stop_training and not was_stopping
        # The state of an EarlyStopping says so by itself.
        if has_stopped and stopper is not None and not isinstance(stopper, keras.callbacks.EarlyStopping):
            self._stop = _Call(self._name_of(stopper), method, number, _numbers_in(logs))

    @property
    def was_stopped(self) -> bool:
        return self._stop is not None

    def ask_again_whether_to_stop(self) -> None:
        """A callback that judges by the logs stops the resumed run too. One that watches the clock lets it go on."""
        if self._stop is not None:
            self._repeat(self._stop)

    def get_state(self) -> dict[str, Any]:
        if not self._recompiles and self._stop is None:
            return {}
        return {"recompiles": self._recompiles, "stop": self._stop}

    def set_state(self, state: dict[str, Any]) -> None:
        self._stop = state["stop"] and _Call(*state["stop"])
        self._recompiles = [_Call(*saved) for saved in state["recompiles"]]
        # This very model may have been through them.
        if self._memo.get("recompiles", []) != self._recompiles:
            for recompile in self._recompiles:
                self._repeat(recompile)
            self._memo["recompiles"] = self._recompiles

    def _repeat(self, saved: _Call) -> None:
        for callback in self._watched:
            if self._name_of(callback) == saved.callback and saved.method in _METHODS:
                getattr(callback, saved.method)(saved.number, dict(saved.logs))

    def _name_of(self, callback: keras.callbacks.Callback) -> str:
        alike = [id(other) for other in self._watched[:] if type(other) is type(callback)]
        return f"{type(callback).__name__} {alike.index(id(callback))}"


def _numbers_in(logs: dict[str, Any] | None) -> dict[str, float]:
    arrays = {name: np.asarray(value) for name, value in (logs or {}).items() if not isinstance(value, (dict, list))}
    return {name: float(array) for name, array in arrays.items() if array.ndim == 0 and array.dtype.kind in "iuf"}
