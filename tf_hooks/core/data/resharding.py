"""The rest of a pass that other workers or replicas have begun, as one dataset that any number of them can share."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from tf_hooks.core.api import values
from tf_hooks.core.api.values import Nest
from tf_hooks.core.data import shuffles
from tf_hooks.core.data.position import OldShards
from tf_hooks.core.tf_internals import sharding
from tf_hooks.core.tf_internals.dataset_graphs import Copy, DatasetGraph


def rest_of(graph: DatasetGraph, old: OldShards, on_skip: Callable[[], None]) -> Copy:
    """Every worker reads what is left of all the old shards, and takes its rows of each batch.

    Args:
        graph: That of the user's dataset.
        old: How it was read.
        on_skip: Is called, on some thread, for each batch that is read only to get past it.
    """
    by_file = old.sharding.by == "file"
    shards, generators, batch_size = [], [], None
    for rank in range(old.sharding.workers if by_file else 1):
        graph.use_new_caches()
        dataset, its_generators = graph.copy(old.seeds[rank])
        shuffles.write_counts(its_generators, old.seed_counts[rank])
        generators += its_generators
        batch_size = sharding.known_batch_size(dataset)
        if not by_file:
            shards.append(_without_shares(dataset, old.consumed, 1, on_skip))
            continue
        own = sharding.files_of(dataset, old.sharding, rank)
        if batch_size is None:
            shards.append(
                _without_shares(own, old.consumed * old.sharding.local_replicas, old.sharding.replicas, on_skip)
            )
        else:
            shards.append(
                _without_rows(own, sharding.rows_taken(batch_size, old.sharding, rank, old.consumed), on_skip)
            )
    in_turn = tf.data.Dataset.range(len(shards)).repeat()
    rest = tf.data.Dataset.choose_from_datasets(shards, in_turn, stop_on_empty_dataset=False)
    if by_file and batch_size is not None and _has_like_rows(dataset.element_spec):
        rest = rest.rebatch(batch_size, drop_remainder=has_fixed_batches(dataset.element_spec))
    spec = dataset.element_spec
    fitted = rest.map(lambda *batch: _ensured(batch, spec))
    return Copy(sharding.sharded_by_batch(fitted.prefetch(tf.data.AUTOTUNE)), generators)


def can_be_cut(element_spec: Nest) -> bool:
    """Returns whether a batch that has been begun can give the step its other rows."""
    return _has_like_rows(element_spec) or not has_fixed_batches(element_spec)


def has_fixed_batches(element_spec: Nest) -> bool:
    specs = [spec for spec in tf.nest.flatten(element_spec) if isinstance(spec, tf.TensorSpec)]
    return any(spec.shape.rank and spec.shape[0] is not None for spec in specs)


def _has_like_rows(element_spec: Nest) -> bool:
    specs = tf.nest.flatten(element_spec)
    return all(
        isinstance(spec, tf.TensorSpec) and spec.shape.rank and spec.shape[1:].is_fully_defined() for spec in specs
    )


def _ensured(batch: Nest, element_spec: Nest) -> Nest:
    def ensure(spec: tf.TypeSpec, leaf: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(leaf, spec.shape) if isinstance(spec, tf.TensorSpec) else leaf

    pairs = zip(tf.nest.flatten(element_spec), tf.nest.flatten(batch), strict=True)
    return tf.nest.pack_sequence_as(element_spec, [ensure(spec, leaf) for spec, leaf in pairs])


def _without_rows(dataset: tf.data.Dataset, rows: int, on_skip: Callable[[], None]) -> tf.data.Dataset:
    def used(left: tf.Tensor, size: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.minimum(left, size), tf.minimum(left, size)

    return _without(dataset, rows, used, on_skip)


def _without_shares(dataset: tf.data.Dataset, shares: int, each: int, on_skip: Callable[[], None]) -> tf.data.Dataset:
    """Batches of an unknown size are each cut into as many shares as there are replicas."""

    def used(left: tf.Tensor, size: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        taken = tf.minimum(left, each)
        return taken, tf.minimum(size, taken * -(-size // each))

    return _without(dataset, shares, used, on_skip)


def _without(
    dataset: tf.data.Dataset,
    count: int,
    used: Callable[[tf.Tensor, tf.Tensor], tuple[tf.Tensor, tf.Tensor]],
    on_skip: Callable[[], None],
) -> tf.data.Dataset:
    """`used` takes what is left of `count` and a batch's size, and returns how much of each that batch has used."""

    def report() -> bool:
        on_skip()
        return False

    def cut(left: tf.Tensor, batch: Nest) -> tuple[tf.Tensor, tuple[tf.Tensor, Nest]]:
        size = tf.cast(values.rows_in(batch), tf.int64)
        counted, rows = used(left, size)
        has_more = tf.cond(rows < size, lambda: True, lambda: tf.numpy_function(report, [], tf.bool, stateful=False))
        rest = tf.nest.map_structure(lambda leaf: values.some_rows(leaf, rows, size - rows), batch)
        return left - counted, (tf.reshape(has_more, ()), rest)

    marked = dataset.scan(tf.constant(count, tf.int64), tf.autograph.experimental.do_not_convert(cut))
    return marked.filter(lambda has_more, _: has_more).map(lambda _, batch: batch)
