"""Picks the outputs of ops by node name and op type."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_hooks.core.bridge import graphs

#: Tensors by `<node name>:<output> <op type>`, in the order in which they were made.
Outputs = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Watch:
    """A fetch of every op whose name and type match from their start; None matches all."""

    node_name_regex: str | None = None
    op_type_regex: str | None = None

    def __post_init__(self) -> None:
        for name, pattern in dataclasses.asdict(self).items():
            try:
                re.compile(pattern or "")
            except (re.error, TypeError) as error:
                raise ValueError(f"{name} must be a regular expression ({error}). Received: {pattern!r}.") from None

    @property
    def key(self) -> str:
        return "ops:" + json.dumps([self.node_name_regex, self.op_type_regex])

    @classmethod
    def from_key(cls, key: str) -> Watch:
        return cls(*json.loads(key.removeprefix("ops:")))

    def _wants(self, name: str) -> bool:
        """Returns whether a node matches, as it is or as its twin on the first replica."""
        return any(
            re.match(self.node_name_regex or "", n) for n in (name, re.sub(r"replica_[0-9]+/", "", name, count=1))
        )

    def pick(self, ops: Iterable[tuple[str, str, Sequence[Any]]]) -> Outputs:
        return {
            f"{name}:{slot} {op_type}": tensor
            for name, op_type, outputs in ops
            if self._wants(name) and re.match(self.op_type_regex or "", op_type)
            for slot, tensor in enumerate(outputs)
            if isinstance(tensor, tf.Tensor) and tensor.dtype not in (tf.resource, tf.variant)
        }


@contextlib.contextmanager
def collecting_ops() -> Iterator[list[tuple[str, str, Sequence[Any]]]]:
    """Yields a list that ends up with the name, type and outputs of each op of the block, traced or eager."""
    ops: list[tuple[str, str, Sequence[Any]]] = []
    if not tf.executing_eagerly():
        yield ops
        ops += [(op.name, op.type, op.outputs) for op in tf.compat.v1.get_default_graph().get_operations()]
        return
    counts: collections.Counter[str] = collections.Counter()

    def note(op_type: str, inputs: Any, outputs: Sequence[Any]) -> None:
        name = graphs.eager_name_scope() + op_type
        ops.append((f"{name}_{counts[name]}" if counts[name] else name, op_type, outputs))
        counts[name] += 1

    with graphs.listening_to_ops(note):
        yield ops
