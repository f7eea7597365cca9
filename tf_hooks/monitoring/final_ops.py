"""`FinalOpsHook`."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tf_hooks.core.api import fetches
from tf_hooks.core.api.session import Session
from tf_hooks.core.api.values import Nest, is_layer, is_metric, to_numpy
from tf_hooks.frontends.hook import Hook
from tf_hooks.monitoring.feed_fn import variables_to_feed


def _is_function(leaf: Any) -> bool:
    return callable(leaf) and not (is_layer(leaf) or is_metric(leaf))


class FinalOpsHook(Hook):
    """Keeps the values that fetches have at the end of the run.

    ```python
    hook = tf_hooks.FinalOpsHook({"step": "global_step", "accuracy": "accuracy"})
    model.fit(x, y, callbacks=[hook])
    print(hook.final_ops_values)
    ```

    Args:
        final_ops: Any nest of fetches, and of functions without arguments.
        final_ops_feed_dict: Values that variables hold meanwhile, as for `FeedFnHook`.

    Attributes:
        final_ops_values: The same nest, with the values; None until a run has ended. A value is None where it needs a
            step and none ran.

    Raises:
        ValueError: As the run starts, if there is no such fetch or variable.
    """

    def __init__(self, final_ops: Nest, final_ops_feed_dict: Mapping[Any, Any] | None = None) -> None:
        super().__init__()
        self._final_ops = final_ops
        self._fetches = [None if _is_function(leaf) else leaf for leaf in tf.nest.flatten(final_ops)]
        for fetch in self._fetches:
            if fetch is not None:
                fetches.checked("Each of final_ops", fetch)
        self._feeds = final_ops_feed_dict
        self.final_ops_values: Any = None

    def after_create_session(self, session: Session, coord: Session) -> None:
        self.final_ops_values = None
        session.check(self._fetches)
        variables_to_feed(session, self._feeds)

    def end(self, session: Session) -> None:
        with contextlib.ExitStack() as stack:
            for variable, value in variables_to_feed(session, self._feeds):
                stack.callback(variable.assign, variable.numpy())
                variable.assign(value)
            possible = [fetch if session.can_run(fetch) else None for fetch in self._fetches]
            values = session.run(possible, again=bool(self._feeds))
            for index, leaf in enumerate(tf.nest.flatten(self._final_ops)):
                if _is_function(leaf):
                    values[index] = tf.nest.map_structure(to_numpy, leaf())
        self.final_ops_values = tf.nest.pack_sequence_as(self._final_ops, values)
