"""How far a `fit` has got, as something to save, restore and return to."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tf_hooks.common import log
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
        #: Whether the weights come from a checkpoint of this job, so that no warm start should replace them.
        self.resumed = False
        #: The last epoch's training metrics, once validation has reset them.
        self.closed_metrics: dict[str, Any] | None = None
        engine.peers.services.update(replicas=self._per_replica_values, hold=self._hold, return_to=self._return_to)

    @property
    def can_snapshot_alone(self) -> bool:
        """Whether `snapshot` would give a whole step now, after an error, with no help from other workers."""
        return not self._engine.stepping and self._engine.peers.size == 1

    @property
    def between_epochs(self) -> bool:
        return not self._cursor.in_epoch and self._engine.stepper.batch is not None

    @property
    def memo(self) -> dict[str, Any]:
        """Notes that last from one `fit` of this model to the next."""
        return privates.memo(self._engine.model)

    def snapshot(self, data_position: str = "replay") -> snapshots.Snapshot:
        """Returns the whole run, at almost no cost until the variables are next written."""
        engine, state = self._engine, self._engine.program.state
        values = state.snapshot()
        if engine.peers.size > 1:
            by_worker = engine.peers.call("replicas")
            for index, name in enumerate(self._per_replica_names()):
                values[name] = [value for worker in by_worker for value in worker[index]]
        progress = {
            "data": self._cursor.get_state(data_position, engine.stepper.batch),
            "callbacks": engine.hooks.get_state(),
            "static_shapes": engine.stepper.static_shapes,
        }
        kinds = {name: entry.kind for name, entry in state.entries.items()}
        return snapshots.Snapshot(engine.clock.step, values, kinds, progress)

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

    def close(self) -> None:
        """Lets go of the snapshots and the data now, since a hook may keep its session for any time."""
        self._held.clear()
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
        if epoch != self._cursor.epoch:
            engine.model.reset_metrics()
        engine.clock.set(calls)
        engine.hooks.forget_deadlines()
        while engine.stepper.recent and engine.stepper.recent[-1].step > engine.clock.step:
            engine.stepper.recent.pop()
