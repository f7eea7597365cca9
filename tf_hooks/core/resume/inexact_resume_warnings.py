"""Says what a checkpoint cannot hold, at the first save and not at the resume, when it is too late."""

from __future__ import annotations

from tf_hooks.common import log
from tf_hooks.common.unique_names import few_of
from tf_hooks.core.execution.step_program import StepProgram
from tf_hooks.core.tf_internals.pipelines import Pipeline
from tf_hooks.core.tf_internals.resources import Usage
from tf_hooks.core.tf_internals.seed_generators import UNSEEDED

_INEXACT = "A resume will not give the same bits"


class InexactResumeWarnings:
    def __init__(self, program: StepProgram, pipeline: Pipeline) -> None:
        self._program = program
        self._pipeline = pipeline
        self._input_checked = self._step_checked = False

    def warn_once(self) -> None:
        """What an eager step uses is known only once it has run."""
        if not self._input_checked:
            self._input_checked = True
            self._warn_about_input()
        if not self._step_checked:
            usage = self._program.usage()
            if usage is not None:
                self._step_checked = True
                _warn_about_step(usage)

    def _warn_about_input(self) -> None:
        if any(seeds == UNSEEDED for _, seeds in self._pipeline.splits().shuffles):
            log.warn(
                "The data is split by take or skip after a shuffle with no seed. A restart would split it otherwise, "
                "and validate on rows that it has trained on. Give that shuffle a seed."
            )
        racing = self._program.state.subject.names_of_owners(self._pipeline.variables_written_in_parallel)
        racing += [f"the tf.random op {op}" for op in self._pipeline.seeded_ops_in_parallel]
        if racing:
            log.warn(
                f"A parallel map draws for {few_of(racing)} in any order, so no two runs have the same bits, resumed "
                "or not. Each row is still used once. For the same bits, leave out num_parallel_calls."
            )


def _warn_about_step(usage: Usage) -> None:
    if usage.random_ops:
        log.warn(
            f"{_INEXACT}: the step draws from the tf.random op {', '.join(usage.random_ops)}, whose state cannot be "
            "saved here. Draw from a tf.random.Generator, or in Keras 3 from a keras.random.SeedGenerator."
        )
    if usage.writes_to_other_resources:
        log.warn(
            f"{_INEXACT}: the step has the op {', '.join(usage.writes_to_other_resources)}, whose state cannot be "
            "saved. Bring all data in through the input, and keep state in variables or in a MutableHashTable."
        )
