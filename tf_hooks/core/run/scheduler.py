"""From the hooks' deadlines to the next stretch of batches."""

from __future__ import annotations

from typing import NamedTuple


class Stretch(NamedTuple):
    batches: int
    #: Whether this batch belongs to a step that some hook surrounds.
    due: bool


def next_stretch(
    *, calls: int, calls_per_step: int, deadline: int | None, batch: int, batches_left: int | None, longest: int
) -> Stretch:
    """Returns the longest run of batches that passes no deadline.

    Args:
        calls: Batches applied so far. A number that is too high only makes the stretch shorter.
        calls_per_step: Batches per step; above 1 under gradient accumulation.
        deadline: The next step that a hook surrounds.
        batch: Batches done in this epoch. Stretches end on multiples of `longest`, as Keras' do.
        batches_left: What remains of the epoch, if known.
        longest: `steps_per_execution`.
    """
    batches = longest - batch % longest
    if batches_left is not None:
        batches = min(batches, batches_left)
    if deadline is None or batches == 0:
        return Stretch(batches, due=False)
    before_due = (deadline - 1) * calls_per_step - calls
    if before_due > 0:
        return Stretch(min(batches, before_due), due=False)
    return Stretch(1, due=True)
