"""The step runner: the epochs of one `fit`."""

from __future__ import annotations

import contextlib
from typing import Any

import keras

from tf_hooks.core.bridge import callbacks as keras_state
from tf_hooks.core.bridge import calls, iterators, optimizers, privates
from tf_hooks.core.cursor import DataCursor
from tf_hooks.core.engine import Engine, Feed
from tf_hooks.core.program import StepProgram
from tf_hooks.core.progress import Progress


class Runner:
    """Trains as Keras' own loop would, and tells Keras' callbacks the same things."""

    def __init__(self, call: calls.FitCall) -> None:
        self._call = call
        self._model = call.model
        program = StepProgram.of(call.model, "train", call.input.dataset.element_spec)
        self.engine = Engine(call.model, "train", program, call.callbacks.callbacks)
        self._cursor = DataCursor(call.input, call.initial_epoch, call.epochs)
        self._progress = self.engine.progress = Progress(self.engine, self._cursor)
        self._has_batch_callbacks = self.engine.requests.batch_callbacks = call.has_batch_callbacks()
        self._told_of_stop = False

    def run(self) -> None:
        engine, call, memo = self.engine, self._call, privates.memo(self._model)
        memo["stop_reason"] = None
        with engine.running(call.end_progress_line) as stack:
            stack.enter_context(iterators.safe_to_drop(call.input.dataset))
            stack.enter_context(call.synchronous_callbacks())
            stack.enter_context(call.watching_for_stops())
            stack.callback(call.drop_validation_data)
            stack.callback(self._progress.close)
            stack.callback(lambda: memo.update(stop_reason=engine.stop))
            engine.hooks.call("initialize_state", engine.session)
            self._progress.settle()
            engine.start()
            if engine.requests.saves:
                stack.enter_context(engine.signals.held_back(engine.requests.signals))
            logs = None
            while self._cursor.epoch < call.epochs and not self._sync():
                logs = self._run_epoch()
            self._before_stop()
            engine.finish()
            self._finalize_weights()
            call.callbacks.on_train_end(logs)
            engine.sync()
            engine.peers.close()
        if engine.signals.pending:
            engine.signals.deliver()
        call.skip_the_rest()

    def _sync(self) -> bool:
        """Returns whether all workers halt."""
        self._notice_stop_training()
        self.engine.sync()
        return self.engine.halted

    def _notice_stop_training(self) -> None:
        if self._model.stop_training:
            stopper = self._call.stopper
            self.engine.request_stop(keras_state.out_of_patience(stopper) or "it set model.stop_training", stopper)

    def _run_epoch(self) -> dict[str, Any]:
        engine, cursor, callbacks, epoch = self.engine, self._cursor, self._call.callbacks, self._cursor.epoch
        self._progress.closed_metrics = None
        with self._progress.all_or_nothing():
            # A resumed epoch has had its beginning: its metrics stand, and a schedule must not act on it twice.
            with engine.program.state.preserved() if cursor.in_epoch else contextlib.nullcontext():
                self._model.reset_metrics()
                callbacks.on_epoch_begin(epoch)
            self._call.show_progress_from(cursor.batch)
            engine.clock.reread()
            cursor.begin_epoch()
        before, after = (self._before_batches, self._after_batches) if self._has_batch_callbacks else (None, None)
        while engine.advance(
            Feed(cursor.iterator, cursor.batch, cursor.batches_left, cursor.dependable, before, cursor.advance, after)
        ):
            self._notice_stop_training()
            if engine.ran_out:
                break
        ran_out = engine.ran_out
        if self._sync():
            self._before_stop()
        with self._progress.all_or_nothing():
            logs = self._close_epoch(epoch)
            if not self._told_of_stop:
                cursor.end_epoch(ran_out=ran_out)
            callbacks.on_epoch_end(epoch, logs)
        return logs

    def _before_batches(self) -> None:
        self._call.callbacks.on_train_batch_begin(self._cursor.batch)

    def _after_batches(self) -> None:
        self._call.callbacks.on_train_batch_end(self._cursor.batch - 1, self.engine.stepper.logs)

    def _close_epoch(self, epoch: int) -> dict[str, Any]:
        """Returns the epoch's logs, with those of its validation."""
        engine = self.engine
        metrics = self._model.get_metrics_result()
        # An epoch resumed after its last batch has no step to say what its logs are.
        logs = calls.final_logs(self._model, engine.stepper.logs or metrics)
        with engine.program.state.restored_if(lambda: engine.session.interrupted, ("metric", "seed")):
            logs.update(self._call.validate(epoch))
            engine.sync()
        if engine.agreed_signal:
            self._before_stop()
        self._progress.closed_metrics = metrics
        return logs

    def _before_stop(self) -> None:
        """Lets the hooks save, once, and ends the process if a signal is why."""
        engine = self.engine
        self._sync()
        if not self._told_of_stop:
            self._told_of_stop = True
            self._model.stop_training = engine.stop is not None
            engine.hooks.call("before_stop", engine.session)
            engine.sync()
        if engine.agreed_signal:
            engine.peers.close()
            engine.signals.deliver()

    def _finalize_weights(self) -> None:
        optimizer = self._model.optimizer
        if not isinstance(optimizer, keras.optimizers.Optimizer) or self._call.epochs == 0:
            return
        # Before the first update the moving averages are zeros, which Keras would copy into the weights.
        if any(optimizers.averages(part) for part in self.engine.program.state.optimizers.values()):
            optimizer.finalize_variable_values(self._model.trainable_weights)
