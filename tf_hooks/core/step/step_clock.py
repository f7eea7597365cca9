"""The global step, counted on the host."""

from __future__ import annotations

from tf_hooks.core.state.subject import Memo
from tf_hooks.core.step.step_adapter import Counter


class StepClock:
    """Counts applied batches, and reads the device only when loss scaling may have refused some.

    Args:
        counter: The optimizer whose updates are the steps. With None, each batch is one.
        memo: Where a count that no optimizer holds outlives the run.
    """

    def __init__(self, counter: Counter | None, memo: Memo) -> None:
        self._memo = memo
        self._exact = True
        #: Never below the true count.
        self.calls = 0
        self._use(counter)
        self.reread()

    def _use(self, counter: Counter | None) -> None:
        self.counter = counter
        self._may_refuse = counter is not None and counter.may_refuse
        self.calls_per_step = 1 if counter is None else counter.calls_per_step

    def count_with(self, counter: Counter | None, step: int) -> None:
        """Goes on from `step` with another optimizer."""
        self._memo.own_step_count = None
        self._use(counter)
        self.start_at(step)

    @property
    def exact_calls(self) -> int:
        if not self._exact:
            self.reread()
        return self.calls

    @property
    def step(self) -> int:
        return self.exact_calls // self.calls_per_step

    @property
    def highest_possible_step(self) -> int:
        return self.calls // self.calls_per_step

    def advance(self, calls: int) -> None:
        self.set(self.calls + calls)
        self._exact = not self._may_refuse

    def set(self, calls: int) -> None:
        self.calls = calls
        if self.counter is None:
            self._memo.own_step_count = calls

    def start_at(self, step: int) -> None:
        """Makes `step` the global step, and leaves the optimizer's own count as it is."""
        if self.counter is None:
            self.set(step)
        else:
            self._memo.step_offset = step - self.counter.read() // self.calls_per_step
        self.reread()

    def correct_the_counter(self) -> None:
        """Has the optimizer's count follow the clock's, after a batch has been applied twice."""
        if self.counter is not None:
            self.counter.write(self.calls - self._memo.step_offset * self.calls_per_step)

    def reread(self) -> None:
        if self.counter is None:
            self.set(self.calls if self._memo.own_step_count is None else self._memo.own_step_count)
        else:
            self.calls = self.counter.read() + self._memo.step_offset * self.calls_per_step
        self._exact = True
