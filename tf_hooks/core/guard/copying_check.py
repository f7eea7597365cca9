"""The numeric checks of any step: it runs with the old values held, and then what it has written is looked at."""

from __future__ import annotations

from tf_hooks.core.guard import finite_checks, undo
from tf_hooks.core.guard.finite_checks import CheckResult, Judge
from tf_hooks.core.step import batches, tracing
from tf_hooks.core.step.batches import Flat
from tf_hooks.core.step.fetch_catalog import FetchCatalog
from tf_hooks.core.step.replica_step import Outputs
from tf_hooks.core.step.tracing import Traced
from tf_hooks.core.tf_internals import raising_ops, subgraphs


def trace(
    whole: Traced, catalog: FetchCatalog, writes: undo.Writes, flat: Flat, judge: Judge | None, *, for_xla: bool
) -> tuple[Outputs, CheckResult]:
    """Adds the checked step to the graph that is being traced."""
    before = undo.Undo(writes)
    if raising_ops.index_limits(whole.concrete) or (not for_xla and raising_ops.assertions(whole.concrete)):
        outputs = _without_raising(whole, flat, for_xla=for_xla)
    else:
        outputs = whole(batches.on_the_default_device(flat) if catalog.state.is_on_an_accelerator else flat)
    return outputs, finite_checks.check_afterwards(outputs, catalog, before, judge, for_xla=for_xla)


def _without_raising(whole: Traced, flat: Flat, *, for_xla: bool) -> Outputs:
    nodes = subgraphs.Nodes(whole.concrete)
    invalid = raising_ops.defuse(whole.concrete, nodes, for_xla=for_xla)
    assert invalid is not None
    wanted = [invalid, *(tensor.name for tensor in tracing.tensors_in(whole.symbolic))]
    found = nodes.part(nodes.names).add_to_the_trace(nodes.inputs_from(flat, nodes.names), wanted)
    return {**tracing.with_tensors(whole.symbolic, found), finite_checks.INVALID: found[invalid]}
