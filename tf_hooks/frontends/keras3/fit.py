"""The epochs of one `fit`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

from tf_hooks.core.api.state import Values
from tf_hooks.core.api.values import Nest
from tf_hooks.core.loop.opening import Setup, open_run
from tf_hooks.core.loop.run import Run
from tf_hooks.core.runtime import iterators
from tf_hooks.core.state.cursor import DataCursor
from tf_hooks.frontends.keras3 import adapter, calls, evaluation, optimizers, privates, queries
from tf_hooks.frontends.keras3 import callbacks as keras_state

Logs = dict[str, Any]


class _BatchCallbacks:
    """Tells Keras' callbacks of each stretch."""

    def __init__(self, callbacks: keras.callbacks.CallbackList) -> None:
        self._callbacks = callbacks

    def before_stretch(self, first_batch: int) -> None:
        self._callbacks.on_train_batch_begin(first_batch)

    def after_stretch(self, last_batch: int, results: Nest) -> None:
        self._callbacks.on_train_batch_end(last_batch, results)


class _EpochMetrics:
    """The training metrics, also after a validation has reset them."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._closed: Logs | None = None

    def __call__(self) -> Logs:
        return self._closed or self._model.get_metrics_result()

    def close(self, metrics: Logs) -> None:
        self._closed = metrics

    def reopen(self) -> None:
        self._closed = None


@contextlib.contextmanager
def opening(call: calls.FitCall) -> Iterator[Fit]:
    """Yields a `fit` that is ready to train, and afterwards has Keras' own loop do nothing."""
    model = call.model
    cursor, metrics = DataCursor(call.input, call.initial_epoch, call.epochs), _EpochMetrics(model)
    setup = Setup(
        adapter.program_of(model, "train", call.input.dataset.element_spec),
        call.hooks,
        evaluation.ModelEvaluator(),
        cursor,
        stateful=keras_state.stateful_among(call.callbacks.callbacks),
        listener=_BatchCallbacks(call.callbacks) if call.has_batch_callbacks() else None,
        metrics=metrics,
        end_line=call.end_progress_line,
    )
    memo = privates.memo(model)
    memo[queries.STOP_REASON] = None
    with open_run(setup) as run:
        run.cleanup.enter_context(iterators.safe_to_drop(call.input.dataset))
        run.cleanup.enter_context(call.synchronous_callbacks())
        run.cleanup.enter_context(call.watching_for_stops())
        run.cleanup.callback(call.drop_validation_data)
        run.cleanup.callback(lambda: memo.update({queries.STOP_REASON: run.stopping.reason}))
        yield Fit(call, run, cursor, metrics)
    if run.stopping.interrupted:
        run.stopping.signals.deliver()
    call.skip_the_rest()


class Fit:
    """Trains as Keras' own loop would, and tells Keras' callbacks the same things.

    Args:
        call: The user's call of `fit`.
        run: The run of its hooks.
        cursor: The position in its data.
        metrics: What hooks read the metrics from.
    """

    def __init__(self, call: calls.FitCall, run: Run, cursor: DataCursor, metrics: _EpochMetrics) -> None:
        self.run = run
        self._call = call
        self._model = call.model
        self._cursor = cursor
        self._metrics = metrics

    def train(self) -> None:
        run, logs = self.run, None
        run.start()
        if run.saves:
            self._call.warn_about_validation()
        with self._turn():
            self._stop_if_patience_was_spent()
        while self._cursor.epoch < self._call.epochs and not run.stopping.halted:
            logs = self._train_epoch()
        self._before_stop()
        run.finish()
        self._finalize_weights()
        with run.turn():
            self._call.callbacks.on_train_end(logs)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Lets Keras' callbacks run."""
        with self.run.turn():
            yield
            self._notice_stop_training()

    def _notice_stop_training(self) -> None:
        if self._model.stop_training:
            stopper = self._call.stopper
            reason = keras_state.out_of_patience(stopper) or "it set model.stop_training"
            self.run.session.request_stop(reason, by=stopper)

    def _stop_if_patience_was_spent(self) -> None:
        """A job that an `EarlyStopping` ended takes no further step when it is resumed."""
        for callback in self._call.callbacks.callbacks:
            reason = keras_state.out_of_patience(callback)
            if reason is not None:
                self.run.session.request_stop(reason, by=callback)

    def _train_epoch(self) -> Logs:
        run, cursor, epoch = self.run, self._cursor, self._cursor.epoch
        with run.session.progress.all_or_nothing():
            self._begin_epoch()
        while run.advance(cursor).batches:
            self._notice_stop_training()
        if run.stopping.halted:
            self._before_stop()
        is_cut_short = run.stopping.halted
        with run.session.progress.all_or_nothing():
            logs = self._logs_with_validation(epoch)
            if not is_cut_short:
                cursor.end_epoch()
            raw_weights = self._raw_weights()
            with self._turn():
                self._call.callbacks.on_epoch_end(epoch, logs)
        run.session.progress.save_instead(raw_weights)
        return logs

    def _raw_weights(self) -> Values:
        """Returns the values that a callback is about to swap for their moving averages, and those averages."""
        if not any(map(keras_state.swaps_in_averages, self._call.callbacks.callbacks)):
            return {}
        entries = self.run.session.state.entries
        swapped = [
            name
            for name, entry in entries.items()
            if name.endswith("/average") or (entry.kind == "weight" and not entry.per_replica)
        ]
        return {name: entries[name].read() for name in swapped}

    def _begin_epoch(self) -> None:
        cursor, progress = self._cursor, self.run.session.progress
        self._metrics.reopen()
        with self.run.turn(), contextlib.ExitStack() as stack:
            if cursor.in_epoch:
                # A resumed epoch has had its beginning: its metrics stand, and a schedule must not act on it twice.
                stack.enter_context(progress.done_before())
            self._model.reset_metrics()
            self._call.callbacks.on_epoch_begin(cursor.epoch)
        progress.save_instead({})
        self._call.show_progress_from(cursor.position)
        self.run.clock.reread()
        cursor.begin_epoch()

    def _logs_with_validation(self, epoch: int) -> Logs:
        run = self.run
        metrics = self._model.get_metrics_result()
        # An epoch resumed after its last batch has no step to say what its logs are.
        logs = calls.final_logs(self._model, run.stepper.results or metrics)
        before = run.session.state.snapshot(("metric", "seed"))
        with run.turn():
            logs.update(self._call.validate(epoch))
        if run.stopping.agreed_signal is not None:
            # The restart does this validation again.
            run.session.state.restore(before)
            self._before_stop()
        self._metrics.close(metrics)
        return logs

    def _before_stop(self) -> None:
        self._model.stop_training = self.run.stopping.reason is not None
        self.run.before_stop()

    def _finalize_weights(self) -> None:
        optimizer = self._model.optimizer
        if not isinstance(optimizer, keras.Optimizer) or self._call.epochs == 0:
            return
        # Before the first update the moving averages are zeros, which Keras would copy into the weights.
        if any(optimizers.averages(part) for part in self.run.session.state.optimizers.values()):
            optimizer.finalize_variable_values(self._model.trainable_weights)
