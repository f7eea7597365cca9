"""What cannot be trained on parameter servers."""

from __future__ import annotations

from tf_hooks.core.api import pieces
from tf_hooks.core.api.state import Role
from tf_hooks.core.execution.step_program import StepProgram
from tf_hooks.core.step.step_clock import StepClock


def check(program: StepProgram, clock: StepClock) -> None:
    """Raises `ValueError` with the reason."""
    problem = _problem_of(program, clock)
    if problem is not None:
        raise ValueError(f"On parameter servers, {problem}")


def _problem_of(program: StepProgram, clock: StepClock) -> str | None:
    if program.adapter.settings.eager:
        return "workers run a traced step. Leave out run_eagerly, or debug on one machine."
    program.find_state()
    usage, entries = program.usage(), program.state.entries.values()
    if usage is not None and usage.calls_python:
        return (
            "a step cannot call tf.py_function or tf.numpy_function, since workers run no Python. Call it in the data."
        )
    if usage is not None and any("Dataset" in op or "Iterator" in op for op in usage.op_types):
        return (
            "a step cannot read a dataset of its own, as a top-k metric of retrieval does, since datasets stay on the "
            "chief. Compute that only in evaluation."
        )
    if any(entry.role is Role.ACCUMULATOR for entry in entries):
        return "workers would lose one another's sums. Leave out gradient_accumulation_steps, and use larger batches."
    if clock.counter is not None and clock.counter.may_refuse:
        return "one worker would change the loss scale during another's step. Use mixed_bfloat16, or a fixed scale."
    if any(entry.role is Role.AVERAGE and pieces.is_split(entry.copies[0]) for entry in entries):
        return "a moving average of a split table would move all its rows in each step. Leave out use_ema."
    return None
