"""A running `fit`, `evaluate` or `predict` of tf_keras."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tf_hooks.common import log
from tf_hooks.core.api.hook_base import HookBase
from tf_hooks.core.api.values import Foreign, Nest
from tf_hooks.core.tf_internals import batch_barrier, patches
from tf_hooks.frontends import keras_kinds
from tf_hooks.frontends.keras.flavors.keras2 import data, models
from tf_hooks.frontends.keras.flavors.shared import calls


class Call(calls.Call):
    _BAR_WIDTH = "_total_width"

    def __init__(self, given: dict[str, Any], wrapped: Sequence[HookBase] = ()) -> None:
        super().__init__(given, wrapped)
        self.input = data.Input(self._loop, self._given_data(), given.get("class_weight"), self._workers())
        self._is_stopped = False

    def _workers(self) -> dict[str, Any]:
        return {name: self.given[name] for name in ("max_queue_size", "workers", "use_multiprocessing")}

    def under_a_run(self) -> contextlib.AbstractContextManager[None]:
        """`TensorBoard` would write the graph of a function that is never traced."""
        return patches.patched(self.model, "train_tf_function", None)

    @contextlib.contextmanager
    def calling(self, mode: str, function: Callable[[Any], Nest]) -> Iterator[None]:
        self._function = function
        if mode == "test":
            # The loop has taken hold of the model's function by now.
            stand_in = patches.patched(calls.locals_of("evaluate")["test_function_runner"], "_function", self._test)
        else:
            stand_in = patches.patched(self.model, "predict_function", self._predict)
        steps, size = self._loop.steps, models.settings_of(self.model).steps_per_execution
        try:
            with stand_in, patches.patched(self._loop, "steps", lambda: itertools.takewhile(self._goes_on, steps())):
                yield
        finally:
            # For a last, short group, the loop changes the model's setting until it has gone on past that.
            if models.settings_of(self.model).steps_per_execution != size:
                self.model._steps_per_execution.assign(size)

    def _test(self, iterator: Iterator[Nest]) -> Nest:
        return self._function(batch_barrier.BarrierIterator(iterator))

    def _predict(self, iterator: Iterator[Nest]) -> Nest:
        batches = list(itertools.islice(batch_barrier.BarrierIterator(iterator), self.group_size))
        if not batches:
            raise StopIteration
        return self._function(batches)

    def _goes_on(self, step: int) -> bool:
        return not self._is_stopped

    @property
    def group_size(self) -> int:
        return int(self._loop.step_increment) + 1

    def stop(self, mode: str) -> None:
        self._is_stopped = True

    def to_the_end_of_the_data(self) -> contextlib.AbstractContextManager[None]:
        return patches.patched(self._loop, "_inferred_steps", self.input.steps_per_epoch)


class FitCall(Call, calls.FitCall):
    def __init__(self, given: dict[str, Any], wrapped: Sequence[HookBase]) -> None:
        super().__init__(given, wrapped)
        start = self.model._maybe_load_initial_counters_from_ckpt(self._loop.inferred_steps, given["initial_epoch"])
        self.initial_epoch, self.initial_batch = map(int, start)
        self.steps_per_execution = models.settings_of(self.model).steps_per_execution

    def warn_of_inexact_resumes(self) -> None:
        super().warn_of_inexact_resumes()
        in_parallel = self.given["workers"] > 1 or self.given["use_multiprocessing"]
        if in_parallel and self.given["shuffle"] and keras_kinds.is_a(self.given["x"], "utils.Sequence"):
            log.warn(
                "A resume may take the batches in another order, since tf_keras' workers shuffle a Sequence ahead of "
                "training. For the same bits, use workers=1 or shuffle=False."
            )

    def number_of_a_group(self, first: int, last: int) -> int:
        length = self._loop.inferred_steps
        return last if length is None else min(last, length - 1)

    def _keep_validation_data(self, data: dict[str, Any]) -> Foreign:
        model = self.model
        if getattr(model, "_eval_data_handler", None) is None:
            model._eval_data_handler = type(self._loop)(
                steps_per_epoch=self.given["validation_steps"],
                model=model,
                steps_per_execution=model._steps_per_execution,
                **self._workers(),
                **data,
            )
        return model._eval_data_handler._dataset

    def drop_validation_data(self) -> None:
        if getattr(self.model, "_eval_data_handler", None) is not None:
            del self.model._eval_data_handler

    @contextlib.contextmanager
    def _without_epochs(self) -> Iterator[None]:
        # `BackupAndRestore` has ended by now, and has taken away what that method reads.
        with (
            patches.patched(self.model, "_maybe_load_initial_counters_from_ckpt", lambda *_: (self.epochs, 0)),
            patches.patched(self._loop, "enumerate_epochs", tuple),
        ):
            yield
