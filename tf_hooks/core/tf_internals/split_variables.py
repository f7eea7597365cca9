"""A table whose rows lie on several parameter servers, and that Keras takes for one variable."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import ops
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable
from tensorflow.python.saved_model import save_context
from tensorflow.python.util import dispatch

from tf_hooks.common import log
from tf_hooks.core.api import pieces, values
from tf_hooks.core.api.pieces import InPieces, Split
from tf_hooks.core.tf_internals import graphs, patches

_ACROSS_ROWS = frozenset({"EuclideanNorm", "L2Loss", "MatMul", "Max", "Mean", "Min", "Sum"})


@dataclasses.dataclass(eq=False)
class Layout:
    """What a table shares with its optimizer's slots."""

    #: The rows of each part. Only the last may have fewer than the first.
    ranges: list[range]
    devices: list[str]
    #: While it is set, the variables stand for one part, or for some rows of that.
    view: tuple[int, tf.Tensor | None] | None = None
    #: Whether the optimizer gives its kernels a part's handle, and the gradient's rows with their numbers.
    has_sparse_kernels: bool = False
    is_read_only: bool = False


@dispatch.register_dispatchable_type
class SplitVariable(BaseResourceVariable, Split):
    """A lookup moves only its rows, and an optimizer updates those on their servers.

    A tape knows a variable by one handle. That is the handle of an empty variable, on which each read depends.

    Args:
        layout: Where the parts are.
        parts: A plain variable for each.
        anchor: The empty variable.
        **attributes: Those of any variable, such as `trainable`.
    """

    def __init__(self, layout: Layout, parts: Sequence[tf.Variable], anchor: tf.Variable, **attributes: Any) -> None:
        shape, name = (layout.ranges[-1].stop, *parts[0].shape[1:]), values.plain_name(anchor)
        super().__init__(
            shape=shape,
            dtype=anchor.dtype,
            handle=anchor.handle,
            unique_id=anchor._unique_id,
            handle_name=name,
            **attributes,
        )
        self.layout, self.parts, self._anchor = layout, tuple(parts), anchor

    def __repr__(self) -> str:
        return f"<{self.name} of shape {self._shape}, split over {len(self.parts)} parameter servers>"

    @property
    def handle(self) -> tf.Tensor:
        return self._handle if self.layout.view is None else self.parts[self.layout.view[0]].handle

    @property
    def shape(self) -> tf.TensorShape:
        if self.layout.view is None:
            return self._shape
        index, rows = self.layout.view
        return self.parts[index].shape if rows is None else rows.shape.concatenate(self._shape[1:])

    def in_pieces(self) -> InPieces:
        return _OnServers(self.layout, self.parts)

    # Reading.

    def _read_variable_op(self, no_copy: bool = False) -> tf.Tensor:
        if self.layout.view is not None:
            index, rows = self.layout.view
            return self.parts[index].read_value() if rows is None else self.parts[index].sparse_read(rows)
        if _is_being_exported():
            return tf.ensure_shape(super()._read_variable_op(), self._shape)
        if not tf.executing_eagerly():
            log.warn(
                f"The model uses all of its table of shape {self._shape}, as a regularizer, a constraint or a tied "
                "output layer does. So each step moves the whole table to a worker. Only look up its rows."
            )
        with anywhere():
            return self._on_the_tape(tf.concat([part.read_value() for part in self.parts], 0), lambda dense: dense)

    def sparse_read(self, indices: Any, name: str | None = None) -> tf.Tensor:
        if _is_being_exported():
            return tf.gather(self._read_variable_op(), indices)
        with anywhere():
            indices = tf.convert_to_tensor(indices)
            wanted = tf.cast(tf.reshape(indices, [-1]), tf.int64)
            if tf.executing_eagerly():
                self._require_rows(wanted.numpy())
            ids, places = tf.unique(wanted)
            owners = self._owners_of(ids)
            found = [part.sparse_read(own) for part, own in zip(self.parts, self._by_part(ids, owners), strict=True)]
            rows = tf.dynamic_stitch(tf.dynamic_partition(tf.range(tf.size(ids)), owners, len(found)), found)

            def gradient(upstream: Any) -> tf.IndexedSlices:
                by_row = tf.reshape(upstream, [-1, self._shape[1]])
                return tf.IndexedSlices(by_row, wanted, tf.constant(list(self._shape), tf.int64))

            looked_up = self._on_the_tape(tf.gather(rows, tf.reshape(places, tf.shape(indices))), gradient)
        looked_up.set_shape(indices.shape.concatenate(self._shape[1:]))
        return looked_up

    def _require_rows(self, ids: np.ndarray) -> None:
        """A server's own error would give the numbers within its part."""
        for wrong in ids[(ids < 0) | (ids >= self._shape[0])]:
            raise tf.errors.InvalidArgumentError(None, None, f"indices = {wrong} is not in [0, {self._shape[0]})")

    def gather_nd(self, indices: Any, name: str | None = None) -> tf.Tensor:
        return tf.gather_nd(self.read_value(), indices)

    def _on_the_tape(self, value: tf.Tensor, gradient: Callable[[Any], Any]) -> tf.Tensor:
        @tf.custom_gradient
        def attached(anchor: tf.Tensor, value: tf.Tensor) -> tuple[tf.Tensor, Callable[[Any], Any]]:
            return tf.identity(value), lambda upstream: (gradient(upstream), None)

        return attached(tf.identity(super()._read_variable_op()), value)

    def _owners_of(self, ids: tf.Tensor) -> tf.Tensor:
        """An id that is out of range stays so in the first or the last part."""
        return tf.cast(tf.clip_by_value(ids // len(self.layout.ranges[0]), 0, len(self.parts) - 1), tf.int32)

    def _by_part(self, ids: tf.Tensor, owners: tf.Tensor) -> list[tf.Tensor]:
        within = ids - tf.cast(owners, tf.int64) * len(self.layout.ranges[0])
        return list(tf.dynamic_partition(within, owners, len(self.parts)))

    # Writing.

    def assign(self, value: Any, use_locking: Any = None, name: str | None = None, read_value: bool = True) -> Any:
        if isinstance(value, _OnServers) and value.layout.ranges == self.layout.ranges:
            for part, held in zip(self.parts, value.parts, strict=True):
                if held is not part:
                    part.assign(held, read_value=False)
        elif isinstance(value, (InPieces, np.ndarray)):
            self._shape.assert_is_compatible_with(value.shape)
            for first, rows in pieces.of(value).pieces():
                self.scatter_update(tf.IndexedSlices(rows, tf.range(first, first + len(rows), dtype=tf.int64)))
        else:
            self._write("assign", "scatter_update", value)
        return self

    def assign_add(self, delta: Any, use_locking: Any = None, name: str | None = None, read_value: bool = True) -> Any:
        return self._write("assign_add", "scatter_add", delta)

    def assign_sub(self, delta: Any, use_locking: Any = None, name: str | None = None, read_value: bool = True) -> Any:
        return self._write("assign_sub", "scatter_sub", delta)

    def scatter_update(self, sparse_delta: Any, use_locking: bool = False, name: str | None = None) -> Any:
        return self._write("assign", "scatter_update", sparse_delta)

    def scatter_add(self, sparse_delta: Any, use_locking: bool = False, name: str | None = None) -> Any:
        return self._write("assign_add", "scatter_add", sparse_delta)

    def scatter_sub(self, sparse_delta: Any, use_locking: bool = False, name: str | None = None) -> Any:
        return self._write("assign_sub", "scatter_sub", sparse_delta)

    def _write(self, dense: str, sparse: str, value: Any) -> Any:
        """`dense` and `sparse` name the methods of a plain variable that write all of its rows, and some."""
        if self.layout.is_read_only:
            return self
        if self.layout.view is not None:
            shares = [(*self.layout.view, value)]
        else:
            shares = self._shares_of(value)
        for index, rows, share in shares:
            with anywhere(), tf.device(self.layout.devices[index]):
                if rows is None:
                    getattr(self.parts[index], dense)(share, read_value=False)
                else:
                    getattr(self.parts[index], sparse)(tf.IndexedSlices(share, rows))
        return self

    def _shares_of(self, value: Any) -> list[tuple[int, tf.Tensor | None, tf.Tensor]]:
        """Returns each part's index, the numbers of its rows unless it has all, and its values."""
        if not isinstance(value, tf.IndexedSlices):
            whole = tf.ensure_shape(tf.convert_to_tensor(value, self.dtype), self._shape)
            return [(index, None, whole[rows.start : rows.stop]) for index, rows in enumerate(self.layout.ranges)]
        ids = tf.cast(value.indices, tf.int64)
        owners, count = self._owners_of(ids), len(self.parts)
        rows = tf.dynamic_partition(tf.convert_to_tensor(value.values, self.dtype), owners, count)
        return list(zip(range(count), self._by_part(ids, owners), rows, strict=True))

    # For an optimizer.

    def update(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        """Calls an optimizer's function on each part's server. If it is given a gradient, it sees only those rows."""
        if self.layout.is_read_only:
            return
        first = arguments[0] if arguments else None
        if isinstance(first, tf.IndexedSlices):
            ids, places = tf.unique(first.indices)
            first = tf.IndexedSlices(tf.math.unsorted_segment_sum(first.values, places, tf.size(ids)), ids)
        shares: list[Any] = [(index, None, None) for index in range(len(self.parts))]
        for index, rows, share in shares if first is None else self._shares_of(first):
            if rows is not None and self.layout.has_sparse_kernels:
                rows, share = None, tf.IndexedSlices(share, rows)
            first_op = graphs.ops_so_far()
            with patches.patched(self.layout, "view", (index, rows)), tf.device(self.layout.devices[index]):
                function(self, *([] if share is None else [share, *arguments[1:]]))
            self._require_row_by_row(first_op)

    def _require_row_by_row(self, first_op: int) -> None:
        traced = [] if tf.executing_eagerly() else tf.compat.v1.get_default_graph().get_operations()
        if any(op.type in _ACROSS_ROWS and graphs.number_of(op) > first_op for op in traced):
            raise ValueError(
                f"The optimizer takes a norm or a mean of the table of shape {self._shape}, which is split over the "
                "parameter servers. Use one that updates each value by itself, such as Adagrad, Ftrl, Adam or SGD."
            )

    # For `tf.train.Checkpoint`, which takes the table whole.

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return {"VARIABLE_VALUE": self.read_value()}

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> None:
        self.assign(restored_tensors["VARIABLE_VALUE"])


@tf.experimental.dispatch_for_api(tf.shape, {"input": SplitVariable})
def shape_of(input: Any, out_type: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
    """TensorFlow would read the variable."""
    if input.shape.is_fully_defined():
        return tf.constant(list(input.shape), out_type or tf.int32)
    return tf.shape(tf.convert_to_tensor(input), out_type or tf.int32)


def _is_being_exported() -> bool:
    """In a SavedModel, the handle is that of a plain variable with the whole table."""
    return bool(save_context.in_save_context()) and not tf.executing_eagerly()


@contextlib.contextmanager
def anywhere() -> Iterator[None]:
    """Callers put their ops beside the variable's handle, which is on only one of the servers."""
    with ops.colocate_with(None, ignore_existing=True), tf.device(None):
        yield


@contextlib.contextmanager
def as_one_row(variables: Sequence[Any]) -> Iterator[None]:
    """Has each split table seem to be of one row. A slot that is made for it meanwhile gets its row in all places."""
    with contextlib.ExitStack() as stack:
        for table in (one for one in variables if isinstance(one, SplitVariable)):
            stack.enter_context(patches.patched(table, "_shape", tf.TensorShape([1, *table.shape[1:]])))
        yield


@contextlib.contextmanager
def as_one_on_the_chief(variable: tf.Variable, like: tf.Variable) -> Iterator[None]:
    """Makes a variable of the servers a plain one in this process, with the value of `like`. An export needs that."""
    local, kind = tf.Variable(values.read(like), name=values.plain_name(variable)), type(variable)
    with patches.patched(variable, "_handle", local.handle):
        variable.__class__ = BaseResourceVariable if kind is SplitVariable else kind
        try:
            yield
        finally:
            variable.__class__ = kind


class _OnServers(InPieces):
    """The parts are the variables, or copies of them beside those."""

    def __init__(self, layout: Layout, parts: Sequence[Any]) -> None:
        self.layout, self.parts = layout, parts
        self.shape = (layout.ranges[-1].stop, *parts[0].shape[1:])
        self.dtype = np.dtype(parts[0].dtype.as_numpy_dtype)

    def _each(self, compute: Callable[[tf.Tensor], tf.Tensor]) -> Iterator[tuple[int, np.ndarray]]:
        """To read a whole part would copy it on its server."""
        for part, own, device in zip(self.parts, self.layout.ranges, self.layout.devices, strict=True):
            for rows in self.ranges(0, len(own)):
                with tf.device(device):
                    result = compute(tf.gather(part, tf.range(rows.start, rows.stop, dtype=tf.int64)))
                yield own.start + rows.start, graphs.view(result)

    def pieces(self) -> Iterator[tuple[int, np.ndarray]]:
        return self._each(lambda rows: rows)

    def is_finite(self) -> bool:
        return all(is_finite for _, is_finite in self._each(lambda rows: tf.reduce_all(tf.math.is_finite(rows))))

    def copied(self) -> InPieces:
        return _OnServers(self.layout, [values.read(part) if values.is_variable(part) else part for part in self.parts])
