"""A training step as a worker of parameter servers runs it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto

from tf_hooks.core.api.fetches import Kind
from tf_hooks.core.guard import server_check
from tf_hooks.core.guard.finite_checks import Judge
from tf_hooks.core.guard.step_checks import Checks, status_row
from tf_hooks.core.step import tracing
from tf_hooks.core.step.batches import Flat
from tf_hooks.core.step.fetch_catalog import FetchCatalog
from tf_hooks.core.step.replica_step import Outputs
from tf_hooks.core.step.tracing import Traced
from tf_hooks.core.tf_internals import additive_writes, subgraphs

#: The kinds of output that come back to the chief.
SENT_BACK = (Kind.RETURNED, Kind.LOSS, Kind.RESULT)


class WorkerStep:
    """Each tensor between two tasks costs a request, so a batch travels as one, and so do the outputs.

    Args:
        whole: The step, with every output.
        catalog: What those are.
        checks: What to check it for.
        judge: Looks for spikes.
    """

    def __init__(self, whole: Traced, catalog: FetchCatalog, checks: Checks, judge: Judge | None) -> None:
        self.catalog = catalog
        #: The outputs that come back, as tensors of the step's graph.
        self.symbolic = {key: value for key, value in whole.symbolic.items() if key.kind in SENT_BACK}
        self._tensors = list({tensor.name: tensor for tensor in tracing.tensors_in(self.symbolic)}.values())
        nodes = subgraphs.Nodes(whole.concrete)
        additive_writes.rewrite(whole.concrete, nodes)

        def step(packed: Flat) -> Flat:
            flat = [
                tf.ensure_shape(tf.io.parse_tensor(content, spec.dtype), spec.shape)
                for content, spec in zip(tf.unstack(packed[0]), whole.specs, strict=True)
            ]
            if checks.numerics:
                found, verdict = server_check.trace(whole, catalog, nodes, flat, self._tensors, judge)
            else:
                given, names = nodes.inputs_from(flat, nodes.names), [tensor.name for tensor in self._tensors]
                found, verdict = nodes.part(nodes.names).add_to_the_trace(given, names), None
            outputs = tracing.with_tensors(self.symbolic, found)
            status = status_row(outputs, catalog, checks, verdict) if checks else tf.zeros(0)
            return [_packed([status, *(found[tensor.name] for tensor in self._tensors)])]

        self._pack = Traced(lambda flat: [_packed(flat)], whole.specs)
        self._step = Traced(step, [tf.TensorSpec([len(whole.specs)], tf.string)])

    def pack(self, flat: Flat) -> Flat:
        return list(self._pack(flat))

    def run(self, packed: Flat) -> Sequence[bytes]:
        """Runs on the worker whose thread calls it, and returns its reply."""
        return list(self._step(packed)[0].numpy())

    def status_in(self, reply: Sequence[bytes]) -> list[float]:
        return list(_array(reply[0]).tolist())

    def outputs_in(self, reply: Sequence[bytes]) -> Outputs:
        pairs = zip(self._tensors, reply[1:], strict=True)
        found = {tensor.name: tf.constant(_array(content), tensor.dtype) for tensor, content in pairs}
        return tracing.with_tensors(self.symbolic, found)


def _packed(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.stack([tf.io.serialize_tensor(tensor) for tensor in tensors])


def _array(content: bytes) -> np.ndarray:
    return np.asarray(tf.make_ndarray(TensorProto.FromString(content)))
