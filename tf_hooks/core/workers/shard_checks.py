"""Makes sure that each row of the data reaches one worker once."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_hooks.core.api.values import Nest
from tf_hooks.core.data import digests, python_objects
from tf_hooks.core.data.data_identity import DataIdentity
from tf_hooks.core.data.pass_reader import PassReader
from tf_hooks.core.data.training_input import Input
from tf_hooks.core.tf_internals import batch_barrier
from tf_hooks.core.tf_internals.seed_generators import UNSEEDED
from tf_hooks.core.workers.rounds import Payload, Rounds

_REMEDY = (
    "Give all the same data; or else make each worker's with distribute_datasets_from_function, or turn that cut off "
    "with AutoShardPolicy.OFF."
)
_SEED_IT = "Call keras.utils.set_random_seed with the same seed on every worker, before the data is made."


class _ShardDescription(NamedTuple):
    steps: int | None
    batches: int | None
    shard_indices: list[int]
    is_cut: bool


def _difference(peers: Rounds, values: list[Payload]) -> str | None:
    for rank, value in enumerate(values):
        if value != values[0]:
            return f"{values[0]} on {peers.names[0]} and {value} on {peers.names[rank]}"
    return None


def have_one_length(peers: Rounds, source: Input, call: str) -> bool:
    """For `evaluate` and `predict`: returns whether the length of a worker's data is the steps that all must take.

    Raises:
        ValueError: On every worker, if not every row would count once.
    """
    if peers.size == 1:
        return True
    pipeline = source.pipeline
    mine = _ShardDescription(
        source.steps_per_epoch, source.num_batches, pipeline.shard_indices, pipeline.is_cut_for_workers
    )
    shares = [_ShardDescription(*share) for share in peers.exchange(mine)]
    steps = _difference(peers, [share.steps for share in shares])
    if steps is not None:
        raise ValueError(f"The steps of {call} are {steps}. Give every worker the same steps or validation_steps.")
    indices = _difference(peers, [share.shard_indices for share in shares])
    lengths = _difference(peers, [share.batches for share in shares])
    if any(share.is_cut for share in shares) and (indices or lengths):
        differs = f"is shard {indices}" if indices else f"has a length in batches of {lengths}"
        raise ValueError(
            f"{call} would pass over some rows: the data {differs}, and tf.distribute gives each worker only a part "
            f"of its data. {_REMEDY}"
        )
    return all(share.is_cut for share in shares)


def require_a_first_batch(peers: Rounds, has_one: bool) -> None:
    """For data whose first batch has been read already: all workers must have one, or none."""
    everyones = peers.exchange(has_one)
    if peers.size > 1:
        batch_barrier.require_a_share_for_each(peers.names, everyones)


def _refusal(why: str, remedy: str) -> ValueError:
    return ValueError(f"Training would not use each row once: {why}. {remedy}")


def share_the_data(peers: Rounds, chief: int, reader: PassReader, identities: list[DataIdentity]) -> None:
    """Gives every worker the chief's order of the rows, where `tf.distribute` counts on that.

    Raises:
        ValueError: On every worker, if their data would lose or repeat rows.
    """
    tracker, source, chiefs = reader.track(), reader.input, identities[chief]
    assert tracker is not None
    if reader.sharding.by == "user":
        _require_own_data(source, identities)
        _require_one_order_before_shards(peers, source, identities)
        return
    for name, identity in zip(peers.names, identities, strict=True):
        difference = identity.difference_from(chiefs, ("and the chief's is in", "and the chief's has"))
        if difference is not None or identity.order != chiefs.order:
            why = f"the data of {name} {difference or 'is in another order'}, and tf.distribute gives each worker only "
            raise _refusal(why + "a part of its data", _REMEDY)
    if peers.anyone(not tracker.take_the_row_order_of(chiefs)):
        raise _refusal("the workers hold the same rows in different orders", _SEED_IT)
    if reader.sharding.by == "batch":
        reader.shared = _ComparedBatches(peers, chief, source)
        tracker.set_permutations(reader.shared.from_the_chief(tracker.permutations))
        _require_one_order(peers, reader)


def _require_own_data(source: Input, identities: list[DataIdentity]) -> None:
    """Each worker may draw from all the rows where `steps_per_epoch` or a stop says how many it takes."""
    is_the_same = len({identity.digest for identity in identities}) == 1 and not source.pipeline.usage.calls_python
    has_a_hint = tf.data.experimental.SHARD_HINT in source.pipeline.shard_indices
    if is_the_same and not (source.endless or source.steps_per_epoch or has_a_hint):
        raise _refusal(
            "all workers have the same data, and tf.distribute has been told not to divide it",
            "Give each its own part, as with dataset.shard; or pass the plain dataset, with the default "
            "AutoShardPolicy.",
        )


def _require_one_order_before_shards(peers: Rounds, source: Input, identities: list[DataIdentity]) -> None:
    by_row_order, shuffles = source.pipeline.before_shards()
    everyones = peers.exchange([seed for _, seeds in shuffles for seed in seeds])
    is_unseeded = peers.anyone(any(seeds == UNSEEDED for _, seeds in shuffles))
    has_the_same_rows = len({identity.content for identity in identities}) == 1
    is_reordered = peers.anyone(by_row_order) and len({identity.row_order for identity in identities}) > 1
    if has_the_same_rows and (is_unseeded or is_reordered or _difference(peers, everyones)):
        raise _refusal(
            "each worker has the rows in another order when it calls shard",
            f"Shard before you shuffle, and give list_files shuffle=False. Or: {_SEED_IT}",
        )


def _require_one_order(peers: Rounds, reader: PassReader) -> None:
    assert reader.tracker is not None
    source, pipeline = reader.tracker.source, reader.input.pipeline
    if pipeline.selects_at_random:
        raise _refusal("a filter draws from a tf.random op with no seed, and so differs between workers", _SEED_IT)
    # The seeds that a script has given cannot be replaced in a dataset that is too large to copy.
    unchangeable = None if source.shuffles.seeds is not None else pipeline.seeds_of_stages
    source.use(source.seeds_for_a_pass(None, is_shared=True), deterministic=True)
    if peers.anyone(not source.shuffles.is_repeatable) or _difference(peers, peers.exchange(unchangeable)):
        raise _refusal(
            "the order of the data differs between workers, and the dataset is too large for us to set it",
            "Give each shuffle the same seed on every worker, and leave out deterministic=False.",
        )


class _ComparedBatches:
    """What Python code makes cannot be known beforehand, so the workers compare the first batch of each pass."""

    def __init__(self, peers: Rounds, chief: int, source: Input) -> None:
        self._peers, self._chief, self._input = peers, chief, source
        self._has_python = source.kind == "python" or source.pipeline.usage.calls_python
        #: For each tensor its digest, and whether all its rows are alike.
        self._first: list[tuple[int, bool]] | None = None

    def from_the_chief(self, value: Any) -> Any:
        return self._peers.exchange(value if self._peers.rank == self._chief else None)[self._chief]

    def watched(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        def watch(index: tf.Tensor, batch: Nest) -> Nest:
            dense = [leaf for leaf in tf.nest.flatten(batch) if isinstance(leaf, tf.Tensor)]
            tf.cond(tf.equal(index, 0), lambda: tf.numpy_function(self._note, dense, tf.bool), lambda: True)
            return batch

        if not self._has_python:
            return dataset
        return dataset.enumerate().map(tf.autograph.experimental.do_not_convert(watch))

    def _note(self, *tensors: Any) -> bool:
        arrays = list(map(np.asarray, tensors))
        self._first = list(zip(digests.of_batch(arrays), map(digests.is_uniform, arrays), strict=True))
        return True

    def compare_first_batches(self) -> None:
        if not self._has_python:
            return
        if not self._input.pipeline.stages:
            self._note(*(leaf for leaf in tf.nest.flatten(self._input.first_batch()) if leaf is not None))
        everyones = self._peers.exchange(self._first)
        for name, theirs in zip(self._peers.names, everyones, strict=True):
            if theirs != everyones[self._chief] and not self._differs_by_noise(theirs, everyones[self._chief]):
                raise _refusal(
                    f"the first batch that {name} has made is not the chief's, and each takes only its part of a batch",
                    f"{_SEED_IT} {_REMEDY}",
                )

    def _differs_by_noise(self, first: list[tuple[int, bool]], second: list[tuple[int, bool]]) -> bool:
        """The same labels show the same rows, unless they are all alike."""
        pipeline = self._input.pipeline
        code = python_objects.holdings_of([self._input.given, *pipeline.python_functions()])
        is_noisy = code.draws or bool(pipeline.usage.random_ops or pipeline.written_variables)
        return is_noisy and any(one == other and not one[1] for one, other in zip(first, second, strict=False))
