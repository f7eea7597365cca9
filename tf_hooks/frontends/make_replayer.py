"""`make_replayer`."""

from __future__ import annotations

import keras
import tensorflow as tf

from tf_hooks.core.api import values
from tf_hooks.core.api.replayer import Replayer
from tf_hooks.core.api.values import Nest
from tf_hooks.core.execution.eager_replay import EagerReplayer
from tf_hooks.frontends.keras import model_adapter
from tf_hooks.frontends.keras.flavors.choice import check_stack, flavor_of
from tf_hooks.frontends.loop.monitored_session import MonitoredSession


def make_replayer(target: keras.Model | MonitoredSession, batch: Nest) -> Replayer:
    """Returns a `Replayer` outside any run.

    ```python
    replayer = tf_hooks.make_replayer(model, (x[:8], y[:8]))
    assert "optimizer/hidden/kernel/momentum" in replayer.state.entries
    ```

    Args:
        target: A compiled model, or a `MonitoredSession` that has not been entered.
        batch: An example of the batches. The variables that the step needs for it are made.

    Raises:
        ValueError: If the model is not compiled, or is on several replicas.
    """
    spec = tf.data.Dataset.from_tensors(tf.nest.map_structure(values.as_tensor, batch)).element_spec
    if isinstance(target, MonitoredSession):
        program = target.new_program(spec)
    else:
        check_stack(target)
        if not flavor_of(target).models.is_compiled(target):
            raise ValueError("A replay needs the model compiled as in the run.")
        program = model_adapter.program_of(target, "train", spec)
    if program.adapter.subject.strategy.num_replicas_in_sync > 1:
        raise ValueError("A replay needs the model compiled as in the run, and built outside any strategy.")
    program.build()
    return EagerReplayer(program)
