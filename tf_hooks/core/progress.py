"""How far a `fit` has got, as something to save, restore and return to."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tf_hooks.common import codec, log
from tf_hooks.core import snapshots
from tf_hooks.core.bridge import callbacks as keras_state
from tf_hooks.core.bridge import optimizers, privates
from tf_hooks.core.cursor import DataCursor
from tf_hooks.core.state import Values

if TYPE_CHECKING:
    from tf_hooks.core.engine import Engine


class Progress:
    """The variables, the position in the data and the callbacks' state of one `fit`."""

    def __init__(self, engine: Engine, cursor: DataCursor) -> None:
        self._engine = engine
        self._cursor = cursor
        self._held: dict[str, tuple[Values, int, int]] = {}
        self._resumed: tuple[snapshots.Snapshot, str, float] | None = None
        self._resumed_names: dict[str, str] = {}
        self._last_whole: snapshots.Snapshot | None = None
        #: Whether the weights come from a checkpoint of this job, so that no warm start should replace them.
        self.resumed = False
        #: The last epoch's training metrics, once validation has reset them.
        self.closed_metrics: dict[str, Any] | None = None
        engine.peers.services.update(replicas=self._per_replica_values, hold=self._hold, return_to=self._return_to)

    @property
    def between_epochs(self) -> bool:
        return not self._cursor.in_epoch and self._engine.stepper.batch is not None

    @property
    def memo(self) -> dict[str, Any]:
        """Notes that last from one `fit` of this model to the next."""
        return privates.memo(self._engine.model)

    def snapshot(self, data_position: str = "replay") -> snapshots.Snapshot:
        """Returns the whole run, at almost no cost until the variables are next written."""
        snapshot = self._of_this_worker(data_position)
        if self._engine.peers.size > 1:
            self._join_replicas(snapshot, self._engine.peers.call("replicas"))
        return snapshot

    def _of_this_worker(self, data_position: str) -> snapshots.Snapshot:
        engine, state = self._engine, self._engine.program.state
        try:
            # Hooks go on changing their state while a snapshot is kept or written.
            callbacks = codec.copied(engine.hooks.get_state())
        except TypeError as error:
            raise TypeError(f"A hook's get_state returned what a checkpoint cannot hold. {error}") from None
        progress = {
            "data": self._cursor.get_state(data_position, engine.stepper.batch),
            "callbacks": callbacks,
            "static_shapes": engine.stepper.static_shapes,
        }
        kinds = {name: entry.kind for name, entry in state.entries.items()}
        return snapshots.Snapshot(engine.clock.step, state.snapshot(), kinds, progress)

    def _join_replicas(self, snapshot: snapshots.Snapshot, by_worker: list[list[list[Any]]]) -> None:
        for index, name in enumerate(self._per_replica_names()):
            snapshot.values[name] = [value for worker in by_worker for value in worker[index]]

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Makes an error in the block save the run as it was before, so that a restart does the whole block."""
        if self._engine.requests.saves:
            self._last_whole = self._of_this_worker("replay")
        yield
        self._last_whole = None

    def note_failure(self) -> None:
        """Works out what can still be saved after an error, and tells the other workers."""
        engine = self._engine
        if not engine.requests.saves:
            return
        if self._last_whole is None and not engine.stepping:
            # The error may be that of a get_state.
            with contextlib.suppress(Exception):
                self._last_whole = self._of_this_worker("replay")
        if engine.peers.size > 1:
            whole, word = self._last_whole, None
            if whole is not None:
                word = [_place(whole), [whole.values[name] for name in self._per_replica_names()]]
            engine.peers.leave_word(word)

    def last_whole_step(self, data_position: str = "replay") -> snapshots.Snapshot | None:
        """In `on_error`, returns the run at its last whole step; None if the error came inside a step."""
        engine, whole = self._engine, self._last_whole
        if whole is None:
            return None
        if engine.peers.size > 1:
            words = engine.peers.last_words()
            if words is None or any(word is None or word[0] != _place(whole) for word in words):
                return None
            self._join_replicas(whole, [word[1] for word in words])
        if not engine.read_ahead:
            whole.progress["data"] = self._cursor.with_iterator(whole.progress["data"], data_position)
        return whole

    def _per_replica_names(self) -> list[str]:
        entries = self._engine.program.state.entries
        return [name for name, entry in entries.items() if entry.per_replica and name != "seeds/global"]

    def _per_replica_values(self) -> list[list[Any]]:
        values = self._engine.program.state.snapshot()
        return [values[name] for name in self._per_replica_names()]

    def restore(self, snapshot: snapshots.Snapshot, data_position: str = "auto", replay_secs: float = 300) -> None:
        """Resumes from a snapshot, in `initialize_state`. Where it is of another model, nothing changes."""
        pairs = snapshots.restore_building(self._engine.program, snapshot)
        entries = self._engine.program.state.entries
        self._resumed_names = {name: saved for name, saved in pairs.items() if entries[name].per_replica}
        self.set_step(snapshot.step, keep_optimizer=True)
        self._resumed, self.resumed = (snapshot, data_position, replay_secs), True

    def set_step(self, step: int, *, keep_optimizer: bool = False) -> None:
        """Makes `step` the global step, in `initialize_state`."""
        main = snapshots.main_optimizer(self._engine.program)
        if main is not None and not keep_optimizer:
            optimizers.set_calls(main, step * optimizers.calls_per_update(main))
        self._engine.clock.set(step)
        self._engine.clock.reread()

    def settle(self) -> None:
        """Ends `initialize_state`: all workers take up the chief's variables, position and callback state."""
        engine = self._engine
        if engine.peers.size > 1:
            self._follow_chief()
        if self._resumed is None:
            return
        snapshot, data_position, replay_secs = self._resumed
        self._resumed = None
        engine.stepper.static_shapes = snapshot.progress["static_shapes"]
        engine.hooks.set_state(snapshot.progress["callbacks"])
        self._cursor.set_state(
            snapshot.progress["data"], data_position, replay_secs, engine.program.layout, engine.peers
        )
        for callback in engine.hooks.callbacks:
            if reason := keras_state.out_of_patience(callback):
                engine.request_stop(reason, callback)

    def _follow_chief(self) -> None:
        engine = self._engine
        steps = engine.peers.exchange(self._resumed and self._resumed[0].step)
        if steps[engine.chief] is None and any(step is not None for step in steps):
            raise ValueError(
                f"The workers found checkpoints at steps {steps}, and the chief found none. "
                "Give all tasks the same folder, and the chief a CheckpointSaverHook."
            )
        if steps[engine.peers.rank] not in (None, steps[engine.chief]):
            log.warn(f"The workers found checkpoints at steps {steps}. All go on from the chief's.")
        engine.share_variables()
        message = None
        if engine.peers.rank == engine.chief and self._resumed is not None:
            snapshot, *how = self._resumed
            saved = [self._resumed_names.get(name) for name in self._per_replica_names()]
            message = [[snapshot.values[name] if name else None for name in saved], snapshot.progress, *how]
        step, message = engine.peers.exchange([engine.clock.step, message])[engine.chief]
        if message is not None:
            state = engine.program.state
            for name, values in zip(self._per_replica_names(), message[0], strict=True):
                if values is not None:
                    state.restore({name: snapshots.for_this_worker(state, name, values)})
            self._resumed, self.resumed = (snapshots.Snapshot(step, {}, {}, message[1]), message[2], message[3]), True
        self.set_step(step, keep_optimizer=True)
        engine.refresh()

    def close(self) -> None:
        """Lets go of the snapshots and the data now, since a hook may keep its session for any time."""
        self._held.clear()
        self._last_whole = None
        self._cursor.close()

    def hold(self, tag: str) -> None:
        """Has every worker keep its variables in memory under `tag`."""
        self._engine.peers.call("hold", tag)

    def return_to(self, tag: str) -> None:
        """Has every worker go back to the variables and step held under `tag`. The data goes on."""
        self._engine.peers.call("return_to", tag)

    def _hold(self, tag: str) -> None:
        self._held[tag] = self._engine.program.state.snapshot(), self._engine.clock.exact_calls, self._cursor.epoch

    def _return_to(self, tag: str) -> None:
        engine = self._engine
        values, calls, epoch = self._held[tag]
        # The learning rate is a setting: whoever lowered it since, perhaps because of the fault, meant it.
        engine.program.state.restore(
            {name: value for name, value in values.items() if not name.endswith("/learning_rate")}
        )
        engine.refresh()
        if epoch != self._cursor.epoch:
            engine.model.reset_metrics()
        engine.clock.set(calls)
        engine.hooks.forget_deadlines()
        while engine.stepper.recent and engine.stepper.recent[-1].step > engine.clock.step:
            engine.stepper.recent.pop()


def _place(snapshot: snapshots.Snapshot) -> list[Any]:
    """Returns where in the run a snapshot is, which must be the same on all workers."""
    data = snapshot.progress["data"]
    return [snapshot.step, data["epoch"], data["batch"], data["in_epoch"]]
