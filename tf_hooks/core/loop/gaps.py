"""Says what a checkpoint cannot hold, at the first save and not at the resume, when it is too late."""

from __future__ import annotations

from tf_hooks.common import log
from tf_hooks.core.api import values
from tf_hooks.core.runtime.pipelines import Pipeline
from tf_hooks.core.runtime.resources import Usage
from tf_hooks.core.step.program import StepProgram

_INEXACT = "A resume will not give the same bits"


class Gaps:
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
        kept = {id(variable) for variable in self._program.state.input_variables.values()}
        lost = [one for one in self._pipeline.written_variables if id(values.copies(one)[0]) not in kept]
        if lost:
            log.warn(
                f"{_INEXACT}: the input changes the variable {', '.join(map(values.plain_name, lost))}, which no "
                "checkpoint holds. Pass the layer or the object that owns it to CheckpointSaverHook in state=."
            )
        usage = self._pipeline.usage
        if usage.random_ops:
            log.warn(
                f"The input draws from the tf.random op {', '.join(usage.random_ops)}, whose state cannot be saved. "
                "A resume will give the right records, but perhaps with other noise. For the same bits, use "
                "tf.random.stateless_* ops."
            )


def _warn_about_step(usage: Usage) -> None:
    if usage.random_ops:
        log.warn(
            f"{_INEXACT}: the step draws from the tf.random op {', '.join(usage.random_ops)}, whose state cannot be "
            "saved. Draw from a tf.random.Generator, or in Keras 3 from a keras.random.SeedGenerator. For the layers "
            "of tf_keras, call its backend.experimental.enable_tf_random_generator() before you build them."
        )
    if usage.writes_to_other_resources:
        log.warn(
            f"{_INEXACT}: the step has the op {', '.join(usage.writes_to_other_resources)}, whose state cannot be "
            "saved. Bring all data in through the input, and keep state in variables or in a MutableHashTable."
        )
