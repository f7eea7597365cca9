"""`FeedFnHook`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tf_hooks.common import checks
from tf_hooks.core.api.hook_base import RunContext
from tf_hooks.core.api.session import Session
from tf_hooks.core.api.values import Foreign, is_variable
from tf_hooks.frontends.hook import Hook


def variables_to_feed(session: Session, feeds: Any) -> list[tuple[Any, Any]]:
    """Returns each variable with its value, having checked all of the names."""
    items = list(feeds.items()) if isinstance(feeds, Mapping) else feeds or []
    if not (isinstance(items, (list, tuple)) and all(isinstance(item, tuple) and len(item) == 2 for item in items)):
        raise TypeError(
            f"A feed must be a dict of values by name, or a list of (variable, value). Received: {feeds!r}."
        )
    weights, pairs = session.state.weights, []
    for key, value in items:
        # A tf.Variable cannot be a key, but its ref() can.
        variable: Foreign = key.deref() if hasattr(key, "deref") else key
        if isinstance(key, str) and key == "learning_rate":
            variable = _main_optimizer(session).learning_rate
            if not is_variable(variable):
                raise ValueError('Cannot feed "learning_rate": it follows a schedule. Give the optimizer a number.')
        elif isinstance(key, str):
            name = weights.find(key.removesuffix(":0"))
            variable = None if name is None else weights[name]
        if not is_variable(variable):
            raise ValueError(f"Cannot feed {key!r}: it is no variable. {checks.nearest(str(key), weights)}")
        pairs.append((variable, value))
    return pairs


def _main_optimizer(session: Session) -> Foreign:
    optimizers = session.state.optimizers
    if "optimizer" not in optimizers:
        raise ValueError(
            f'Cannot feed "learning_rate": the run has no main optimizer. It has {list(optimizers)}. '
            "Feed the variable itself, as in [(optimizer.learning_rate, 0.01)]."
        )
    return optimizers["optimizer"]


class FeedFnHook(Hook):
    """Assigns variables before each step.

    ```python
    model.fit(x, y, callbacks=[tf_hooks.FeedFnHook(lambda: {"learning_rate": 0.003})])
    ```

    Args:
        feed_fn: Returns a dict of values by a variable's name or by "learning_rate". Variables themselves cannot be
            keys, so give those as a list of `(variable, value)`, or by their `ref()`. None feeds nothing.

    Raises:
        TypeError: If `feed_fn` is no function. During the run, if it returns anything else.
        ValueError: During the run, if a name is no variable's.
    """

    # Before the hooks that look at the variables.
    run_order = -20

    def __init__(self, feed_fn: Callable[[], Any]) -> None:
        super().__init__()
        self.feed_fn = checks.function("feed_fn", feed_fn)

    def before_run(self, run_context: RunContext) -> None:
        for variable, value in variables_to_feed(run_context.session, self.feed_fn()):
            variable.assign(value)
