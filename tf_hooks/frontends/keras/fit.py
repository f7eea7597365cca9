"""The epochs of one `fit`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras

from tf_hooks.common import log
from tf_hooks.core.api.hook_base import StopReason
from tf_hooks.core.api.state import Values
from tf_hooks.core.data.cursor import DataCursor
from tf_hooks.core.run.progress import Arguments
from tf_hooks.core.run.run import Run
from tf_hooks.core.run.run_builder import RunSetup, open_run
from tf_hooks.core.tf_internals import iterators
from tf_hooks.frontends.keras import (
    callback_frames,
    callback_state as keras_state,
    keras_settings,
    model_adapter,
    model_evaluator,
    model_memo,
    models,
    optimizers,
)
from tf_hooks.frontends.keras.batch_groups import BatchGroups
from tf_hooks.frontends.keras.callback_side_effects import CallbackSideEffects
from tf_hooks.frontends.keras.flavors.choice import flavor_of
from tf_hooks.frontends.keras.flavors.shared import calls, step_functions
from tf_hooks.frontends.keras.validation_state import ValidationState

Logs = dict[str, Any]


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


class _FitParts(NamedTuple):
    cursor: DataCursor
    metrics: _EpochMetrics
    side_effects: CallbackSideEffects
    groups: BatchGroups


@contextlib.contextmanager
def opening(call: calls.FitCall) -> Iterator[Fit]:
    """Yields a `fit` that is ready to train, and afterwards has Keras' own loop do nothing."""
    model = call.model
    step_functions.require_keras_own(model, "train")
    program = model_adapter.program_of(model, "train", call.input.dataset.element_spec)
    cursor, side_effects = (
        DataCursor(call.input, program.state, call.initial_epoch, call.epochs),
        CallbackSideEffects(call),
    )
    cursor.go_to_epoch(call.initial_epoch, call.initial_batch)
    parts = _FitParts(cursor, _EpochMetrics(model), side_effects, BatchGroups(call, cursor, side_effects))
    validation_data, stateful = call.given["validation_data"], keras_state.stateful_among(calls.members(call.callbacks))
    setup = RunSetup(
        program,
        call.hooks,
        model_evaluator.ModelEvaluator(),
        cursor,
        stateful=[side_effects, ValidationState(model, validation_data), *stateful],
        result=keras_state.history_among(stateful),
        listener=parts.groups if call.has_batch_callbacks() else None,
        is_free_between_stretches=True,
        arguments=Arguments(keras_settings.of_the_call(call), validation_data),
        metrics=parts.metrics,
        name="fit",
        expects_workers=models.is_prepared_for_workers(model),
        end_line=call.end_progress_line,
        read_stack=callback_frames.read_stack,
    )
    model_memo.of(model).stop_reason = None
    with open_run(setup) as run:
        run.cleanup.enter_context(iterators.safe_to_drop(call.input.dataset))
        run.cleanup.enter_context(call.under_a_run())
        run.cleanup.enter_context(call.watching_callbacks())
        run.cleanup.callback(call.drop_validation_data)
        run.cleanup.callback(lambda: setattr(model_memo.of(model), "stop_reason", run.stopping.reason))
        yield Fit(call, run, parts)
    if run.stopping.interrupted:
        run.stopping.signals.deliver()
    call.skip_the_rest()


class Fit:
    """Trains as Keras' own loop would, and tells Keras' callbacks the same things."""

    def __init__(self, call: calls.FitCall, run: Run, parts: _FitParts) -> None:
        self.run = run
        self._call = call
        self._model = call.model
        self._cursor, self._metrics, self._groups = parts.cursor, parts.metrics, parts.groups
        self._side_effects, self._tell_callbacks = parts.side_effects, parts.side_effects.tell_callbacks
        self._has_listeners = call.has_batch_callbacks()
        self._swappers = list(filter(keras_state.swaps_in_averages, calls.members(call.callbacks)))
        #: Whether a callback on this worker is why the run is stopping.
        self._callback_stops = False
        self._has_warned_of_the_validation = False

    def train(self, told_logs: Callable[[], Logs]) -> None:
        """`told_logs` returns those of the last epoch as the callbacks have left them."""
        run, logs = self.run, None
        run.start()
        if run.saves:
            self._call.warn_of_inexact_resumes()
        with self._turn():
            self._swap_as_the_last_epoch_did()
            self._stop_if_patience_was_spent()
        epoch_was_ended = self._side_effects.resumes_in_an_ended_epoch(in_epoch=self._cursor.in_epoch)
        run.session.progress.take_up_the_data()
        # A fit that was stopped inside an epoch closed that after its last save, and so does a rerun.
        while self._cursor.epoch < self._cursor.epochs and (
            not run.stopping.halted or (logs is None and self._cursor.in_epoch)
        ):
            logs = self._train_epoch(told_logs, was_ended=epoch_was_ended)
            epoch_was_ended = False
        self._before_stop()
        run.finish(functools.partial(self._end_as_keras_does, logs))

    def _end_as_keras_does(self, logs: Logs | None) -> None:
        self._finalize_weights()
        self._call.drop_validation_data()
        with self.run.turn():
            self._call.callbacks.on_train_end(logs)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Lets Keras' callbacks run."""
        with self.run.turn():
            yield
            self._notice_stop_training()

    def _notice_stop_training(self) -> None:
        if self._model.stop_training and self.run.stopping.reason is None:
            stopper = self._call.watched.stopper
            reason = keras_state.out_of_patience(stopper)
            if reason is not None:
                self.run.session.progress.finish()
            reason = reason or "it set model.stop_training"
            self.run.stopping.ask(StopReason(stopper, self.run.clock.step, reason), firmly=False)
            self._callback_stops = True

    def _go_on_if_stop_training_was_cleared(self, *, was_cut_short: bool) -> None:
        """In Keras, that is how a callback ends one epoch and not the run."""
        run = self.run
        if run.peers.anyone(run.stopping.is_firm or (self._callback_stops and self._model.stop_training)):
            return
        run.take_back_stop()
        self._side_effects.note_cleared_stop()
        self._model.stop_training = self._callback_stops = False
        if was_cut_short:
            self._cursor.end_epoch(early=True)

    def _stop_if_patience_was_spent(self) -> None:
        """A job that an `EarlyStopping` ended takes no further step when it is resumed."""
        for callback in calls.members(self._call.callbacks):
            reason = keras_state.out_of_patience(callback)
            if reason is not None:
                self.run.session.progress.finish()
                self.run.session.request_stop(reason, by=callback)

    def _train_epoch(self, told_logs: Callable[[], Logs], *, was_ended: bool) -> Logs:
        """With `was_ended`, a callback had ended this epoch early before the run was resumed."""
        run, cursor, epoch = self.run, self._cursor, self._cursor.epoch
        with run.session.progress.all_or_nothing():
            self._begin_epoch()
        if was_ended:
            self._model.stop_training = True
            self._notice_stop_training()
        self._train_batches()
        if run.stopping.halted:
            self._before_stop()
        is_cut_short = run.stopping.halted
        with run.session.progress.all_or_nothing():
            self._end_last_group(is_stopped=is_cut_short)
            logs = self._logs_with_validation(epoch)
            if not is_cut_short:
                cursor.end_epoch()
            raw_weights = self._raw_weights()
            with self._turn():
                self._tell_callbacks("on_epoch_end", epoch, logs)
        run.session.progress.save_instead(raw_weights)
        run.after_epoch(told_logs())
        if run.stopping.halted:
            self._go_on_if_stop_training_was_cleared(was_cut_short=is_cut_short)
        return logs

    def _train_batches(self) -> None:
        try:
            while self.run.advance(self._cursor).batches:
                if not self._groups.is_open:
                    self._notice_stop_training()
        except Exception:
            if self.run.saves and self._groups.is_ending:
                log.event(
                    "This step is saved, though not every callback has finished its on_train_batch_end. "
                    "A resume does not call that again."
                )
            raise

    def _end_last_group(self, *, is_stopped: bool) -> None:
        results = self.run.executor.results or self._model.get_metrics_result()
        with self._turn():
            if self._has_listeners:
                self._groups.end_epoch(results, is_stopped=is_stopped)

    def _swap_as_the_last_epoch_did(self) -> None:
        """Follows a resume between two epochs, from a checkpoint with the raw weights.

        A swap rounds the weights, and it decides which ones the end of `fit` leaves in the model.
        """
        cursor, progress = self._cursor, self.run.session.progress
        last_epoch = min(cursor.epoch, cursor.epochs) - 1
        if cursor.in_epoch or last_epoch < self._call.initial_epoch or not progress.has_all_variables:
            return
        progress.save_instead(self._raw_weights())
        for swapper in self._swappers:
            keras_state.swap_in_averages(swapper, last_epoch)

    def _raw_weights(self) -> Values:
        """Returns the values that a callback is about to swap for their moving averages, and those averages."""
        if not self._swappers:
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
        # Resetting a metric is a collective op, which a worker with fewer epochs would never join.
        self.run.peers.exchange(stage="at the start of an epoch")
        with self.run.turn(), contextlib.ExitStack() as stack:
            if cursor.in_epoch:
                # A resumed epoch has had its beginning: its metrics stand, and a schedule must not act on it twice.
                stack.enter_context(progress.done_before())
            self._model.reset_metrics()
            self._tell_callbacks("on_epoch_begin", cursor.epoch)
        progress.save_instead({})
        self._call.show_progress_from(cursor.position)
        self._follow_the_optimizers_count()
        is_resumed = cursor.in_epoch
        cursor.begin_epoch()
        if is_resumed:
            with self.run.turn():
                if self._has_listeners:
                    self._groups.reopen(progress.done_before())

    def _follow_the_optimizers_count(self) -> None:
        """A callback may have loaded weights, and the optimizer's state with them."""
        before = self.run.clock.step
        self.run.executor.correct_the_count()
        self.run.clock.reread()
        if self.run.clock.step < before:
            log.event(f"A callback has set the optimizer back, and so the global step, to {self.run.clock.step}.")

    def _logs_with_validation(self, epoch: int) -> Logs:
        run = self.run
        metrics = self._model.get_metrics_result()
        # An epoch resumed after its last batch has no step to say what its logs are.
        logs = flavor_of(self._model).models.final_logs(self._model, run.executor.results or metrics)
        before = run.session.state.snapshot(("metric", "seed"))
        with run.turn():
            logs.update(self._call.validate(epoch))
        if run.saves:
            self._warn_of_a_random_validation()
        if run.stopping.agreed_signal is not None:
            # The restart does this validation again.
            run.session.state.restore(before)
            self._before_stop()
        self._metrics.close(metrics)
        return logs

    def _warn_of_a_random_validation(self) -> None:
        random_ops = model_adapter.random_ops_in_tests(self._model)
        if random_ops and self._call.given["validation_data"] is not None and not self._has_warned_of_the_validation:
            self._has_warned_of_the_validation = True
            log.warn(
                f"A resume will validate with other noise, since the test step draws from the tf.random op "
                f"{', '.join(random_ops)}. A callback that goes by the results may then decide otherwise. Draw from a "
                "tf.random.Generator, or not at all in validation."
            )

    def _before_stop(self) -> None:
        self._model.stop_training = self.run.stopping.reason is not None
        self.run.before_stop()

    def _finalize_weights(self) -> None:
        optimizer = self._model.optimizer
        if not hasattr(optimizer, "finalize_variable_values") or self._call.epochs == 0:
            return
        # Before the first update the moving averages are zeros, which Keras would copy into the weights.
        if (
            not optimizers.keeps_averages(optimizer)
            or flavor_of(optimizer).optimizers.calls_variable(optimizer).numpy() > 0
        ):
            optimizer.finalize_variable_values(self._model.trainable_weights)
