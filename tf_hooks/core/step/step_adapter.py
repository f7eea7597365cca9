"""What a front end tells the core about its step."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple, Protocol

from tf_hooks.core.api.values import Foreign, Nest
from tf_hooks.core.state.subject import Subject
from tf_hooks.core.state.training_state import TrainingState

Mode = Literal["train", "test", "predict"]


class Counter(Protocol):
    """The optimizer whose updates are the global steps."""

    optimizer: Foreign
    #: Batches per update; above 1 under gradient accumulation.
    calls_per_step: int
    #: Whether it passes over some batches by itself, as loss scaling does.
    may_refuse: bool

    def read(self) -> int:
        """Returns the batches applied so far."""

    def write(self, calls: int) -> None: ...


class Settings(NamedTuple):
    """How a step is to be run."""

    eager: bool = False
    jit_compile: bool = False
    steps_per_execution: int = 1
    #: How many shapes of batch get a trace of their own. Those round differently from the trace for any shape.
    static_traces: int = 0
    #: Whether the step's results are to be put together as the whole batch's. Otherwise they are running means,
    #: and only averaged over this worker's replicas.
    joins_results: bool = False
    #: Whether the loss is a sum over rows, so that the replicas' losses need no weights.
    sums_losses: bool = False
    #: Whether results other than metrics are added up over all replicas.
    sums_results: bool = False


class StepAdapter(Protocol):
    """One step of a subject: for training, testing or predicting."""

    @property
    def subject(self) -> Subject: ...

    @property
    def mode(self) -> Mode: ...

    @property
    def settings(self) -> Settings: ...

    def step(self, share: Nest) -> Nest:
        """Runs or traces the step on one replica's share of a batch, and returns its results."""

    def observing(self, state: TrainingState) -> AbstractContextManager[None]:
        """Makes layers, losses and optimizers report to the active `Recording`."""

    def build(self, state: TrainingState, spec: Nest) -> bool:
        """Makes the step's variables, if that is cheaper than a trace. Returns whether all of them now exist."""

    def has_changed(self) -> bool:
        """Returns whether the user has made the step another since `accept_change`, as `compile` does."""

    def accept_change(self) -> None: ...

    def counter(self, state: TrainingState, applied: Callable[[], list[Foreign] | None]) -> Counter | None:
        """Returns None where each batch is one step.

        Args:
            state: The subject's variables.
            applied: Returns the optimizer of each update in one step, if that is known. It may cost a trace.
        """
