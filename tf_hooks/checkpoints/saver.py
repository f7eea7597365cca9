"""`CheckpointSaverHook`: saves a run, and resumes it."""

from __future__ import annotations

import concurrent.futures
import contextlib
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tf_hooks.checkpoints import failure_note, results, run_folder, starting_point, store
from tf_hooks.checkpoints.listeners import CheckpointSaverListener, checked_listeners
from tf_hooks.checkpoints.retention import Ranking, Retention
from tf_hooks.checkpoints.write_queue import WriteQueue, Written
from tf_hooks.common import checks, log
from tf_hooks.core.api import cadence, pieces, signal_arguments as signal_names
from tf_hooks.core.api.faults import Fault
from tf_hooks.core.api.finite_state import FiniteCheck, NotFiniteError
from tf_hooks.core.api.hook_base import RunContext, RunDescription, RunValues
from tf_hooks.core.api.monitor import current_monitor
from tf_hooks.core.api.session import Session
from tf_hooks.core.api.state import DATA_POSITIONS, DataPosition, Ending, MismatchError, Snapshot, Values
from tf_hooks.core.api.values import Foreign
from tf_hooks.frontends.hook import Hook
from tf_hooks.storage import files, urls

# How often the chief checks that its folder is still there.
_LOOK_SECS = 1.0
_KEEP_MAX = checks.Default(5)


class CheckpointSaverHook(Hook):
    """Saves the whole run, and resumes from the latest checkpoint when the script is run again.

    It saves at the start, on its cadence, at the end, on a signal and on an error. Only the chief writes. Weights that
    are not finite end the run unsaved. It takes the place of the saver that `standard_hooks` has for the same folder.

    ```python
    model.fit(x, y, epochs=2, callbacks=[tf_hooks.CheckpointSaverHook("runs/a", save_secs=600)])
    ```

    Args:
        checkpoint_dir: The folder or URL, which no other job may write to.
        save_secs: The time between two saves. Give this or `save_steps`.
        save_steps: The steps between two saves.
        listeners: Objects to tell of each save.
        keep_max: How many of the latest checkpoints stay. None or 0 keeps all. By default 5, or beside `standard_hooks`
            the config's `keep_checkpoint_max` if that keeps more.
        keep_every_n_hours: Also keeps one checkpoint for each time of this length. Beside `standard_hooks`, the
            default is the config's.
        keep_best: Also keeps so many checkpoints with the best results. It saves when a result is among those.
        monitor: The result to go by: one of an epoch's logs, or an evaluation's, such as "eval/loss".
        mode: Whether its "min" or its "max" is best. "auto" tells by its name.
        resume: Whether to load the folder's latest checkpoint.
        start_from: A step of this folder to go back to; later checkpoints are set aside. Or the path of another
            folder's checkpoint, from which this one branches. A restart goes on from where that has led.
        async_save: Whether training goes on during a write. By default it does, unless there are listeners.
        data_position: How a resume finds its place in the data: "auto", "iterator", "replay" or "restart". Or a
            function that takes the steps done and returns the data from there on.
        replay_secs: How long a resume may read past batches that were used already. By default there is no limit.
        on_new_data: "raise" refuses other data for a finished run that has no more epochs or steps. "continue" trains
            all epochs on any new data, from the folder's weights, as for retraining each day.
        signals: Each of these saves and then exits; by default SIGTERM and SIGINT. Add "SIGUSR1" for Slurm's warning.
        signal_grace_secs: The process ends this long after a signal, even if it is stuck; 25 by default. None sets
            no limit.
        state: More objects to save, by name, such as variables that only a callback uses.

    Raises:
        ValueError: If an argument is out of range. In `fit`, if the folder holds another model's or another program's
            checkpoints, only damaged ones, or a finished run with other data, settings, seed or warm start; or if
            there is no such checkpoint as `start_from`, or no such result as `monitor`.
        RuntimeError: In `fit`, if another job is writing to the folder.
        NotFiniteError: In `fit`, at a save whose weights or slots are not finite.
        OSError: In `fit`, if a save to a disk fails four times, or an object store refuses it or is down for an hour.
            The earlier checkpoints stay.
    """

    # After the other hooks, so that a checkpoint holds their state after this step and none follows their error.
    run_order = 40
    training_only = True
    saves_on_error = True
    #: Whether it leaves its folder to any other saver that the run has for that.
    gives_way = False

    def __init__(
        self,
        checkpoint_dir: checks.PathLike,
        save_secs: float | None = None,
        save_steps: int | None = None,
        *,
        listeners: Iterable[CheckpointSaverListener] | None = None,
        keep_max: int | None = _KEEP_MAX,
        keep_every_n_hours: float | None = None,
        keep_best: int = 0,
        monitor: str = "val_loss",
        mode: str = "auto",
        resume: bool = True,
        start_from: int | checks.PathLike | None = None,
        async_save: bool | None = None,
        data_position: DataPosition = "auto",
        replay_secs: float | None = None,
        on_new_data: str = "raise",
        signals: Iterable[str | int] = signal_names.DEFAULT,
        signal_grace_secs: float | None = signal_names.GRACE_SECS,
        state: Mapping[str, Foreign] | None = None,
    ) -> None:
        super().__init__()
        self._directory = urls.checked("checkpoint_dir", checkpoint_dir)
        self._timer = cadence.timer_from(save_steps=save_steps, save_secs=save_secs)
        self._listeners = checked_listeners(listeners)
        self._own_keep_max = checks.optional_integer("keep_max", keep_max, minimum=0)
        self._has_the_default_keep_max = isinstance(keep_max, checks.Default)
        self._keep_every_hours = checks.optional_number("keep_every_n_hours", keep_every_n_hours)
        self._ranking = Ranking.from_arguments(keep_best, monitor, mode)
        if resume not in (True, False):
            raise TypeError(
                f"resume must be True or False. To choose a checkpoint, use start_from. Received: {resume=}."
            )
        self._resume, self._start_from = resume, starting_point.checked(start_from)
        if start_from is not None and not resume:
            raise ValueError(f"start_from={start_from!r} needs resume=True. Leave out one of the two.")
        self._async_save = async_save
        self._data_position = data_position
        if not callable(data_position):
            checks.one_of("data_position", data_position, DATA_POSITIONS)
        if not isinstance(state, Mapping | None):
            raise TypeError(f"state must be a dict of objects by name. Received: state={state!r}.")
        self._state = dict(state or {})
        self._replay_secs = checks.optional_number("replay_secs", replay_secs)
        self._continues = checks.one_of("on_new_data", on_new_data, ("raise", "continue")) == "continue"
        self._signals = signal_names.numbers_of(signals)
        self._grace_secs = signal_names.grace_of("signal_grace_secs", signal_grace_secs)
        #: Only the chief has one.
        self._queue: WriteQueue | None = None
        self._session: Session | None = None

    @property
    def checkpoint_dir(self) -> str:
        """The folder that it saves to."""
        return self._directory

    @contextlib.contextmanager
    def listening(self, listeners: Iterable[CheckpointSaverListener]) -> Iterator[None]:
        """Adds listeners for the length of a `with` block.

        Args:
            listeners: Those to add.
        """
        own = self._listeners
        self._listeners = [*own, *listeners]
        try:
            yield
        finally:
            self._listeners = own

    @property
    def _in_background(self) -> bool:
        return not self._listeners if self._async_save is None else self._async_save

    @property
    def can_wait(self) -> bool:
        """Listeners hear of a write in the background from `next_step`, and may ask things of other workers."""
        return super().can_wait and not (self._listeners and self._in_background)

    @can_wait.setter
    def can_wait(self, can_wait: bool) -> None:
        self.__dict__["can_wait"] = can_wait

    def begin(self) -> None:
        self._monitor = current_monitor()
        self._timer.reset()
        self._look_at_the_folder_at = 0.0
        self._saved_step: int | None = None
        self._on_disk: int | None = None
        #: How the checkpoint on disk has this fit ending; None if that is of an earlier fit.
        self._ending_on_disk: Ending | None = None
        self._folder: run_folder.RunFolder | None = None
        self._of_this_run = contextlib.ExitStack()
        self._started = self._write_failed = self._has_warned_of_the_grace = False
        #: Whether the latest save is one that the cadence, or the end of the run, called for.
        self._planned = False
        self._finite = FiniteCheck()
        self._retention: Retention | None = None
        self._last_failure: failure_note.Failure | None = None
        #: A step that it is due on only to see whether an evaluation is among the best.
        self._only_looks_at: int | None = None

    def describe_run(self, description: RunDescription) -> None:
        self._rivals = description.savers.setdefault(urls.canonical(self._directory), [])
        self._rivals.append(self)
        self._description = description

    def initialize_state(self, session: Session) -> None:
        own = [saver for saver in self._rivals if not saver.gives_way]
        if len(own) > 1:
            raise ValueError(f"This run has {len(own)} CheckpointSaverHooks for {self._directory}. Leave one of them.")
        if self is not (own or self._rivals)[0]:
            return
        self._of_this_run.enter_context(
            self.listening(one for saver in self._rivals if saver is not self for one in saver._listeners)
        )
        self._session = session
        session.progress.include(self._state)
        session.progress.expect_saves(self._data_position)
        writer = None
        self._keep_max, keep_every_secs = self._limits_of_pruning()
        if session.config.is_chief:
            writer = store.CheckpointStore(self._directory, self._keep_max, keep_every_secs)
            self._queue = WriteQueue(
                writer, self._keep_max, lambda prefix, step: self._tell_of(prefix, step, time.time())
            )
            self._finite.accept(session.state)
            for listener in self._listeners:
                listener.begin()
        split = [copy for entry in session.state.entries.values() for copy in entry.copies if pieces.is_split(copy)]
        self._folder = run_folder.RunFolder(self._directory, writer, {tuple(copy.shape) for copy in split})
        if failure_note.NAME in self._folder.entries:
            self._last_failure = failure_note.read(self._directory)
        if self._resume:
            self._folder.choose_the_start(self._start_from)
            self._take_up(session, self._folder)
        if writer is not None:
            known = results.read(self._directory) if results.NAME in writer.entries and self._resume else {}
            self._retention = Retention(self._directory, self._ranking, self._description, known)
            self._monitor.news.wants_a_save = False
            if self._ranking.size:
                self._monitor.listen_to_scalars(self._note_scalars)

    def _limits_of_pruning(self) -> tuple[int | None, float | None]:
        """Where it has none of its own, it deletes nothing that the saver it replaces would keep."""
        limits = [one._own_keep_max for one in (self._rivals if self._has_the_default_keep_max else [self])]
        hours = next(filter(None, (one._keep_every_hours for one in (self, *self._rivals))), None)
        return max(filter(None, limits)) if all(limits) else None, hours and 3600 * hours

    def _take_up(self, session: Session, folder: run_folder.RunFolder) -> None:
        try:
            self._ending_on_disk = session.progress.take_up(
                folder, self._data_position, self._replay_secs, continues=self._continues
            )
        except MismatchError as error:
            raise ValueError(
                f"{folder.loaded and folder.loaded.prefix} is a checkpoint of another model:\n{error}\n"
                "Train in a new folder, and use warm_start for the weights that still fit."
            ) from None
        if folder.loaded is not None:
            self._monitor.news.resumed = True
            log.info(f"Resumed from {folder.loaded.prefix}.")
        if self._queue is None or (folder.start is not None and folder.start.is_a_branch):
            return
        for bad in folder.damaged:
            self._queue.store.set_aside(bad)
        folder.damaged, latest = [], folder.latest()
        if latest is not None and latest.step is not None and session.progress.resumed:
            self._on_disk = latest.step
            self._tell_of(latest.prefix, latest.step, latest.stamp["time"])

    def _tell_of(self, prefix: str, step: int, written_at: float) -> None:
        self._monitor.news.checkpoint = {"step": step, "time": written_at, "path": prefix}

    def after_create_session(self, session: Session, coord: Session) -> None:
        if self._folder is None:
            return
        session.hold_signals(self._signals, self._grace_secs)
        self._go_to_the_start(session, self._folder)
        if self._retention is not None:
            self._finite.accept(session.state)
            self._retention.start_at(session.global_step, session.progress.data_step)
            self._retention.require_the_monitor(has_epochs=session.progress.has_epochs)
        if self._timer.last_triggered_step() is None:
            self._timer.update_last_triggered_step(session.global_step)
        self._first_step = session.global_step
        self._save(session)
        self._started = True

    def _go_to_the_start(self, session: Session, folder: run_folder.RunFolder) -> None:
        if folder.start is not None and folder.start.later:
            # To open a writer is to have readers drop the results of later steps, also an evaluator task's.
            for name in results.evaluations_among(folder.entries):
                if files.is_folder(files.join(self._directory, name)):
                    session.event_writer(files.join(self._directory, name))
        if self._resume:
            folder.go_to_the_start(self._start_from)

    @cadence.can_wait
    def next_step(self, step: int) -> int | None:
        if self._queue is None:
            return None
        self._collect()
        if time.monotonic() > self._look_at_the_folder_at:
            self._look_at_the_folder_at = time.monotonic() + _LOOK_SECS
            if not self._queue and self._queue.store.is_on_a_disk and self._queue.store.was_deleted():
                self._saved_step = self._on_disk = None
                return step + 1
        due = [self._timer.next_step(step), step + 1 if self._monitor.news.wants_a_save else None]
        if self._last_failure is not None and self._last_failure.step - 1 > step:
            due.append(self._last_failure.step - 1)
        evaluation = None if self._retention is None else self._retention.next_evaluation(step)
        self._only_looks_at = None if evaluation in due else evaluation
        return min(filter(None, [*due, evaluation]), default=None)

    def after_run(self, run_context: RunContext, run_values: RunValues) -> None:
        step, is_on_cadence = run_context.step, self._timer.should_trigger_for_step(run_context.step)
        if is_on_cadence:
            self._timer.update_last_triggered_step(step)
        if self._retention is not None:
            self._retention.require_the_monitor(has_epochs=run_context.session.progress.has_epochs)
        if is_on_cadence or step != self._only_looks_at or self._is_among_the_best(step):
            self._monitor.news.wants_a_save = False
            self._save(run_context.session, is_planned=is_on_cadence)

    def after_epoch(self, session: Session, logs: dict[str, Any]) -> None:
        if self._retention is None or session.progress.is_an_earlier_fit:
            return
        self._retention.note_epoch(session.global_step, logs)
        self._retention.require_the_monitor(has_epochs=True)
        if session.global_step == self._saved_step:
            self._write_results(session.global_step)
        elif self._is_among_the_best(session.global_step) and not session.should_stop():
            self._save(session, is_planned=False)

    def _note_scalars(self, step: int, scalars: dict[str, float]) -> None:
        if self._retention is not None and self._retention.note_scalars(step, scalars) and step == self._saved_step:
            self._write_results(step)

    def _is_among_the_best(self, step: int) -> bool:
        return bool(
            self._queue is not None and self._retention and self._retention.is_among_the_best(step, self._queue.steps)
        )

    def _write_results(self, step: int) -> None:
        assert self._queue is not None and self._retention is not None
        write = self._retention.writer({*self._queue.steps, step}, step)
        if write is not None:
            self._queue.also(write)

    def after_fault(self, run_context: RunContext, fault: Fault) -> None:
        if self._retention is not None:
            self._retention.start_at(run_context.step, run_context.session.progress.data_step)
        if run_context.step < max(self._timer.last_triggered_step() or 0, self._saved_step or 0):
            # A rollback: the steps to come have not been saved, whatever their numbers.
            self._wait()
            self._timer.update_last_triggered_step(run_context.step)
            self._saved_step = self._on_disk = None

    def before_stop(self, session: Session) -> None:
        if self._queue is None or self._folder is None:
            return
        has_trained = session.global_step != self._first_step
        if self._resume and not has_trained and not session.interrupted:
            session.progress.require_own_result(self._folder)
        self._save(session)
        self._wait()
        ending, on_disk = session.progress.ending, self._ending_on_disk
        if self._on_disk != session.global_step or ending in ("running", on_disk) or session.progress.is_an_earlier_fit:
            return
        if has_trained or on_disk == "running":
            # This step's checkpoint was written before the fit was over. A restart must know that it is.
            self._snapshot_and_write(session, again=True)
            self._wait(tell=False)

    def end(self, session: Session) -> None:
        self._wait()
        if self._queue is not None:
            for listener in self._listeners:
                listener.end(session, session.global_step)
        if (
            self._queue is not None
            and self._last_failure is not None
            and session.global_step >= self._last_failure.step
        ):
            files.discard(files.join(self._directory, failure_note.NAME))
        if self._folder is not None and self._resume:
            session.progress.note_the_end(self._folder)
        self._release()

    def on_error(self, error: BaseException) -> None:
        try:
            with contextlib.suppress(NotFiniteError):
                self._wait()
            if self._started and self._queue is not None and not self._write_failed:
                self._save_last_whole_step()
            if self._started and self._session is not None:
                self._note_the_failure(failure_note.of(error, self._session.progress.failed_step))
        finally:
            self._release()

    def _note_the_failure(self, failure: failure_note.Failure | None) -> None:
        if failure is not None and failure.repeats(self._last_failure):
            self._monitor.news.will_fail_again = True
        elif failure is not None and self._queue is not None:
            failure_note.write(self._directory, failure)

    def _save_last_whole_step(self) -> None:
        """Tells no listener, since the run that they would work with has failed."""
        assert self._session is not None
        snapshot = self._session.progress.last_whole_step(self._data_position)
        if snapshot is None:
            log.event(f"Nothing more is saved, since the error came inside a step. {self._what_stays()}")
        elif snapshot.step != self._saved_step and not self._session.progress.is_an_earlier_fit:
            self._start_writing(self._session, snapshot)
            with contextlib.suppress(NotFiniteError):
                self._wait(tell=False)

    def get_state(self) -> dict[str, Any]:
        # A signal or an error leaves the cadence as it was. After any other save, it counts from the step resumed at.
        return {} if self._planned else self._timer.get_state()

    def set_state(self, state: dict[str, Any]) -> None:
        self._timer.set_state(state)

    def _save(self, session: Session, *, is_planned: bool = True) -> None:
        step = session.global_step
        if self._queue is None or step == self._saved_step or session.progress.is_an_earlier_fit:
            return
        self._make_room(session)
        for listener in self._listeners:
            listener.before_save(session, step)
        if step == self._on_disk:
            self._saved_step = step
            self._tell_listeners(step)
            return
        self._snapshot_and_write(session, is_planned=is_planned)
        self._saved_step = step
        if not self._in_background:
            # A listener, such as an evaluator, must find the weights that it is told of.
            self._wait(through_an_outage=bool(self._listeners))

    def _make_room(self, session: Session) -> None:
        """Training waits for a disk, but for an upload only if each checkpoint is needed."""
        assert self._queue is not None and self._retention is not None
        needs_each = self._listeners or self._retention.needs_each_save
        if self._queue.store.is_on_a_disk or (needs_each and not session.interrupted):
            self._wait(through_an_outage=False)
        if self._queue:
            with self._monitor.doing("save"):
                self._queue.make_room(is_urgent=session.interrupted)
            self._collect()

    def _snapshot_and_write(self, session: Session, *, again: bool = False, is_planned: bool = True) -> None:
        self._planned = is_planned and not session.interrupted
        try:
            with self._monitor.doing("save"):
                self._start_writing(session, session.progress.snapshot(self._data_position), again=again)
        finally:
            self._planned = False

    def _start_writing(self, session: Session, snapshot: Snapshot, *, again: bool = False) -> None:
        self._ending_on_disk, of_fits = snapshot.ending, session.progress.results_to_keep(self._keep_max or 1)
        # The step may be compiled anew, with other variables, while the write is under way.
        problem_in, step = self._finite.bound_to(session.state), snapshot.step

        def vet(values: Values) -> None:
            problem = problem_in(values)
            if problem is not None:
                raise NotFiniteError(problem, step)

        retention = self._retention
        assert self._queue is not None and retention is not None
        session.flush_summaries(wait=False)
        if not again:
            self._write_results(step)
        self._queue.add(snapshot, vet, lambda steps: of_fits | retention.steps_to_keep(steps), again=again)

    def _wait(self, *, through_an_outage: bool = True, tell: bool = True) -> None:
        if self._queue:
            with self._monitor.doing("save", f"the save of step {self._queue.latest_step} to {self._directory}"):
                self._queue.wait(through_an_outage=through_an_outage)
        self._collect(tell=tell)

    def _collect(self, *, tell: bool = True) -> None:
        """Takes note of the writes that have ended, and raises here what went wrong with one."""
        while self._queue is not None and self._queue.has_a_result:
            step, future = self._queue.take_result()
            self._note_result(step, future)
            if tell:
                self._tell_listeners(step)

    def _note_result(self, step: int, future: concurrent.futures.Future[Written]) -> None:
        try:
            written = future.result()
        except NotFiniteError as error:
            self._write_failed = True
            log.event(f"step {step}: not saving a checkpoint, since {error.args[0]}. {self._what_stays()}")
            raise
        except Exception as error:
            self._write_failed = True
            if not isinstance(error, OSError):
                raise
            raise OSError(
                f"Could not write the checkpoint of step {step} to {self._directory}: "
                f"{log.first_line(error.__cause__ or error)}. "
                "The earlier ones are intact. Make room, or mend the permissions or the store, and restart."
            ) from error
        log.info(f"Saved {written.prefix}.")
        self._on_disk = step
        self._warn_if_too_slow_for_a_signal(written.secs)

    def _warn_if_too_slow_for_a_signal(self, secs: float) -> None:
        if self._signals and secs > self._grace_secs and not self._has_warned_of_the_grace:
            self._has_warned_of_the_grace = True
            log.warn(
                f"A save has taken {secs:.0f} s, and after a signal the process ends within "
                f"signal_grace_secs={self._grace_secs:g}, saved or not. Raise that, and the scheduler's own limit."
            )

    def _what_stays(self) -> str:
        if self._on_disk is None:
            return f"{self._directory} stays as it is."
        return f"A restart goes on from step {self._on_disk}."

    def _tell_listeners(self, step: int) -> None:
        assert self._session is not None
        for listener in self._listeners:
            # As in Estimator, the save that a run starts with cannot stop it.
            if listener.after_save(self._session, step) and step != self._first_step:
                self._session.request_stop(f"{type(listener).__name__}.after_save returned True", by=self)

    def _release(self) -> None:
        if self._queue is not None:
            self._queue.close()
        self._of_this_run.close()
        self._queue = self._session = self._folder = self._retention = None
        self._rivals = []
