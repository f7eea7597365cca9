"""The `fit`, `evaluate` or `predict` call that a callback finds itself in."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import keras

from tf_hooks.common import log
from tf_hooks.core.api.hook import HookBase
from tf_hooks.core.api.values import Nest
from tf_hooks.core.runtime import iterators, patches
from tf_hooks.core.runtime.pipelines import Pipeline
from tf_hooks.core.state.subject import Setting
from tf_hooks.frontends.keras3 import privates, settings
from tf_hooks.frontends.keras3.data import Input

_FIT_LOCALS = ("epochs", "initial_epoch", "validation_data", "validation_freq", "validation_steps")
_BATCH_METHODS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_in_keras(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith("keras."))


def calling_list() -> keras.callbacks.CallbackList | None:
    """Returns the `CallbackList` of the nearest call on the stack: the outermost, where one holds another."""
    found = None
    for frame in filter(_is_in_keras, _frames()):
        for name in ("self", "callbacks"):
            candidate = frame.f_locals.get(name)
            if isinstance(candidate, keras.callbacks.CallbackList):
                found = candidate
        if found is not None and frame.f_code.co_name in ("fit", "evaluate", "predict"):
            break
    return found


def members(callbacks: keras.callbacks.CallbackList) -> list[keras.callbacks.Callback]:
    """Returns the callbacks in a list, and in any list inside it."""
    found = []
    for callback in callbacks.callbacks:
        found += members(callback) if isinstance(callback, keras.callbacks.CallbackList) else [callback]
    return found


def outside_any_run(method: str) -> RuntimeError:
    return RuntimeError(
        f"A hook was called outside Model.{method}. To use hooks in a training loop of your own, run its steps "
        "through tf_hooks.MonitoredSession."
    )


def _locals_of(method: str) -> dict[str, Any]:
    """Returns the local variables of the innermost call of one of Keras' `fit`, `evaluate` and `predict`."""
    frames = [frame for frame in _frames() if frame.f_code.co_name == method]
    for frame in frames:
        if "epoch_iterator" in frame.f_locals and "callbacks" in frame.f_locals:
            return dict(frame.f_locals)
    if any(map(_is_in_keras, frames)):
        raise privates.unsupported(f"epoch_iterator in Model.{method}")
    raise outside_any_run(method)


class Call:
    """A running `fit`, `evaluate` or `predict`, read from its frame.

    Args:
        method: Which of them.
        wrapped: Hooks that its callbacks have called, and that need not be in its list.
    """

    def __init__(self, method: str, wrapped: Sequence[HookBase] = ()) -> None:
        self._locals = _locals_of(method)
        self._wrapped = wrapped
        self.model: keras.Model = self._locals["self"]
        self.callbacks: keras.callbacks.CallbackList = self._locals["callbacks"]
        self.epoch_iterator = self._locals["epoch_iterator"]
        privates.check_stack(self.model)
        privates.require(self.model, "_flatten_layers", "_symbolic_build", "_get_metrics_result_or_logs")
        self.input = Input(self.epoch_iterator, self._locals.get("class_weight"))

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
        if bar.verbose == 1 and bar._prev_total_width:
            print(flush=True)
            bar._prev_total_width = 0

    @contextlib.contextmanager
    def synchronous_callbacks(self) -> Iterator[None]:
        """Keeps batch callbacks off Keras' thread pool, so that they and the hooks see one order of events."""
        with contextlib.ExitStack() as stack:
            for flag in ("_async_train", "_async_test", "_async_predict"):
                stack.enter_context(patches.patched(self.callbacks, flag, False))
            yield

    def iterating_with(
        self, wrap: Callable[[Iterator[Nest]], Iterator[Nest]]
    ) -> contextlib.AbstractContextManager[None]:
        """Has Keras' loop take its batches from wrapped iterators."""
        return patches.patched(self.epoch_iterator, "_get_iterator", lambda: wrap(iter(self.input.dataset)))

    @contextlib.contextmanager
    def to_the_end_of_the_data(self) -> Iterator[None]:
        """Has Keras' loop go on until the iterator ends, whatever length it takes the data to have."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(patches.patched(self.epoch_iterator, "_num_batches", None))
            if not self.input.steps_per_epoch:
                stack.enter_context(patches.patched(self.epoch_iterator, "_interrupted_warning", lambda: None))
            yield

    def pass_over_the_next_reset(self) -> None:
        """Makes the model's next `reset_metrics` do nothing."""
        undo = contextlib.ExitStack()
        undo.enter_context(patches.patched(self.model, "reset_metrics", undo.close))

    def wrap_loop(self, scope: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        """Runs the next loop over the batches inside `scope`, which sees any error raised in it."""
        iterator = self.epoch_iterator
        original = iterator.catch_stop_iteration

        @contextlib.contextmanager
        def once() -> Iterator[None]:
            del iterator.catch_stop_iteration
            with scope(), original():
                yield

        iterator.catch_stop_iteration = once


class _Watched(list[keras.callbacks.Callback]):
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

    def __init__(self, wrapped: Sequence[HookBase]) -> None:
        super().__init__("fit", wrapped)
        for name in _FIT_LOCALS:
            if name not in self._locals:
                raise privates.unsupported(f"{name} in Model.fit")
        privates.require(self.model, "_initial_epoch", "_should_eval")
        self.epochs: int = self._locals["epochs"]
        self.initial_epoch: int = self.model._initial_epoch or self._locals["initial_epoch"]
        self.steps_per_execution = int(self.epoch_iterator.steps_per_execution)
        #: Keras 3.8 gives `on_train_batch_end` the first batch of a group.
        self.names_a_group_by_its_end = "end_step" in inspect.unwrap(keras.Model.fit).__code__.co_varnames
        self.watched = _Watched(self.callbacks.callbacks, self.model)

    def watching_callbacks(self) -> contextlib.AbstractContextManager[None]:
        return patches.patched(self.callbacks, "callbacks", self.watched)

    def has_batch_callbacks(self, but_for: type | None = None) -> bool:
        """Whether anyone needs each batch's logs copied to the host."""
        return type(self.callbacks) is not keras.callbacks.CallbackList or any(
            not getattr(getattr(callback, method), "_is_default", False)
            for callback in self.callbacks.callbacks
            for method in _BATCH_METHODS
            if type(callback) is not but_for
        )

    def settings(self) -> dict[str, Setting]:
        """Returns those of the call's own that a restart can change."""
        class_weight = self._locals.get("class_weight")
        schedulers = [one for one in members(self.callbacks) if isinstance(one, keras.callbacks.LearningRateScheduler)]
        return {
            "class_weight": class_weight and str({str(key): float(one) for key, one in sorted(class_weight.items())}),
            "LearningRateScheduler": ", ".join(settings.described(one.schedule) for one in schedulers) or None,
        }

    def warn_of_inexact_resumes(self) -> None:
        """Says where a resume will not bring the data back as it would have been."""
        builds_early = self.model._distribute_strategy is not None and "_maybe_symbolic_build" not in vars(self.model)
        if builds_early and self.input.is_generator:
            log.warn(
                "A resume will not give the same bits: under a strategy, Keras drops some of a generator's first "
                "batches, and not the same number each time. Call tf_hooks.prepare_multi_worker(model) before fit."
            )
        reshuffles = Pipeline(self._locals["validation_data"]).reshuffles
        if reshuffles & self.input.pipeline.reshuffles:
            log.warn(
                "A resume will not give the same bits: validation_data is cut from the shuffled training data, so each "
                "validation moves that shuffle on. It also mixes the two. Split the data before you shuffle it."
            )
        elif reshuffles and self._locals["validation_steps"]:
            log.warn(
                "A resume will validate on other batches, since validation_data is shuffled anew for each validation "
                "and validation_steps takes a part of it. Shuffle it with reshuffle_each_iteration=False."
            )

    def validate(self, epoch: int) -> dict[str, Any]:
        """Runs the validation that Keras would after `epoch`, and returns its logs."""
        model, given = self.model, self._locals
        if given["validation_data"] is None or not model._should_eval(epoch, given["validation_freq"]):
            return {}
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(given["validation_data"])
        data = {"x": x, "y": y, "sample_weight": sample_weight}
        data["batch_size"] = given["validation_batch_size"] or given["batch_size"]
        if getattr(model, "_eval_epoch_iterator", None) is None:
            model._eval_epoch_iterator = type(self.epoch_iterator)(
                distribute_strategy=model.distribute_strategy,
                steps_per_execution=model.steps_per_execution,
                steps_per_epoch=given["validation_steps"],
                shuffle=False,
                **data,
            )
        with iterators.safe_to_drop(Input(model._eval_epoch_iterator).dataset):
            logs = model.evaluate(
                steps=given["validation_steps"],
                callbacks=self.callbacks,
                return_dict=True,
                _use_cached_eval_dataset=True,
                **data,
            )
        return {f"val_{name}": value for name, value in logs.items()}

    def show_progress_from(self, batch: int) -> None:
        """Tells the progress bar of the batches that a resumed epoch has behind it."""
        logger = getattr(self.callbacks, "_progbar", None)
        if logger is not None:
            logger.seen = batch

    def drop_validation_data(self) -> None:
        if getattr(self.model, "_eval_epoch_iterator", None) is not None:
            del self.model._eval_epoch_iterator

    def skip_the_rest(self) -> None:
        """Makes what is left of Keras' `fit` do nothing but return its `History`."""
        undo = contextlib.ExitStack()
        undo.enter_context(patches.patched(self.callbacks, "on_train_end", lambda logs=None: undo.close()))
        undo.enter_context(patches.patched(self.model, "_initial_epoch", self.epochs))
        if self.model.optimizer is not None:
            undo.enter_context(patches.patched(self.model.optimizer, "finalize_variable_values", lambda _: None))


def final_logs(model: keras.Model, last_logs: Nest) -> dict[str, Any]:
    """Returns an epoch's logs: the metrics over all replicas, unless the step returns logs of its own."""
    return dict(model._get_metrics_result_or_logs(last_logs))


def skip_early_build(model: keras.Model) -> None:
    """Turns off the build before the callbacks, which fails on a multi-worker batch. The runner builds instead."""
    privates.require(model, "_maybe_symbolic_build")
    vars(model)["_maybe_symbolic_build"] = lambda *args, **kwargs: None


def after_each_call(model: keras.Model, method: str, then: Callable[[], Any]) -> None:
    """Makes `then` follow every call of one of the model's methods, for good."""
    original = getattr(type(model), method)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = original(model, *args, **kwargs)
        then()
        return result

    vars(model)[method] = wrapper
