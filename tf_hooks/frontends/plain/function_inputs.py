"""Data for a step that is a plain function: a dataset, or any iterable of batches."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping

import numpy as np
import tensorflow as tf

from tf_hooks.core.api import values
from tf_hooks.core.api.session import Data
from tf_hooks.core.api.values import Nest
from tf_hooks.core.data.training_input import Indexed, Kind, Shares, Walk
from tf_hooks.core.tf_internals import coordination
from tf_hooks.core.tf_internals.pipelines import Pipeline


class Cutter:
    """Turns batches on the host into tensors for this worker's replicas, and keeps a spec that fits them all."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy = strategy
        self._rank, self._workers = coordination.rank_and_size(strategy)
        self._last_signature: object = None
        #: That of one share. It is a new object whenever it has had to widen.
        self.spec: Nest | None = None

    def cut(self, batch: Nest) -> Shares:
        leaves = tf.nest.flatten(batch)
        if any(isinstance(leaf, tf.distribute.DistributedValues) for leaf in leaves):
            shares = list(self._strategy.experimental_local_results(batch))
        else:
            shares = self._by_rows(tf.nest.pack_sequence_as(batch, [_tensor(leaf) for leaf in leaves]))
        for share in shares:
            self._widen_spec(share)
        return Shares(shares)

    def _by_rows(self, batch: Nest) -> list[Nest]:
        """Cuts as `tf.distribute` does: into equal pieces, which are dealt to the workers in turn."""
        replicas = self._strategy.num_replicas_in_sync
        if replicas == 1:
            return [batch]
        with_rows = [leaf for leaf in tf.nest.flatten(batch) if leaf is not None and leaf.shape.rank > 0]
        size = math.ceil(int(values.rows_in(with_rows)) / replicas)

        def piece(index: int) -> Nest:
            return tf.nest.map_structure(lambda leaf: values.some_rows(leaf, index * size, size), batch)

        return [piece(index) for index in range(self._rank, replicas, self._workers)]

    def _widen_spec(self, share: Nest) -> None:
        signature = [None if leaf is None else (leaf.dtype, leaf.shape) for leaf in tf.nest.flatten(share)]
        if self.spec is None:
            self.spec = tf.nest.map_structure(_spec_for_any_rows, share)
        try:
            tf.nest.assert_same_structure(self.spec, share, check_types=False)
        except (ValueError, TypeError):
            raise self._does_not_fit(share) from None
        if signature == self._last_signature:
            return
        known = tf.nest.flatten(self.spec)
        pairs = zip(known, tf.nest.flatten(share), strict=True)
        wider = [spec.most_specific_common_supertype([_spec_for_any_rows(leaf)]) for spec, leaf in pairs]
        if any(spec is None for spec in wider):
            raise self._does_not_fit(share)
        if wider != known:
            self.spec = tf.nest.pack_sequence_as(self.spec, wider)
        self._last_signature = signature

    def _does_not_fit(self, share: Nest) -> ValueError:
        return ValueError(
            f"Each batch must have the structure and dtypes of the first, {self.spec}. "
            f"Received: {tf.nest.map_structure(_spec_for_any_rows, share)}."
        )


def _tensor(leaf: object) -> tf.Tensor | None:
    tensor = values.as_tensor(leaf)
    if tensor is None and leaf is not None:
        raise TypeError(f"A batch must hold only arrays, tensors and numbers. Received: {leaf!r}.")
    return tensor


def _spec_for_any_rows(leaf: tf.Tensor | None) -> tf.TypeSpec:
    spec = tf.type_spec_from_value(leaf)
    if leaf is None or leaf.shape.rank == 0:
        return spec
    shape = [None, *leaf.shape[1:]]
    if isinstance(leaf, tf.RaggedTensor):
        return tf.RaggedTensorSpec(shape, leaf.dtype, leaf.ragged_rank, leaf.row_splits.dtype)
    return type(spec)(shape, leaf.dtype)


class Stream:
    """One pass through some data, as the `Input` of a cursor."""

    walk: Walk = "stream"
    steps_per_epoch: int | None = None
    indexed: Indexed | None = None

    def __init__(self, data: Data, strategy: tf.distribute.Strategy) -> None:
        self._cutter = Cutter(strategy)
        self._strategy = strategy
        self._dataset_spec: Nest | None = None
        self.given = data
        self._first: list[Nest] = []
        self.dataset: Data
        self.kind: Kind = "python"
        self.num_batches: int | None = None
        self.endless = False
        if isinstance(data, (tf.data.Dataset, tf.distribute.DistributedDataset)):
            self._use_dataset(data, strategy)
        else:
            self._use_iterable(data)
        self.pipeline = Pipeline(self.dataset)
        self.batch_size = self.pipeline.batch_size

    def _use_dataset(self, data: tf.data.Dataset, strategy: tf.distribute.Strategy) -> None:
        distributed = data
        if isinstance(data, tf.data.Dataset):
            cardinality = int(data.cardinality())
            if strategy is not tf.distribute.get_strategy() or tf.distribute.has_strategy():
                distributed = strategy.experimental_distribute_dataset(data)
            if cardinality > 0:
                self.num_batches = cardinality
        else:
            # A finite count may be that of the replicas' batches and not of the steps.
            cardinality = int(data.cardinality)
        self.kind, self.dataset, self._dataset_spec = "dataset", distributed, distributed.element_spec
        self.endless = cardinality == tf.data.INFINITE_CARDINALITY

    def _use_iterable(self, data: Data) -> None:
        if isinstance(data, (str, bytes, Mapping)) or _is_unbatched(data):
            raise TypeError(
                f"data must give whole batches, one after another. Received a {type(data).__name__}. "
                "For arrays, pass tf.data.Dataset.from_tensor_slices(...).batch(...)."
            )
        try:
            batches = iter(data)
        except TypeError:
            raise TypeError(f"data must be a dataset or an iterable of batches. Received: data={data!r}.") from None
        # The first batch gives the spec.
        self._first = list(itertools.islice(batches, 1))
        self.dataset = itertools.chain(list(map(self._cutter.cut, self._first)), map(self._cutter.cut, batches))

    def first_batch(self) -> Nest | None:
        leaves = tf.nest.flatten(self._first)
        is_distributed = any(isinstance(leaf, tf.distribute.DistributedValues) for leaf in leaves)
        return None if is_distributed else next(iter(self._first), None)

    @property
    def spec(self) -> Nest | None:
        """That of the batches so far; None while there has been none."""
        if self._dataset_spec is not None:
            return self._dataset_spec
        return self._cutter.spec

    def prepare(self, data: Data) -> Iterable[Nest]:
        if isinstance(data, (tf.data.Dataset, tf.distribute.DistributedDataset)):
            return Stream(data, self._strategy).dataset
        return map(self._cutter.cut, data)

    def cut(self, batch: Nest) -> Shares:
        """Takes in a batch from outside the data."""
        return self._cutter.cut(batch)

    def begin_epoch(self) -> None:
        """A stream has no epochs."""

    def end_epoch(self) -> None:
        """A stream has no epochs."""


def _is_unbatched(data: Data) -> bool:
    """Returns whether data is `(x, y)` as `fit` takes it, which would pass for two batches."""
    if not isinstance(data, tuple) or not all(isinstance(part, (np.ndarray, tf.Tensor)) for part in data):
        return False
    return len({tuple(part.shape[1:]) for part in data}) > 1
