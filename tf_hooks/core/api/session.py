"""`Session`: all that a hook can ask of the run that it is in."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeAlias, runtime_checkable

from tf_hooks.cluster.run_config import RunConfig
from tf_hooks.common import checks
from tf_hooks.core.api import signal_arguments as signal_names
from tf_hooks.core.api.faults import Fault, StepRecord
from tf_hooks.core.api.fetches import Fetch, Watch
from tf_hooks.core.api.monitor import Monitor
from tf_hooks.core.api.replayer import Replayer
from tf_hooks.core.api.state import Progress, RunState
from tf_hooks.core.api.values import Foreign, Nest
from tf_hooks.storage import event_files

#: A dataset, a tuple of arrays, anything else that the front end reads, or a function that returns one of those.
Data: TypeAlias = Any
#: Takes a batch, and returns a dict of tensors or a single one, which is "loss".
BatchFunction = Callable[[Nest], Nest]
#: By name, floats and arrays.
Results = dict[str, Any]


class ResultsOnData(dict[str, Any]):
    """Those of an evaluation. Two may be compared if their `data`, a digest, is the same."""

    def __init__(self, results: Results, data: str) -> None:
        super().__init__(results)
        self.data = data


def made(data: Data) -> Data:
    """Returns the data, given it or a function that makes it."""
    if callable(data) and not hasattr(data, "__iter__") and not hasattr(data, "__getitem__"):
        return data()
    return data


def checked_data(data: Data) -> Data:
    if data is None or isinstance(data, (str, bytes, int, float)):
        raise TypeError(
            f"data must be a dataset, a tuple of arrays, or a function that returns one. Received: {data!r}."
        )
    return data


@runtime_checkable
class Session(Protocol):
    """A hook's handle on the run. It also serves as Estimator's `coord`.

    Any method may be called on one worker alone. One that is called too late to take effect raises `RuntimeError`.

    ```python
    class ShowKernel(tf_hooks.Hook):
        def end(self, session):
            print(session.global_step, session.run("hidden/kernel").shape)


    model.fit(x, y, callbacks=[ShowKernel()])
    ```
    """

    @property
    def model(self) -> Foreign:
        """The model being run. In a loop, the one model or module in its `state`; None if there are more or none."""

    @property
    def config(self) -> RunConfig:
        """The `RunConfig` that came with the hooks or the strategy, else the environment's."""

    @property
    def step(self) -> int:
        """The global step in training; the batches done in `evaluate` and `predict`."""

    @property
    def global_step(self) -> int:
        """The optimizer updates done. In a loop, the calls of its step."""

    @property
    def num_workers(self) -> int:
        """How many processes run these steps together."""

    @property
    def state(self) -> RunState:
        """The run's `.weights`, `.layers` and `.optimizers` by name."""

    @property
    def progress(self) -> Progress:
        """Saves, restores and rolls back the whole run; in training only."""

    @property
    def replayer(self) -> Replayer:
        """Runs a batch again, op by op."""

    @property
    def monitor(self) -> Monitor:
        """Shows the run to other threads, and passes news and scalars between hooks."""

    def run(self, fetches: Nest, *, again: bool = False) -> Nest:
        """Returns the values of fetches as they are now, in the same nest.

        What the last step computed and nobody asked for is computed again on its batch, which changes nothing.

        Args:
            fetches: One fetch, or any nest of them.
            again: Whether to compute all of them again, from the variables as they are now.

        Raises:
            ValueError: If there is no such fetch.
        """

    def check(self, wanted: Nest) -> None:
        """Refuses now a fetch that a later step could not give. A loop with no batch yet does so before its first step.

        Args:
            wanted: Any nest of fetches.

        Raises:
            ValueError: If there is no such fetch.
        """

    def can_run(self, wanted: Nest) -> bool:
        """Returns whether `run` can give these fetches yet: some need a step to have run.

        Args:
            wanted: Any nest of fetches.
        """

    @staticmethod
    def ops(node_name_regex: str | None = None, op_type_regex: str | None = None) -> Watch:
        """Returns a fetch of this worker's matching ops, as a dict from `"<node>:<output> <op type>"`.

        Args:
            node_name_regex: Must match from the start of an op's name. None matches all.
            op_type_regex: The same for its type.
        """
        return Watch(node_name_regex, op_type_regex)

    def request_stop(self, reason: str | None = None, *, by: object = None) -> None:
        """Ends the run on all workers, after the step in progress.

        Args:
            reason: Words for the log and for `stop_reason`.
            by: Who asks; by default the hook that is being called.
        """

    def should_stop(self) -> bool:
        """Returns whether a stop has been asked for."""

    @property
    def writes_summaries(self) -> bool:
        """Whether this task is the chief or an evaluator. False in a fit that a restart is only passing through."""

    def write_summary(self, name: str, value: Any, *, kind: str | None = None, directory: str | None = None) -> None:
        """Writes a value for TensorBoard at the global step. It does nothing on a task that writes no summaries.

        Args:
            name: Its tag.
            value: A number or an array.
            kind: "scalar", "histogram" or "image". By default one number is a scalar, and more are a histogram.
            directory: By default `config.model_dir`.
        """

    def event_writer(self, directory: checks.PathLike) -> event_files.EventWriter | None:
        """Returns this run's one writer for a folder; None on a task that writes no summaries.

        The writer's `write_event` takes any `Event`.

        Args:
            directory: The folder.
        """

    def flush_summaries(self, *, wait: bool = True) -> None:
        """Writes what waits in those writers. A timer does that too, and so does the end. Any thread may call it.

        Args:
            wait: Whether to wait for that, for up to ten seconds for each folder.
        """

    def evaluate(
        self,
        data: Data,
        steps: int | None = None,
        hooks: Iterable[object] = (),
        *,
        eval_fn: BatchFunction | None = None,
    ) -> Results | None:
        """Evaluates on this worker alone, with the averaged weights if there are any, and leaves training untouched.

        Args:
            data: What `evaluate` takes, a tuple of arrays, or a function that returns either.
            steps: The most batches to use.
            hooks: Hooks that see each of its batches.
            eval_fn: In place of the compiled model: takes a batch, and returns a dict of tensors to average.

        Returns:
            The results by name; None if a signal cuts it short.

        Raises:
            ValueError: If the data has no batch, or there is neither a compiled model nor an `eval_fn`.
        """

    def input_totals(self) -> tuple[int, float]:
        """Returns the examples that all workers have seen in this run, and this one's seconds of waiting for input."""

    def last_batch(self, *, applied: bool = False) -> dict[int, Nest]:
        """Returns the shares of the last batch by replica, in the order of its rows.

        Args:
            applied: Asks for the latest batch that has ended a stretch and passed every check. There may be none.
        """

    def watch_for_nan(self, fetch: Fetch) -> None:
        """Tests a fetch on every step inside the graph. `after_fault` follows a step on which it holds a NaN.

        Args:
            fetch: What to test.

        Raises:
            RuntimeError: If it is called later than `after_create_session`.
        """

    def check_numerics(self, *, refuse: bool) -> None:
        """Undoes each batch with a non-finite loss, gradient, update or layer state, and calls `after_fault`.

        A label or an id that is out of range, or an assertion that fails, counts as a loss that is not finite.

        Args:
            refuse: Whether the batch stays undone. Unless some hook says so, it is then applied after all.

        Raises:
            RuntimeError: If it is called later than `after_create_session`.
        """

    def catch_bad_records(self) -> None:
        """Calls `after_fault` for an error that a record causes in the training input, and goes on unless that raises.

        In a cluster the call comes after the next step.

        Raises:
            RuntimeError: If it is called later than `after_create_session`.
        """

    def refuse_spikes(
        self,
        *,
        spike_sigmas: float | None = None,
        spike_window: int = 128,
        max_loss: float | None = None,
        max_gradient_norm: float | None = None,
        unless: Callable[[Fault], bool] | None = None,
    ) -> None:
        """Does what `check_numerics(refuse=True)` does, and undoes finite spikes too.

        Where hooks set different limits, the lowest hold, with the longest window.

        Args:
            spike_sigmas: How many times its recent spread a figure may rise by.
            spike_window: The batches over which that spread is taken.
            max_loss: A fixed limit on the loss.
            max_gradient_norm: A fixed limit on the gradients' norm, before clipping.
            unless: Is asked about each spike before any hook hears of it. If it returns True, the batch is applied.

        Raises:
            RuntimeError: If it is called later than `after_create_session`.
        """

    @property
    def recent_steps(self) -> list[StepRecord]:
        """The `.step`, `.loss` and `.gradient_norm` of the latest good batches, under `check_numerics`."""

    def hold_signals(
        self, signals: Iterable[str | int] = signal_names.DEFAULT, grace_secs: float | None = signal_names.GRACE_SECS
    ) -> None:
        """Holds signals back until the step is over and `before_stop` has been called, and then exits.

        An exit that your own handler of any other signal asks for waits in the same way.

        Args:
            signals: Their names or numbers.
            grace_secs: A run that would not end in this time is given up, as by `Monitor.abandon`. None sets no limit.

        Raises:
            RuntimeError: If it is called later than `after_create_session`.
        """

    @property
    def interrupted(self) -> bool:
        """Whether a signal is ending the run."""
