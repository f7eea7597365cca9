"""Tables that are too large to be whole in one process."""

from __future__ import annotations

import abc
import math
from collections.abc import Iterator
from typing import Any, TypeGuard

import numpy as np

# A piece is about this share of its table, so that a large table does not take very many.
_SHARE, _LEAST_BYTES, _MOST_BYTES = 1 / 64, 2**22, 2**27


class InPieces(abc.ABC):
    """A value that is read some rows at a time. `np.asarray` puts it together.

    That of a table on parameter servers is no copy: it shows the table as that is when it is read.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @abc.abstractmethod
    def pieces(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the number of a piece's first row, and its rows."""

    def ranges(self, start: int, stop: int) -> Iterator[range]:
        """Cuts some of its rows into pieces."""
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        piece_bytes = min(max(_SHARE * self.shape[0] * row_bytes, _LEAST_BYTES), _MOST_BYTES)
        length = max(1, int(piece_bytes // max(1, row_bytes)))
        return (range(first, min(first + length, stop)) for first in range(start, stop, length))

    def is_finite(self) -> bool:
        return all(np.isfinite(rows).all() for _, rows in self.pieces())

    def copied(self) -> InPieces:
        """A table on parameter servers is copied there. Any other never changes."""
        return self

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        whole = np.empty(self.shape, dtype or self.dtype)
        for first, rows in self.pieces():
            whole[first : first + len(rows)] = rows
        return whole


class _Array(InPieces):
    def __init__(self, array: np.ndarray) -> None:
        self._array, self.shape, self.dtype = array, array.shape, array.dtype

    def pieces(self) -> Iterator[tuple[int, np.ndarray]]:
        return ((rows.start, self._array[rows.start : rows.stop]) for rows in self.ranges(0, self.shape[0]))


def of(value: InPieces | np.ndarray) -> InPieces:
    return value if isinstance(value, InPieces) else _Array(value)


class Split(abc.ABC):
    """A variable whose rows are split over parameter servers. Its `assign` also takes a value in pieces."""

    #: A plain variable on each server.
    parts: tuple[Any, ...]

    @abc.abstractmethod
    def in_pieces(self) -> InPieces: ...


def is_split(variable: object) -> TypeGuard[Any]:
    return isinstance(variable, Split)


def kept(value: Any) -> Any:
    """Returns a value that later steps do not change."""
    return value.copied() if isinstance(value, InPieces) else value
