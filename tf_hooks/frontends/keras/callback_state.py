"""The state of Keras' callbacks, which they reset at the start of each `fit`."""

from __future__ import annotations

import contextlib
import csv
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from tf_hooks.common import codec
from tf_hooks.core.api.hook_base import HookBase
from tf_hooks.core.resume.callback_attributes import PlainAttributes
from tf_hooks.core.resume.run_identity import DATA, VALIDATION
from tf_hooks.core.resume.saved_parts import Stateful
from tf_hooks.frontends import keras_kinds
from tf_hooks.frontends.keras.flavors.choice import flavor_of
from tf_hooks.frontends.keras.flavors.shared import support_checks
from tf_hooks.storage import files
from tf_hooks.storage.best_effort import BestEffort

#: What these keep is of one process, or is saved in a way of its own.
_WITHOUT_ATTRIBUTES = ("callbacks.History", "callbacks.CSVLogger", "callbacks.ProgbarLogger")


def _attributes_of(callback: keras.callbacks.Callback) -> PlainAttributes | None:
    """Returns None for a callback that says by itself what its state is."""
    stock = next(
        base for base in type(callback).__mro__ if base.__module__.startswith((*keras_kinds.MODULES, "tf_hooks."))
    )
    is_the_users = stock.__name__ in ("Callback", "LambdaCallback")
    if keras_kinds.is_a(callback, *_WITHOUT_ATTRIBUTES) or (is_the_users and _has_own_state(callback)):
        return None

    def is_wanted(name: str, value: object) -> bool:
        # Keras' callbacks note in private flags what this process has open, and give min_delta its sign in each.
        is_of_this_process = name == "min_delta" or (name.startswith("_") and isinstance(value, bool))
        return name != "params" and (is_the_users or not is_of_this_process)

    monitor = getattr(callback, "monitor", "")
    judges_by = None if not monitor else VALIDATION if str(monitor).startswith("val_") else DATA
    key = f"keras.{(type(callback) if is_the_users else stock).__name__}:{monitor}"
    return PlainAttributes(callback, key, is_wanted, judges_by)


def _has_own_state(callback: keras.callbacks.Callback) -> bool:
    return hasattr(callback, "get_state") and hasattr(callback, "set_state")


class _Own:
    """What a callback's own `get_state` gives."""

    def __init__(self, callback: keras.callbacks.Callback) -> None:
        self._callback = callback
        self.state_key = f"callback.{type(callback).__name__}"

    def get_state(self) -> dict[str, Any]:
        state = self._callback.get_state()
        try:
            return {"state": codec.copied(state)}
        except TypeError as error:
            raise TypeError(
                f"The get_state of {type(self._callback).__name__} returned what a checkpoint cannot hold. {error}"
            ) from None

    def set_state(self, state: dict[str, Any]) -> None:
        self._callback.set_state(state["state"])


class _HistoryState:
    state_key = "keras.History"

    def __init__(self, callback: keras.callbacks.History) -> None:
        self._callback = callback

    def get_state(self) -> dict[str, Any]:
        columns = {}
        for name, column in self._callback.history.items():
            # What no checkpoint can hold is left out.
            with contextlib.suppress(TypeError):
                # As an array where it can be, since a run can have many epochs.
                is_plain = all(type(value) is float for value in column)
                columns[name] = np.array(column) if is_plain else codec.copied(column)
        return {"epoch": np.array(self._callback.epoch, np.int64), "history": columns}

    def set_state(self, state: dict[str, Any]) -> None:
        self._callback.epoch = state["epoch"].tolist()
        self._callback.history = {
            name: column if isinstance(column, list) else column.tolist() for name, column in state["history"].items()
        }


class _CsvRows:
    """A `CSVLogger` has emptied its file by the time that a run resumes, so a checkpoint holds the rows."""

    state_key = "keras.CSVLogger"

    def __init__(self, callback: keras.callbacks.CSVLogger) -> None:
        self._callback = callback

    def get_state(self) -> dict[str, Any]:
        try:
            return {"keys": self._callback.keys, "text": files.read(self._callback.filename)}
        except OSError:
            return {}

    def set_state(self, state: dict[str, Any]) -> None:
        logger, text = self._callback, state["text"]
        with BestEffort(f"the earlier rows of {logger.filename}"):
            # Rows after the saved ones are of epochs that will be done again. Other content is not ours to cut.
            present = files.read(logger.filename) if logger.append else b""
            if not (present.startswith(text) or text.startswith(present)):
                return
            flavor_of(logger).replace_csv_rows(logger, text)
            logger.keys = state["keys"]
            if logger.keys is not None:
                logger.writer = csv.DictWriter(logger.csv_file, ["epoch", *logger.keys], delimiter=logger.sep)
            elif logger.append:
                logger.append_header = not text


def stateful_among(callbacks: Iterable[keras.callbacks.Callback]) -> list[Stateful]:
    found: list[Stateful] = []
    for callback in {id(callback): callback for callback in callbacks}.values():
        if isinstance(callback, HookBase):
            continue
        attributes = _attributes_of(callback)
        if attributes is not None:
            found += [attributes, *attributes.of_helpers()]
        if keras_kinds.is_a(callback, "callbacks.History"):
            found.append(_HistoryState(callback))
        if keras_kinds.is_a(callback, "callbacks.CSVLogger") and files.is_local(callback.filename):
            found.append(_CsvRows(callback))
        if _has_own_state(callback):
            found.append(_Own(callback))
    return found


def history_among(stateful: Iterable[Stateful]) -> Stateful | None:
    return next((one for one in stateful if isinstance(one, _HistoryState)), None)


def out_of_patience(callback: keras.callbacks.Callback | None) -> str | None:
    """Returns why an `EarlyStopping` has stopped the run, if it has."""
    if not keras_kinds.is_a(callback, "callbacks.EarlyStopping"):
        return None
    if callback.stopped_epoch and callback.wait >= callback.patience:
        return f"{callback.monitor} has not improved for {callback.wait} epochs"
    return None


def swaps_in_averages(callback: keras.callbacks.Callback) -> bool:
    """Returns whether a callback leaves the averaged weights in the model between epochs."""
    return keras_kinds.is_a(callback, "callbacks.SwapEMAWeights") and bool(callback.swap_on_epoch)


def swap_in_averages(callback: keras.callbacks.Callback, epoch: int) -> None:
    """Has such a callback end an epoch again, in a model that holds its raw weights."""
    support_checks.forget_the_swap(callback)
    callback.on_epoch_end(epoch)
