"""Traced functions over flat lists of tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import tensorflow as tf

from tf_hooks.core.api.values import Nest
from tf_hooks.core.step.batches import Flat
from tf_hooks.core.tf_internals import graphs

K = TypeVar("K")


class Traced:
    """A function from a flat list of tensors to any nest of them, traced once.

    Args:
        function: What to trace.
        specs: Those of its tensors.
        jit: Whether to compile it with XLA.
    """

    def __init__(self, function: Callable[[Flat], Nest], specs: Sequence[tf.TensorSpec], *, jit: bool = False) -> None:
        def flat_function(*flat: tf.Tensor) -> Flat:
            #: The result as tensors of the graph.
            self.symbolic = function(list(flat))
            self._pack = _packer(self.symbolic)
            return [leaf for leaf in tf.nest.flatten(self.symbolic, expand_composites=True) if leaf is not None]

        self.specs = specs
        traced = tf.function(flat_function, autograph=False, jit_compile=jit or None)
        self.concrete = traced.get_concrete_function(*specs)

    def __call__(self, flat: Flat) -> Nest:
        return self.pack(graphs.call_flat(self.concrete, flat))

    def pack(self, outputs: Sequence[tf.Tensor]) -> Nest:
        return self._pack(iter(outputs))


def tensors_in(nest: Nest) -> list[tf.Tensor]:
    return [leaf for leaf in tf.nest.flatten(nest, expand_composites=True) if tf.is_symbolic_tensor(leaf)]


def with_tensors(outputs: Mapping[K, Nest], by_name: Mapping[str, tf.Tensor]) -> dict[K, Nest]:
    """Returns the outputs of one graph, with the tensors that stand for them in another."""

    def replaced(leaf: Nest) -> Nest:
        if not tf.is_symbolic_tensor(leaf):
            return leaf
        by_name[leaf.name].set_shape(leaf.shape)
        return by_name[leaf.name]

    return dict(tf.nest.map_structure(replaced, outputs, expand_composites=True))


def _packer(template: Nest) -> Callable[[Iterator[tf.Tensor]], Nest]:
    """Returns a function that builds a nest like `template`; `tf.nest` is too slow for that on every step."""
    if isinstance(template, tf.Tensor):
        return next
    if type(template) is list:
        items = [_packer(item) for item in template]
        return lambda leaves: [item(leaves) for item in items]
    if type(template) is dict:
        keys = list(template)
        in_flat_order = {key: _packer(template[key]) for key in sorted(template)}

        def pack_dict(leaves: Iterator[tf.Tensor]) -> Nest:
            packed = dict.fromkeys(keys)
            for key, pack in in_flat_order.items():
                packed[key] = pack(leaves)
            return packed

        return pack_dict
    present = [leaf is not None for leaf in tf.nest.flatten(template, expand_composites=True)]

    def pack_anything(leaves: Iterator[tf.Tensor]) -> Nest:
        flat = [next(leaves) if is_there else None for is_there in present]
        return tf.nest.pack_sequence_as(template, flat, expand_composites=True)

    return pack_anything
