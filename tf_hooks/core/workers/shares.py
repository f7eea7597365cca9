"""Compares the data that the workers were given, before they go through it together."""

from __future__ import annotations

from typing import NamedTuple

from tf_hooks.common import log
from tf_hooks.core.runtime import gate
from tf_hooks.core.state.reader import Input
from tf_hooks.core.workers.agreement import Agreement, Payload

_REMEDY = (
    "Give all the same data; or else make each worker's with distribute_datasets_from_function, or turn that cut off "
    "with AutoShardPolicy.OFF."
)


class _Share(NamedTuple):
    steps: int | None
    batches: int | None
    shard_indices: list[int | None]
    is_cut: bool


def _of_all(peers: Agreement, source: Input) -> list[_Share]:
    pipeline = source.pipeline
    mine = _Share(source.steps_per_epoch, source.num_batches, pipeline.shard_indices, pipeline.is_cut_for_the_workers)
    return [_Share(*share) for share in peers.exchange(mine)]


def _difference(peers: Agreement, values: list[Payload]) -> str | None:
    for rank, value in enumerate(values):
        if value != values[0]:
            return f"{values[0]} on {peers.names[0]} and {value} on {peers.names[rank]}"
    return None


def _lost_rows(peers: Agreement, shares: list[_Share]) -> str | None:
    """Returns why rows would be passed over, if they would."""
    if not any(share.is_cut for share in shares):
        return None
    indices = _difference(peers, [share.shard_indices for share in shares])
    lengths = _difference(peers, [share.batches for share in shares])
    if indices is not None:
        differs = f"is shard {indices}"
    elif lengths is not None:
        differs = f"has a length in batches of {lengths}"
    else:
        return None
    return f"{differs}, and tf.distribute gives each worker only a part of its data. {_REMEDY}"


def have_one_length(peers: Agreement, source: Input, call: str) -> bool:
    """Returns whether the length that each worker knows of its data is the number of steps that all must take.

    Raises:
        ValueError: On every worker, if not every row would count once.
    """
    if peers.size == 1:
        return True
    shares = _of_all(peers, source)
    steps = _difference(peers, [share.steps for share in shares])
    if steps is not None:
        raise ValueError(f"The steps of {call} are {steps}. Give every worker the same steps or validation_steps.")
    lost = _lost_rows(peers, shares)
    if lost is not None:
        raise ValueError(f"{call} would pass over some rows: the data {lost}")
    return all(share.is_cut for share in shares)


def require_a_first_batch(peers: Agreement, has_one: bool) -> None:
    """For data whose first batch has been read already: all workers must have one, or none."""
    everyones = peers.exchange(has_one)
    if peers.size > 1:
        gate.require_a_share_for_each(peers.names, everyones)


def warn_of_lost_rows(peers: Agreement, source: Input) -> None:
    """Training can do with fewer rows, and ends each epoch where the shortest data does."""
    if peers.size > 1:
        lost = _lost_rows(peers, _of_all(peers, source))
        if lost is not None:
            log.warn(f"Training passes over some rows: the data {lost}")
