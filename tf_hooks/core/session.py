"""`Session`: all that a hook can ask of the run that it is in."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from tf_hooks.cluster.run_config import RunConfig
from tf_hooks.common import checks, events
from tf_hooks.core import agreement, clock, faults, fetches, snapshots
from tf_hooks.core import signals as signal_names
from tf_hooks.core.state import TrainingState
from tf_hooks.core.watches import Watch

if TYPE_CHECKING:
    from tf_hooks.core.engine import Engine
    from tf_hooks.core.progress import Progress


class Session:
    """A hook's handle on the run. It also serves as Estimator's `coord`.

    Any method may be called on one worker alone.

    ```python
    class ShowKernel(tf_hooks.Hook):
        def end(self, session):
            print(session.global_step, session.run("hidden/kernel").shape)


    model.fit(x, y, callbacks=[ShowKernel()])
    ```
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._again = fetches.StepValues()
        engine.peers.services.update(
            metrics=self._read_metrics,
            again=self._run_again,
            batch=lambda: engine.program.layout.shares(engine.stepper.batch or ()),
            totals=lambda: engine.stepper.totals(),
        )

    @property
    def model(self) -> keras.Model:
        """The model being run."""
        return self._engine.model

    @property
    def config(self) -> RunConfig:
        """The `RunConfig` that came with the hooks or the strategy, else the environment's."""
        return self._engine.config

    @property
    def step(self) -> int:
        """The global step in `fit`; the batches done in `evaluate` and `predict`."""
        return self._engine.clock.step

    @property
    def global_step(self) -> int:
        """The optimizer updates done."""
        if self._engine.mode == "train":
            return self.step
        if self._engine.steps_trained is None:
            self._engine.steps_trained = clock.global_step(self.model)
        return self._engine.steps_trained

    @property
    def num_workers(self) -> int:
        """How many processes run these steps together."""
        return self._engine.peers.size

    @property
    def state(self) -> TrainingState:
        """The model's `.weights`, `.layers` and `.optimizers` by name."""
        return self._engine.program.state

    @property
    def progress(self) -> Progress:
        """Saves, restores and rolls back the whole run; in `fit` only."""
        if self._engine.progress is None:
            raise ValueError("Only a run of fit has progress to save. Set training_only = True on this hook.")
        return self._engine.progress

    def run(self, fetches: Any) -> Any:
        """Returns the values of any nest of fetches, as they are now.

        What the last step computed and nobody asked for is computed again on its batch, changing nothing.
        """
        return self._run(fetches)

    def _run(self, wanted: Any) -> Any:
        leaves = tf.nest.flatten(wanted)
        keys = [fetches.key_of(leaf, self.state) for leaf in leaves]
        stepper = self._engine.stepper
        missing = sorted({key for key in keys if fetches.needs_step(key) and not stepper.values.has(key)})
        if missing and stepper.batch is None:
            raise ValueError(f"{wanted!r} needs a step, and none has run yet. Ask for it in before_run.")
        if missing:
            self._engine.peers.call("again", *missing)
        metrics = self._engine.peers.call("metrics")[0] if any(key.startswith("metric:") for key in keys) else {}

        def read(leaf: Any, key: str) -> Any:
            kind, _, name = key.partition(":")
            if kind == "global_step":
                return tf.int64.as_numpy_dtype(self.global_step)
            if kind == "learning_rate":
                return fetches.learning_rate(self._used_optimizer())
            if kind == "variable":
                return fetches.read_variable(leaf, key, self.state)
            if key == "metric:*":
                return metrics
            if kind == "metric":
                if name not in metrics:
                    raise ValueError(f"Cannot fetch the metric {name!r}. {checks.nearest(name, metrics)}")
                return metrics[name]
            return (self._again if key in missing else stepper.values).read(key)

        return tf.nest.pack_sequence_as(wanted, list(map(read, leaves, keys)))

    def _used_optimizer(self) -> Any:
        main = snapshots.main_optimizer(self._engine.program) if self._engine.mode == "train" else self.model.optimizer
        catalog = None if main is not None else self._engine.program.catalog()
        found = [main, *(catalog.applied if catalog else ()), *self.state.optimizers.values()]
        if not any(found):
            raise ValueError('Cannot fetch "learning_rate": the model has no optimizer.')
        return next(filter(None, found))

    def _read_metrics(self) -> dict[str, Any]:
        closed = self._engine.progress and self._engine.progress.closed_metrics
        # Some versions of Keras give Python floats.
        return dict(tf.nest.map_structure(lambda v: np.asarray(v)[()], closed or self.model.get_metrics_result()))

    def _run_again(self, *keys: str) -> None:
        self._again = self._engine.stepper.run_again(keys)

    def check(self, wanted: Any) -> None:
        """Raises now for a fetch that a later step could not give."""
        for leaf in tf.nest.flatten(wanted):
            kind, _, name = (key := fetches.key_of(leaf, self.state)).partition(":")
            plain = name == "predictions" or self.state.layers.find(name)
            if kind == "name" and not plain and (catalog := self._engine.program.catalog()) is not None:
                catalog.expand(key)

    def can_run(self, wanted: Any) -> bool:
        """Returns whether `run` can give these fetches yet: some need a step to have run."""
        keys = (fetches.key_of(leaf, self.state) for leaf in tf.nest.flatten(wanted))
        return self._engine.stepper.batch is not None or not any(map(fetches.needs_step, keys))

    @staticmethod
    def ops(node_name_regex: str | None = None, op_type_regex: str | None = None) -> Watch:
        """Returns a fetch of this worker's matching ops, as a dict from `"<node>:<output> <op type>"`."""
        return Watch(node_name_regex, op_type_regex)

    def request_stop(self, reason: str | None = None, *, by: Any = None) -> None:
        """Ends the run on all workers, after the step in progress. `by` is by default the hook being called."""
        self._engine.request_stop(None if reason is None else str(reason), by)

    def should_stop(self) -> bool:
        """Returns whether a stop has been asked for."""
        return self._engine.stop is not None

    @property
    def writes_summaries(self) -> bool:
        """Whether this task is the chief or an evaluator."""
        return bool(self.config.is_chief or self.config.task_type == "evaluator")

    def write_summary(self, name: str, value: Any, *, kind: str | None = None, directory: str | None = None) -> None:
        """On the chief or an evaluator, writes a "scalar", "histogram" or "image" at the global step.

        By default one number is a scalar and more are a histogram, and `directory` is `config.model_dir`.
        """
        directory = checks.optional_path("directory", directory) or self.config.model_dir
        if directory is None:
            raise ValueError(f"The summary {name!r} has no folder. Pass one, or a RunConfig with a model_dir.")
        writer = self.event_writer(directory)
        if writer is not None:
            writer.write_values(self.global_step, events.summary_values(name, value, kind))

    def event_writer(self, directory: checks.PathLike) -> events.EventWriter | None:
        """On the chief or an evaluator, returns this run's one writer for a folder; `write_event` takes any `Event`."""
        if not self.writes_summaries:
            return None
        return self._engine.event_writer(checks.path("directory", directory))

    def evaluate(self, data: Any, steps: int | None = None, hooks: Iterable[Any] = ()) -> dict[str, Any] | None:
        """Evaluates on this worker alone, with the averaged weights if there are any, leaving training untouched.

        Returns None if a signal cuts it short.
        """
        from tf_hooks.core import passes  # An evaluation is a run with a session of its own.

        return passes.evaluate_locally(
            self.state, data, steps, hooks, self.config, self.global_step, self._engine.signals
        )

    def input_totals(self) -> tuple[int, float]:
        """Returns the examples that all workers have seen in this run, and this one's seconds of waiting for input."""
        totals = self._engine.peers.call("totals")
        return sum(examples for examples, _ in totals), totals[self._engine.peers.rank][1]

    def last_batch(self) -> dict[int, Any]:
        """Returns the shares of the last batch by replica, in the order of its rows."""
        by_worker = self._engine.peers.call("batch")
        numbered = [list(enumerate(shares, rank * len(shares))) for rank, shares in enumerate(by_worker)]
        return {
            replica: tf.nest.map_structure(fetches.to_numpy, s) for replica, s in agreement.in_batch_order(numbered)
        }

    def watch_for_nan(self, fetch: Any) -> None:
        """Tests a fetch on every step inside the graph; `after_fault` follows a step on which it holds a NaN.

        Call this, `check_numerics` and `hold_signals` from `after_create_session`.
        """
        self.check(fetch)
        key = fetches.key_of(fetch, self.state).replace("metric:", "log:", 1)
        if key in ("global_step", "learning_rate", "variable:", "variable:*", "log:*", *fetches.BATCH_KEYS):
            raise ValueError(f"Cannot watch {fetch!r} for NaN. Watch the loss, a metric, a layer, a weight or a tap.")
        self._engine.requests.nan_fetches.setdefault(fetches.from_program([key])[0], []).append(fetch)

    def check_numerics(self, *, refuse: bool) -> None:
        """Undoes each batch with a non-finite loss, gradient, update or layer state, and calls `after_fault`.

        Unless some hook says `refuse=True`, the batch is then applied after all.
        """
        self._engine.requests.check_numerics = True
        self._engine.requests.refuse |= refuse

    @property
    def recent_steps(self) -> list[faults.StepRecord]:
        """The `.step`, `.loss` and `.gradient_norm` of the latest good batches, under `check_numerics`."""
        return list(self._engine.stepper.recent)

    def hold_signals(self, signals: Iterable[str | int] = signal_names.DEFAULT) -> None:
        """Holds these signals back until the step is over and `before_stop` has been called, and then exits.

        An exit that your own handler of any other signal asks for waits in the same way.
        """
        self._engine.requests.signals += signal_names.numbers_of(signals)
        self._engine.requests.saves = True

    @property
    def interrupted(self) -> bool:
        """Whether a signal is ending the run."""
        return self._engine.signals.pending is not None
