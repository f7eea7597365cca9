"""The numeric checks of a large model, which look at the gradients first, and so need no copy of the weights.

To hold a variable's old value while it is updated is to copy it. Without XLA, the old values are held only for a step
that gives cause for doubt. XLA would set aside the memory for every step, so there each write depends on the verdict.
"""

from __future__ import annotations

import abc

import tensorflow as tf

from tf_hooks.core.api import values
from tf_hooks.core.guard import finite_checks, step_halves, undo
from tf_hooks.core.guard.finite_checks import CheckResult, Judge
from tf_hooks.core.guard.step_halves import StepHalves
from tf_hooks.core.step.batches import Flat
from tf_hooks.core.step.fetch_catalog import FetchCatalog
from tf_hooks.core.step.replica_step import Outputs
from tf_hooks.core.step.tracing import Traced
from tf_hooks.core.tf_internals import gated_writes, graphs, variables
from tf_hooks.core.workers import collectives

# The names of what the second half waits for, and of its end.
_HELD, _WRITTEN = "^tf_hooks_held", "^tf_hooks_written"


class PreUpdateCheck(abc.ABC):
    def __init__(self, halves: StepHalves) -> None:
        self._halves = halves
        with variables.outside_strategy_scope(), tf.device(halves.checked_ahead.variables[0].copy.device):
            self._slots_are_moderate = tf.Variable(halves.slots_are_moderate(), trainable=False)

    def check_the_slots_again(self) -> None:
        """Follows anything but a clear step that may have changed them."""
        self._slots_are_moderate.assign(self._halves.slots_are_moderate(), read_value=False)

    @abc.abstractmethod
    def trace(self, flat: Flat, judge: Judge | None) -> tuple[Outputs, CheckResult]:
        """Adds the checked step to the graph that is being traced."""

    def _is_bounded(self) -> tf.Tensor:
        return values.read(self._slots_are_moderate) & self._halves.rates_are_moderate()


def of(whole: Traced, catalog: FetchCatalog, writes: undo.Writes, *, for_xla: bool) -> PreUpdateCheck | None:
    """Returns None where too little can be checked ahead."""
    if for_xla and catalog.state.subject.strategy.num_replicas_in_sync > 1:
        return None
    halves = StepHalves.of(whole, catalog, writes, for_xla=for_xla)
    if halves is None:
        return None
    return _GateTheWrites(halves) if for_xla else _HoldIfDoubtful(halves)


class _HoldIfDoubtful(PreUpdateCheck):
    """Copies the old values to the host before a doubtful update, and checks the new ones after it."""

    def __init__(self, halves: StepHalves) -> None:
        super().__init__(halves)
        # The gradients all wait for the verdict. Their updates would then start at once, and need room for all.
        halves.second.take_in_turn(halves.nodes.large_floats_among(halves.second.needs, finite_checks.SMALL))
        halves.second.put_writes_between(_HELD, _WRITTEN)
        self._held = undo.HostCopies(halves.checked_ahead.variables)

    def trace(self, flat: Flat, judge: Judge | None) -> tuple[Outputs, CheckResult]:
        halves = self._halves
        before, is_bounded = undo.Undo(halves.the_rest), self._is_bounded()
        found, signs = halves.run_first(flat, before, judge, for_xla=False)
        doubt = tf.cast(~(step_halves.look_sound(signs) & is_bounded), tf.float32)
        is_clear = tf.equal(collectives.sum_over_workers(signs.strategy, doubt), 0)
        found = {**found, _HELD: graphs.call_unless(is_clear, self._held.take)}
        # Left to themselves, the optimizer's ops would run at once, and their results pile up before the writes.
        with tf.control_dependencies([is_clear]):
            computed = [name for name in sorted(halves.second.needs) if _is_a_computed_float(found[name])]
            found.update({name: tf.identity(found[name]) for name in computed})
        outputs, (written,) = halves.run_second(found, [_WRITTEN])
        verdict = finite_checks.find_and_undo(signs, is_clear, before, halves.checked_ahead.variables)
        with tf.control_dependencies([written]):
            graphs.call_unless(is_clear, self._end_the_doubt, verdict.flags)
        return outputs, verdict

    def _end_the_doubt(self, flags: tf.Tensor) -> None:
        self._held.release(put_back=bool(flags.numpy().any()))
        self.check_the_slots_again()


def _is_a_computed_float(tensor: tf.Tensor) -> bool:
    return bool(tensor.dtype.is_floating) and tensor.op.type != "Placeholder"


class _GateTheWrites(PreUpdateCheck):
    """Makes no update that is doubtful. If no flag is up either, the result says that the step is undecided."""

    def __init__(self, halves: StepHalves) -> None:
        super().__init__(halves)
        gated_writes.gate(halves.second)

    def trace(self, flat: Flat, judge: Judge | None) -> tuple[Outputs, CheckResult]:
        halves = self._halves
        before, is_bounded = undo.Undo(halves.the_rest), self._is_bounded()
        found, signs = halves.run_first(flat, before, judge, for_xla=True)
        goes_ahead = step_halves.look_sound(signs) & is_bounded
        if len(halves.catalog.updates) == 1:
            # The optimizer then skips the update by itself, and must be let shrink its scale.
            goes_ahead |= signs.is_only_probing()
        outputs, _ = halves.run_second({**found, gated_writes.GATE: goes_ahead})
        flags = finite_checks.undo_unless(signs, goes_ahead, before)
        is_undecided = (tf.reduce_max(flags) == 0) & ~goes_ahead
        if signs.judgement is not None:
            signs.judgement.forget_if(is_undecided)
        return outputs, CheckResult(flags, signs.gradient_norm, signs.judgement, is_undecided)
