"""The numeric checks of a large model, which hold old values only for a step that gives cause for doubt.

To hold a variable's old value while it is updated is to copy it. So the traced step is cut in two, before the update
of the optimizers that have an `UpdateBound`. The first half shows whether anything can go wrong in the second.
Only then are the old values held, and the new ones checked. The ops are the step's own either way, and so are the bits.
"""

from __future__ import annotations

import collections

import tensorflow as tf

from tf_hooks.core.api import values
from tf_hooks.core.api.state import Role
from tf_hooks.core.api.values import Nest, Variable
from tf_hooks.core.guard import finite_checks, undo
from tf_hooks.core.guard.finite_checks import CheckResult, PreUpdateResult
from tf_hooks.core.step.batches import Flat
from tf_hooks.core.step.fetch_catalog import FetchCatalog
from tf_hooks.core.step.recording import Update
from tf_hooks.core.step.replica_step import Outputs
from tf_hooks.core.step.tracing import Traced
from tf_hooks.core.tf_internals import graphs, subgraphs, variables
from tf_hooks.core.workers import collectives

#: Below this, copying all that a step writes costs too little to be worth a second graph.
LEAST_BYTES = 8 * 2**20
# No gradient or slot is above 1e9 while the sum of their squares is below this.
_MODERATE = 1e18


class PreUpdateCheck:
    """Use `of` to make one.

    Args:
        whole: The step, with every output.
        catalog: What those are.
        writes: All that it writes.
        checked_ahead: By the ids of their handles, the copies of the variables that only the second half writes.
        halves: The nodes of the first half, and those that they are among.
    """

    def __init__(
        self,
        whole: Traced,
        catalog: FetchCatalog,
        writes: undo.Writes,
        checked_ahead: set[int],
        halves: tuple[set[str], subgraphs.Nodes],
    ) -> None:
        self._symbolic, self._catalog = whole.symbolic, catalog
        self._checked_ahead = undo.Writes(
            [item for item in writes.variables if id(item.copy.handle) in checked_ahead], []
        )
        self._the_rest = writes._replace(
            variables=[one for one in writes.variables if id(one.copy.handle) not in checked_ahead]
        )
        self._bound = [update.bound for update in catalog.updates if update.bound is not None]
        self._first_names, self._nodes = halves
        second_names = self._nodes.names - self._first_names
        self._first = self._nodes.part(self._first_names)
        self._second = self._nodes.part(second_names | self._nodes.constants_among(self._first_names))
        with variables.outside_strategy_scope(), tf.device(values.HOST):
            self._slots_are_moderate = tf.Variable(False, trainable=False)

    @classmethod
    def of(cls, whole: Traced, catalog: FetchCatalog, writes: undo.Writes) -> PreUpdateCheck | None:
        """Returns None where too little can be checked ahead."""
        if _bytes_of(writes.variables) < LEAST_BYTES:
            return None
        writers = subgraphs.writers_by_handle(whole.concrete)
        candidates = [one for update in _bounded_updates(catalog) for one in _written_only_by(update, writers)]
        nodes = subgraphs.Nodes(whole.concrete)
        signs = {key: whole.symbolic[key] for key in PreUpdateResult.keys_among(whole.symbolic, catalog)}
        # One replica's sum of the gradients waits for the others' ops, so those cannot wait for the decision.
        always_first = [*nodes.collectives(), *(tensor.op.name for tensor in _tensors_in(signs))]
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
        return cls(whole, catalog, writes, checked_ahead, (first_names, nodes))

    def check_the_slots_again(self) -> None:
        """Follows anything but a step that may have changed them."""
        self._slots_are_moderate.assign(False)

    def trace(self, flat: Flat, judge: finite_checks.Judge | None) -> tuple[Outputs, CheckResult]:
        """Adds the checked step to the graph that is being traced."""
        before, is_bounded = undo.Undo(self._the_rest), self._are_bounded_now()
        given = self._nodes.inputs_from(flat, self._nodes.names)
        outputs = [tensor.name for tensor in _tensors_in(self._symbolic)]
        early = [name for name in outputs if name.partition(":")[0] in self._first_names]
        found = self._first.add_to_the_trace(given, [*early, *sorted(self._second.needs)])
        keys = PreUpdateResult.keys_among(self._symbolic, self._catalog)
        signs = PreUpdateResult(
            _with_tensors({key: self._symbolic[key] for key in keys}, found), self._catalog, before, judge
        )
        looks_sound = signs.look_finite() & ~signs.is_spike & (signs.squared_norm < _MODERATE) & is_bounded
        doubts = collectives.sum_over_workers(self._catalog.state.subject.strategy, tf.cast(~looks_sound, tf.float32))
        is_clear = tf.equal(doubts, 0)
        self._slots_are_moderate.assign(is_clear, read_value=False)
        held = undo.Undo(self._checked_ahead, only_if=~is_clear)
        # Left to themselves, the optimizer's ops would run at once, and their results pile up before the writes.
        with tf.control_dependencies([is_clear]):
            computed = [name for name in sorted(self._second.needs - given.keys()) if found[name].dtype.is_floating]
            waiting = {name: tf.identity(found[name]) for name in computed}
        found = {**self._second.add_to_the_trace(found | waiting, outputs), **found}
        verdict = finite_checks.find_and_undo(signs, is_clear, [before, held])
        return _with_tensors(self._symbolic, found), verdict

    def _are_bounded_now(self) -> tf.Tensor:
        """Clear steps keep moderate slots moderate, so those are measured only after some other change."""
        slots = [values.copies(slot)[0] for bound in self._bound for slot in bound.slots]

        def measure() -> tf.Tensor:
            return (
                2 * finite_checks.size_of_each([undo.read(slot) for slot in slots if slot.dtype.is_floating])
                < _MODERATE
            )

        are_moderate = tf.cond(self._slots_are_moderate.read_value(), lambda: tf.constant(True), measure)
        return tf.reduce_all([are_moderate, *(bound.holds_now() for bound in self._bound)])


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


def _tensors_in(nest: Nest) -> list[tf.Tensor]:
    return [leaf for leaf in tf.nest.flatten(nest, expand_composites=True) if tf.is_symbolic_tensor(leaf)]


def _with_tensors(outputs: Outputs, by_name: dict[str, tf.Tensor]) -> Outputs:
    def replaced(leaf: Nest) -> Nest:
        if not tf.is_symbolic_tensor(leaf):
            return leaf
        by_name[leaf.name].set_shape(leaf.shape)
        return by_name[leaf.name]

    return dict(tf.nest.map_structure(replaced, outputs, expand_composites=True))
