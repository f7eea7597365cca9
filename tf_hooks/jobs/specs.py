"""What `train_and_evaluate` is to train and evaluate."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from keras.callbacks import Callback

from tf_hooks.common import checks
from tf_hooks.core.api.hook import listed
from tf_hooks.core.api.session import Data, checked_data
from tf_hooks.evaluation.exporters import Exporter, checked_exporters
from tf_hooks.frontends.hook import Hook
from tf_hooks.frontends.keras_base import kinds

_THROTTLE_SECS = checks.Default(600)


def _data_from(data: Data, input_fn: Data) -> Data:
    """`input_fn` is Estimator's name for it."""
    if data is not None and input_fn is not None:
        raise ValueError("data and input_fn are two names for one argument. Give only one of them.")
    return checked_data(input_fn if data is None else data)


class TrainSpec:
    """Training data, a last global step, callbacks, and any further arguments of `fit`.

    `data` is what `fit` takes, a tuple of arrays, or a function that returns either. With `max_steps` and no
    `epochs`, it is gone through as often as that takes, but a generator only once.

    ```python
    tf_hooks.TrainSpec((x, y), max_steps=1000, batch_size=16)
    ```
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
        self.hooks = listed("hooks", hooks, kinds.callbacks())
        self.hooks += listed("callbacks", fit_kwargs.pop("callbacks", ()), kinds.callbacks())
        self.fit_kwargs = fit_kwargs


class EvalSpec:
    """Evaluation data, at most `steps` batches of it (None: all), and what to do with the results.

    The evaluator task starts after `start_delay_secs`, leaves `throttle_secs` between evaluations, and ends once
    no new checkpoint has come for `timeout_secs`. A job that runs alone is throttled only if you pass a value.

    ```python
    tf_hooks.EvalSpec((x, y), steps=None, exporters=[tf_hooks.BestExporter()])
    ```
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
        self.timeout_secs = checks.optional_number("timeout_secs", timeout_secs)
