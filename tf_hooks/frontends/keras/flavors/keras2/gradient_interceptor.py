"""The place around `apply_gradients` of an optimizer of tf_keras. It only looks: tf_keras reduces gradients rightly."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_hooks.core.api.values import Variable
from tf_hooks.core.step import gradients, recording
from tf_hooks.core.step.gradients import Gradient
from tf_hooks.core.tf_internals import graphs, patches
from tf_hooks.frontends.keras.flavors.keras2 import optimizers
from tf_hooks.frontends.keras.flavors.shared import finite_update_bounds

Pairs = list[tuple["Gradient | None", Variable]]


@contextlib.contextmanager
def intercepting(optimizer: keras.Optimizer, strategy: tf.distribute.Strategy) -> Iterator[None]:
    interceptor = _Interceptor(optimizer)
    with contextlib.ExitStack() as stack:
        for part in optimizers.workers_of(optimizer):
            for name in ("aggregate_gradients", "_aggregate_gradients"):
                if hasattr(type(part), name):
                    stack.enter_context(patches.patched(part, name, interceptor.noting_sums(getattr(part, name))))
        stack.enter_context(patches.patched(optimizer, "apply_gradients", interceptor.apply_gradients))
        yield


class _Interceptor:
    def __init__(self, optimizer: keras.Optimizer) -> None:
        self._optimizer, self._original = optimizer, optimizer.apply_gradients
        # Each replica runs in a thread of its own.
        self._replica = threading.local()

    def noting_sums(self, aggregate: Callable[[Pairs], Pairs]) -> Callable[[Pairs], Pairs]:
        @tf.autograph.experimental.do_not_convert
        def noting(pairs: Pairs) -> Pairs:
            summed = list(aggregate(pairs))
            getattr(self._replica, "sums", {}).update({id(variable): gradient for gradient, variable in summed})
            return summed

        return noting

    @tf.autograph.experimental.do_not_convert
    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[Gradient | None, Variable]], *args: Any, **kwargs: Any
    ) -> Any:
        pairs = list(grads_and_vars)
        with optimizers.updating_split_tables(self._optimizer, [variable for _, variable in pairs]):
            return self._apply(pairs, *args, **kwargs)

    def _apply(self, pairs: Pairs, *args: Any, **kwargs: Any) -> Any:
        active = recording.current()
        original = self._original if tf.executing_eagerly() else graphs.with_autograph(self._original)
        if active is None or not active.in_step_graph():
            return original(pairs, *args, **kwargs)
        scale, first_op = self._dynamic_scale(), graphs.ops_so_far() + 1
        shown = {id(variable): gradients.computed_aside(one) for one, variable in pairs if one is not None}
        sums = self._replica.sums = {}
        try:
            return original(pairs, *args, **kwargs)
        finally:
            # Gradients that the optimizer does not sum have been summed by whoever gives them.
            if tf.distribute.get_strategy().num_replicas_in_sync > 1:
                shown = {key: sums.get(key, gradient) for key, gradient in shown.items()}
            ops, bound = range(first_op, graphs.ops_so_far() + 1), self._bound(pairs)
            active.note_update(recording.Update(self._optimizer, shown, True, scale, ops, bound))

    def _dynamic_scale(self) -> tf.Tensor | None:
        for part in (self._optimizer, *optimizers.held_by(self._optimizer)):
            if optimizers.scales_loss(part) and part.dynamic:
                return part.loss_scale
        return None

    def _bound(self, pairs: Pairs) -> recording.UpdateBound | None:
        workers = optimizers.workers_of(self._optimizer)
        wrappers = [one for one in (self._optimizer, *optimizers.held_by(self._optimizer)) if one not in workers]
        weights = {str(index): variable for index, (gradient, variable) in enumerate(pairs) if gradient is not None}
        slots = [one for name, one in optimizers.slots_of(self._optimizer, weights).items() if name != "learning_rate"]
        parts = [
            finite_update_bounds.InnerOptimizer(worker, functools.partial(optimizers.rate_of, worker))
            for worker in workers
        ]
        return finite_update_bounds.of(parts, wrappers, list(weights.values()), slots)
