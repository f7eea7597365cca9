"""Reads the values of fetches, from wherever each one is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_hooks.common import checks
from tf_hooks.core.api import values
from tf_hooks.core.api.fetches import Fetch, Key, Kind, OnDevice
from tf_hooks.core.api.values import Foreign, Nest
from tf_hooks.core.execution.step_executor import StepExecutor
from tf_hooks.core.execution.step_program import StepProgram
from tf_hooks.core.execution.step_values import StepValues, converter
from tf_hooks.core.step.fetch_catalog import key_of
from tf_hooks.core.step.step_clock import StepClock
from tf_hooks.core.workers import collectives
from tf_hooks.core.workers.rounds import Rounds


class FetchReader:
    """Any method may be called on one worker alone. The others then give their part as a service.

    Args:
        program: The step.
        executor: What runs it.
        clock: Its count.
        peers: The workers.
        global_step: Returns the global step, which is the clock's only in training.
        metrics: Returns the metrics. All workers call it together.
    """

    def __init__(
        self,
        program: StepProgram,
        executor: StepExecutor,
        clock: StepClock,
        peers: Rounds,
        global_step: Callable[[], int],
        metrics: Callable[[], dict[str, Any]],
    ) -> None:
        self._program = program
        self._state = program.state
        self._executor = executor
        self._clock = clock
        self._peers = peers
        self.global_step = global_step
        self._metrics = metrics
        self._again = StepValues()
        #: Fetches that could not be checked yet, since the step had not been traced.
        self._unchecked: list[Nest] = []
        peers.offer("metrics", self._own_metrics)
        peers.offer("again", self._run_again)
        peers.offer("batch", self._own_shares)
        peers.offer("totals", executor.totals)

    def keys_of(self, wanted: Nest) -> list[Key]:
        return [key_of(leaf, self._state) for leaf in tf.nest.flatten(wanted)]

    def read(self, wanted: Nest, *, again: bool = False) -> Nest:
        keys = self.keys_of(wanted)
        missing = sorted({key for key in keys if key.needs_step and (again or not self._executor.values.has(key))})
        if missing:
            if self._executor.batch is None:
                raise ValueError(f"{wanted!r} needs a step, and none has run yet. Ask for it in before_run.")
            self._peers.call("again", *missing)
        metrics = {}
        if any(key.kind is Kind.METRIC for key in keys):
            metrics = self._peers.call("metrics")[0]
        found = []
        for fetch, key in zip(tf.nest.flatten(wanted), keys, strict=True):
            on_device = isinstance(fetch, OnDevice)
            if key.needs_step:
                found.append((self._again if key in missing else self._executor.values).read(key, on_device=on_device))
            elif key.kind is Kind.METRIC:
                found.append(_metric(key, metrics))
            else:
                found.append(self._between_steps(fetch.fetch if on_device else fetch, key, on_device=on_device))
        return tf.nest.pack_sequence_as(wanted, found)

    def can_read(self, wanted: Nest) -> bool:
        return self._executor.batch is not None or not any(key.needs_step for key in self.keys_of(wanted))

    def check(self, wanted: Nest) -> None:
        """Raises for a fetch that no step could give."""
        if not self._program.is_built:
            self._unchecked.append(wanted)
            return
        for key in self.keys_of(wanted):
            self._executor.require_fetchable(key)
            if key.kind is Kind.LEARNING_RATE:
                self._optimizer()
            elif key.needs_step and key.kind is not Kind.OPS and (self._program.has_traced or self._is_in_doubt(key)):
                catalog = self._program.catalog()
                if catalog is not None:
                    catalog.expand(key)

    def _is_in_doubt(self, key: Key) -> bool:
        """Returns whether a key is worth a trace that the run might not otherwise make."""
        return key.kind is Kind.NAME and key.name != "predictions" and not self._state.layers.find(key.name)

    def check_what_had_to_wait(self) -> None:
        while self._unchecked:
            self.check(self._unchecked.pop(0))

    def input_totals(self) -> tuple[int, float]:
        totals = self._peers.call("totals")
        return sum(examples for examples, _ in totals), totals[self._peers.rank][1]

    def last_batch(self, *, applied: bool) -> dict[int, Nest]:
        by_worker = self._peers.call("batch", applied)
        numbered = [list(enumerate(shares, rank * len(shares))) for rank, shares in enumerate(by_worker)]
        in_order = collectives.in_batch_order(numbered)
        return {replica: tf.nest.map_structure(values.to_numpy, share) for replica, share in in_order}

    def _between_steps(self, fetch: Fetch, key: Key, *, on_device: bool) -> Nest:
        weights = self._state.weights
        if key.kind is Kind.NOTHING:
            return None
        if key.kind is Kind.GLOBAL_STEP:
            return np.int64(self.global_step())
        if key.kind is Kind.LEARNING_RATE:
            return self._state.subject.learning_rate(self._optimizer())
        convert = converter(key, on_device=on_device)
        if key.every:
            return {name: convert(values.read(values.copies(weight)[0])) for name, weight in weights.items()}
        variable = fetch if values.is_variable(fetch) else weights[weights.by_portable[key.name]]
        return convert(values.read(values.copies(variable)[0]))

    def _optimizer(self) -> Foreign:
        """Returns the optimizer that "learning_rate" means."""
        if self._clock.counter is not None:
            return self._clock.counter.optimizer
        applied = self._program.applied_optimizers() if self._program.adapter.mode == "train" else None
        if applied:
            return applied[0]
        if not self._state.optimizers:
            raise ValueError('Cannot fetch "learning_rate": the run has no optimizer.')
        return self._state.optimizers.get("optimizer") or next(iter(self._state.optimizers.values()))

    def _own_metrics(self) -> dict[str, Any]:
        # Some versions of Keras give Python floats.
        return dict(tf.nest.map_structure(lambda value: np.asarray(value)[()], self._metrics()))

    def _own_shares(self, applied: bool) -> list[Nest]:
        batch = self._executor.applied_batch if applied else self._executor.failed_batch or self._executor.batch
        if batch is None:
            return []
        return self._program.layout.shares(batch)

    def _run_again(self, *keys: Key) -> None:
        self._again = self._executor.run_again([Key.from_message(key) for key in keys])


def _metric(key: Key, metrics: dict[str, Any]) -> Nest:
    if key.every:
        return metrics
    if key.name not in metrics:
        raise ValueError(f"Cannot fetch the metric {key.name!r}. {checks.nearest(key.name, metrics)}")
    return metrics[key.name]
