"""The base of all hooks, and the small objects that a hook exchanges with its run."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tf_hooks.cluster.run_config import RunConfig
from tf_hooks.core.api import cadence
from tf_hooks.core.api.faults import Fault
from tf_hooks.core.api.session import Session
from tf_hooks.core.api.values import Foreign, Nest


class SessionRunArgs(NamedTuple):
    """What `before_run` asks of the coming step.

    ```python
    tf_hooks.SessionRunArgs({"loss": "loss", "rest": ["gradients/hidden/kernel", "hidden"]})
    ```

    Attributes:
        fetches: One fetch, or any nest of them in lists and dicts.
    """

    fetches: Nest


class RunValues(NamedTuple):
    """What `after_run` gets.

    Attributes:
        results: The same nest as the fetches, with NumPy values in it.
    """

    results: Nest


class RunContext:
    """The step that `before_run` and `after_run` surround. The run makes it.

    Args:
        session: The run, which is also the attribute `session`.
    """

    def __init__(self, session: Session) -> None:
        self.session = session

    @property
    def step(self) -> int:
        """The steps done so far: the global step in training, the batches in `evaluate` and `predict`."""
        return self.session.step

    @property
    def stop_requested(self) -> bool:
        """Whether a hook has asked for a stop."""
        return self.session.should_stop()

    def request_stop(self, reason: str | None = None) -> None:
        """Ends the run after this step.

        Args:
            reason: Words for the log and for `stop_reason`.
        """
        self.session.request_stop(reason)


@dataclasses.dataclass(frozen=True)
class StopReason:
    """Why a run stopped. It prints as a sentence.

    Attributes:
        hook: The hook or Keras callback that asked for the stop; None if it was on another worker.
        step: The step on which it asked.
        reason: The words that it gave, if any.
    """

    hook: object
    step: int
    reason: str | None

    def __str__(self) -> str:
        who = "another worker" if self.hook is None else self.hook.__class__.__name__
        if not self.reason:
            return f"Stopped at step {self.step} by {who}."
        return f"Stopped at step {self.step} by {who}: {self.reason}"


class ExpectedEvaluation(NamedTuple):
    """Results that a run's checkpoints will get.

    Attributes:
        folder: "eval" or "eval_<name>", with which the names of its results start.
        next_step: If a hook evaluates on a cadence of its own, that hook's `next_step`.
        needs_every_checkpoint: Whether an evaluator task is to find each checkpoint, however late it comes.
    """

    folder: str
    next_step: Callable[[int], int | None] | None = None
    needs_every_checkpoint: bool = False


@dataclasses.dataclass
class RunDescription:
    """What hooks add to the script's idea of a run, before a saver compares that with its folder.

    Attributes:
        last_step: The global step at which the run is finished, if a hook knows of one.
        counts_steps: Whether a hook stops it after a number of steps from wherever it starts.
        sources: A digest of each source that its weights start from; None for one that is no longer there.
        savers: By folder, the hooks that mean to save there.
        validates: Whether `fit` has validation data.
        evaluations: The other evaluations that there will be.
    """

    last_step: int | None = None
    counts_steps: bool = False
    sources: list[str | None] = dataclasses.field(default_factory=list)
    savers: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    validates: bool = False
    evaluations: list[ExpectedEvaluation] = dataclasses.field(default_factory=list)


class Traits(NamedTuple):
    """What a run needs to know of a hook before it calls it."""

    run_order: int = 0
    training_only: bool = False
    state_key: str = "Hook"
    config: RunConfig | None = None
    surrounds_input: bool = False
    can_wait: bool = False
    saves_on_error: bool = False


class HookBase:
    """The phases of a hook. `tf_hooks.Hook` adds what makes it a Keras callback."""

    #: Hooks are called in rising order of this, then in list order: see "Writing a hook".
    run_order = 0
    #: Whether the hook refuses to run in `evaluate` and `predict`.
    training_only = False
    #: Whether `before_run` comes before the batch is read. It is then called too where the data turns out to end.
    surrounds_input = False
    #: Whether its `on_error` comes before those of other hooks, which may block.
    saves_on_error = False

    # Defaults for subclasses that skip __init__, under names that theirs cannot collide with.
    __model: Foreign = None
    __config: RunConfig | None = None
    __every_n_steps: int | None = None
    __timer: cadence.SecondOrStepTimer | None = None
    __behind_proxy = False

    def __init__(self, *, every_n_steps: int | None = None, every_n_secs: float | None = None) -> None:
        if every_n_steps is not None or every_n_secs is not None:
            self.__timer = cadence.timer_from(every_n_steps=every_n_steps, every_n_secs=every_n_secs)
            self.__every_n_steps = every_n_steps and int(every_n_steps)

    def begin(self) -> None:
        """Called first, before any weights are restored."""

    def describe_run(self, description: RunDescription) -> None:
        """Called next, in training only: the place to say where the run ends, or what its weights start from.

        Args:
            description: What to add that to.
        """

    def initialize_state(self, session: Session) -> None:
        """Called after that, in training only: the place to restore or warm-start.

        Args:
            session: The run.
        """

    def after_create_session(self, session: Session, coord: Session) -> None:
        """Called once the model is built and restored, before the first step.

        Args:
            session: The run.
            coord: The same object. Estimator passed a coordinator here.
        """

    @cadence.can_wait
    def next_step(self, step: int) -> int | None:
        """Returns the next step that `before_run` and `after_run` must surround, or None if there is none yet.

        It is asked between stretches, which are no longer than `steps_per_execution` unless `can_wait`. Once it has
        returned a step, the hook runs there. A later call can bring that step forward, but cannot put it off.

        Args:
            step: The steps done so far.
        """
        if self.__every_n_steps is not None:
            return cadence.next_multiple(step, self.__every_n_steps)
        if self.__timer is not None:
            return cadence.next_after_each_wait(step, self.__timer)
        if self.__behind_proxy or self.__overrides("before_run") or self.__overrides("after_run"):
            return step + 1
        return None

    @property
    def can_wait(self) -> bool:
        """Whether `next_step` only answers, and need not be asked more than ten times a second.

        If that holds for all hooks, `fit` can run many steps at once. It holds unless you override `next_step`.
        """
        return bool(vars(self).get("can_wait", getattr(self.next_step, "can_wait", False) is True))

    @can_wait.setter
    def can_wait(self, can_wait: bool) -> None:
        self.__dict__["can_wait"] = can_wait

    def __overrides(self, method: str) -> bool:
        return getattr(getattr(self, method), "__func__", None) is not getattr(HookBase, method)

    def before_run(self, run_context: RunContext) -> SessionRunArgs | None:
        """Called before a step that is due.

        Args:
            run_context: The step, and a way to stop.

        Returns:
            What to fetch from the step, or None.
        """
        return None

    def after_run(self, run_context: RunContext, run_values: RunValues) -> None:
        """Called after a step that was due.

        Args:
            run_context: The step, and a way to stop.
            run_values: What `before_run` asked for.
        """

    def after_fault(self, run_context: RunContext, fault: Fault) -> None:
        """Called after a batch that failed a check of `check_numerics` or `watch_for_nan`, and for a bad record.

        Args:
            run_context: The step, and a way to stop.
            fault: What the check found.
        """

    def after_epoch(self, session: Session, logs: dict[str, Any]) -> None:
        """Called in `fit` once all callbacks have had their `on_epoch_end`, when a snapshot is whole again.

        Args:
            session: The run.
            logs: The epoch's metrics, and those of its validation.
        """

    def before_stop(self, session: Session) -> None:
        """Called when training halts, before Keras closes the epoch that it is in; also on a signal.

        Args:
            session: The run.
        """

    def end(self, session: Session) -> None:
        """Called when the steps are over, unless there was an error.

        Args:
            session: The run.
        """

    def with_final_weights(self, session: Session) -> None:
        """Called after `end`, once Keras has put the averaged or the best weights in place, if it is to.

        Args:
            session: The run.
        """

    def on_error(self, error: BaseException) -> None:
        """Called instead of `end` when the run raises.

        Args:
            error: What it raised. If a stuck run is given up, this is a `StallError`, and comes on another thread.
        """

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
        """Takes back the hook's state at a resume, after `begin` and before `after_create_session`.

        Args:
            state: What `get_state` gave.
        """

    def use_config(self, config: RunConfig) -> None:
        """Sets the `session.config` of the runs that this hook is in.

        Args:
            config: The role and the settings.
        """
        self.__config = config

    def given_config(self) -> RunConfig | None:
        """Returns what `use_config` was given."""
        return self.__config

    @property
    def model(self) -> Foreign:
        """The model being run."""
        return vars(self).get("model", self.__model)

    @model.setter
    def model(self, model: Foreign) -> None:
        self.__dict__["model"] = model

    def _note_model(self, model: Foreign) -> None:
        self.__model = model

    def _enlist(self, entry: object, model: Foreign) -> Traits:
        """Is called first in each run.

        A proxy forwards calls, and may not forward attributes. So the run asks for those through this method.

        Args:
            entry: What the run will call: this hook, or a proxy for it, which may want to see every step.
            model: The model being run.
        """
        self.__behind_proxy = entry is not self
        self.__model = model
        can_wait = self.can_wait is True and not self.__behind_proxy
        config = self.given_config()
        return Traits(
            self.run_order,
            self.training_only,
            self.state_key,
            config,
            self.surrounds_input,
            can_wait,
            self.saves_on_error,
        )

    def _behind_any_proxy(self) -> HookBase:
        return self


def listed(name: str, given: object, kind: type | tuple[type, ...]) -> list[Any]:
    """Returns an argument that holds several objects as a list, checked.

    Args:
        name: The argument's name.
        given: Its value. None is an empty list.
        kind: The class of each item, or several of one name.
    """
    if given is None:
        return []
    kind_name = kind[0].__name__ if isinstance(kind, tuple) else kind.__name__
    if isinstance(given, (kind, str)) or not isinstance(given, Iterable):
        raise TypeError(f"{name} must be a list of {kind_name} objects. Received: {name}={given!r}.")
    items = list(given)
    for item in items:
        if not isinstance(item, kind):
            raise TypeError(f"{name} must hold only {kind_name} objects. Received: {item!r}.")
    return items
