"""The numeric checks of a step on parameter servers. Other workers would build on a bad update before it was undone.

So the step is cut in two. The first half computes the losses and gradients, and the second runs only if they are sound.
"""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tf_hooks.core.guard import finite_checks, undo
from tf_hooks.core.guard.finite_checks import CheckResult, Judge, PreUpdateResult
from tf_hooks.core.step import batches, tracing
from tf_hooks.core.step.batches import Flat
from tf_hooks.core.step.fetch_catalog import FetchCatalog
from tf_hooks.core.step.tracing import Traced
from tf_hooks.core.tf_internals import raising_ops, subgraphs


def trace(
    whole: Traced,
    catalog: FetchCatalog,
    nodes: subgraphs.Nodes,
    flat: Flat,
    wanted: Sequence[tf.Tensor],
    judge: Judge | None,
) -> tuple[dict[str, tf.Tensor], CheckResult]:
    """Adds the checked step to the graph that is being traced.

    Args:
        whole: The step, with every output.
        catalog: What those are.
        nodes: Its graph.
        flat: The batch.
        wanted: Tensors of its graph. Those of the second half are zeros if that does not run.
        judge: Looks for spikes.

    Returns:
        At least those tensors, by name, and the verdict.
    """
    signs = {key: whole.symbolic[key] for key in PreUpdateResult.keys_among(whole.symbolic, catalog)}
    invalid = raising_ops.defuse(whole.concrete, nodes, for_xla=False)
    writers = _writers_by_name(whole, catalog)
    entries = catalog.state.entries
    statistics = [
        op.inputs[1].name
        for name, ops in writers.items()
        for op in ops
        if entries[name].per_replica and op.type.startswith("Assign")
    ]
    ends = [*(tensor.name for tensor in tracing.tensors_in(signs)), *statistics, *filter(None, [invalid])]
    first_names = nodes.leading_to(map(subgraphs.node_of, ends))
    _require_no_write(first_names, writers)
    second = nodes.part((nodes.names - first_names) | nodes.constants_among(first_names))
    late = [tensor for tensor in wanted if tensor.op.name not in first_names]
    needed = [*ends, *(tensor.name for tensor in wanted if tensor.op.name in first_names), *sorted(second.needs)]
    found = nodes.part(first_names).add_to_the_trace(nodes.inputs_from(flat, nodes.names), needed)

    shown = tracing.with_tensors(signs, found)
    if invalid is not None:
        shown[finite_checks.INVALID] = found[invalid]
    verdict = finite_checks.check_afterwards(shown, catalog, undo.Undo(undo.Writes([], [])), judge)
    are_finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(found[name])) for name in statistics] or True)
    of_the_state = tf.one_hot(finite_checks.SYMPTOMS.index("state"), len(finite_checks.SYMPTOMS))
    verdict = verdict._replace(flags=verdict.flags + tf.where(are_finite, 0.0, of_the_state))

    def update() -> list[tf.Tensor]:
        capture = tf.compat.v1.get_default_graph().capture
        given = {name: capture(found[name]) for name in second.needs}
        results = second.add_to_the_trace(given, [tensor.name for tensor in late])
        return [results[tensor.name] for tensor in late]

    zeros = lambda: [batches.empty(tf.TensorSpec(tensor.shape, tensor.dtype)) for tensor in late]  # noqa: E731
    results = tf.nest.flatten(tf.cond(tf.reduce_max(verdict.flags) == 0, update, zeros))
    return {**found, **{tensor.name: result for tensor, result in zip(late, results, strict=True)}}, verdict


def _writers_by_name(whole: Traced, catalog: FetchCatalog) -> dict[str, list[tf.Operation]]:
    """Returns the ops that write to each entry in which a value that is not finite is a fault."""
    writers = subgraphs.writers_by_handle(whole.concrete)
    return {
        name: [op for handle in entry.handles for op in writers.get(id(handle), ())]
        for name, entry in catalog.state.entries.items()
        if entry.kind in ("weight", "optimizer", "state") and entry.copies[0].dtype.is_floating
    }


def _require_no_write(first_names: set[str], writers: dict[str, list[tf.Operation]]) -> None:
    for name, ops in writers.items():
        if any(op.name in first_names for op in ops):
            raise ValueError(
                "On parameter servers, the numeric checks must see all losses and gradients before the step writes "
                f"anything, and this step may write {name} before it has them. Compute them all first, outside any "
                "tf.function, loop or branch that writes; or leave out the guard."
            )
