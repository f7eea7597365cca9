"""How the values of several replicas, or of several batches, make one."""

from __future__ import annotations

import enum
from collections.abc import Sequence

import tensorflow as tf

from tf_hooks.core.api.values import Nest


class Reduce(enum.Enum):
    #: Scalar floats are averaged, integers added up and booleans true if any is. Rows are put one after another.
    AUTO = "auto"
    MEAN = "mean"
    SUM = "sum"
    CONCAT = "concat"
    #: The same, but rows that do not fit together are an error.
    EVERY_ROW = "every row"
    #: Summed over replicas, and averaged over batches.
    GRADIENT = "gradient"
    #: There is one value, which needs nothing from other workers.
    WHOLE = "whole"


def join_nests(nests: Sequence[Nest], reduce: Reduce) -> Nest:
    return tf.nest.map_structure(lambda *leaves: join(leaves, reduce), *nests, check_types=False)


def join(leaves: Sequence[Nest], reduce: Reduce) -> tf.Tensor | None:
    if leaves[0] is None:
        return None
    parts = [leaf if tf.is_tensor(leaf) else tf.convert_to_tensor(leaf) for leaf in leaves]
    is_scalar = parts[0].shape.rank == 0
    if reduce is Reduce.SUM:
        return tf.add_n(parts)
    if reduce is Reduce.AUTO and is_scalar and parts[0].dtype.is_integer:
        return tf.reduce_sum(parts, 0)
    if reduce is Reduce.AUTO and is_scalar and parts[0].dtype.is_bool:
        return tf.reduce_any(parts, 0)
    if reduce is Reduce.MEAN or (reduce is Reduce.AUTO and is_scalar and parts[0].dtype != tf.string):
        if not parts[0].dtype.is_floating:
            parts = [tf.cast(part, tf.float64) for part in parts]
        return tf.reduce_mean(parts, 0)
    if isinstance(parts[0], tf.SparseTensor):
        return tf.sparse.concat(0, parts, expand_nonconcat_dims=True)
    if is_scalar:
        return tf.stack(parts)
    parts = [part for part in parts if part.shape[0] != 0] or parts[:1]
    if reduce is Reduce.EVERY_ROW:
        return tf.concat(parts, 0)
    # Micro-batches can be padded to different lengths; then the last ones of one shape stand for the step.
    return tf.concat([part for part in parts if part.shape[1:].is_compatible_with(parts[-1].shape[1:])], 0)
