"""Calls the hooks of one run, phase by phase, and keeps their deadlines."""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, Literal

from tf_hooks.cluster.run_config import RunConfig
from tf_hooks.common import codec, log
from tf_hooks.common.unique_names import unique
from tf_hooks.core.api.faults import Fault
from tf_hooks.core.api.hook_base import HookBase, RunContext, RunValues, SessionRunArgs, Traits
from tf_hooks.core.api.session import Session
from tf_hooks.core.api.values import Foreign, Nest
from tf_hooks.core.resume import callback_attributes
from tf_hooks.core.resume.saved_parts import Stateful

Phase = Literal[
    "describe_run",
    "initialize_state",
    "after_create_session",
    "after_fault",
    "after_epoch",
    "before_stop",
    "with_final_weights",
]


@dataclasses.dataclass(eq=False)
class _Member:
    hook: HookBase
    traits: Traits
    #: The step that it must surround next.
    deadline: int | None = None
    #: What `before_run` asked for, until `after_run` has had it.
    request: SessionRunArgs | None = None
    last_run: int | None = None
    warned: bool = False

    @property
    def name(self) -> str:
        return self.hook.__class__.__name__


class HookSet:
    """The hooks of a run.

    Args:
        hooks: In the user's order. One that is there twice is called once.
        model: What they get as their `model`.
        steps_per_execution: The longest stretch, which a hook that is always due defeats.
        others: More things whose state is saved with the hooks'.
    """

    def __init__(
        self, hooks: Iterable[HookBase], model: Foreign, steps_per_execution: int, others: Iterable[Stateful] = ()
    ) -> None:
        distinct = {id(hook): hook for hook in hooks}.values()
        self._as_listed = [_Member(hook, _enlist(hook, model)) for hook in distinct]
        self._members = sorted(self._as_listed, key=lambda member: member.traits.run_order)
        self._others = list(others)
        self._steps_per_execution = steps_per_execution
        self._begun: list[_Member] = []
        #: The hook being called, to which a request for a stop is credited.
        self.current: HookBase | None = None

    def _each(self) -> Iterator[_Member]:
        for member in self._members:
            self.current = member.hook
            yield member
        self.current = None

    def config(self) -> RunConfig | None:
        """Returns the first config that came with a hook."""
        for member in self._members:
            if member.traits.config is not None:
                return member.traits.config
        return None

    def refuse_training_only(self, where: str) -> None:
        for member in self._members:
            if member.traits.training_only:
                raise ValueError(f"{member.name} only works in training. Pass it to fit, not to {where}.")

    # The phases of the run.

    def begin(self) -> None:
        for member in self._each():
            self._begun.append(member)
            member.hook.begin()
        # A hook sees the batches, so its lists and arrays may hold records.
        for hook in filter(_leaves_its_state_to_us, (member.hook for member in self._as_listed)):
            key = f"{type(hook).__name__}.attributes"
            self._others.append(
                callback_attributes.PlainAttributes(hook, key, lambda _, value: callback_attributes.is_scalar(value))
            )

    def call(self, phase: Phase, *arguments: object) -> None:
        for member in self._each():
            getattr(member.hook, phase)(*arguments)

    def end(self, session: Session) -> None:
        for member in self._each():
            member.hook.end(session)
            self._begun.remove(member)

    def fail(self, error: BaseException, *, last: HookBase | None = None) -> None:
        """Tells each hook that has begun and not ended; what they raise does not hide `error`.

        Args:
            error: What has ended the run.
            last: One that may be stuck, and must not keep the others waiting.
        """
        self._begun.sort(key=lambda member: (member.hook is last, not member.traits.saves_on_error))
        while self._begun:
            member = self._begun.pop(0)
            self.current = member.hook
            try:
                member.hook.on_error(error)
            except Exception as second:
                log.event(f"{member.name}.on_error raised {type(second).__name__}: {second}")
        self.current = None

    # The phases of a step.

    def deadline(self, step: int) -> int | None:
        """Polls the hooks, and returns the earliest step that one must surround."""
        earliest = None
        for member in self._each():
            if member.request is None:
                self._poll(member, step)
            if member.deadline is not None and (earliest is None or member.deadline < earliest):
                earliest = member.deadline
        return earliest

    def _poll(self, member: _Member, step: int) -> None:
        wanted = member.hook.next_step(step)
        if wanted is None:
            return
        if type(wanted) is not int and not isinstance(wanted, numbers.Integral):
            raise TypeError(f"{member.name}.next_step must return an int or None. Received: {wanted!r}.")
        due = max(int(wanted), step + 1)
        if member.deadline is None or due < member.deadline:
            member.deadline = due

    def forget_deadlines(self) -> None:
        for member in self._members:
            member.deadline = member.request = None

    @property
    def all_can_wait(self) -> bool:
        return all(member.traits.can_wait for member in self._members)

    @property
    def any_surrounds_input(self) -> bool:
        return any(member.traits.surrounds_input for member in self._members)

    def open(self, context: RunContext, step: int, *, before_input: bool = False) -> list[Nest]:
        """Calls `before_run` where `step` is due, once however many batches it takes, and returns the fetches."""
        for member in self._each():
            if before_input and not member.traits.surrounds_input:
                continue
            if member.request is not None or member.deadline is None or member.deadline > step:
                continue
            request = member.hook.before_run(context)
            if request is not None and not isinstance(request, SessionRunArgs):
                raise TypeError(
                    f"{member.name}.before_run must return None or tf_hooks.SessionRunArgs(fetches). "
                    f"Received: {request!r}."
                )
            member.request = request or SessionRunArgs(None)
        return [member.request.fetches for member in self._members if member.request is not None]

    def close(self, context: RunContext, read: Callable[[Nest], Nest], fault: Fault | None, *, step_done: bool) -> None:
        """Calls `after_fault` if there was one, and `after_run` if the step is done.

        Args:
            context: What the hooks get.
            read: Returns the values of fetches. All are read before any hook can change them.
            fault: What was wrong with the batch.
            step_done: False while the step that is due needs more batches.
        """
        results = {}
        if step_done:
            results = {member: read(member.request.fetches) for member in self._members if member.request is not None}
        for member in self._each():
            if fault is not None:
                member.hook.after_fault(context, fault)
            # A rollback in after_fault withdraws the requests.
            if member in results and member.request is not None:
                member.deadline = member.request = None
                member.hook.after_run(context, RunValues(results[member]))
                self._warn_if_every_step(member, context.step)

    def _warn_if_every_step(self, member: _Member, step: int) -> None:
        previous, member.last_run = member.last_run, step
        if self._steps_per_execution == 1 or previous != step - 1 or member.warned:
            return
        self._poll(member, step)
        if member.deadline == step + 1:
            member.warned = True
            log.warn(
                f"{member.name} asks for control on every step, so "
                f"steps_per_execution={self._steps_per_execution} has no effect. "
                "Give it every_n_steps, or override next_step."
            )

    # State.

    def _stateful(self) -> dict[str, HookBase | Stateful]:
        found: dict[str, HookBase | Stateful] = {}
        for member in self._as_listed:
            # A hook may set its key as late as in `begin`. A proxy may not show it.
            key = member.hook.state_key
            found[unique(key if isinstance(key, str) else member.traits.state_key, found)] = member.hook
        for other in self._others:
            found[unique(other.state_key, found)] = other
        return found

    def get_state(self) -> dict[str, dict[str, Any]]:
        states = {key: owner.get_state() for key, owner in self._stateful().items()}
        return {key: state for key, state in states.items() if isinstance(state, dict) and state}

    def set_state(
        self, states: dict[str, dict[str, Any]], *, by_class_alone: bool = False, changed: Collection[str] = ()
    ) -> None:
        """
        Args:
            states: What `get_state` gave.
            by_class_alone: Whether they are from before a hook's key could tell it from others of its class.
            changed: The parts of the run that are others now. What compares results on those starts afresh.
        """
        taken: list[str] = []
        for key, owner in self._stateful().items():
            if by_class_alone and key not in states:
                key = unique(key.partition(":")[0], taken)
            taken.append(key)
            is_outdated = isinstance(owner, callback_attributes.PlainAttributes) and owner.judges_by in changed
            if key in states and not is_outdated:
                owner.set_state(states[key])

    @contextlib.contextmanager
    def state_preserved(self) -> Iterator[None]:
        """Gives back their state to those whose state has changed in the block."""
        before = {key: codec.dumps(state) for key, state in self.get_state().items()}
        yield
        now = {key: codec.dumps(state) for key, state in self.get_state().items()}
        self.set_state({key: codec.loads(text) for key, text in before.items() if now.get(key) != text})


def _leaves_its_state_to_us(hook: HookBase) -> bool:
    """Returns whether it is a hook of the user's that has no `get_state`, and is made from no built-in one."""
    bases = type(hook).__mro__
    ours = [base.__name__ for base in bases if base.__module__.startswith("tf_hooks.") and issubclass(base, HookBase)]
    is_plain = getattr(hook.get_state, "__func__", None) is HookBase.get_state
    return is_plain and HookBase in bases and set(ours) <= {"Hook", "HookBase"}


def _enlist(hook: HookBase, model: Foreign) -> Traits:
    traits = hook._enlist(hook, model)
    # A stand-in with no hook behind it answers anything.
    return traits if isinstance(traits, Traits) else Traits()
