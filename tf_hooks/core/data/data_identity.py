"""What some data is, by its content and not by its path."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_hooks.core.api.session import Data
from tf_hooks.core.api.values import Nest
from tf_hooks.core.data import digests, file_digests, python_objects
from tf_hooks.core.tf_internals import graphs
from tf_hooks.core.tf_internals.pipelines import Pipeline, Role
from tf_hooks.core.tf_internals.seed_generators import UNSEEDED, SeedGenerator

#: The ranks of more rows than this would weigh on every checkpoint.
_MOST_RANKED_ROWS, _FEW_ROWS = 2**21, 2**14


@dataclasses.dataclass(frozen=True)
class DataIdentity:
    """Digests, from which no record can be had.

    Attributes:
        rows: The length of the longest array.
        files: How many files it names.
        content: Of the rows and the files, in any order.
        selection: Of what decides which rows are used.
        split: Of the order of the rows, where `take`, `skip` or the like selects by that.
        arguments: Of the numbers and names that Python code is given. They may select its data, or mean nothing.
        transform: Of what is made of each row.
        order: Of what decides their order, but for `row_order` and any seed.
        row_order: Of the order in which the rows of the longest arrays stand.
        ranks: Those rows' indices, sorted by their hashes, where a restart may find them in another order.
        first_batch: Of that which Python code makes, if it draws nothing. It goes with the order of the rows.
        plan: Of the pipeline with its paths and buffers, to which a saved iterator belongs.
        is_complete: False if a file is missing, of which nothing is then known.
    """

    rows: int = 0
    files: int = 0
    content: str = ""
    selection: str = ""
    split: str = ""
    arguments: str = ""
    transform: str = ""
    order: str = ""
    row_order: str = ""
    ranks: np.ndarray | None = dataclasses.field(default=None, compare=False)
    first_batch: str = ""
    plan: str = ""
    is_complete: bool = True

    @property
    def digest(self) -> str:
        return digests.of_text(self.content, self.selection, self.split, self.transform)

    def _is_unknown_beside(self, other: DataIdentity) -> bool:
        return self.plan == other.plan and not (self.is_complete and other.is_complete)

    def has_the_rows_of(self, other: DataIdentity) -> bool:
        same_content = self.content == other.content or self._is_unknown_beside(other)
        return same_content and (self.selection, self.split) == (other.selection, other.split)

    def has_the_row_order_of(self, other: DataIdentity) -> bool:
        return self.row_order == other.row_order or self._is_unknown_beside(other)

    def rows_in_the_order_of(self, other: DataIdentity) -> np.ndarray | None:
        """Returns the indices of its rows that give the other's order; None if that is not known."""
        if self.ranks is None or other.ranks is None or self.content != other.content:
            return None
        order = np.empty(len(self.ranks), np.int64)
        order[other.ranks] = self.ranks
        return order

    def difference_from(self, earlier: DataIdentity, was: tuple[str, str] = ("and was in", "and had")) -> str | None:
        """Completes "the data", if it is other data. `was` has the words for the other's files and rows."""
        if self.files != earlier.files and not self._is_unknown_beside(earlier):
            return f"is in {self.files} files, {was[0]} {earlier.files}"
        if self.rows != earlier.rows and self.content != earlier.content:
            return f"has {self.rows:,} rows, {was[1]} {earlier.rows:,}"
        if self.content != earlier.content and not self._is_unknown_beside(earlier):
            return "has other content in its files" if self.files else "has other values"
        if self.selection != earlier.selection:
            return "is selected otherwise, as by take, skip, shard or filter"
        if self.split != earlier.split and not self._is_unknown_beside(earlier):
            return "is split otherwise, since its rows come in another order before take, skip, shard or window"
        if self.transform != earlier.transform:
            return "goes through another map"
        is_in_one_order = (self.order, self.row_order) == (earlier.order, earlier.row_order)
        if is_in_one_order and self.first_batch and earlier.first_batch and self.first_batch != earlier.first_batch:
            return "gives other batches"
        return None


def identify(data: Data, first_batch: Callable[[], Nest | None] = lambda: None) -> DataIdentity:
    """Reads no batch of a dataset or a generator, and so changes nothing.

    Args:
        data: A dataset, a nest of arrays, a `PyDataset` or any iterable of batches.
        first_batch: Returns that of Python code, if it can be had.
    """
    found = _DataDigests()
    with tf.device("CPU:0"):
        if isinstance(data, (tf.data.Dataset, tf.distribute.DistributedDataset)):
            found.add_pipeline(Pipeline(data))
        elif _is_made_of_arrays(data):
            for array in tf.nest.flatten(data):
                found.add_rows(array, may_be_paths=False)
        else:
            found.add_python(data, first_batch)
        return found.identity()


def _is_made_of_arrays(data: Data) -> bool:
    if isinstance(data, list) or hasattr(data, "on_epoch_end"):
        return False
    return all(leaf is None or hasattr(leaf, "shape") for leaf in tf.nest.flatten(data))


class _DataDigests:
    def __init__(self) -> None:
        #: By their length, the hashes of the rows of arrays. Arrays of one length are columns of one table.
        self._tables: dict[int, list[np.ndarray]] = collections.defaultdict(list)
        self._notes: dict[str, list[object]] = collections.defaultdict(list)
        self._files = file_digests.FileDigests()
        self._rows = 0
        self._can_be_reordered = True
        self._first_batch = ""
        self._is_split_by_row_order = False

    def identity(self) -> DataIdentity:
        tables = [digests.joined(self._tables[length]) for length in sorted(self._tables, reverse=True)]
        longest = tables[0] if tables else np.zeros(0, np.uint64)
        # With a seed the order is likely to be the script's, unless it is that in which a folder is listed.
        may_move = graphs.global_seed() is None or self._files.count > 0
        is_ranked = self._can_be_reordered and 1 < len(longest) <= (_MOST_RANKED_ROWS if may_move else _FEW_ROWS)
        notes = self._notes
        return DataIdentity(
            rows=self._rows,
            files=self._files.count,
            content=digests.of_text([digests.of_hashes(np.sort(table)) for table in tables], notes["rows"]),
            selection=digests.of_text(notes["selection"]),
            split=digests.of_text(notes["split"], self._is_split_by_row_order and digests.of_hashes(longest)),
            arguments=digests.of_text(notes["arguments"]),
            transform=digests.of_text(notes["transform"]),
            order=digests.of_text(list(map(digests.of_hashes, tables[1:])), notes["order"]),
            row_order=digests.of_hashes(longest),
            ranks=np.argsort(longest, kind="stable").astype(np.int32) if is_ranked else None,
            first_batch=self._first_batch,
            plan=digests.of_text(notes["tuning"], notes["selection"], notes["transform"], notes["order"]),
            is_complete=self._files.are_all_there,
        )

    # Arrays.

    def add_rows(self, array: Any, *, may_be_paths: bool) -> None:
        if array is None:
            return
        if hasattr(array, "iloc"):
            frame = array.to_frame() if array.ndim == 1 else array
            for index in range(frame.shape[1]):
                self.add_rows(frame.iloc[:, index].to_numpy(), may_be_paths=may_be_paths)
            return
        parts = _dense_parts(array)
        if parts is not None or not len(array.shape):
            self._notes["rows"] += [digests.of_array(part) for part in parts or [np.asarray(array)]]
            self._can_be_reordered = False
            return
        array = graphs.view(array) if isinstance(array, tf.Tensor) else array
        hashes = self._hashes_of_files(array) if may_be_paths else None
        if hashes is None:
            self._rows = max(self._rows, array.shape[0])
            hashes = digests.of_rows(array)
        if len(hashes) == array.shape[0]:
            self._tables[len(hashes)].append(hashes)
        else:
            self._notes["rows"].append((tuple(array.shape), digests.of_hashes(hashes)))
            self._can_be_reordered = False

    def _hashes_of_files(self, array: Any) -> np.ndarray | None:
        hashes = self._files.of_column(array)
        if hashes is not None:
            self._notes["tuning"].append(digests.of_hashes(np.sort(digests.of_rows(array))))
        return hashes

    # Pipelines.

    def add_pipeline(self, pipeline: Pipeline) -> None:
        parts, reads_files = list(pipeline.parts()), pipeline.reads_files
        if reads_files:
            single = [value for role, value in parts if role != "tuning" and _is_one_string(value)]
            self._files.look_under(os.fsdecode(value.numpy()) for value in single)  # type: ignore[union-attr]
        for role, value in parts:
            if isinstance(value, str):
                self._notes[role].append(value)
            elif role == "rows":
                self.add_rows(value, may_be_paths=reads_files)
            else:
                self._add_constant(role, value, may_be_paths=reads_files and role != "tuning")
        self._is_split_by_row_order, shuffles = pipeline.splits()
        self._notes["split"] += [
            SeedGenerator(stage).fixed_seeds() if seeds == UNSEEDED else seeds for stage, seeds in shuffles
        ]
        functions = pipeline.python_functions()
        if functions:
            self._add_holdings(python_objects.holdings_of(functions))
        self._notes["rows"] += self._files.of_unused_folders()

    def _add_constant(self, role: Role, tensor: tf.Tensor, *, may_be_paths: bool) -> None:
        arrays = _dense_parts(tensor) or [graphs.view(tensor)]
        hashes = self._hashes_of_files(arrays[0].ravel()) if may_be_paths else None
        if hashes is not None:
            self._notes["rows"].append(digests.of_hashes(hashes))
        elif may_be_paths and _is_one_string(tensor) and self._files.is_a_folder(os.fsdecode(tensor.numpy())):
            self._notes["tuning"].append(tensor.numpy())
        else:
            self._notes[role] += map(digests.of_array, arrays)

    # Python.

    def add_python(self, data: Data, first_batch: Callable[[], Nest | None]) -> None:
        holdings = python_objects.holdings_of([data])
        self._add_holdings(holdings)
        self._notes["rows"] += self._files.of_unused_folders()
        holds_data = bool(self._tables or self._notes["rows"])
        self._notes["selection"].append(len(data) if hasattr(data, "__len__") else getattr(data, "num_batches", None))
        is_shuffled = holdings.draws or any(map(python_objects.is_shuffled, holdings.columns))
        batch = None if is_shuffled else first_batch()
        if batch is not None:
            leaves = [leaf for leaf in tf.nest.flatten(batch, expand_composites=True) if leaf is not None]
            self._first_batch = digests.of_text([digests.of_array(np.asarray(leaf)) for leaf in leaves])
        if not holds_data:
            self._notes["rows"].append(self._first_batch)

    def _add_holdings(self, holdings: python_objects.Holdings) -> None:
        self._can_be_reordered &= not holdings.columns
        self._files.look_under(holdings.strings)
        self._notes["arguments"] += holdings.arguments
        for column in holdings.columns:
            if python_objects.is_permutation(column):
                self._notes["rows"].append(len(column))
            else:
                self.add_rows(column, may_be_paths=True)
        named = [self._hashes_of_files(np.array([string], object)) for string in holdings.strings]
        self._notes["rows"] += itertools.chain.from_iterable(one.tolist() for one in named if one is not None)
        for dataset in holdings.datasets:
            self._notes["rows"].append(identify(dataset).digest)


def _is_one_string(value: tf.Tensor | str) -> bool:
    return not isinstance(value, str) and value.dtype == tf.string and value.shape.rank == 0


def _dense_parts(array: Any) -> list[np.ndarray] | None:
    """Returns the arrays inside one that is sparse, ragged or encoded; None for any other."""
    if isinstance(array, (tf.SparseTensor, tf.RaggedTensor)):
        return [graphs.view(part) for part in tf.nest.flatten(array, expand_composites=True)]
    if hasattr(array, "tocsr"):
        matrix = array.tocsr()
        return [matrix.data, matrix.indices, matrix.indptr]
    if isinstance(array, tf.Tensor) and array.dtype == tf.variant:
        try:
            return [np.frombuffer(tf.io.serialize_tensor(array).numpy(), np.uint8)]
        except tf.errors.OpError:
            return [np.array(array.shape.as_list())]
    return None
