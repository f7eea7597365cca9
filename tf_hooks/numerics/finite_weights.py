"""The check of the weights that `standard_hooks` makes beside each log line."""

from __future__ import annotations

from tf_hooks.core.api.cadence import SecondOrStepTimer, Timed
from tf_hooks.core.api.finite_state import FiniteCheck, NotFiniteError
from tf_hooks.core.api.hook_base import RunContext, RunValues
from tf_hooks.core.api.pieces import InPieces
from tf_hooks.core.api.session import Session
from tf_hooks.frontends.hook import Hook
from tf_hooks.numerics.nan_hook import CHECK_ORDER

_KINDS = ("weight", "optimizer", "state")


class FiniteWeightsHook(Timed, Hook):
    """The loss can stay finite while the weights are not, as it does behind a ReLU.

    Args:
        every_n_steps: The steps between two checks. With None it checks only at the end.
    """

    run_order = CHECK_ORDER
    training_only = True

    def __init__(self, every_n_steps: int | None) -> None:
        super().__init__(SecondOrStepTimer(every_steps=every_n_steps) if every_n_steps else None)

    def after_create_session(self, session: Session, coord: Session) -> None:
        self._finite = FiniteCheck()
        self._finite.accept(session.state)

    def after_run(self, run_context: RunContext, run_values: RunValues) -> None:
        self._triggered(run_context.step)
        self._check(run_context.session, with_split_tables=False)

    def before_stop(self, session: Session) -> None:
        self._check(session, with_split_tables=True)

    def _check(self, session: Session, *, with_split_tables: bool) -> None:
        """To read a split table would take as long as many steps. Each save checks it."""
        state = session.state
        written = {name: parts for name, parts in state.snapshot(_KINDS).items() if state.step_writes(name)}
        if not with_split_tables:
            written = {name: parts for name, parts in written.items() if not isinstance(parts[0], InPieces)}
        problem = self._finite.problem(state, written)
        if problem is not None:
            raise NotFiniteError(problem, session.global_step)
