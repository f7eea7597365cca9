"""The place around an optimizer's `apply`: it shows the gradients, and reduces them where Keras cannot."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_hooks.core.api.values import Variable, copies, read, stored
from tf_hooks.core.step import gradients, recording
from tf_hooks.core.step.gradients import Gradient
from tf_hooks.core.tf_internals import coordination, graphs, patches
from tf_hooks.frontends.keras.flavors.keras3 import optimizers
from tf_hooks.frontends.keras.flavors.shared import finite_update_bounds

#: One for each variable; None where the loss does not depend on it.
Gradients = list["Gradient | None"]


@contextlib.contextmanager
def intercepting(optimizer: keras.Optimizer, strategy: tf.distribute.Strategy) -> Iterator[None]:
    # On one worker Keras clips each replica's gradients by themselves, and a run with hooks has to equal one
    # without. Elsewhere Keras fails, and we clip what one process would: the sum.
    stock_works = coordination.rank_and_size(strategy)[1] == 1 and optimizers.calls_per_update(optimizer) == 1
    clips_each_replica = stock_works and optimizers.clips(optimizer)
    has_fixed_scale = optimizer.loss_scale_factor is not None
    leave_alone = stock_works and not optimizers.scales_loss(optimizer) and (clips_each_replica or has_fixed_scale)
    reduces = strategy.num_replicas_in_sync > 1 and not leave_alone
    interceptor = _Interceptor(
        optimizer,
        optimizer.apply,
        reduces,
        clips_first=reduces and clips_each_replica and not optimizers.is_group(optimizer),
    )
    with contextlib.ExitStack() as stack:
        if reduces:
            for part in optimizers.workers_of(optimizer):
                stack.enter_context(optimizers.taking_reduced_gradients(part, clipped=interceptor.clips_first))
        stack.enter_context(patches.patched(optimizer, "apply", interceptor.apply))
        yield


@dataclasses.dataclass
class _Interceptor:
    optimizer: keras.Optimizer
    original: Callable[..., Any]
    #: Whether to sum the gradients over the replicas, and whether to clip them before that.
    reduces: bool
    clips_first: bool

    @tf.autograph.experimental.do_not_convert
    def apply(self, grads: Iterable[Gradient | None], trainable_variables: Sequence[Variable] | None = None) -> Any:
        everything = list(grads)
        if trainable_variables is not None:
            trainable_variables = list(trainable_variables)
        variables = optimizers.trained_variables(self.optimizer) if trainable_variables is None else trainable_variables
        # What a float8 layer sends back for its scales are their new values, which Keras neither sums nor clips.
        count = min(len(everything), len(variables))
        places = [place for place in range(count) if not optimizers.is_overwritten_by_gradient(variables[place])]
        prepared, update = self._prepared([everything[at] for at in places], [variables[at] for at in places])
        active = recording.current()
        # Under XLA no op raises for an index.
        if active is not None and not active.is_for_xla:
            prepared = list(map(_safe_to_apply, prepared))
        for place, gradient in zip(places, prepared, strict=True):
            everything[place] = gradient
        first_op = graphs.ops_so_far() + 1
        try:
            return self.original(everything, trainable_variables)
        finally:
            if active is not None and update is not None:
                bound = _bound(self.optimizer, [one for one in variables if id(stored(one)) in update.gradients])
                active.note_update(update._replace(ops=range(first_op, graphs.ops_so_far() + 1), bound=bound))

    def _prepared(self, given: Gradients, variables: Sequence[Variable]) -> tuple[Gradients, recording.Update | None]:
        """Returns the gradients to apply, and what hooks are to see of them."""
        applied, scale = given, self._loss_scale()
        if self.clips_first:
            applied = self._clipped(applied, scale)
        if self.reduces:
            applied = _summed_over_replicas(applied)
        # Hooks see gradients before clipping.
        shows_sum = self.reduces and not self.clips_first
        return applied, self._shown(applied if shows_sum else given, variables, scale, reduced=shows_sum)

    def _loss_scale(self) -> tf.Tensor | float | None:
        if not optimizers.scales_loss(self.optimizer):
            return self.optimizer.loss_scale_factor
        if self.optimizer.built:
            return tf.convert_to_tensor(self.optimizer.dynamic_scale)
        return tf.constant(float(self.optimizer.initial_scale))

    def _clipped(self, scaled: Gradients, scale: tf.Tensor) -> Gradients:
        """Clips gradients that carry a loss scale, without hiding an overflow."""
        clipped = optimizers.clip(self.optimizer, _times(scaled, 1 / scale))
        present = [gradients.dense_values(gradient) for gradient in scaled if gradient is not None]
        nan_on_overflow = tf.add_n([tf.cast(tf.reduce_sum(values * 0), tf.float32) for values in present])
        return _times(clipped, scale + nan_on_overflow)

    def _shown(
        self, shown: Gradients, variables: Sequence[Variable], scale: tf.Tensor | float | None, *, reduced: bool
    ) -> recording.Update | None:
        active = recording.current()
        if active is None or not active.in_step_graph():
            return None
        shown = [None if gradient is None else gradients.computed_aside(gradient) for gradient in shown]
        if scale is not None:
            shown = _times(shown, 1 / scale)
        pairs = zip(shown, variables, strict=False)
        by_variable = {id(stored(variable)): gradient for gradient, variable in pairs if gradient is not None}
        dynamic_scale = scale if optimizers.scales_loss(self.optimizer) else None
        return recording.Update(self.optimizer, by_variable, reduced, dynamic_scale)


def _bound(optimizer: keras.Optimizer, weights: Sequence[Variable]) -> recording.UpdateBound | None:
    parts = optimizers.workers_of(optimizer)
    wrappers = [one for one in (optimizer, optimizers.inner(optimizer)) if one not in parts]
    rates = {id(getattr(part, "_learning_rate", None)) for part in parts}
    slots = [one for owner in (*wrappers, *parts) for one in optimizers.own_variables(owner) if id(one) not in rates]
    return finite_update_bounds.of(
        [finite_update_bounds.InnerOptimizer(part, functools.partial(_rate_of, part)) for part in parts],
        wrappers,
        weights,
        slots,
    )


def _rate_of(optimizer: keras.Optimizer) -> tf.Tensor:
    if optimizers.schedule_of(optimizer) is None:
        return read(copies(optimizer._learning_rate)[0])
    return optimizer.learning_rate


def _safe_to_apply(gradient: Gradient | None) -> Gradient | None:
    """Adagrad and others raise halfway through an update if a sparse gradient has both a NaN and a row twice.

    A step that raises cannot be undone, so such a gradient has its rows added up first. Any other stays as it is.
    """
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient

    def parts(slices: tf.IndexedSlices) -> tuple[tf.Tensor, tf.Tensor]:
        return slices.values, slices.indices

    is_finite = tf.reduce_all(tf.math.is_finite(gradient.values))
    values, indices = tf.cond(is_finite, lambda: parts(gradient), lambda: parts(gradients.with_each_row_once(gradient)))
    return tf.IndexedSlices(values, indices, gradient.dense_shape)


def _times(given: Gradients, factor: tf.Tensor | float) -> Gradients:
    return [None if gradient is None else gradients.scaled(gradient, factor) for gradient in given]


def _summed_over_replicas(given: Gradients) -> Gradients:
    """With the sum in hand, every replica sees an overflow on any of them.

    And no collective op is left inside the conds of loss scaling and accumulation.
    """
    present = [gradient for gradient in given if gradient is not None]
    sums = iter(tf.distribute.get_replica_context().all_reduce("SUM", present))
    return [None if gradient is None else next(sums) for gradient in given]
