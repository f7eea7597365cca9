"""What `train_and_evaluate` is to train and evaluate."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from keras.callbacks import Callback

from tf_hooks.common import checks
from tf_hooks.core.api.hook_base import listed
from tf_hooks.core.api.session import Data, checked_data
from tf_hooks.evaluation.exporter_set import checked_exporters
from tf_hooks.evaluation.exporters import Exporter
from tf_hooks.frontends import keras_kinds
from tf_hooks.frontends.hook import Hook

_THROTTLE_SECS = checks.Default(600)


def _data_from(data: Data, input_fn: Data) -> Data:
    """`input_fn` is Estimator's name for it."""
    if data is not None and input_fn is not None:
        raise ValueError("data and input_fn are two names for one argument. Give only one of them.")
    return checked_data(input_fn if data is None else data)


class TrainSpec:
    """What `train_and_evaluate` is to train on, and for how long.

    ```python
    tf_hooks.TrainSpec((x, y), max_steps=1000, batch_size=16)
    ```

    Args:
        data: What `fit` takes, a tuple of arrays, or a function that returns either.
        max_steps: The last global step. With no `epochs`, the data is gone through as often as that takes, but a
            generator only once.
        hooks: Hooks and Keras callbacks, beside the standard ones.
        input_fn: Estimator's name for `data`.
        **fit_kwargs: Further arguments of `fit`.

    Raises:
        TypeError: If there is no data.
        ValueError: If both `data` and `input_fn` are given.
    """

    def __init__(
        self,
        data: Data = None,
        max_steps: int | None = None,
        hooks: Iterable[Callback] = (),
        *,
        input_fn: Data = None,
        **fit_kwargs: Any,
    ) -> None:
        self.data = _data_from(data, input_fn)
        self.max_steps = checks.optional_integer("max_steps", max_steps)
        self.hooks = listed("hooks", hooks, keras_kinds.callbacks())
        self.hooks += listed("callbacks", fit_kwargs.pop("callbacks", ()), keras_kinds.callbacks())
        self.fit_kwargs = fit_kwargs


class EvalSpec:
    """What `train_and_evaluate` is to evaluate on, and what it does with the results.

    ```python
    tf_hooks.EvalSpec((x, y), steps=None, exporters=[tf_hooks.BestExporter()])
    ```

    Args:
        data: What `evaluate` takes, a tuple of arrays, or a function that returns either.
        steps: The most batches in one evaluation. None takes all.
        name: The results go to `eval_<name>`, and not to `eval`.
        hooks: Hooks that see each batch of an evaluation.
        exporters: Are offered each result.
        start_delay_secs: How long the evaluator task waits at its start.
        throttle_secs: The least time between two evaluations; 600 by default. A job that runs alone is throttled
            only if you pass a value.
        timeout_secs: The evaluator task ends once no new checkpoint has come for this long.
        every_checkpoint: Whether to evaluate each checkpoint, in order and with no throttle. The trainer then deletes
            none that the evaluator task has yet to come to.
        input_fn: Estimator's name for `data`.

    Raises:
        TypeError: If there is no data.
        ValueError: If both `data` and `input_fn` are given, two exporters have one name, or `every_checkpoint` comes
            with `throttle_secs`.
    """

    def __init__(
        self,
        data: Data = None,
        steps: int | None = 100,
        name: str | None = None,
        hooks: Iterable[Hook] = (),
        exporters: Iterable[Exporter] = (),
        start_delay_secs: float = 0,
        throttle_secs: float = _THROTTLE_SECS,
        timeout_secs: float | None = None,
        *,
        every_checkpoint: bool = False,
        input_fn: Data = None,
    ) -> None:
        self.data = _data_from(data, input_fn)
        self.steps = checks.optional_integer("steps", steps)
        self.name = None if name is None else checks.folder_name("name", name)
        self.hooks = listed("hooks", hooks, Hook)
        self.exporters = checked_exporters(exporters)
        self.start_delay_secs = checks.number("start_delay_secs", start_delay_secs)
        self.throttle_secs = checks.number("throttle_secs", throttle_secs)
        self.throttle_secs_alone = 0.0 if throttle_secs is _THROTTLE_SECS else self.throttle_secs
        if every_checkpoint not in (True, False):
            raise TypeError(f"every_checkpoint must be True or False. Received: {every_checkpoint=}.")
        if every_checkpoint and self.throttle_secs_alone:
            raise ValueError(f"every_checkpoint=True leaves no room for throttle_secs={throttle_secs}. Give only one.")
        self.every_checkpoint = every_checkpoint
        if every_checkpoint:
            self.throttle_secs = 0.0
        self.timeout_secs = checks.optional_number("timeout_secs", timeout_secs)
