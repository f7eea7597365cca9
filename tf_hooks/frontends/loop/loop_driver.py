"""Drives a run one stretch at a time, as the user's loop asks for them."""

from __future__ import annotations

import tensorflow as tf

from tf_hooks.common import log
from tf_hooks.core.api import values
from tf_hooks.core.api.values import Nest
from tf_hooks.core.data.cursor import DataCursor
from tf_hooks.core.execution.step_executor import Feed
from tf_hooks.core.execution.step_program import StepProgram
from tf_hooks.core.run.iterator_feed import IteratorFeed
from tf_hooks.core.run.run import Advance, Run
from tf_hooks.frontends.plain import function_inputs
from tf_hooks.frontends.plain.function_steps import FunctionAdapter


class Loop:
    """Whichever way a worker leaves its loop, it takes part in the same rounds as those that are still in theirs.

    Args:
        run: The run, not yet started.
        program: Its step.
        stream: Its data, which is empty if the user brings each batch.
        cursor: The position in that.
        owner: Who has stopped the run if the user leaves the loop.
        has_data: False if the user brings each batch.
    """

    def __init__(
        self,
        run: Run,
        program: StepProgram,
        stream: function_inputs.Stream,
        cursor: DataCursor,
        owner: object,
        *,
        has_data: bool,
    ) -> None:
        self.run = run
        self._program = program
        self._stream = stream
        self._cursor = cursor
        self._owner = owner
        self._has_data = has_data
        self._spec = stream.spec
        #: Whether all workers have agreed that the data has ended.
        self._out_of_data = False
        self._closed = False

    def start(self) -> None:
        self.run.start()
        self.run.session.progress.take_up_the_data()
        self._cursor.begin_epoch()

    def should_stop(self) -> bool:
        if self._closed:
            return True
        # Only `run_stretch` can hold a round, since a worker may call this any number of times.
        if self.run.peers.size == 1:
            self._end_turn()
        if self._is_over() or self.run.stopping.reason is not None:
            return True
        if self._can_look_ahead():
            self._look_ahead()
        return self._has_data and self._cursor.left == 0

    def run_stretch(self, batch: Nest) -> Nest:
        if self._closed or self._is_over():
            raise RuntimeError("run was called after the session had stopped. Ask should_stop() before each call.")
        if not self._has_data:
            shares = self._stream.cut(batch)
            self._follow_spec()
            self._advance(IteratorFeed(iter([shares]), limit=1))
        elif batch is not None:
            raise ValueError("run takes no batch, since the session has data. Give the batches in one way only.")
        else:
            self._advance_to_the_end_of_a_stretch()
        return self._results()

    def finish(self) -> None:
        if not self._is_over():
            if not self._has_data or self._cursor.left != 0:
                self.run.session.request_stop("the loop was left", by=self._owner)
            # This runs no batch. It is the round in which the other workers hear of the end.
            self.run.advance(self._cursor)
        self.run.before_stop()
        self.run.finish()

    def close(self) -> None:
        self._closed = True

    def _is_over(self) -> bool:
        return self.run.stopping.halted or self._out_of_data

    def _advance_to_the_end_of_a_stretch(self) -> None:
        """Batches that come through the host go one by one, and so does one that was looked at ahead."""
        longest = self._program.adapter.settings.steps_per_execution
        while True:
            if self._stream.kind == "python":
                self._look_ahead()
            advance = self._advance(self._cursor)
            was_undone = advance.fault is not None and bool(advance.fault.symptoms)
            if self._is_over() or self._cursor.left == 0:
                return
            if not was_undone and (advance.hooks_ran or self._cursor.position % longest == 0):
                return

    def _advance(self, feed: Feed) -> Advance:
        advance = self.run.advance(feed)
        self._out_of_data = advance.out_of_data
        if advance.out_of_data and self._has_data and self._cursor.left != 0:
            log.warn(f"Another worker's data has ended after {self._cursor.position} batches, so this loop ends too.")
        if advance.hooks_ran:
            # The user's code comes next, and may start a collective op.
            self._end_turn()
        self._exit_on_a_signal()
        return advance

    def _end_turn(self) -> None:
        self.run.end_turn()
        self._exit_on_a_signal()

    def _exit_on_a_signal(self) -> None:
        if self.run.stopping.agreed_signal is not None:
            self.run.before_stop()

    def _can_look_ahead(self) -> bool:
        """Returns whether only the next batch can show if there is one, and this worker can take it alone."""
        if not self._has_data or self._stream.endless or self._stream.num_batches:
            return False
        return self._stream.kind == "python" or self.run.peers.size == 1

    def _look_ahead(self) -> None:
        with self.run.executor.waiting_for_input():
            self._cursor.peek()
        self._follow_spec()

    def _follow_spec(self) -> None:
        if self._stream.spec is not self._spec:
            self._spec = self._stream.spec
            self._program.use_spec(self._spec)

    def _results(self) -> Nest:
        results, adapter = self.run.executor.results, self._program.adapter
        if not results:
            return None
        converted = {name: _to_numpy(value) for name, value in results.items()}
        if isinstance(adapter, FunctionAdapter) and adapter.returns_one:
            return converted["loss"]
        return converted


def _to_numpy(value: Nest) -> Nest:
    if isinstance(value, tf.Tensor):
        return value.numpy()
    return tf.nest.map_structure(values.to_numpy, value)
