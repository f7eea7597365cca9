"""The outputs of ops by node name and op type, from a trace or from an eager run."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_hooks.core.api.fetches import Watch
from tf_hooks.core.tf_internals import graphs


class Op(NamedTuple):
    name: str
    type: str
    outputs: Sequence[Any]


@contextlib.contextmanager
def collecting() -> Iterator[list[Op]]:
    """Yields a list that ends up with each op of the block."""
    ops: list[Op] = []
    if not tf.executing_eagerly():
        yield ops
        ops += [Op(op.name, op.type, op.outputs) for op in tf.compat.v1.get_default_graph().get_operations()]
        return
    counts: collections.Counter[str] = collections.Counter()

    def note(op_type: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        stem = graphs.eager_name_scope() + op_type
        name = f"{stem}_{counts[stem]}" if counts[stem] else stem
        counts[stem] += 1
        ops.append(Op(name, op_type, outputs))

    with graphs.listening_to_ops(note):
        yield ops


def pick(watch: Watch, ops: Iterable[Op]) -> dict[str, tf.Tensor]:
    """Returns the watched tensors by `<node name>:<output> <op type>`, in the order in which they were made."""
    picked = {}
    for op in ops:
        if not watch.matches(op.name, op.type):
            continue
        for slot, tensor in enumerate(op.outputs):
            if isinstance(tensor, tf.Tensor) and tensor.dtype not in (tf.resource, tf.variant):
                picked[f"{op.name}:{slot} {op.type}"] = tensor
    return picked
