"""Hooks in `evaluate` and `predict`, where Keras' own loop runs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

from tf_hooks.core.api.values import Nest
from tf_hooks.core.run.iterator_feed import IteratorFeed
from tf_hooks.core.run.run import Run
from tf_hooks.core.run.run_builder import RunSetup, open_run
from tf_hooks.core.step import replica_values
from tf_hooks.core.tf_internals import batch_barrier, coordination, iterators
from tf_hooks.core.workers import collectives, shard_checks
from tf_hooks.frontends.keras.flavors.shared import calls


def stand_in(call: calls.Call, setup: RunSetup) -> None:
    """Has a run stand in for the test or predict function, for the length of the call's loop."""
    if _resets_in_the_run(call, setup):
        call.pass_over_the_next_reset()
    call.wrap_loop(functools.partial(_standing_in, call, setup))


def _resets_in_the_run(call: calls.Call, setup: RunSetup) -> bool:
    """Resetting a metric is a collective op. It must wait for a round that shows that every worker is evaluating."""
    return setup.program.adapter.mode == "test" and coordination.rank_and_size(call.model.distribute_strategy)[1] > 1


@contextlib.contextmanager
def _standing_in(call: calls.Call, setup: RunSetup) -> Iterator[None]:
    mode = setup.program.adapter.mode
    with open_run(setup) as run:
        functions = _Functions(call, run)
        run.cleanup.enter_context(iterators.safe_to_drop(call.input.dataset))
        run.cleanup.enter_context(call.under_a_run())
        run.cleanup.enter_context(call.calling(mode, getattr(functions, mode)))
        if not shard_checks.have_one_length(run.peers, call.input, setup.name):
            run.cleanup.enter_context(call.to_the_end_of_the_data())
        if _resets_in_the_run(call, setup):
            call.model.reset_metrics()
        run.start()
        with run.turn():
            yield
        run.finish()


class _Functions:
    """What Keras calls for each group of batches."""

    def __init__(self, call: calls.Call, run: Run) -> None:
        self._call = call
        self._limit = call.input.steps_per_epoch
        self._run = run

    def test(self, iterator: batch_barrier.BarrierIterator) -> Nest:
        run, wanted = self._run, self._call.group_size
        if self._limit:
            wanted = min(wanted, self._limit - run.clock.step)
        feed = IteratorFeed(iterator.source, run.clock.step, wanted)
        done = self._use_up(feed)
        if done == 0 and wanted > 0 and not run.stopping.halted:
            raise StopIteration
        if run.stopping.halted:
            self._call.stop("test")
        return run.executor.results

    def predict(self, batches: list[Nest]) -> Nest:
        run, outputs = self._run, []
        feed = IteratorFeed(iter(batches), run.clock.step, len(batches))
        while run.advance(feed).batches:
            outputs += collectives.in_batch_order(run.peers.exchange(run.executor.results))
        if run.stopping.halted:
            self._call.stop("predict")
        if not outputs:
            raise ValueError(f"predict has nothing to return. {run.stopping.reason}")
        return replica_values.join_nests(outputs, replica_values.Reduce.EVERY_ROW)

    def _use_up(self, feed: IteratorFeed) -> int:
        start = feed.position
        while self._run.advance(feed).batches:
            pass
        return feed.position - start
