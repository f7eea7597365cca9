"""Follows a change of the step in the middle of a run, as when a callback compiles the model anew."""

from __future__ import annotations

from tf_hooks.core.resume.saved_parts import SavedParts, Workers


def follow(run: SavedParts, sync: Workers) -> bool:
    """Builds the step again if it has changed, and returns whether it had. The global step carries on."""
    program = run.program
    if not program.adapter.has_changed():
        return False
    step = run.clock.step
    program.build_again()
    run.clock.count_with(program.adapter.counter(program.state, program.applied_optimizers), step)
    sync.watch_variables(anew=True)
    return True
