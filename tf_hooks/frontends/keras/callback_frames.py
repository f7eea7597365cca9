"""What the training thread's stack shows of Keras' work between two steps."""

from __future__ import annotations

import itertools
from types import FrameType

from tf_hooks.common import stacks
from tf_hooks.core.api.activity import Sighting
from tf_hooks.frontends import keras_kinds

_SAVES = ("save", "save_weights", "export")
_LOOPS = ("evaluate", "predict", "fit", "test_on_batch", "predict_on_batch", "train_on_batch")


def read_stack(frames: list[FrameType]) -> Sighting:
    """Names the callback that is running, and follows a save or a loop of Keras' own that has been started."""
    seen, callback = Sighting("hooks"), ""
    for depth, frame in enumerate(itertools.takewhile(_is_inside_the_run, frames)):
        module, function = stacks.module_of(frame), frame.f_code.co_name
        if not module.startswith(keras_kinds.MODULES):
            continue
        if module.endswith((".callback_list", "src.callbacks")) and function.startswith(
            ("on_", "_call_batch_hook_helper")
        ):
            callback = _callback_in(frame) or callback
        elif module.endswith((".model", ".training")) and function in _SAVES:
            seen = Sighting("save")
        elif module.endswith((".trainer", ".training")) and function in _LOOPS and seen.kind != "evaluation":
            # The loop makes new calls for each batch, and none while it is stuck.
            has_moved_on = depth > 0 and stacks.is_seen_for_the_first_time(frames[depth - 1])
            seen = Sighting("evaluation", mark=object() if has_moved_on else None)
    return seen._replace(place=callback)


def _callback_in(frame: FrameType) -> str:
    """tf_keras calls the batch methods by their names, from a helper."""
    variables = stacks.locals_of(frame)
    if "callback" not in variables:
        return ""
    return f"{type(variables['callback']).__name__}.{variables.get('hook_name', frame.f_code.co_name)}"


def _is_inside_the_run(frame: FrameType) -> bool:
    return stacks.module_of(frame) != "tf_hooks.frontends.keras.fit"
