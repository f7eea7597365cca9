"""The `fit`, `evaluate` or `predict` call that a callback finds itself in: what is the same in either Keras."""

from __future__ import annotations

import abc
import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import keras

from tf_hooks.common import log
from tf_hooks.core.api.hook_base import HookBase
from tf_hooks.core.api.session import Data
from tf_hooks.core.api.values import Foreign, Nest
from tf_hooks.core.data.training_input import Input
from tf_hooks.core.tf_internals import iterators, patches
from tf_hooks.core.tf_internals.pipelines import Pipeline
from tf_hooks.frontends import keras_kinds
from tf_hooks.frontends.keras.flavors.shared import support_checks

_FIT_LOCALS = ("epochs", "initial_epoch", "validation_data", "validation_freq", "validation_steps")
#: What Keras 3 and tf_keras call the object that gives a loop its batches.
LOOPS = ("epoch_iterator", "data_handler")


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_in_keras(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith(keras_kinds.MODULES))


def calling_list() -> keras.callbacks.CallbackList | None:
    """Returns the `CallbackList` of the nearest call on the stack: the outermost, where one holds another."""
    found = None
    for frame in filter(_is_in_keras, _frames()):
        for name in ("self", "callbacks"):
            candidate = frame.f_locals.get(name)
            if keras_kinds.is_a(candidate, "callbacks.CallbackList"):
                found = candidate
        if found is not None and frame.f_code.co_name in ("fit", "evaluate", "predict"):
            break
    return found


def members(callbacks: keras.callbacks.CallbackList) -> list[keras.callbacks.Callback]:
    """Returns the callbacks in a list, and in any list inside it."""
    found = []
    for callback in callbacks.callbacks:
        found += members(callback) if keras_kinds.is_a(callback, "callbacks.CallbackList") else [callback]
    return found


def outside_any_run(method: str) -> RuntimeError:
    return RuntimeError(
        f"A hook was called outside Model.{method}. To use hooks in a training loop of your own, run its steps "
        "through tf_hooks.MonitoredSession."
    )


def locals_of(method: str) -> dict[str, Any]:
    """Returns the local variables of the innermost call of one of Keras' `fit`, `evaluate` and `predict`."""
    frames = [frame for frame in _frames() if frame.f_code.co_name == method]
    for frame in frames:
        if "callbacks" in frame.f_locals and any(name in frame.f_locals for name in LOOPS):
            return dict(frame.f_locals)
    if any(map(_is_in_keras, frames)):
        raise support_checks.unsupported(f"{' or '.join(LOOPS)} in Model.{method}")
    raise outside_any_run(method)


class Call(abc.ABC):
    """A running `fit`, `evaluate` or `predict`, read from its frame.

    Args:
        given: The frame's local variables.
        wrapped: Hooks that its callbacks have called, and that need not be in its list.
    """

    input: Input
    #: The attribute in which the progress bar keeps the width of its last line.
    _BAR_WIDTH: str

    def __init__(self, given: dict[str, Any], wrapped: Sequence[HookBase] = ()) -> None:
        self.given = given
        self._wrapped = wrapped
        self.model: keras.Model = given["self"]
        self.callbacks: keras.callbacks.CallbackList = given["callbacks"]
        self._loop: Foreign = next(given[name] for name in LOOPS if name in given)

    def _given_data(self) -> Data:
        x, y, sample_weight = (self.given.get(name) for name in ("x", "y", "sample_weight"))
        is_whole = y is None and sample_weight is None and not isinstance(x, (list, dict))
        return x if is_whole else (x, y, sample_weight)

    @property
    def hooks(self) -> list[HookBase]:
        listed = [callback for callback in members(self.callbacks) if isinstance(callback, HookBase)]
        taken = {id(entry._behind_any_proxy()) for entry in listed}
        return listed + [hook for hook in self._wrapped if id(hook) not in taken]

    def end_progress_line(self) -> None:
        """Moves off the line of a progress bar, which then starts again on a new one."""
        bar = getattr(getattr(self.callbacks, "_progbar", None), "progbar", None)
        if bar is None or bar._seen_so_far == bar.target:
            return
        if bar.verbose == 1 and getattr(bar, self._BAR_WIDTH):
            print(flush=True)
            setattr(bar, self._BAR_WIDTH, 0)

    def pass_over_the_next_reset(self) -> None:
        """Makes the model's next `reset_metrics` do nothing."""
        undo = contextlib.ExitStack()
        undo.enter_context(patches.patched(self.model, "reset_metrics", undo.close))

    def wrap_loop(self, scope: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        """Runs the next loop over the batches inside `scope`, which sees any error raised in it."""
        iterator = self._loop
        original = iterator.catch_stop_iteration

        @contextlib.contextmanager
        def once() -> Iterator[None]:
            del iterator.catch_stop_iteration
            with scope(), original():
                yield

        iterator.catch_stop_iteration = once

    @abc.abstractmethod
    def under_a_run(self) -> contextlib.AbstractContextManager[None]:
        """Turns off what would not go with a run's steps."""

    # For `evaluate` and `predict`, whose loops stay Keras'.

    @abc.abstractmethod
    def calling(self, mode: str, function: Callable[[Any], Nest]) -> contextlib.AbstractContextManager[None]:
        """Has the loop call a function for each group: with an iterator, or for "predict" with the batches."""

    @property
    @abc.abstractmethod
    def group_size(self) -> int:
        """The batches that the loop wants of the present call."""

    @abc.abstractmethod
    def stop(self, mode: str) -> None:
        """Ends the loop after the present call."""

    @abc.abstractmethod
    def to_the_end_of_the_data(self) -> contextlib.AbstractContextManager[None]:
        """Has the loop go on until the iterator ends, whatever length it takes the data to have."""


class _ObservedCallbacks(list[keras.callbacks.Callback]):
    """A list of callbacks that notes which of them sets `stop_training`, and which compiles the model."""

    def __init__(self, callbacks: list[keras.callbacks.Callback], model: keras.Model) -> None:
        super().__init__(callbacks)
        self.model = model
        self.stopper: keras.callbacks.Callback | None = None
        self.recompiler: keras.callbacks.Callback | None = None

    def __iter__(self) -> Iterator[keras.callbacks.Callback]:
        for callback in super().__iter__():
            was_stopping, function = self.model.stop_training, self.model.train_function
            yield callback
            if self.model.stop_training and not was_stopping:
                self.stopper = callback
            if self.model.train_function is not function:
                self.recompiler = callback


class FitCall(Call):
    """A `fit` whose epochs we run ourselves, from inside its `on_train_begin`.

    Owning the loop gives a real `try` around the whole run, and stretches of any length.
    """

    #: Where it starts. Keras' own `BackupAndRestore` may have moved that on.
    initial_epoch: int
    initial_batch = 0
    steps_per_execution: int

    def __init__(self, given: dict[str, Any], wrapped: Sequence[HookBase]) -> None:
        super().__init__(given, wrapped)
        for name in _FIT_LOCALS:
            if name not in given:
                raise support_checks.unsupported(f"{name} in Model.fit")
        self.epochs: int = given["epochs"]
        self.watched = _ObservedCallbacks(self.callbacks.callbacks, self.model)

    def watching_callbacks(self) -> contextlib.AbstractContextManager[None]:
        return patches.patched(self.callbacks, "callbacks", self.watched)

    def has_batch_callbacks(self, *, but_for_the_bar: bool = False) -> bool:
        """Whether anyone needs each batch's logs copied to the host."""
        passed_over = keras_kinds.classes("callbacks.ProgbarLogger") if but_for_the_bar else ()
        return type(self.callbacks) not in keras_kinds.classes("callbacks.CallbackList") or any(
            keras_kinds.has_batch_methods(callback, "train")
            for callback in self.callbacks.callbacks
            if type(callback) not in passed_over
        )

    @abc.abstractmethod
    def number_of_a_group(self, first: int, last: int) -> int:
        """Returns what `on_train_batch_end` is told of a group, whose `last` batch the data may not have had."""

    def warn_of_inexact_resumes(self) -> None:
        """Says where a resume will not bring the data back as it would have been."""
        shared = Pipeline(self.given["validation_data"]).reshuffles & self.input.pipeline.reshuffles
        if shared:
            log.warn(
                "The validation_data is cut from the shuffled training data, so each epoch mixes the two. Split the "
                "data before you shuffle it."
            )

    def validate(self, epoch: int) -> dict[str, Any]:
        """Runs the validation that Keras would after `epoch`, and returns its logs."""
        given = self.given
        if given["validation_data"] is None or not self.model._should_eval(epoch, given["validation_freq"]):
            return {}
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(given["validation_data"])
        data = {"x": x, "y": y, "sample_weight": sample_weight}
        data["batch_size"] = given["validation_batch_size"] or given["batch_size"]
        with iterators.safe_to_drop(self._keep_validation_data(data)):
            logs = self.model.evaluate(
                steps=given["validation_steps"],
                callbacks=self.callbacks,
                return_dict=True,
                _use_cached_eval_dataset=True,
                **data,
            )
        return {f"val_{name}": value for name, value in logs.items()}

    @abc.abstractmethod
    def _keep_validation_data(self, data: dict[str, Any]) -> Foreign:
        """Leaves it on the model, where `evaluate` looks for it, unless it is there. Returns its dataset."""

    @abc.abstractmethod
    def drop_validation_data(self) -> None: ...

    def show_progress_from(self, batch: int) -> None:
        """Tells the progress bar of the batches that a resumed epoch has behind it."""
        logger = getattr(self.callbacks, "_progbar", None)
        if logger is not None:
            logger.seen = batch

    def skip_the_rest(self) -> None:
        """Makes what is left of Keras' `fit` do nothing but return its `History`."""
        undo = contextlib.ExitStack()
        undo.enter_context(patches.patched(self.callbacks, "on_train_end", lambda logs=None: undo.close()))
        undo.enter_context(self._without_epochs())
        # A legacy optimizer of tf_keras keeps no averages, and has no such method.
        if keras_kinds.is_optimizer(self.model.optimizer) and not keras_kinds.is_a(
            self.model.optimizer, "optimizers.legacy.Optimizer"
        ):
            undo.enter_context(patches.patched(self.model.optimizer, "finalize_variable_values", lambda _: None))

    @abc.abstractmethod
    def _without_epochs(self) -> contextlib.AbstractContextManager[None]: ...


def after_each_call(model: keras.Model, method: str, then: Callable[[], Any]) -> None:
    """Makes `then` follow every call of one of the model's methods, for good."""
    original = getattr(type(model), method)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = original(model, *args, **kwargs)
        then()
        return result

    vars(model)[method] = wrapper
