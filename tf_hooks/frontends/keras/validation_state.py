"""What the validation of a `fit` keeps from one epoch to the next: its shuffles, and the noise of its step."""

from __future__ import annotations

from typing import Any

import keras

from tf_hooks.core.api.session import Data
from tf_hooks.core.data.shuffles import Shuffles
from tf_hooks.core.tf_internals.pipelines import Pipeline
from tf_hooks.frontends.keras import model_adapter


class ValidationState:
    state_key = "keras.validation"

    def __init__(self, model: keras.Model, data: Data) -> None:
        self._model, self._pipeline = model, Pipeline(data)

    def get_state(self) -> dict[str, Any]:
        state = {
            "seed_counts": Shuffles.of(self._pipeline).read_counts(),
            "variables": [variable.numpy() for variable in self._pipeline.written_variables],
            "places": model_adapter.random_places_in_tests(self._model),
        }
        return state if any(state.values()) else {}

    def set_state(self, state: dict[str, Any]) -> None:
        Shuffles.of(self._pipeline).write_counts(state["seed_counts"])
        for variable, value in zip(self._pipeline.written_variables, state["variables"], strict=False):
            if variable.shape == getattr(value, "shape", ()):
                variable.assign(value)
        model_adapter.set_random_places_in_tests(self._model, state["places"])
