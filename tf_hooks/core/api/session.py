"""`Session`: all that a hook can ask of the run that it is in."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeAlias, runtime_checkable

from tf_hooks.cluster.run_config import RunConfig
from tf_hooks.common import checks, events
from tf_hooks.core.api import signals as signal_names
from tf_hooks.core.api.faults import StepRecord
from tf_hooks.core.api.fetches import Fetch, Watch
from tf_hooks.core.api.monitor import Monitor
from tf_hooks.core.api.replay import Replayer
from tf_hooks.core.api.state import Progress, RunState
from tf_hooks.core.api.values import Foreign, Nest

#: A dataset, a tuple of arrays, anything else that the front end reads, or a function that returns one of those.
Data: TypeAlias = Any
#: Takes a batch, and returns a dict of tensors or a single one, which is "loss".
BatchFunction = Callable[[Nest], Nest]
#: By name, floats and arrays.
Results = dict[str, Any]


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
        """Returns the values of any nest of fetches, as they are now.

        What the last step computed and nobody asked for is computed again on its batch, changing nothing.
        With `again`, so is the rest, from the variables as they are now.
        """

    def check(self, wanted: Nest) -> None:
        """Raises now for a fetch that a later step could not give; in a loop with no batch yet, before that step."""

    def can_run(self, wanted: Nest) -> bool:
        """Returns whether `run` can give these fetches yet: some need a step to have run."""

    @staticmethod
    def ops(node_name_regex: str | None = None, op_type_regex: str | None = None) -> Watch:
        """Returns a fetch of this worker's matching ops, as a dict from `"<node>:<output> <op type>"`."""
        return Watch(node_name_regex, op_type_regex)

    def request_stop(self, reason: str | None = None, *, by: object = None) -> None:
        """Ends the run on all workers, after the step in progress. `by` is by default the hook being called."""

    def should_stop(self) -> bool:
        """Returns whether a stop has been asked for."""

    @property
    def writes_summaries(self) -> bool:
        """Whether this task is the chief or an evaluator."""

    def write_summary(self, name: str, value: Any, *, kind: str | None = None, directory: str | None = None) -> None:
        """On the chief or an evaluator, writes a "scalar", "histogram" or "image" at the global step.

        By default one number is a scalar and more are a histogram, and `directory` is `config.model_dir`.
        """

    def event_writer(self, directory: checks.PathLike) -> events.EventWriter | None:
        """On the chief or an evaluator, returns this run's one writer for a folder; `write_event` takes any `Event`."""

    def flush_summaries(self) -> None:
        """Writes what waits in those writers. A timer does that too, and so does the end. Any thread may call it."""

    def evaluate(
        self,
        data: Data,
        steps: int | None = None,
        hooks: Iterable[object] = (),
        *,
        eval_fn: BatchFunction | None = None,
    ) -> Results | None:
        """Evaluates on this worker alone, with the averaged weights if there are any, leaving training untouched.

        It uses the compiled model, or else averages what `eval_fn(batch)` returns. Returns None if a signal cuts
        it short.
        """

    def input_totals(self) -> tuple[int, float]:
        """Returns the examples that all workers have seen in this run, and this one's seconds of waiting for input."""

    def last_batch(self, *, applied: bool = False) -> dict[int, Nest]:
        """Returns the shares of the last batch by replica, in the order of its rows.

        With `applied`, it is the latest that has ended a stretch and was not undone; there may be none.
        """

    def watch_for_nan(self, fetch: Fetch) -> None:
        """Tests a fetch on every step inside the graph; `after_fault` follows a step on which it holds a NaN.

        Call this, `check_numerics`, `refuse_spikes` and `hold_signals` no later than `after_create_session`.
        """

    def check_numerics(self, *, refuse: bool) -> None:
        """Undoes each batch with a non-finite loss, gradient, update or layer state, and calls `after_fault`.

        Unless some hook says `refuse=True`, the batch is then applied after all.
        """

    def refuse_spikes(
        self,
        *,
        spike_sigmas: float | None = None,
        spike_window: int = 128,
        max_loss: float | None = None,
        max_gradient_norm: float | None = None,
    ) -> None:
        """Like `check_numerics(refuse=True)`, and undoes spikes too. The arguments are those of `NumericsGuard`.

        Where hooks set different limits, the lowest hold, with the longest window.
        """

    @property
    def recent_steps(self) -> list[StepRecord]:
        """The `.step`, `.loss` and `.gradient_norm` of the latest good batches, under `check_numerics`."""

    def hold_signals(
        self, signals: Iterable[str | int] = signal_names.DEFAULT, grace_secs: float | None = signal_names.GRACE_SECS
    ) -> None:
        """Holds these signals back until the step is over and `before_stop` has been called, and then exits.

        An exit that your own handler of any other signal asks for waits in the same way. A run that would not
        end within `grace_secs` is abandoned, as by `Monitor.abandon`.
        """

    @property
    def interrupted(self) -> bool:
        """Whether a signal is ending the run."""
