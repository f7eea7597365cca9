"""`Hook`, and the small objects that it exchanges with the step runner."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import keras

from tf_hooks.cluster.run_config import RunConfig
from tf_hooks.core import timer
from tf_hooks.core.bridge import privates

if TYPE_CHECKING:
    from tf_hooks.core.faults import Fault
    from tf_hooks.core.session import Session


class SessionRunArgs(NamedTuple):
    """What `before_run` asks of the coming step: any nest of fetches.

    ```python
    tf_hooks.SessionRunArgs({"loss": "loss", "rest": ["gradients/hidden/kernel", "hidden"]})
    ```
    """

    fetches: Any


class RunValues(NamedTuple):
    """What `after_run` gets: `results` has the shape of the fetches, with NumPy values in it."""

    results: Any


class RunContext:
    """The step that `before_run` and `after_run` surround."""

    def __init__(self, session: Session) -> None:
        self.session = session

    @property
    def step(self) -> int:
        """The steps done so far: the global step in `fit`, the batches in `evaluate` and `predict`."""
        return self.session.step

    @property
    def stop_requested(self) -> bool:
        """Whether a hook has asked for a stop."""
        return self.session.should_stop()

    def request_stop(self, reason: str | None = None) -> None:
        """Ends the run after this step."""
        self.session.request_stop(reason)


@dataclasses.dataclass(frozen=True)
class StopReason:
    """The `hook` (or Keras callback) that stopped a run, the `step` and the `reason` that it gave."""

    hook: Any
    step: int
    reason: str | None

    def __str__(self) -> str:
        who = "another worker" if self.hook is None else self.hook.__class__.__name__
        return f"Stopped at step {self.step} by {who}" + (f": {self.reason}" if self.reason else ".")


class Hook(keras.callbacks.Callback):
    """A Keras callback that sees inside the training step, on exactly the steps that it asks for.

    With `every_n_steps`, it runs on the multiples of that; with `every_n_secs`, once that long has passed.
    A subclass may skip `__init__`.

    ```python
    class PrintLoss(tf_hooks.Hook):
        def before_run(self, run_context):
            return tf_hooks.SessionRunArgs("loss")

        def after_run(self, run_context, run_values):
            print(run_context.step, run_values.results)


    model.fit(x, y, callbacks=[PrintLoss(every_n_steps=2)])
    ```
    """

    #: Hooks are called in rising order of this, then in list order: see "Writing a hook".
    run_order = 0
    #: Whether the hook refuses to run in `evaluate` and `predict`.
    training_only = False

    # Defaults for subclasses that skip __init__, under names that theirs cannot collide with.
    params: Any = None
    __model: Any = None
    __config: RunConfig | None = None
    __every_n_steps: int | None = None
    __timer: timer.SecondOrStepTimer | None = None
    __behind_proxy = False

    def __init__(self, *, every_n_steps: int | None = None, every_n_secs: float | None = None) -> None:
        if every_n_steps is not None or every_n_secs is not None:
            self.__timer = timer.timer_from(every_n_steps=every_n_steps, every_n_secs=every_n_secs)
            self.__every_n_steps = None if every_n_steps is None else int(every_n_steps)

    def begin(self) -> None:
        """Called first, before any weights are restored."""

    def initialize_state(self, session: Session) -> None:
        """Called next, in `fit` only: the place to restore or warm-start."""

    def after_create_session(self, session: Session, coord: Session) -> None:
        """Called once the model is built and restored, before the first step."""

    def next_step(self, step: int) -> int | None:
        """Returns the next step after `step` that `before_run` and `after_run` must surround.

        It is asked between stretches. A step once named stands, unless an earlier one is named.
        """
        if self.__every_n_steps:
            return (step // self.__every_n_steps + 1) * self.__every_n_steps
        if self.__timer is not None:
            if self.__timer.last_triggered_step() is None:
                self.__timer.update_last_triggered_step(step)
            due = self.__timer.next_step(step)
            if due is not None:
                self.__timer.update_last_triggered_step(due)
            return due
        overridden = any(
            getattr(getattr(self, name), "__func__", None) is not getattr(Hook, name)
            for name in ("before_run", "after_run")
        )
        return step + 1 if overridden or self.__behind_proxy else None

    def before_run(self, run_context: RunContext) -> SessionRunArgs | None:
        """Called before a step that is due; returns what to fetch from it."""
        return None

    def after_run(self, run_context: RunContext, run_values: RunValues) -> None:
        """Called after a step that was due, with what `before_run` asked for."""

    def after_fault(self, run_context: RunContext, fault: Fault) -> None:
        """Called after a batch that failed a check of `Session.check_numerics` or `Session.watch_for_nan`."""

    def before_stop(self, session: Session) -> None:
        """Called when training halts, before Keras closes the epoch that it is in; also on a signal."""

    def end(self, session: Session) -> None:
        """Called last, unless there was an error."""

    def on_error(self, error: BaseException) -> None:
        """Called instead of `end` when the run raises."""

    @property
    def state_key(self) -> str:
        """The name of this hook's state in checkpoints; hooks that share one go by their order."""
        return vars(self).get("state_key") or type(self).__name__

    @state_key.setter
    def state_key(self, key: str) -> None:
        self.__dict__["state_key"] = key

    def get_state(self) -> dict[str, Any]:
        """Returns JSON values and arrays to keep in each checkpoint."""
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        """Takes back what `get_state` gave, after `begin` and before `after_create_session`."""

    def use_config(self, config: RunConfig) -> None:
        """Makes `config` the `session.config` of the runs that this hook is in."""
        self.__config = config

    def given_config(self) -> RunConfig | None:
        """Returns what `use_config` was given."""
        return self.__config

    @property
    def model(self) -> Any:
        """The model being run."""
        return vars(self).get("model", self.__model)

    @model.setter
    def model(self, model: Any) -> None:
        self.__dict__["model"] = model

    def set_model(self, model: Any) -> None:
        privates.check_stack(model)
        self.__model = model
        self.__join()

    def on_train_begin(self, logs: Any = None) -> None:
        self.__join()

    def on_test_begin(self, logs: Any = None) -> None:
        self.__join()

    def on_predict_begin(self, logs: Any = None) -> None:
        self.__join()

    def __join(self) -> None:
        from tf_hooks.core import driver  # The runner imports this module.

        # A mock that wraps this hook stands in the list for it, and may want to see every call.
        entries = driver.attach()
        self.__behind_proxy = bool(entries) and not any(entry is self for entry in entries)


SessionRunHook = Hook
