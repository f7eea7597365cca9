"""Variables held in the host's memory, to go back to."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tf_hooks.core.api.state import Role, Values
from tf_hooks.core.resume.saved_parts import SavedParts, Workers


class _Held(NamedTuple):
    values: Values
    calls: int
    epoch: int
    spikes: np.ndarray | None


class Rollbacks:
    """Any one worker can have all of them hold their variables, or go back. Each then calls `on_return`."""

    def __init__(self, run: SavedParts, sync: Workers, on_return: Callable[[], None]) -> None:
        self._run, self._state = run, run.program.state
        self._sync, self._on_return = sync, on_return
        self._held: dict[str, _Held] = {}
        sync.peers.offer("hold", self._hold)
        sync.peers.offer("return_to", self._return_to)

    def close(self) -> None:
        self._held.clear()

    def hold(self, tag: str) -> None:
        self._sync.peers.call("hold", tag)

    def return_to(self, tag: str) -> None:
        if tag not in self._held:
            raise RuntimeError(f"Nothing is held under {tag!r}. Call hold first, and return_to while the run lasts.")
        self._sync.peers.call("return_to", tag)

    def take_in_late_variables(self) -> None:
        for held in self._held.values():
            held.values.update({**self._state.snapshot_on_the_host(), **held.values})

    def hold_anew(self) -> None:
        """Follows a change of the step, back over which there is no way."""
        for tag in self._held:
            self._hold(tag)

    def _hold(self, tag: str) -> None:
        run = self._run
        run.program.find_state()
        values = self._state.snapshot_on_the_host()
        self._held[tag] = _Held(values, run.clock.exact_calls, run.cursor.epoch, run.program.spike_memory.read())

    def _return_to(self, tag: str) -> None:
        held, clock = self._held[tag], self._run.clock
        # The learning rate is a setting: whoever lowered it since, perhaps because of the fault, meant it.
        entries = self._state.entries
        names = [name for name in held.values if name in entries and entries[name].role is not Role.LEARNING_RATE]
        self._state.restore({name: held.values[name] for name in names})
        self._on_return()
        self._sync.refresh()
        if held.epoch != self._run.cursor.epoch:
            self._state.subject.reset_metrics()
        clock.set(held.calls)
        self._run.program.spike_memory.write(held.spikes)
        self._run.hooks.forget_deadlines()
        self._run.executor.forget_steps_after(clock.step)
