"""The rounds that keep the workers of a run together.

A hook on one worker can ask the others for a service, which they give only from inside a round. If they went into a
collective op instead, all would wait for ever. So a round follows each turn of the hooks, and this is where.
Where no hook has had a turn, the last plan stands until a worker raises its flag at the barrier.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tf_hooks.core.api.fetches import Key
from tf_hooks.core.execution.step_program import StepProgram
from tf_hooks.core.run.stop_state import StopRequest, StopState
from tf_hooks.core.workers.assignment_broadcast import AssignmentBroadcast
from tf_hooks.core.workers.rounds import BETWEEN_STEPS, Rounds


class Plan(NamedTuple):
    """What all workers hold before they go on."""

    deadline: int | None = None
    batches_left: int | None = None
    keys: tuple[Key, ...] = ()
    #: The length of a stretch of the run's own; 0 for none.
    own_length: int = 0
    #: Whether hooks have yet to hear of a bad record.
    has_bad_records: bool = False

    def after(self, batches: int) -> Plan:
        return self if self.batches_left is None else self._replace(batches_left=self.batches_left - batches)


NO_PLAN = Plan()
_TOO_LONG = 5


class _Statement(NamedTuple):
    """All that a worker says in a round. It arrives as plain tuples."""

    plan: Plan
    stop_request: StopRequest
    assigned: list[int]
    is_stale: bool


class WorkerSync:
    """Agrees on the plan, on stops and signals, and on variables that were assigned since the last round.

    Args:
        peers: The workers.
        chief: The rank whose variables count.
        stopping: This worker's stop state.
        program: The step, whose traces all workers must make together.
    """

    def __init__(self, peers: Rounds, chief: int, stopping: StopState, program: StepProgram) -> None:
        self.peers = peers
        self.chief = chief
        self._stopping = stopping
        self._program = program
        self._broadcast = AssignmentBroadcast(program.state, peers, chief)
        self.watch_variables()

    def watch_variables(self, *, anew: bool = False) -> None:
        """Starts to carry the chief's assignments to the others; with `anew`, old names have other variables."""
        if anew:
            self._broadcast.close()
        if self.peers.size > 1:
            self._broadcast.watch()

    def close(self) -> None:
        self._broadcast.close()

    def after_turn(self, plan: Plan = NO_PLAN, *, in_step: bool = False, stage: str = BETWEEN_STEPS) -> Plan:
        """Holds the round that ends a turn of the hooks, and returns the plan that suits every worker."""
        if self.peers.size == 1:
            # This may be an evaluation on one worker, while another has failed.
            self.peers.raise_if_alarmed()
            self._stopping.agree([self._stopping.stop_request()], may_halt=not in_step)
            if self._program.is_stale:
                self._program.trace_again()
            return plan
        mine = _Statement(plan, self._stopping.stop_request(), self._broadcast.take_assigned(), self._program.is_stale)
        heard = [_Statement(*statement) for statement in self.peers.exchange(mine, stage)]
        self._stopping.agree([StopRequest(*statement.stop_request) for statement in heard], may_halt=not in_step)
        assigned = {place for statement in heard for place in statement.assigned}
        if assigned:
            with self._broadcast.not_watching():
                self._broadcast.spread(assigned)
        if any(statement.is_stale for statement in heard):
            self.refresh()
        return _common([Plan(*statement.plan) for statement in heard])

    def has_news(self, mine: Plan, standing: Plan) -> bool:
        """Returns whether this worker has anything to say that the `standing` plan does not hold."""
        deadline = _least([mine.deadline, standing.deadline])
        # Another worker may be the slower one, so only a stretch that has become much too long here is news.
        is_slower = _TOO_LONG * mine.own_length < standing.own_length
        wants_to_stop = self._stopping.stop_request() != StopRequest(None, None)
        return (
            deadline != standing.deadline
            or is_slower
            or mine.has_bad_records
            or wants_to_stop
            or self._broadcast.has_news
            or self._program.is_stale
        )

    def share_variables(self) -> None:
        """Gives every worker the chief's weights and optimizer."""
        self._broadcast.mark_shared()
        self.after_turn()

    def refresh(self) -> None:
        """Follows a load of weights, from which layers may derive constants. All workers call this together."""
        with self._broadcast.not_watching():
            self._program.state.refresh()
        self._program.check_the_slots_again()
        if self.peers.anyone(self._program.is_stale):
            self._program.trace_again()


def _common(plans: list[Plan]) -> Plan:
    keys = {Key.from_message(key) for plan in plans for key in plan.keys}
    return Plan(
        deadline=_least(plan.deadline for plan in plans),
        batches_left=_least(plan.batches_left for plan in plans),
        keys=tuple(sorted(keys)),
        own_length=min(plan.own_length for plan in plans),
        has_bad_records=any(plan.has_bad_records for plan in plans),
    )


def _least(numbers: Iterable[int | None]) -> int | None:
    return min((number for number in numbers if number is not None), default=None)


def find_chief(peers: Rounds, is_chief: bool) -> int:
    """Returns the rank of the one worker that takes itself for the chief."""
    if peers.size == 1:
        return 0
    chiefs = [rank for rank, claim in enumerate(peers.exchange(bool(is_chief), "at the start")) if claim]
    if len(chiefs) != 1:
        raise ValueError(
            f"{len(chiefs)} of {peers.size} workers take themselves for the chief, and exactly one must. "
            "Set TF_CONFIG, or pass RunConfig(cluster_resolver=...) to make_strategy or select_hooks."
        )
    return chiefs[0]
