"""The variables of a run, and its progress, as a hook sees them."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Collection, ItemsView, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, Protocol, TypeAlias, TypeVar, runtime_checkable

import numpy as np
import tensorflow as tf

from tf_hooks.core.api.pieces import InPieces
from tf_hooks.core.api.values import Foreign, Nest, Variable

T = TypeVar("T", covariant=True)

EntryKind = Literal["weight", "optimizer", "state", "seed", "metric", "table", "vocabulary"]
#: A "state" is any variable of no other kind, such as that of a stateful RNN.
KINDS: tuple[EntryKind, ...] = ("weight", "optimizer", "state", "seed", "metric", "table", "vocabulary")
#: The ways to keep a position in the data: see "Checkpoints".
DATA_POSITIONS = ("auto", "iterator", "replay", "restart")

#: One of those, or a function from the steps done to the data from there on.
DataPosition: TypeAlias = str | Callable[[int], Any]

#: How far a fit has come. It is "stopped" if it has returned, and a rerun would train on.
Ending = Literal["running", "stopped", "finished"]

#: A tensor or an array; for a table that is split over parameter servers, `InPieces`.
Value: TypeAlias = "tf.Tensor | np.ndarray"
#: By name: one value for a variable that all replicas share, else one per replica. A table has its keys and values.
Values = dict[str, list[Value]]


class Role(enum.Enum):
    """What a variable is for, where a run treats it apart from others of its kind."""

    NONE = enum.auto()
    LEARNING_RATE = enum.auto()
    #: An optimizer's count of its updates.
    COUNT = enum.auto()
    #: The moving average of a weight.
    AVERAGE = enum.auto()
    #: The gradients that have been gathered towards an update.
    ACCUMULATOR = enum.auto()
    #: A running mean or variance. Other state may jump on purpose, as a counter or the copy of a network does.
    STATISTIC = enum.auto()


class Named(Protocol[T]):
    """A read-only dict of things by name."""

    def __getitem__(self, name: str, /) -> T: ...

    def __iter__(self) -> Iterator[str]: ...

    def items(self) -> ItemsView[str, T]: ...

    def find(self, wanted: object) -> str | None:
        """Returns the name of a thing given as itself or by any of its names."""


class Entry(Protocol):
    """One variable or table of a run."""

    @property
    def variable(self) -> Foreign: ...

    @property
    def kind(self) -> EntryKind: ...

    @property
    def role(self) -> Role: ...

    @property
    def per_replica(self) -> bool:
        """Whether replicas can hold different values, as they do for batch-norm statistics."""

    @property
    def copies(self) -> tuple[tf.Variable, ...]:
        """Each local replica's own copy. A table or a vocabulary has none."""


@runtime_checkable
class RunState(Protocol):
    """Every variable of a run under a stable name. It is `Session.state`."""

    @property
    def model(self) -> Foreign:
        """The model being run; None for a loop that has no single one."""

    @property
    def weights(self) -> Named[Variable]:
        """The weights by name. `weights.find` also takes an automatic name by its order, or the end of a path."""

    @property
    def layers(self) -> Named[Foreign]:
        """The layers by name, in the same way."""

    @property
    def optimizers(self) -> Mapping[str, Foreign]:
        """The optimizers by name. The main one is "optimizer"."""

    @property
    def entries(self) -> Mapping[str, Entry]:
        """All that a checkpoint holds, each with its `variable`, `kind`, `per_replica` and `copies`."""

    @property
    def is_distributed(self) -> bool:
        """Whether any variable belongs to a strategy."""

    def step_writes(self, name: str) -> bool:
        """Returns whether the step may write to an entry; True as long as that is not known.

        Args:
            name: A key of `entries`.
        """

    def snapshot(self, kinds: Collection[str] = KINDS) -> Values:
        """Returns this worker's values. They share memory with the variables until those are next written.

        A table that is split over parameter servers is not copied at all: its value changes with the next step.

        Args:
            kinds: The kinds of entry to take; by default all.
        """

    def restore(self, values: Mapping[str, Sequence[Value]]) -> None:
        """Assigns values to the variables.

        Args:
            values: By name, a value for each local replica, or one for all of them.
        """

    def preserved(self, kinds: Collection[str] = KINDS) -> AbstractContextManager[None]:
        """Puts the values back at the end of a `with` block.

        Args:
            kinds: The kinds of entry to put back; by default all.
        """

    def localized(self, *, averaged: bool = False, detached: bool = False) -> AbstractContextManager[None]:
        """In a `with` block, makes the model an undistributed one on the first replica's variables.

        Args:
            averaged: Whether to use the moving averages of the weights, where an optimizer keeps them.
            detached: Whether to use new variables, which can be saved as if there had never been a strategy.
        """


@dataclasses.dataclass
class Snapshot:
    """A whole run at one step.

    Attributes:
        step: The global step.
        values: A list of arrays for each name. Per-replica values are those of all workers, by rank.
        kinds: For each name, "weight", "optimizer", "state", "seed", "metric", "table" or "vocabulary".
        progress: The position in the data and the state of hooks and callbacks, as JSON values and arrays.
        frozen: The names of the values that the step does not write, and that are likely to stay as they are.
        iterators: The saved iterators that the position names. They hold records, so keep them apart and private.
            None stands for one that an earlier snapshot has. A resume that lacks one replays the data.
        ending: "running"; "stopped" once the fit has returned; or "finished" if a rerun would have nothing to do.
    """

    step: int
    values: Values
    kinds: dict[str, str]
    progress: dict[str, Any]
    frozen: frozenset[str] = frozenset()
    iterators: dict[str, np.ndarray | None] = dataclasses.field(default_factory=dict)
    ending: Ending = "running"

    @property
    def has_split_tables(self) -> bool:
        """Whether any value is of a table on parameter servers. It is no copy, so use it before the next step."""
        return any(isinstance(value, InPieces) for parts in self.values.values() for value in parts)


class Checkpoints(Protocol):
    """A folder of snapshots, as a saver shows it to `Progress.take_up`."""

    @property
    def path(self) -> str:
        """Is the same for any two savers of the folder."""

    def latest_step(self) -> int | None:
        """Returns that of the latest checkpoint; None if there is none."""

    def load_latest(self) -> Snapshot | None:
        """Returns the newest that is whole; None if there is none."""

    def load(self, step: int) -> Snapshot | None:
        """Returns None if no whole checkpoint of that step is kept.

        Args:
            step: The global step.
        """

    def note_a_later_fit(self) -> None:
        """Records that a fit has begun after that of the latest checkpoint."""

    def has_a_later_fit(self) -> bool:
        """Returns whether that has been recorded since the latest checkpoint was written."""


class MismatchError(ValueError):
    """A snapshot is of another model. The message lists the differences."""


@runtime_checkable
class Progress(Protocol):
    """Saves, restores and rolls back a whole training run. It is `Session.progress`."""

    @property
    def resumed(self) -> bool:
        """Whether the weights come from a checkpoint of this job, so that no warm start should replace them."""

    @resumed.setter
    def resumed(self, resumed: bool) -> None: ...

    @property
    def between_epochs(self) -> bool:
        """Whether an epoch has been trained and closed, and the next has not begun."""

    @property
    def is_past_the_end(self) -> bool:
        """Whether the run has been resumed in a later epoch than its last."""

    @property
    def ending(self) -> Ending:
        """What a snapshot would say of how the fit has ended."""

    def finish(self) -> None:
        """Says that a stop is the end of the job, as early stopping is, and no pause."""

    @property
    def is_an_earlier_fit(self) -> bool:
        """Whether a restart is only passing through this fit, on its way to a later one. It must write nothing."""

    @property
    def data_step(self) -> int:
        """The step at which the job has last gone on to other training data. Results from before are of the old."""

    @property
    def has_all_variables(self) -> bool:
        """False in a loop that has yet to be given its first batch, from which the step may make more."""

    @property
    def has_epochs(self) -> bool:
        """Whether the run is a `fit`, and no loop."""

    @property
    def arrays(self) -> Nest | None:
        """The features, labels and sample weights that `fit` trains on, if it was given arrays."""

    @property
    def failed_step(self) -> int:
        """For `on_error`: the step that the error came in, or else the one that it followed."""

    @property
    def memo(self) -> dict[str, Any]:
        """Notes that last from one run on these variables to the next."""

    def snapshot(self, data_position: DataPosition = "replay") -> Snapshot:
        """Returns the whole run. What the step writes is copied to the host; on a CPU, only once it is written.

        Args:
            data_position: How to keep the position in the data, as for `CheckpointSaverHook`.
        """

    def last_whole_step(self, data_position: DataPosition = "replay") -> Snapshot | None:
        """Returns the run at its last whole step; None if the error has cut a step short.

        It is for `on_error`, in a hook that has called `Session.hold_signals`.

        Args:
            data_position: How to keep the position in the data, as for `CheckpointSaverHook`.
        """

    @property
    def changed_settings(self) -> str:
        """After a resume: what the script has changed since the snapshot's run started, in words; else empty."""

    def include(self, state: Mapping[str, Foreign]) -> None:
        """Makes more objects part of the run's state, and notes the script's settings. Call it in `initialize_state`.

        Args:
            state: The objects by name, as for `MonitoredSession`.
        """

    def expect_saves(self, data_position: DataPosition = "auto") -> None:
        """Has the run keep track of its input from the first batch on. Call it in `initialize_state`.

        Args:
            data_position: How snapshots will keep the position in the data, as for `CheckpointSaverHook`.
        """

    def restore(
        self,
        snapshot: Snapshot,
        data_position: DataPosition = "auto",
        replay_secs: float | None = None,
        *,
        keep_variables: bool = False,
    ) -> None:
        """Resumes from a snapshot. Call it in `initialize_state`.

        Args:
            snapshot: The run to go on from.
            data_position: How to find the position in the data, as for `CheckpointSaverHook`.
            replay_secs: How long it may read past batches that were used already. None sets no limit.
            keep_variables: Whether the model and the optimizer stay as they are, so that only the rest goes on.

        Raises:
            MismatchError: If the snapshot is of another model.
        """

    def take_up(
        self,
        folder: Checkpoints,
        data_position: DataPosition = "auto",
        replay_secs: float | None = None,
        *,
        continues: bool = False,
    ) -> Ending | None:
        """Compares the run with those in a folder, and restores the one that it goes on from. For `initialize_state`.

        Args:
            folder: The checkpoints.
            data_position: As for `restore`.
            replay_secs: As for `restore`.
            continues: Whether a finished run trains on if the script's is another.

        Returns:
            How the folder has this same fit ending; None if it has no record of it.

        Raises:
            MismatchError: If the folder holds another model.
            ValueError: If it holds a finished run that is another.
        """

    def require_own_result(self, folder: Checkpoints) -> None:
        """For a run that has ended without a step: says so in the log.

        Args:
            folder: What `take_up` was given.

        Raises:
            ValueError: If the model is the result of another run.
        """

    def results_to_keep(self, most: int) -> set[int]:
        """Returns the steps of the checkpoints with which earlier fits have ended, and that a restart will ask for.

        Args:
            most: How many of the latest fits keep theirs, and how many of those after which the settings changed.
        """

    def note_the_end(self, folder: Checkpoints) -> None:
        """Makes the next fit of this model in a folder one more of its fits, and no restart. Call it in `end`.

        Args:
            folder: The checkpoints.
        """

    def set_step(self, step: int, *, keep_optimizer: bool = False) -> None:
        """Sets the global step. Call it in `initialize_state`.

        Args:
            step: The new one.
            keep_optimizer: Whether to leave the optimizer's own count as it is.
        """

    def hold(self, tag: str) -> None:
        """Has every worker keep a copy of its variables in memory.

        Args:
            tag: A name for the copy. It replaces an earlier one of that name.
        """

    def return_to(self, tag: str) -> None:
        """Has every worker go back to the variables and the step of a copy. The data goes on.

        Args:
            tag: What `hold` was given.
        """
