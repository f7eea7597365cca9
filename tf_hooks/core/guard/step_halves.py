"""Cuts a traced step in two, before the update of the optimizers that have an `UpdateBound`.

The first half shows whether anything can go wrong in the second. The ops are the step's own, and so are the bits.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence

import tensorflow as tf

from tf_hooks.core.api import values
from tf_hooks.core.api.state import Role
from tf_hooks.core.api.values import Variable
from tf_hooks.core.guard import finite_checks, undo
from tf_hooks.core.guard.finite_checks import PreUpdateResult
from tf_hooks.core.step import tracing
from tf_hooks.core.step.batches import Flat
from tf_hooks.core.step.fetch_catalog import FetchCatalog
from tf_hooks.core.step.recording import Update
from tf_hooks.core.step.replica_step import Outputs
from tf_hooks.core.step.tracing import Traced
from tf_hooks.core.tf_internals import gated_writes, graphs, raising_ops, subgraphs

#: Below this, copying all that a step writes costs too little to be worth a second graph.
LEAST_BYTES = 8 * 2**20
# No gradient or slot is above 1e9 while the sum of their squares is below this.
_MODERATE = 1e18
#: By their names in the step's own graph.
Tensors = Mapping[str, tf.Tensor]


class StepHalves:
    """Use `of` to make one.

    Args:
        whole: The step, with every output.
        catalog: What those are.
        writes: All that it writes.
        checked_ahead: By the ids of their handles, the copies of the variables that only the second half writes.
        halves: The nodes of the first half, and those that they are among.
        invalid: The name of the tensor that stands for `finite_checks.INVALID`, if there is one.
    """

    def __init__(
        self,
        whole: Traced,
        catalog: FetchCatalog,
        writes: undo.Writes,
        checked_ahead: set[int],
        halves: tuple[set[str], subgraphs.Nodes],
        invalid: str | None,
    ) -> None:
        self._symbolic, self.catalog, self._invalid = whole.symbolic, catalog, invalid
        self.checked_ahead = undo.Writes([one for one in writes.variables if id(one.copy.handle) in checked_ahead], [])
        self.the_rest = writes._replace(
            variables=[one for one in writes.variables if id(one.copy.handle) not in checked_ahead]
        )
        self._bounds = [update.bound for update in catalog.updates if update.bound is not None]
        self._first_names, self.nodes = halves
        second_names = self.nodes.names - self._first_names
        self._first = self.nodes.part(self._first_names)
        self.second = self.nodes.part(second_names | self.nodes.constants_among(self._first_names))
        self._outputs = [tensor.name for tensor in tracing.tensors_in(self._symbolic)]

    @classmethod
    def of(cls, whole: Traced, catalog: FetchCatalog, writes: undo.Writes, *, for_xla: bool) -> StepHalves | None:
        """Returns None where too little can be checked ahead."""
        if _bytes_of(writes.variables) < LEAST_BYTES:
            return None
        writers, nodes = subgraphs.writers_by_handle(whole.concrete), subgraphs.Nodes(whole.concrete)
        candidates = [
            variable
            for update in _bounded_updates(catalog)
            for variable in _written_only_by(update, writers)
            if not for_xla
            or all(gated_writes.can_be_gated(nodes, name) for name in _names_of_writers(variable, writers))
        ]
        signs = {key: whole.symbolic[key] for key in PreUpdateResult.keys_among(whole.symbolic, catalog)}
        # One replica's sum of the gradients waits for the others' ops, so those cannot wait for the decision.
        always_first = [*nodes.collectives(), *(tensor.op.name for tensor in tracing.tensors_in(signs))]
        invalid = raising_ops.defuse(whole.concrete, nodes, for_xla=for_xla)
        always_first += [subgraphs.node_of(invalid)] if invalid else []
        while True:
            checked_ahead = {id(copy.handle) for variable in candidates for copy in values.copies(variable)}
            checked_after = [
                one for one in writes.variables if one.is_checked and id(one.copy.handle) not in checked_ahead
            ]
            ends = [op.name for item in checked_after for op in writers[id(item.copy.handle)]]
            first_names = nodes.leading_to([*ends, *always_first])
            # What the first half writes, as a GAN's does its critic, cannot wait for the decision.
            late = [one for one in candidates if first_names.isdisjoint(_names_of_writers(one, writers))]
            if len(late) == len(candidates):
                break
            candidates = late
        if _bytes_of([item for item in writes.variables if id(item.copy.handle) in checked_ahead]) < LEAST_BYTES:
            return None
        return cls(whole, catalog, writes, checked_ahead, (first_names, nodes), invalid)

    def slots_are_moderate(self) -> tf.Tensor:
        """Clear steps keep moderate slots moderate, so this is needed only after some other change."""
        slots = [values.copies(slot)[0] for bound in self._bounds for slot in bound.slots]
        return 2 * finite_checks.size_of_each([undo.read(slot) for slot in slots if slot.dtype.is_floating]) < _MODERATE

    # These add to the graph that is being traced.

    def rates_are_moderate(self) -> tf.Tensor:
        return tf.reduce_all([bound.holds_now() for bound in self._bounds])

    def run_first(
        self, flat: Flat, before: undo.Undo, judge: finite_checks.Judge | None, *, for_xla: bool
    ) -> tuple[Tensors, PreUpdateResult]:
        given = self.nodes.inputs_from(flat, self.nodes.names)
        early = [name for name in self._outputs if name.partition(":")[0] in self._first_names]
        needed = [name for name in sorted(self.second.needs) if subgraphs.node_of(name) in self.nodes.names]
        found = self._first.add_to_the_trace(given, [*early, *needed, *filter(None, [self._invalid])])
        keys = PreUpdateResult.keys_among(self._symbolic, self.catalog)
        shown = tracing.with_tensors({key: self._symbolic[key] for key in keys}, found)
        if self._invalid is not None:
            shown[finite_checks.INVALID] = found[self._invalid]
        return found, PreUpdateResult(shown, self.catalog, before, judge, for_xla=for_xla)

    def run_second(self, found: Tensors, more: Sequence[str] = ()) -> tuple[Outputs, list[tf.Tensor]]:
        """Returns the outputs of the whole step, and `more` tensors of the second half."""
        found = self.second.add_to_the_trace(found, [*self._outputs, *more])
        return tracing.with_tensors(self._symbolic, found), [found[name] for name in more]


def look_sound(signs: PreUpdateResult) -> tf.Tensor:
    """Returns whether the first half gives no cause for doubt."""
    return signs.look_finite() & ~signs.is_spike & (signs.squared_norm < _MODERATE)


def _bounded_updates(catalog: FetchCatalog) -> list[Update]:
    """Leaves out any update of which the checks would not see every gradient, or the learning rate."""
    state = catalog.state
    weights = {id(values.stored(weight)) for _, weight in state.weights.items()}
    times = collections.Counter(variable for update in catalog.updates for variable in update.gradients)
    sets_a_rate = any(
        entry.role is Role.LEARNING_RATE and state.step_writes(name) for name, entry in state.entries.items()
    )
    if sets_a_rate:
        return []
    return [
        update
        for update in catalog.updates
        if update.bound is not None and all(one in weights and times[one] == 1 for one in update.gradients)
    ]


def _written_only_by(update: Update, writers: dict[int, list[tf.Operation]]) -> list[Variable]:
    assert update.bound is not None
    return [
        variable
        for variable in (*update.bound.weights, *update.bound.slots)
        if all(graphs.number_of(op) in update.ops for op in writers.get(id(values.copies(variable)[0].handle), ()))
    ]


def _names_of_writers(variable: Variable, writers: dict[int, list[tf.Operation]]) -> list[str]:
    return [op.name for copy in values.copies(variable) for op in writers.get(id(copy.handle), ())]


def _bytes_of(written: list[undo.WrittenVariable]) -> int:
    return sum((item.copy.shape.num_elements() or 0) * item.copy.dtype.size for item in written if item.is_checked)
