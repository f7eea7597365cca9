"""How long a stretch may be, where the run is free to choose."""

from __future__ import annotations

from tf_hooks.core.execution.step_executor import StepExecutor
from tf_hooks.core.execution.step_program import StepProgram

#: A stretch of the run's own lasts about this long, which keeps hooks that go by the clock prompt.
STRETCH_SECS = 0.1
# The loop takes about as long to build as the first step, so it waits until the job has shown that it is under way,
# and a worker that is alone does without it for a few batches more.
WARM_UP_BATCHES, _WORTH_BATCHES = 20, 200
# Where fewer steps than this fit in a stretch, what the host does between two steps hardly counts.
_SHORTEST = 8
_LONGEST = 1000


class StretchLength:
    """A step gives the same bits in a stretch of any length, and between two stretches the host has work to do.

    So where nothing needs to see each batch, the run chooses stretches longer than `steps_per_execution`.

    Args:
        program: The step.
        executor: What runs it.
        is_alone: Whether there are no other workers. With others, a loop pays at any length, as it needs no round.
    """

    def __init__(self, program: StepProgram, executor: StepExecutor, *, is_alone: bool) -> None:
        self._program, self._executor, self._is_alone = program, executor, is_alone
        self._step_secs: float | None = None

    def note(self, batches: int, secs: float) -> None:
        """Takes in a stretch. A slower one counts by degrees, since it may have paid for a trace."""
        if batches:
            step_secs = secs / batches
            self._step_secs = min(step_secs, 2 * (self._step_secs or step_secs))

    def length(self, batches_to_come: int | None) -> int:
        """Returns the length of stretch that this worker would like; 0 for none of its own."""
        program = self._program
        if self._executor.limits_its_stretches:
            return _LONGEST
        if self._step_secs is None or program.adapter.settings.eager or not self._executor.suits_a_loop:
            return 0
        length = max(1, min(_LONGEST, int(STRETCH_SECS / max(self._step_secs, 1e-6))))
        if self._is_alone and length < _SHORTEST:
            return 0
        if not program.has_a_loop:
            is_nearly_over = self._is_alone and batches_to_come is not None and batches_to_come < _WORTH_BATCHES
            if program.single_batches < WARM_UP_BATCHES or is_nearly_over:
                return 0
        usage = program.usage()
        # Each function has generators of its own for those, so the draws would depend on the clock.
        return 0 if usage is None or usage.random_ops else length
