"""Calls the hooks of one run, phase by phase, and keeps their deadlines."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tf_hooks.cluster.run_config import RunConfig
from tf_hooks.common import log
from tf_hooks.core import naming
from tf_hooks.core.bridge import callbacks as keras_state
from tf_hooks.core.faults import Fault
from tf_hooks.core.hook import Hook, RunContext, RunValues, SessionRunArgs


def _setting(hook: Any, name: str, kind: type, default: Any) -> Any:
    """Returns a hook's attribute, which a mock around the hook answers with another mock."""
    value = getattr(hook, name, default)
    value = getattr(value, "_mock_wraps", value)
    return value if isinstance(value, kind) else default


class HookSet:
    """The hooks among a list of callbacks."""

    def __init__(self, callbacks: Iterable[Any], steps_per_execution: int) -> None:
        self.callbacks = list({id(callback): callback for callback in callbacks}.values())
        hooks = [callback for callback in self.callbacks if isinstance(callback, Hook)]
        self._hooks = sorted(hooks, key=lambda hook: _setting(hook, "run_order", int, 0))
        self._steps_per_execution = steps_per_execution
        #: The hook being called, to which a request for a stop is credited.
        self.current: Any = None
        self._begun: list[Hook] = []
        self._deadlines: dict[int, int] = {}
        #: The fetches of the hooks whose `before_run` awaits its `after_run`.
        self._open: dict[int, Any] = {}
        self._last_run: dict[int, int] = {}
        self._warned: set[int] = set()

    def _each(self) -> Iterator[tuple[int, Hook]]:
        for index, hook in enumerate(self._hooks):
            self.current = hook
            yield index, hook
        self.current = None

    def config(self) -> RunConfig | None:
        configs = (hook.given_config() for hook in self._hooks)
        return next((config for config in configs if isinstance(config, RunConfig)), None)

    def refuse_training_only(self, method: str) -> None:
        for hook in self._hooks:
            if _setting(hook, "training_only", bool, False):
                raise ValueError(f"{hook.__class__.__name__} only works in training. Pass it to fit, not to {method}.")

    def begin(self) -> None:
        for _, hook in self._each():
            self._begun.append(hook)
            hook.begin()

    def call(self, phase: str, *arguments: Any) -> None:
        for _, hook in self._each():
            getattr(hook, phase)(*arguments)

    def end(self, session: Any) -> None:
        for _, hook in self._each():
            hook.end(session)
            self._begun.remove(hook)

    def fail(self, error: BaseException) -> None:
        """Tells each hook that has begun and not ended; what they raise does not hide `error`."""
        while self._begun:
            self.current = self._begun.pop(0)
            try:
                self.current.on_error(error)
            except Exception as second:
                log.event(f"{self.current.__class__.__name__}.on_error raised {type(second).__name__}: {second}")

    def deadline(self, step: int) -> int | None:
        """Polls the hooks, and returns the earliest step that one must surround."""
        for index, hook in enumerate(self._hooks):
            if index in self._open or (wanted := hook.next_step(step)) is None:
                continue
            if type(wanted) is not int and not isinstance(wanted, numbers.Integral):
                raise TypeError(
                    f"{hook.__class__.__name__}.next_step must return an int or None. Received: {wanted!r}."
                )
            due = max(int(wanted), step + 1)
            self._deadlines[index] = min(due, self._deadlines.get(index, due))
        return min(self._deadlines.values(), default=None)

    def forget_deadlines(self) -> None:
        self._deadlines.clear()
        self._open.clear()

    @property
    def in_step(self) -> bool:
        return bool(self._open)

    def open(self, context: RunContext, step: int) -> list[Any]:
        """Calls `before_run` where `step` is due, once however many batches it takes, and returns the fetches."""
        for index, hook in self._each():
            if index not in self._open and self._deadlines.get(index, step + 1) <= step:
                request = hook.before_run(context)
                if request is not None and not isinstance(request, SessionRunArgs):
                    raise TypeError(
                        f"{hook.__class__.__name__}.before_run must return None or tf_hooks.SessionRunArgs(fetches). "
                        f"Received: {request!r}."
                    )
                self._open[index] = None if request is None else request.fetches
        return list(self._open.values())

    def close(self, context: RunContext, read: Callable[[Any], Any], fault: Fault | None, *, step_done: bool) -> None:
        """Calls `after_fault` if there was one, and `after_run` if the step is done."""
        results = {index: read(fetches) for index, fetches in self._open.items()} if step_done else {}
        for index, hook in self._each():
            if fault is not None:
                hook.after_fault(context, fault)
            if index in results and index in self._open:
                del self._open[index], self._deadlines[index]
                hook.after_run(context, RunValues(results[index]))
                self._warn_if_every_step(index, context.step)

    def _warn_if_every_step(self, index: int, step: int) -> None:
        previous, self._last_run[index] = self._last_run.get(index), step
        if self._steps_per_execution == 1 or previous != step - 1 or index in self._warned:
            return
        if (wanted := self._hooks[index].next_step(step)) is not None and wanted <= step + 1:
            self._deadlines[index] = step + 1
            self._warned.add(index)
            log.warn(
                f"{self._hooks[index].__class__.__name__} asks for control on every step, so "
                f"steps_per_execution={self._steps_per_execution} has no effect. "
                "Give it every_n_steps, or override next_step."
            )

    def _stateful(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for callback in self.callbacks:
            is_hook = isinstance(callback, Hook)
            key = _setting(callback, "state_key", str, "Hook") if is_hook else keras_state.state_key(callback)
            if key is not None:
                found[naming.unique(key, found)] = callback
        return found

    def get_state(self) -> dict[str, Any]:
        states = {
            key: callback.get_state() if isinstance(callback, Hook) else keras_state.get_state(callback)
            for key, callback in self._stateful().items()
        }
        return {key: state for key, state in states.items() if isinstance(state, dict) and state}

    def set_state(self, states: dict[str, Any]) -> None:
        for key, callback in self._stateful().items():
            if key in states and isinstance(callback, Hook):
                callback.set_state(states[key])
            elif key in states:
                keras_state.set_state(callback, states[key])
