"""Takes a new cursor to the position that a checkpoint holds."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_hooks.common import log
from tf_hooks.core.api.state import DataPosition
from tf_hooks.core.api.values import Nest
from tf_hooks.core.data import data_sources, digests, python_objects, python_random, resharding, saved_iterators
from tf_hooks.core.data.batch_replay import BatchReplay, Likeness, ReplayLog, ReplayOutcome, varying
from tf_hooks.core.data.cursor import DataCursor
from tf_hooks.core.data.data_identity import DataIdentity
from tf_hooks.core.data.position import Pass, Position
from tf_hooks.core.resume import upgrade
from tf_hooks.core.tf_internals import iterators

_RESTART = 'To begin the epoch again, give the CheckpointSaverHook data_position="restart" for one start.'


class DataResumeOptions(NamedTuple):
    """How to get back."""

    method: DataPosition
    #: The steps done.
    step: int
    #: The batches that were used besides theirs.
    refused_batches: int
    replay_secs: float | None
    #: Returns whether its argument is true on any worker. All must go the same way.
    anyone: Callable[[bool], bool]
    #: Turns a batch into the tensors that a step takes.
    flatten: Callable[[Nest], list[tf.Tensor]]
    #: The saved iterators, by name.
    iterators: Mapping[str, np.ndarray | None]
    #: The checkpoint's data, if that is known.
    identity: DataIdentity | None
    #: How the data of any worker differs from that, as a clause.
    difference: str | None
    #: False where the log has said so already.
    warns: bool = True


class DataResume:
    """Brings the input into the state that the saved pass started from, and gets past the batches that were used.

    Attributes:
        drawn_from: The global random generators that the input uses, from a thread of its own and ahead of the steps.
    """

    def __init__(self, cursor: DataCursor, position: Position, way: DataResumeOptions) -> None:
        tracker = cursor.reader.track()
        assert tracker is not None
        self._cursor, self._reader, self._input, self._tracker = cursor, cursor.reader, cursor.input, tracker
        self._position, self._way = position, way
        self._current = None if position.current is None else dataclasses.replace(position.current)
        self.drawn_from: set[str] = set()
        self._has_the_rows = way.difference is None or bool(way.identity and tracker.own.has_the_rows_of(way.identity))
        self._has_the_order = False
        cursor.go_to_epoch(position.place.epoch, position.place.batch, in_epoch=position.place.in_epoch)
        cursor.used = position.used or cursor.used
        if way.identity is None and position.current is not None:
            # Those of an older format cannot be saved again.
            position = dataclasses.replace(position, current=dataclasses.replace(position.current, marks={}))
        cursor.destination, self._reader.current = position, position.current

    def go(self, *, will_train: bool) -> None:
        """A run that takes no step needs no batch, and leaves the input as the saved run did for the next."""
        self._take_up_what_lasts()
        kept = {**self._position.now.python, **python_random.get_state()}
        current, outcome = self._current, "goes on from its place"
        if current is not None and will_train and self._has_more_to_give(current):
            outcome = self._go_into(current) or outcome
        else:
            self._pass_edges(self._position.now.edges)
            self._tracker.restore(self._position.now)
            self._reader.current = current
        where_the_input_is = python_random.get_state()
        self._pass_edges(self._position.now.edges)
        python_random.set_state(where_the_input_is)
        self._tracker.set_python({name: state for name, state in kept.items() if name not in self.drawn_from})
        if will_train or self._position.is_tracked:
            self._cursor.destination = None
        if self._way.difference is not None and self._way.warns and will_train:
            log.warn(f"The data has changed since the checkpoint: {self._way.difference}. Training {outcome}.")

    def _take_up_what_lasts(self) -> None:
        position, tracker, saved = self._position, self._tracker, self._way.identity
        self._reader.current = None
        tracker.earlier_seeds, tracker.random_at_edges = position.seeds, dict(position.random_at_edges)
        tracker.filling.start, tracker.filling.is_due = position.filled_from, position.filled_from is not None
        tracker.assign_read_variables(position.read_variables)
        if saved is not None and self._has_the_rows:
            self._has_the_order = tracker.take_the_row_order_of(saved) and tracker.own.order == saved.order
            if self._has_the_order:
                tracker.set_permutations(position.permutations)
        tracker.source.use(tracker.source.shuffles.completed(position.seeds))
        if not position.is_tracked and self._input.kind == "dataset":
            for _ in range(position.iterators_made - (position.current is not None)):
                self._reader.new_pass()
            self._reader.end_pass()
        self._reader.iterators_made = position.iterators_made

    def _has_more_to_give(self, current: Pass) -> bool:
        place = self._position.place
        if current.old_shards is None and place.num_batches and current.consumed >= place.num_batches:
            is_whole = current.sharding.workers == 1 or current.sharding.by == "batch"
            # The data may be longer now, and that epoch is over all the same.
            current.has_ended |= is_whole and place.num_batches != self._input.num_batches
            if is_whole:
                return False
        return not current.has_ended and self._cursor.goes_on_with_its_pass

    def _pass_edges(self, edges: int) -> None:
        indexed = self._input.indexed
        with contextlib.nullcontext() if indexed is None else indexed.without_workers():
            self._reader.pass_edges(edges)

    # Into a pass.

    def _go_into(self, current: Pass) -> str | None:
        """Returns what training does, if that is not to go on from its place."""
        tracker, way = self._tracker, self._way
        self._pass_edges(current.start.edges)
        tracker.source.use(current.seeds, deterministic=self._reader.shared is not None)
        tracker.restore(current.start)
        tracker.refill()
        current.start, current.seeds = self._reader.state(), tracker.source.shuffles.seeds
        if callable(way.method) and current.consumed:
            self._reader.open(current, self._input.prepare(way.method(way.step)))
            for _ in range(way.refused_batches):
                self._cursor.pull()
            return None
        if not current.consumed:
            self._reader.open(current, self._reader.dataset())
            tracker.restore(self._position.now if self._position.is_tracked else current.start)
            return None
        can_be_checked = bool(current.marks) or self._has_the_rows
        if way.anyone(not can_be_checked):
            return self._begin_again(current, None)
        first = self._open(current, any_iterator=way.method == "iterator")
        replayed = self._replay(current, first)
        if way.anyone(replayed.reached < current.consumed and replayed.unlike is None):
            return self._give_up(current, replayed)
        if way.anyone(replayed.reached < current.consumed):
            return self._begin_again(current, replayed)
        if replayed.likeness is not Likeness.SAME and way.difference is None:
            log.info("The data goes on with the right records. What it draws at random is drawn anew.")
        if way.identity is None:
            current.marks = {}
        return None

    def _open(self, current: Pass, *, any_iterator: bool) -> int:
        """Opens the pass at the latest start that is known, and returns the batches before that."""
        source, old = self._tracker.source, current.old_shards
        if old is None and source.can_jump and self._has_the_rows:
            return self._jump(current)
        if isinstance(source, data_sources.IndexedSource):
            source.count_from(0)
        dataset = self._reader.dataset() if old is None else self._rest_of_the_old_shards(current)
        start = self._reader.state()
        self._reader.open(current, dataset, saveable_iterator=True)
        saved, content = current.iterator, self._usable_iterator(current, any_iterator)
        if saved is not None and content is not None:
            if iterators.deserialize(self._reader.iterator, content):
                self._tracker.restore(saved.state)
                self._reader.is_read_from_the_start = False
                return saved.consumed
            self._tracker.restore(start)
            self._reader.open(current, dataset, saveable_iterator=True)
        return 0 if old is None else old.consumed

    def _jump(self, current: Pass) -> int:
        """Stops one batch short, so that the replay of that one checks the jump."""
        source, first = self._tracker.source, current.consumed - 1
        if isinstance(source, data_sources.IndexedSource):
            if current.before_last_batch is None and not current.bad_records:
                first = 0
            source.fix_the_order()
            self._reader.of_this_pass.enter_context(source.without_workers())
            self._reader.pass_edges(self._position.now.edges - (not self._cursor.in_epoch))
            self._tracker.set_python(current.before_last_batch or {})
        rest = source.from_batch(first + len(current.bad_records), self._reader.of_this_pass)
        self._reader.open(current, rest, saveable_iterator=True)
        return first

    def _usable_iterator(self, current: Pass, any_iterator: bool) -> np.ndarray | None:
        """An iterator holds paths and records, and so fits only the very pipeline and files that it was saved from."""
        saved, way, own = current.iterator, self._way, self._tracker.own
        content = None if saved is None else way.iterators.get(saved.name)
        if saved is None or content is None or way.method == "replay" or way.difference is not None:
            return None
        is_repeatable = self._tracker.source.shuffles.is_repeatable
        is_the_best_way = saved.is_whole or any_iterator or not is_repeatable
        if not is_the_best_way or not saved_iterators.is_intact(saved.name, content):
            return None
        if way.identity is not None:
            return content if self._has_the_order and own.plan == way.identity.plan else None
        # Of an older format only a replay can tell whether the data is the same, and none can where it has no seed.
        if own.files:
            return content if upgrade.names_only(content, self._input.pipeline.strings()) else None
        return None if is_repeatable or self._input.pipeline.reads_files else content

    def _rest_of_the_old_shards(self, current: Pass) -> Iterable[Nest]:
        old, source, now = current.old_shards, self._tracker.source, self._reader.sharding
        assert old is not None
        change = f"The checkpoint is from the middle of the data on {old.sharding}, and the job has {now} now"
        if "user" in (old.sharding.by, now.by):
            raise ValueError(
                f"{change}. Your own code divides the data, so the rows that are left are not known. {_RESTART}"
            )
        dataset = self._input.pipeline.dataset
        graph = source.shuffles.graph(dataset) if source.shuffles.is_repeatable and self._is_in_order() else None
        if graph is None or graph.caches_to_a_file or not resharding.can_be_cut(source.whole().element_spec):
            raise ValueError(
                f"{change}. The rows that are left cannot be found again in a pipeline that has deterministic=False, "
                f"a cache in a file, another order than before, or over 512 MiB in memory. {_RESTART}"
            )
        old = dataclasses.replace(
            old,
            seeds=[seeds if source.shuffles.fits(seeds) else current.seeds or [] for seeds in old.seeds],
            seed_counts=[counts or current.start.seed_counts for counts in old.seed_counts],
        )
        progress, skipped = ReplayLog(0, old.consumed), itertools.count(1)
        rest, self._tracker.generators = resharding.rest_of(graph, old, lambda: progress.note(next(skipped)))
        return source.distributed(rest)

    def _is_in_order(self) -> bool:
        return self._has_the_order or self._way.identity is None

    def _replay(self, current: Pass, first: int) -> ReplayOutcome:
        assert self._reader.iterator is not None
        mark_of = digests.of_batch if self._way.identity is not None else upgrade.mark_of
        errors = len(current.bad_records)
        replay = BatchReplay(self._reader.iterator, first, lambda batch: mark_of(self._way.flatten(batch)), errors)
        before = self._tracker.get_python()
        replayed = replay.to(current.consumed, current.marks, self._tolerated(current), self._way.replay_secs)
        after = self._tracker.get_python()
        self.drawn_from = {*python_random.changed(before, after), *python_random.changed(after, before)}
        return replayed

    def _tolerated(self, current: Pass) -> Likeness:
        """Returns how unlike its mark a batch may be, and still be taken for the same rows."""
        pipeline, tracker, saved = self._input.pipeline, self._tracker, self._way.identity
        given = [self._input.given] if self._input.kind == "python" else []
        draws = python_objects.holdings_of([*given, *pipeline.python_functions()]).draws
        is_noisy = draws or bool(pipeline.usage.random_ops or pipeline.written_variables)
        if saved is None:
            return Likeness.OTHER if is_noisy else Likeness.SAME
        is_noisy |= tracker.own.transform != saved.transform
        if not self._has_the_rows:
            return Likeness.PARTLY if is_noisy else Likeness.SAME
        is_in_order = self._has_the_order and tracker.source.shuffles.is_repeatable
        # What a generator draws may be its order. Only a second tensor, such as the labels, can tell.
        may_reorder = draws and self._input.indexed is None and self._is_generated()
        if may_reorder and len(varying(current.marks.values())) > 1 and self._reader.sharding.workers == 1:
            return Likeness.PARTLY
        return Likeness.OTHER if is_in_order and is_noisy else Likeness.PARTLY

    def _is_generated(self) -> bool:
        return self._input.kind == "python" or self._input.pipeline.has_a_generator

    # Where the place cannot be found.

    def _give_up(self, current: Pass, replayed: ReplayOutcome) -> str | None:
        """`replay_secs` is over."""
        too_long = f"Replaying {current.consumed} batches takes more than replay_secs={self._way.replay_secs:g}"
        saved = current.iterator
        is_at_hand = self._usable_iterator(current, True) is not None and saved and saved.consumed == current.consumed
        if not self._way.anyone(not is_at_hand) and not self._way.anyone(self._open(current, any_iterator=True) == 0):
            log.warn(f"{too_long}. The data goes on with the right records, and what it draws at random is drawn anew.")
            return None
        log.warn(f"{too_long}, so the position in the data is lost. Raise that, or leave it out.")
        return self._begin_again(current, replayed)

    def _begin_again(self, current: Pass, replayed: ReplayOutcome | None) -> str:
        """No row is left out, and some come a second time."""
        cursor, reader = self._cursor, self._reader
        is_one_shot = self._input.kind == "python" and self._input.indexed is None
        reached = 0
        if is_one_shot and replayed is not None:
            reached = replayed.reached
            current.consumed = reached
            current.marks = {count: mark for count, mark in current.marks.items() if count <= reached}
            if replayed.unlike is not None:
                cursor.put_back(replayed.unlike)
        else:
            reader.end_pass()
            self.drawn_from = set()
        if not self._input.steps_per_epoch:
            cursor.position = reached
        elif not self._has_the_rows and cursor.position < self._input.steps_per_epoch:
            cursor.position = 0
        if self._way.difference is None and replayed is not None and replayed.unlike is not None:
            log.warn(
                "The data does not come in the order that it had, so it starts again from its beginning. For an exact "
                "resume, keep the pipeline as it was, and seed all that shuffles."
            )
        return f"begins epoch {cursor.epoch + 1} again, on the data as it is now"
