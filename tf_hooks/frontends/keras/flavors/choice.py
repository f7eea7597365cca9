"""The one place that chooses between Keras 3 and tf_keras."""

from __future__ import annotations

from typing import Any

from tf_hooks.core.tf_internals.private_names import check_tensorflow
from tf_hooks.frontends import keras_kinds
from tf_hooks.frontends.keras.flavors.keras2.flavor import TF_KERAS
from tf_hooks.frontends.keras.flavors.keras3.flavor import KERAS_3
from tf_hooks.frontends.keras.flavors.protocol import Flavor
from tf_hooks.frontends.keras.flavors.shared import support_checks


def flavor_of(thing: object) -> Flavor:
    """It goes by the object and not by the process, since a loop's state can hold objects of both."""
    return TF_KERAS if keras_kinds.is_keras2(thing) else KERAS_3


def check_stack(model: Any) -> None:
    """Refuses anything but a model of tf_keras, or of Keras 3 on the TensorFlow backend."""
    if not keras_kinds.is_model(model):
        raise TypeError(
            f"tf_hooks needs a Keras 3 model or one of tf_keras. Received a {type(model).__module__}."
            f"{type(model).__name__}. For anything else, write the step and use tf_hooks.MonitoredSession."
        )
    check_tensorflow()
    flavor_of(model).check_version()
    support_checks.check_strategy(model.distribute_strategy)
