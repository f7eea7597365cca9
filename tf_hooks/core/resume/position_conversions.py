"""The same position in the data for a script that has other batches, another Keras, or other workers."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tf_hooks.common import log
from tf_hooks.core.data.position import EpochPosition, OldShards, Pass, Position
from tf_hooks.core.tf_internals.sharding import Sharding


def for_this_worker(positions: Sequence[Position], rank: int, now: Sharding, replicas: int) -> Position:
    """Takes each old worker's position, and the replicas that they had together."""
    if (len(positions), replicas) == (now.workers, now.replicas):
        own = positions[rank]
        if own.current is None or own.current.sharding == now:
            return own
    first = positions[0]
    if first.current is None or not first.current.consumed:
        return dataclasses.replace(first, current=first.current and dataclasses.replace(first.current, sharding=now))
    old = first.current.sharding
    # An iterator fits only the pipeline that it came from, and a mark only the share that it was taken of.
    current = dataclasses.replace(first.current, sharding=now, iterator=None, marks={})
    if current.old_shards is None and {old.by, now.by} != {"batch"}:
        passes = [position.current for position in positions if position.current is not None]
        seeds, counts = [one.seeds or [] for one in passes], [one.start.seed_counts for one in passes]
        current.old_shards = OldShards(old, current.consumed, seeds, counts)
    log.info(f"The checkpoint is from {old}, and the job has {now} now.")
    return dataclasses.replace(first, current=current)


def for_this_script(position: Position, now: EpochPosition) -> Position:
    if position.place.walk != now.walk:
        position = _in_another_walk(position, now)
    then = position.place
    if then.batch_size and now.batch_size and then.batch_size != now.batch_size:
        position = _in_other_batches(position, now)
    elif then.steps_per_epoch and not now.steps_per_epoch and then.in_epoch and position.current is not None:
        position = _at(position, position.current.consumed)
    return position


def from_the_start(position: Position) -> Position:
    """Returns the start of the same epoch, or of the next if no batch was left of it."""
    place, current = position.place, position.current
    is_over = place.is_at_the_end_of_an_epoch or (place.in_epoch and current is not None and current.has_ended)
    epoch = place.epoch + (is_over and place.walk != "stream")
    now = dataclasses.replace(position.now, edges=position.now.edges + position.now.edges % 2 * is_over)
    start = dataclasses.replace(place, epoch=epoch, batch=0, in_epoch=False)
    return dataclasses.replace(position, place=start, now=now, current=None)


def _at(position: Position, batch: int, current: Pass | None = None) -> Position:
    place = dataclasses.replace(position.place, batch=batch)
    return dataclasses.replace(position, place=place, current=current or position.current)


def _in_another_walk(position: Position, now: EpochPosition) -> Position:
    """Returns the same batch of the same epoch. The two Kerases shuffle in their own ways, which its mark will show."""
    then, current = position.place, position.current
    if current is None or not (then.in_epoch or (then.steps_per_epoch and now.steps_per_epoch)):
        return dataclasses.replace(position, current=None)
    consumed = then.batch
    if now.walk == "epochs of one pass" or (now.steps_per_epoch and now.walk == "epochs"):
        consumed = current.consumed % (now.num_batches or current.consumed + 1)
    marks = {consumed: current.marks[current.consumed]} if current.consumed in current.marks else {}
    start = dataclasses.replace(current.start, edges=position.now.edges)
    moved = dataclasses.replace(current, start=start, seeds=None, consumed=consumed, iterator=None, marks=marks)
    return _at(position, then.batch, moved)


def _in_other_batches(position: Position, now: EpochPosition) -> Position:
    """Returns the place of the same row, or of one just before it."""
    then, current = position.place, position.current
    assert then.batch_size and now.batch_size
    if current is None:
        return position
    consumed = current.consumed * then.batch_size // now.batch_size
    if now.num_batches and (consumed > now.num_batches or current.consumed == then.num_batches):
        consumed = now.num_batches
    batch = consumed if then.in_epoch else 0
    if then.steps_per_epoch and now.steps_per_epoch:
        batch = then.batch * now.steps_per_epoch // then.steps_per_epoch
    moved = dataclasses.replace(current, consumed=consumed, iterator=None, marks={}, before_last_batch=None)
    place = dataclasses.replace(then, batch=batch, num_batches=now.num_batches, batch_size=now.batch_size)
    return dataclasses.replace(position, place=place, current=moved)
