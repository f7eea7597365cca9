"""A running `fit`, `evaluate` or `predict` of Keras 3."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from tf_hooks.common import log
from tf_hooks.core.api.hook_base import HookBase
from tf_hooks.core.api.values import Foreign, Nest
from tf_hooks.core.tf_internals import batch_barrier, patches
from tf_hooks.frontends.keras.flavors.keras3.data import Input
from tf_hooks.frontends.keras.flavors.shared import calls


class Call(calls.Call):
    input: Input
    _BAR_WIDTH = "_prev_total_width"

    def __init__(self, given: dict[str, Any], wrapped: Sequence[HookBase] = ()) -> None:
        super().__init__(given, wrapped)
        self.input = Input(self._loop, self._given_data(), given.get("class_weight"))

    @contextlib.contextmanager
    def under_a_run(self) -> Iterator[None]:
        """Keeps batch callbacks off Keras' thread pool, so that they and the hooks see one order of events."""
        with contextlib.ExitStack() as stack:
            for flag in ("_async_train", "_async_test", "_async_predict"):
                stack.enter_context(patches.patched(self.callbacks, flag, False))
            yield

    @contextlib.contextmanager
    def calling(self, mode: str, function: Callable[[Any], Nest]) -> Iterator[None]:
        with (
            patches.patched(
                self._loop, "_get_iterator", lambda: batch_barrier.BarrierIterator(iter(self.input.dataset))
            ),
            patches.patched(self.model, f"{mode}_function", function),
        ):
            yield

    @property
    def group_size(self) -> int:
        return int(self.model.steps_per_execution)

    def stop(self, mode: str) -> None:
        setattr(self.model, "stop_evaluating" if mode == "test" else "stop_predicting", True)

    @contextlib.contextmanager
    def to_the_end_of_the_data(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(patches.patched(self._loop, "_num_batches", None))
            if not self.input.steps_per_epoch:
                stack.enter_context(patches.patched(self._loop, "_interrupted_warning", lambda: None))
            yield


class FitCall(Call, calls.FitCall):
    def __init__(self, given: dict[str, Any], wrapped: Sequence[HookBase]) -> None:
        super().__init__(given, wrapped)
        self.initial_epoch = self.model._initial_epoch or given["initial_epoch"]
        self.steps_per_execution = int(self._loop.steps_per_execution)
        # Keras 3.10 gives `on_train_batch_end` the first batch of a group.
        self._names_a_group_by_its_end = "end_step" in inspect.unwrap(keras.Model.fit).__code__.co_varnames

    def number_of_a_group(self, first: int, last: int) -> int:
        return last if self._names_a_group_by_its_end else first

    def warn_of_inexact_resumes(self) -> None:
        builds_early = self.model._distribute_strategy is not None and "_maybe_symbolic_build" not in vars(self.model)
        if builds_early and self.input.is_generator:
            log.warn(
                "A resume will not give the same bits: under a strategy, Keras drops some of a generator's first "
                "batches, and not the same number each time. Call tf_hooks.prepare_multi_worker(model) before fit."
            )
        super().warn_of_inexact_resumes()

    def _keep_validation_data(self, data: dict[str, Any]) -> Foreign:
        model = self.model
        if getattr(model, "_eval_epoch_iterator", None) is None:
            model._eval_epoch_iterator = type(self._loop)(
                distribute_strategy=model.distribute_strategy,
                steps_per_execution=model.steps_per_execution,
                steps_per_epoch=self.given["validation_steps"],
                shuffle=False,
                **data,
            )
        return Input(model._eval_epoch_iterator).dataset

    def drop_validation_data(self) -> None:
        if getattr(self.model, "_eval_epoch_iterator", None) is not None:
            del self.model._eval_epoch_iterator

    def _without_epochs(self) -> contextlib.AbstractContextManager[None]:
        return patches.patched(self.model, "_initial_epoch", self.epochs)
