"""From a step's outputs to the NumPy values that hooks get."""

from __future__ import annotations

from collections.abc import Callable, Collection

import numpy as np
import tensorflow as tf

from tf_hooks.core.api import fetches, values
from tf_hooks.core.api.fetches import Key, Kind
from tf_hooks.core.api.values import Nest
from tf_hooks.core.step import gradients, replica_values
from tf_hooks.core.step.fetch_catalog import FetchCatalog
from tf_hooks.core.step.replica_step import Outputs
from tf_hooks.core.step.replica_values import Reduce
from tf_hooks.core.tf_internals import graphs
from tf_hooks.core.workers import collectives
from tf_hooks.core.workers.rounds import Rounds


class StepValues:
    """What the batches of one step gave: one batch, or several under gradient accumulation."""

    def __init__(self) -> None:
        self._parts: dict[Key, list[Nest]] = {}
        self._losses: list[tf.Tensor] = []
        self._catalog: FetchCatalog | None = None
        self._keys: set[Key] = set()

    def add_loss(self, outputs: Outputs) -> None:
        """Takes in the one output that every batch has."""
        if fetches.LOSS in outputs:
            self._losses.append(outputs[fetches.LOSS])

    def add(
        self, keys: Collection[Key], outputs: Outputs, catalog: FetchCatalog, shares: list[Nest], peers: Rounds
    ) -> None:
        """Takes in what hooks asked of one batch. All workers call this together.

        Args:
            keys: What was asked for, on any worker.
            outputs: The step's.
            catalog: What they are.
            shares: The batch, by local replica.
            peers: The workers that have the other shares.
        """
        self._catalog = catalog
        self._keys.update(keys)
        by_replica = {}
        for key in {found for wanted in keys for found in catalog.expand(wanted)} - {fetches.LOSS}:
            if catalog.reductions[key] is Reduce.GRADIENT:
                self._parts.setdefault(key, []).append(gradients.add_up(outputs[key]))
            elif catalog.reductions[key] is Reduce.WHOLE:
                self._parts[key] = outputs[key]
            else:
                by_replica[key] = outputs[key]
        for part, key in enumerate((fetches.FEATURES, fetches.LABELS)):
            if key in keys:
                by_replica[key] = [values.parts_of(share)[part] for share in shares]
        if by_replica:
            order = sorted(by_replica)
            by_worker = peers.exchange([by_replica[key] for key in order])
            for index, key in enumerate(order):
                parts = collectives.in_batch_order([worker[index] for worker in by_worker])
                self._parts.setdefault(key, []).extend(parts)

    def has(self, key: Key) -> bool:
        if key.kind is Kind.LOSS and self._losses:
            return True
        return key in self._keys

    def read(self, wanted: Key, *, on_device: bool = False) -> Nest:
        convert = converter(wanted, on_device=on_device)
        if wanted.kind is Kind.LOSS and self._losses:
            return {"loss": self._loss()} if wanted.every else self._loss()
        if wanted in (fetches.FEATURES, fetches.LABELS):
            return _joined(self._parts[wanted], Reduce.CONCAT, convert)
        catalog = self._catalog
        assert catalog is not None
        keys = catalog.expand(wanted)
        if wanted == fetches.GRADIENT_NORM:
            halves = [gradients.half_squared_norm(gradients.mean(self._parts[key])).numpy() for key in keys]
            return np.sqrt(2 * np.sum(halves, dtype=np.float32))
        if not wanted.every:
            return _joined(self._parts[keys[0]], catalog.reductions[keys[0]], convert)
        return {_name_of(key, catalog): _joined(self._parts[key], catalog.reductions[key], convert) for key in keys}

    def _loss(self) -> np.floating:
        if len(self._losses) == 1:
            return self._losses[0].numpy()
        return np.mean([loss.numpy() for loss in self._losses])


def _name_of(key: Key, catalog: FetchCatalog) -> str:
    if key.kind is Kind.LAYER:
        return catalog.state.layers.by_portable[key.name]
    if key.kind is Kind.GRADIENT:
        return catalog.state.weights.by_portable[key.name]
    return key.name


def converter(key: Key, *, on_device: bool) -> Callable[[Nest], Nest]:
    """Returns what makes a hook's value of a tensor."""
    if on_device:
        return _where_it_lies
    return _to_view if key.every else values.to_numpy


def _where_it_lies(value: Nest) -> Nest:
    stored = value.values if isinstance(value, tf.IndexedSlices) else value
    return value if values.is_off_the_host(stored) else _to_view(value)


def _to_view(value: Nest) -> Nest:
    """Like `to_numpy`, but a dense value is read-only and no copy, for fetches of everything."""
    if isinstance(value, tf.Tensor):
        return graphs.view(value)
    return values.to_numpy(value)


def _joined(parts: list[Nest], reduce: Reduce, convert: Callable[[Nest], Nest]) -> Nest:
    if reduce is Reduce.GRADIENT:
        return convert(gradients.mean(parts))
    if len(parts) > 1:
        return tf.nest.map_structure(convert, replica_values.join_nests(parts, reduce))
    if isinstance(parts[0], tf.Tensor):
        return convert(parts[0])
    return tf.nest.map_structure(convert, parts[0])
