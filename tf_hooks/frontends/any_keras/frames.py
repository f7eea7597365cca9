"""What the training thread's stack shows of Keras' work between two steps."""

from __future__ import annotations

import itertools
from types import FrameType

from tf_hooks.common import stacks
from tf_hooks.core.api.activity import Sighting
from tf_hooks.frontends.keras_base import kinds

_SAVES = ("save", "save_weights", "export")
_LOOPS = ("evaluate", "predict", "fit")


def read_stack(frames: list[FrameType]) -> Sighting:
    """Names the callback that is running, and follows a save or a loop of Keras' own that has been started."""
    seen, callback = Sighting("hooks"), ""
    for frame in itertools.takewhile(_is_inside_the_run, frames):
        module, function = stacks.module_of(frame), frame.f_code.co_name
        if not module.startswith(kinds.MODULES):
            continue
        if module.endswith((".callback_list", "src.callbacks")) and function.startswith(
            ("on_", "_call_batch_hook_helper")
        ):
            callback = _callback_in(frame) or callback
        elif module.endswith((".model", ".training")) and function in _SAVES:
            seen = Sighting("save")
        elif module.endswith((".trainer", ".training")) and function in _LOOPS and seen.mark is None:
            seen = Sighting("evaluation", mark=_position_in(frame))
    return seen._replace(place=callback)


def _callback_in(frame: FrameType) -> str:
    """tf_keras calls the batch methods by their names, from a helper."""
    variables = frame.f_locals
    if "callback" not in variables:
        return ""
    return f"{type(variables['callback']).__name__}.{variables.get('hook_name', frame.f_code.co_name)}"


def _is_inside_the_run(frame: FrameType) -> bool:
    return stacks.module_of(frame) != "tf_hooks.frontends.any_keras.fit"


def _position_in(loop: FrameType) -> tuple[object, ...]:
    variables = loop.f_locals
    return id(variables.get("epoch_iterator") or variables.get("data_handler")), *(
        variables.get(name) for name in ("epoch", "begin_step", "step")
    )
