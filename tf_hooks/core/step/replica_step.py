"""One step on all local replicas, with everything in it that a hook could ask for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from typing import NamedTuple

import tensorflow as tf

from tf_hooks.core.api import fetches, values
from tf_hooks.core.api.fetches import Key, Kind, Watch
from tf_hooks.core.api.values import Nest
from tf_hooks.core.state.training_state import TrainingState
from tf_hooks.core.step import recording, replica_values
from tf_hooks.core.step.fetch_catalog import FetchCatalog
from tf_hooks.core.step.recording import Recording
from tf_hooks.core.step.replica_values import Reduce
from tf_hooks.core.step.step_adapter import StepAdapter
from tf_hooks.core.tf_internals import coordination, op_outputs
from tf_hooks.core.workers import collectives

#: What the step returned, and the row that its checks made.
RETURNED, STATUS = Key(Kind.RETURNED), Key(Kind.STATUS)
#: A step's outputs. Those two, the rows, the loss and a loss scale are one value; the others are lists, by replica.
Outputs = dict[Key, Nest]
#: Takes the index of a local replica.
Around = Callable[[int], contextlib.AbstractContextManager[None]]


class _Replica(NamedTuple):
    recording: Recording
    results: Nest
    #: Its share of the whole batch's rows.
    portion: tf.Tensor | float


def run(
    adapter: StepAdapter,
    state: TrainingState,
    shares: list[Nest],
    watched: Collection[Key],
    around: Around | None = None,
) -> tuple[Outputs, FetchCatalog]:
    """Runs or traces the step.

    Args:
        adapter: The step.
        state: Its variables.
        shares: The batch, by local replica.
        watched: The keys of op watches. Everything else is always an output.
        around: Surrounds each replica's step, on that replica's thread.
    """
    with contextlib.ExitStack() as stack:
        made = stack.enter_context(op_outputs.collecting()) if watched else []
        replicas, all_rows = _run_replicas(adapter, state, shares, around)
    found = _OutputBuilder(state, replicas)
    found.outputs[fetches.ROWS] = all_rows
    found.add_recorded_values()
    for key in watched:
        found.add(key, [op_outputs.pick(Watch.from_key(key), made)], Reduce.WHOLE)
    found.add_gradients()
    if adapter.mode == "predict":
        found.outputs[RETURNED] = [replica.results for replica in replicas]
    else:
        found.add_loss(summed=adapter.settings.sums_losses)
        found.add_results(joined=adapter.settings.joins_results)
        if adapter.settings.sums_results:
            found.sum_results()
    return found.outputs, found.catalog()


def _run_replicas(
    adapter: StepAdapter, state: TrainingState, shares: list[Nest], around: Around | None
) -> tuple[list[_Replica], tf.Tensor]:
    """Returns the rows of the whole batch too."""
    strategy = state.subject.strategy
    count, workers = strategy.num_replicas_in_sync, coordination.rank_and_size(strategy)[1]
    rows = [tf.cast(values.rows_in(share), tf.float32) for share in shares]
    all_rows = sum(rows[1:], rows[0])
    if adapter.mode != "predict":
        all_rows = collectives.sum_over_workers(strategy, all_rows)
    loss_weights = [None] * len(rows)
    if workers > 1 and adapter.mode == "train":
        loss_weights = [own * count / all_rows for own in rows]
    recordings = [Recording(weight, is_for_xla=adapter.settings.jit_compile) for weight in loss_weights]
    results: dict[int, Nest] = {}

    @tf.autograph.experimental.do_not_convert
    def on_replica(index: int) -> None:
        with recordings[index].active(), around(index) if around else contextlib.nullcontext():
            results[index] = tf.nest.map_structure(values.as_tensor, adapter.step(shares[index]))

    indices = 0
    if len(shares) > 1:
        indices = strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group % len(shares)
        )
    with adapter.observing(state):
        strategy.run(on_replica, args=(indices,))
    portions = [own / all_rows for own in rows] if count > 1 else [1.0]
    return [_Replica(recordings[index], results[index], portions[index]) for index in range(len(shares))], all_rows


class _OutputBuilder:
    """Turns what the replicas recorded and returned into outputs."""

    def __init__(self, state: TrainingState, replicas: list[_Replica]) -> None:
        self._state = state
        self._strategy = state.subject.strategy
        self._replicas = replicas
        self._first = replicas[0]
        self._reductions: dict[Key, Reduce] = {}
        self.outputs: Outputs = {}

    def catalog(self) -> FetchCatalog:
        losses = [fetches.LOSS]
        if fetches.LOSS not in self.outputs:
            losses = [Key(Kind.RESULT, name) for name in recording.names_of_losses(self._first.results)]
        # Without their gradients, which an eager step would keep alive.
        updates = [one._replace(gradients=dict.fromkeys(one.gradients)) for one in self._first.recording.updates]
        return FetchCatalog(self._state, self._reductions, self._first.recording.enclosed, updates, losses)

    def add(self, key: Key, parts: list[Nest], reduce: Reduce) -> None:
        if key not in self.outputs:
            self.outputs[key], self._reductions[key] = parts, reduce

    def add_recorded_values(self) -> None:
        for key, noted in self._first.recording.values.items():
            self.add(key, [replica.recording.values[key].value for replica in self._replicas], noted.reduce)

    def add_gradients(self) -> None:
        weights = self._state.weights
        names = {id(values.stored(variable)): weights.portable[name] for name, variable in weights.items()}
        for updates in zip(*(replica.recording.updates for replica in self._replicas), strict=True):
            first = updates[0]
            contributing = updates[:1] if first.reduced else updates
            for variable in first.gradients:
                if variable not in names:
                    continue
                parts = [update.gradients[variable] for update in contributing]
                self.add(Key(Kind.GRADIENT, names[variable]), parts, Reduce.GRADIENT)
                if first.dynamic_scale is not None:
                    self.outputs.setdefault(Key(Kind.LOSS_SCALE, names[variable]), first.dynamic_scale)

    def add_loss(self, *, summed: bool) -> None:
        count = self._strategy.num_replicas_in_sync
        losses = [replica.recording.loss(replica.results, count) for replica in self._replicas]
        if losses[0] is None:
            return
        portions = [1 / count if summed else replica.portion for replica in self._replicas]
        self.outputs[fetches.LOSS] = self._over_all_replicas(losses, portions)
        self._reductions[fetches.LOSS] = Reduce.WHOLE

    def add_results(self, *, joined: bool) -> None:
        by_replica = [replica.results for replica in self._replicas]
        names = list(self._first.results) if isinstance(self._first.results, dict) else []
        if joined:
            self.outputs[RETURNED] = {name: self._add_joined_result(name) for name in names}
            return
        for name in names:
            self.add(Key(Kind.RESULT, name), [results[name] for results in by_replica], Reduce.MEAN)
        if len(by_replica) == 1:
            self.outputs[RETURNED] = by_replica[0]
        else:
            self.outputs[RETURNED] = tf.nest.map_structure(_mean, *by_replica)

    def sum_results(self) -> None:
        """Follows `add_results`."""
        if self._strategy.num_replicas_in_sync == 1 or not isinstance(self._first.results, dict):
            return
        metrics = self._state.subject.metric_names()
        for name, first in self._first.results.items():
            if name not in metrics and isinstance(first, tf.Tensor) and first.dtype.is_numeric:
                local = tf.add_n([replica.results[name] for replica in self._replicas])
                self.outputs[RETURNED] = {
                    **self.outputs[RETURNED],
                    name: collectives.sum_over_workers(self._strategy, local),
                }

    def _add_joined_result(self, name: str) -> Nest:
        """Returns a scalar for the whole batch, and anything else as this worker's part of the batch."""
        key, parts = Key(Kind.RESULT, name), [replica.results[name] for replica in self._replicas]
        first = parts[0]
        dtype = first.dtype if isinstance(first, tf.Tensor) and first.shape.rank == 0 else tf.string
        if not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
            self.add(key, parts, Reduce.AUTO)
            return first if len(parts) == 1 else replica_values.join_nests(parts, Reduce.AUTO)
        if not dtype.is_floating:
            total = tf.add_n([tf.cast(part, tf.int64) for part in parts])
            whole = tf.cast(collectives.sum_over_workers(self._strategy, total), dtype)
        elif name == "loss":
            whole = self.outputs[fetches.LOSS]
        else:
            whole = self._over_all_replicas(parts, [replica.portion for replica in self._replicas])
        self.add(key, [whole], Reduce.WHOLE)
        return whole

    def _over_all_replicas(self, means: list[tf.Tensor], portions: list[tf.Tensor | float]) -> tf.Tensor:
        if self._strategy.num_replicas_in_sync == 1:
            return means[0]
        # The mean of an empty share can be NaN.
        pairs = zip(means, portions, strict=True)
        parts = [tf.math.multiply_no_nan(mean, tf.cast(portion, mean.dtype)) for mean, portion in pairs]
        return collectives.sum_over_workers(self._strategy, tf.add_n(parts))


def _mean(*parts: tf.Tensor | None) -> tf.Tensor | None:
    if parts[0] is None:
        return None
    return tf.reduce_mean(parts, axis=0)
