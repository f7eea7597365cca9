"""The entries of a saved `tf.data` iterator."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import dataset_pb2, tensor_pb2

from tf_hooks.common import varints

SPENT_INPUT = b"data_input_impl_empty"
_SEPARATOR = b"@@"


class IteratorState:
    """What `iterators.serialize` gives. Each part of it holds the named tensors of one stage."""

    def __init__(self, serialized: np.ndarray) -> None:
        whole = tensor_pb2.TensorProto.FromString(serialized.tobytes())
        encoded = _split(whole.tensor_content, whole.tensor_shape.dim[0].size)
        self._parts = [tensor_pb2.VariantTensorDataProto.FromString(part) for part in encoded]

    def number(self, name: str) -> int:
        """Returns the first entry of this name."""
        part = self._part_with(name)
        return int(_tensors(part)[_names(part).index(name)])

    def with_number(self, name: str, number: int) -> np.ndarray:
        """Returns the serialized state with another value in the first entry of this name."""
        part = self._part_with(name)
        values = [tensor.numpy() for tensor in _tensors(part)]
        values[_names(part).index(name)] = np.int64(number)
        # TensorFlow reads a part that is not compressed too.
        del part.tensors[:]
        part.tensors.extend(map(tf.make_tensor_proto, values))
        whole = tensor_pb2.TensorProto(dtype=tf.variant.as_datatype_enum, variant_val=self._parts)
        whole.tensor_shape.dim.add(size=len(self._parts))
        return np.frombuffer(whole.SerializeToString(), np.uint8)

    def strings(self) -> Iterator[bytes]:
        """Yields each entry that is one string, such as the path of a file that is being read."""
        for part in self._parts:
            for tensor in _tensors(part):
                if tensor.dtype == tf.string and tensor.shape.rank == 0:
                    yield tensor.numpy()

    def has_a_spent_input(self) -> bool:
        """Returns whether an input of `sample_from_datasets` or `choose_from_datasets` has ended."""
        parts = [part for part in self._parts if SPENT_INPUT in part.metadata]
        entries = [entry for part in parts for entry in zip(_names(part), _tensors(part), strict=True)]
        return any(SPENT_INPUT.decode() in name and value.numpy() != 0 for name, value in entries)

    def _part_with(self, name: str) -> tensor_pb2.VariantTensorDataProto:
        return next(part for part in self._parts if name in _names(part))


def _names(part: tensor_pb2.VariantTensorDataProto) -> list[str]:
    return [name.decode() for name in part.metadata.split(_SEPARATOR)[1:]]


def _tensors(part: tensor_pb2.VariantTensorDataProto) -> list[tf.Tensor]:
    variants = part.tensors[0].variant_val if len(part.tensors) == 1 else ()
    with tf.device("CPU:0"):
        if not variants or not variants[0].type_name.endswith("CompressedElement"):
            return [tf.io.parse_tensor(one.SerializeToString(), tf.as_dtype(one.dtype)) for one in part.tensors]
        components = dataset_pb2.CompressedElement.FromString(variants[0].metadata).component_metadata
        return list(
            tf.raw_ops.UncompressElement(
                compressed=tf.io.parse_tensor(part.tensors[0].SerializeToString(), tf.variant),
                output_types=[tf.as_dtype(component.dtype) for component in components],
                output_shapes=[tf.TensorShape(component.tensor_shape) for component in components],
            )
        )


def _split(content: bytes, count: int) -> list[bytes]:
    """The parts follow their sizes."""
    sizes, offset = varints.read(content, 0, count)
    ends = offset + np.cumsum(sizes)
    return [content[end - size : end] for end, size in zip(ends, sizes, strict=True)]
