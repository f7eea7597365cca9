"""One step on all local replicas, with everything in it that a hook could ask for."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import tensorflow as tf

from tf_hooks.common import checks
from tf_hooks.core import agreement, batches, faults, interceptor, recording, watches
from tf_hooks.core.bridge import coordination, graphs, models, optimizers
from tf_hooks.core.state import TrainingState

#: Tensors by key: `logs`, `loss` and `status`, and for all other keys a list with an item per local replica.
Tensors = dict[str, Any]

_BUILT_IN = ("global_step", "loss", "learning_rate", "gradient_norm", "features", "labels", "predictions")


@dataclasses.dataclass
class Catalog:
    """What a step turned out to compute."""

    state: TrainingState
    #: How the replicas' values under each key combine.
    reductions: dict[str, str] = dataclasses.field(default_factory=dict)
    enclosed: set[str] = dataclasses.field(default_factory=set)
    applied: list[Any] = dataclasses.field(default_factory=list)

    def expand(self, wanted: str) -> list[str]:
        """Returns the keys behind a fetch, or raises an error that offers the nearest."""
        kind, _, name = wanted.partition(":")
        if kind in ("layer", "gradient") and name == "*":
            return [key for key in self.reductions if key.startswith(f"{kind}:")]
        candidates = [wanted]
        if kind == "name":
            layer = self.state.layers.find(name)
            candidates = [f"tap:{name}", f"log:{name}", f"layer:{self.state.layers.portable.get(layer or '')}"]
        for key in candidates:
            if key in self.reductions:
                return [key]
        if self.enclosed.intersection(candidates):
            raise ValueError(
                f"Cannot fetch {name!r}: it is computed inside a loop or a branch. Tap a tensor outside it."
            )
        if kind == "loss":
            raise ValueError('Cannot fetch "loss": this step has none. Name it with tf_hooks.tap("loss", loss).')
        if kind == "gradient":
            raise ValueError(f"Cannot fetch the gradient of {name!r}: no optimizer gets one in this step.")
        if kind == "layer" or self.state.layers.find(name):
            raise ValueError(f"Cannot fetch the output of {name!r}: this step does not call that layer.")
        named = [key.partition(":")[2] for key in self.reductions if key.startswith(("tap:", "log:"))]
        known = [*_BUILT_IN, *named, *self.state.layers, *self.state.weights]
        raise ValueError(f"Cannot fetch {name!r}: nothing in the step has that name. {checks.nearest(name, known)}")


def run(
    mode: str, layout: batches.BatchLayout, flat: Sequence[tf.Tensor], watched: Collection[str], catalog: Catalog
) -> Tensors:
    """Runs or traces the model's step, and fills `catalog`."""
    model = catalog.state.model
    strategy = model.distribute_strategy
    replicas, workers = strategy.num_replicas_in_sync, coordination.rank_and_size(strategy)[1]
    shares = layout.shares(flat)
    rows = [tf.cast(batches.rows_in(share), tf.float32) for share in shares] if replicas > 1 else [1.0]
    all_rows = sum(rows[1:], rows[0])
    if workers > 1 and mode != "predict":
        all_rows = agreement.sum_over_workers(strategy, all_rows)
    weights = [count * replicas / all_rows if workers > 1 and mode == "train" else None for count in rows]
    recordings = [recording.Recording(share, weight) for share, weight in zip(shares, weights, strict=True)]
    logs: dict[int, Any] = {}

    def on_replica(index: int) -> None:
        with recordings[index].active():
            result = getattr(model, f"{mode}_step")(recordings[index].share)
            logs[index] = tf.nest.map_structure(recording.as_tensor, result)

    indices = 0
    if len(shares) > 1:
        indices = strategy.experimental_distribute_values_from_function(
            lambda c: c.replica_id_in_sync_group % len(shares)
        )
    with contextlib.ExitStack() as stack:
        stack.enter_context(recording.observing(catalog.state))
        stack.enter_context(
            interceptor.intercepting(catalog.state.optimizers.values(), replicas=replicas, workers=workers)
        )
        ops = stack.enter_context(watches.collecting_ops()) if watched else []
        strategy.run(tf.autograph.experimental.do_not_convert(on_replica), args=(indices,))
    by_replica = [logs[index] for index in range(len(shares))]

    tensors: Tensors = {}

    def add(key: str, values: list[Any], reduce: str) -> None:
        if key not in tensors:
            tensors[key], catalog.reductions[key] = values, reduce

    for key, (_, reduce) in recordings[0].values.items():
        add(key, [one.values[key][0] for one in recordings], reduce)
    for key in watched:
        add(key, [watches.Watch.from_key(key).pick(ops)], "local")
    _add_gradients(recordings, catalog, tensors, add)
    catalog.enclosed = recordings[0].enclosed
    if mode == "predict":
        return {**tensors, "logs": by_replica}
    for name in by_replica[0] if isinstance(by_replica[0], dict) else ():
        add(f"log:{name}", [one[name] for one in by_replica], "mean")
    tensors["logs"] = by_replica[0] if len(shares) == 1 else tf.nest.map_structure(_mean, *by_replica)
    losses = [recording.loss_of(one, its_logs, replicas) for one, its_logs in zip(recordings, by_replica, strict=True)]
    if losses[0] is not None:
        portions = [1 / replicas if models.sums_losses(model) else count / all_rows for count in rows]
        catalog.reductions["loss"] = "whole"
        tensors["loss"] = losses[0] if replicas == 1 else _whole_loss(strategy, losses, portions, workers)
    return tensors


def _mean(*values: Any) -> Any:
    return None if values[0] is None else tf.reduce_mean(values, axis=0)


def _whole_loss(strategy: Any, losses: list[Any], portions: list[Any], workers: int) -> tf.Tensor:
    # The mean loss of an empty share can be NaN.
    parts = [tf.math.multiply_no_nan(loss, tf.cast(p, loss.dtype)) for loss, p in zip(losses, portions, strict=True)]
    return agreement.sum_over_workers(strategy, tf.add_n(parts)) if workers > 1 else tf.add_n(parts)


def _add_gradients(recordings: list[recording.Recording], catalog: Catalog, tensors: Tensors, add: Any) -> None:
    weights = catalog.state.weights
    names = {id(models.raw(variable)): weights.portable[name] for name, variable in weights.items()}
    for updates in zip(*(one.updates for one in recordings), strict=True):
        first = updates[0]
        catalog.applied.append(first.optimizer)
        for variable in filter(names.__contains__, first.gradients):
            parts = [update.gradients[variable] for update in (updates[:1] if first.reduced else updates)]
            add(f"gradient:{names[variable]}", parts, "gradient")
            if optimizers.scales_loss(first.optimizer):
                tensors.setdefault(f"scale:{names[variable]}", first.loss_scale)


def written_variables(state: TrainingState, others: Sequence[tf.Variable] = ()) -> list[faults.Written]:
    """Returns the state's variables and any `others`, each with what a bad value in it would mean."""
    found: dict[int, faults.Written] = {}
    for entry in state.entries.values():
        checked = entry.kind in ("weight", "optimizer")
        for index, copy in enumerate(entry.copies):
            symptom = "state" if entry.per_replica else "update" if index == 0 else None
            found.setdefault(id(copy), faults.Written(copy, symptom if checked else None))
    for copy in (copy for variable in others for copy in models.copies(variable)):
        found.setdefault(id(copy), faults.Written(copy, "update" if copy.trainable else None))
    return list(found.values())


def written_by(function: Any, state: TrainingState, others: Sequence[tf.Variable]) -> list[faults.Written]:
    """Returns those of `written_variables` that a concrete function may write to."""
    handles = graphs.written_handles(function)
    return [item for item in written_variables(state, others) if id(item.copy.handle) in handles]


def status(tensors: Tensors, catalog: Catalog, wanted: faults.Checks, undo: faults.Undo | None) -> tf.Tensor:
    """Checks a step that has just run, and returns its status row."""
    strategy = catalog.state.model.distribute_strategy

    def agree(flags: tf.Tensor) -> tf.Tensor:
        alone = coordination.rank_and_size(strategy)[1] == 1
        return flags if alone else agreement.sum_over_workers(strategy, flags)

    loss = tensors.get("loss", tf.zeros(()))
    norm, symptoms = tf.constant(float("nan")), tf.zeros(len(faults.SYMPTOMS))
    if undo is not None:
        gradients = [
            (interceptor.add_up(tensors[key]), tensors.get(key.replace("gradient:", "scale:", 1)))
            for key in catalog.expand("gradient:*")
        ]
        norm, symptoms = undo.finish(loss, gradients, agree)
    nans = [faults.has_nan(_watched(key, tensors, catalog)) for key in wanted.nan_keys]
    return faults.status_row(loss, norm, symptoms, agree(tf.stack(nans)) if nans else tf.zeros(0))


def _watched(key: str, tensors: Tensors, catalog: Catalog) -> Any:
    kind, _, name = key.partition(":")
    if kind == "variable":
        weights = catalog.state.weights
        return [copy.read_value() for copy in models.copies(weights[weights.by_portable[name]])]
    return [tensors[found] for found in catalog.expand(key)]
