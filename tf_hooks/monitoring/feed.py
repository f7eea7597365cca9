"""`FeedFnHook`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tf_hooks.common import checks
from tf_hooks.core import fetches
from tf_hooks.core.hook import Hook, RunContext
from tf_hooks.core.session import Session


def variables_to_feed(session: Session, feeds: Any) -> list[tuple[Any, Any]]:
    """Returns each variable with its value, having checked all of the names."""
    if not isinstance(feeds or {}, Mapping):
        raise TypeError(f"A feed must be a dict from variables or their names to values. Received: {feeds!r}.")
    weights, pairs = session.state.weights, []
    for key, value in (feeds or {}).items():
        # A tf.Variable cannot be a key, but its ref() can.
        variable = key.deref() if hasattr(key, "deref") else key
        if key.__class__ is str and key == "learning_rate":
            variable = session.model.optimizer.learning_rate
        elif isinstance(key, str):
            variable = weights.get(weights.find(key.removesuffix(":0")) or "")
        if not fetches.is_variable(variable):
            raise ValueError(f"Cannot feed {key!r}: it is no variable. {checks.nearest(str(key), weights)}")
        pairs.append((variable, value))
    return pairs


class FeedFnHook(Hook):
    """Before each step, assigns what `feed_fn()` returns: values by variable, variable name or "learning_rate".

    ```python
    model.fit(x, y, callbacks=[tf_hooks.FeedFnHook(lambda: {"learning_rate": 0.003})])
    ```
    """

    # Before the hooks that look at the variables.
    run_order = -20

    def __init__(self, feed_fn: Callable[[], Mapping[Any, Any] | None]) -> None:
        super().__init__()
        self.feed_fn = checks.function("feed_fn", feed_fn)

    def before_run(self, run_context: RunContext) -> None:
        for variable, value in variables_to_feed(run_context.session, self.feed_fn()):
            variable.assign(value)
