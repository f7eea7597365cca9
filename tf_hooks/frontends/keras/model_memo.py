"""What we remember about a model between runs.

It hangs on Keras' own train function, so it dies with the model, is dropped by `compile`, and is never saved, pickled
or cloned.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Sequence

import keras
import numpy as np

from tf_hooks.core.api.hook_base import StopReason
from tf_hooks.core.execution.step_program import StepProgram
from tf_hooks.core.state.subject import Memo

_ATTRIBUTE = "_tf_hooks"


@dataclasses.dataclass
class ModelMemo(Memo):
    #: The traced steps, by all that a trace depends on.
    programs: dict[tuple[object, ...], StepProgram] = dataclasses.field(default_factory=dict)
    #: Where the `tf.random` ops of a test step that has yet to be made are to go on from.
    random_places_in_tests: list[np.ndarray] = dataclasses.field(default_factory=list)
    #: The calls in which a callback has compiled the model anew.
    recompiles: Sequence[object] = dataclasses.field(default_factory=list)
    stop_reason: StopReason | None = None


def of(model: keras.Model) -> ModelMemo:
    if getattr(model, "train_function", None) is None:
        type(model).make_train_function(model)
    memo = existing(model)
    if memo is None:
        keep(model, memo := ModelMemo())
    return memo


def existing(model: keras.Model) -> ModelMemo | None:
    return getattr(getattr(model, "train_function", None), _ATTRIBUTE, None)


def keep(model: keras.Model, memo: ModelMemo) -> None:
    vars(model.train_function)[_ATTRIBUTE] = memo


def remake_functions(model: keras.Model) -> None:
    """Makes Keras trace anew, and keeps the memo."""
    memo = existing(model)
    for mode in ("train", "test", "predict"):
        function = getattr(model, f"{mode}_function", None)
        # A method is a run of ours that stands in for the function.
        if function is not None and not inspect.ismethod(function):
            getattr(type(model), f"make_{mode}_function")(model, force=True)
    if memo is not None:
        keep(model, memo)
