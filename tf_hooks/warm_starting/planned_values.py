"""Turns a tensor into what its variable is to get."""

from __future__ import annotations

import dataclasses
import warnings
from typing import Any

import numpy as np
import tensorflow as tf

from tf_hooks.core.api import pieces
from tf_hooks.core.api.values import Variable, copies
from tf_hooks.warm_starting import table_remap, vocab_info
from tf_hooks.warm_starting.problems import ProblemError, ShapeError
from tf_hooks.warm_starting.sources import readers
from tf_hooks.warm_starting.sources.source import Source
from tf_hooks.warm_starting.vocab_info import VocabInfo
from tf_hooks.warm_starting.warm_start_report import WarmStartError
from tf_hooks.warm_starting.warm_start_settings import Transform


@dataclasses.dataclass
class Value:
    """What a variable is to get.

    Attributes:
        name: The variable's name.
        variable: The variable.
        origin: The tensor's name in the source.
        array: The values, once they have been read. For a split table they may be `InPieces`.
        positions: With a vocabulary: each position's place in `array`, or -1.
        axis: The axis of those positions.
        backup: The values for the -1s.
        is_converted: Whether the source has the array in another layout.
    """

    name: str
    variable: Variable
    origin: str
    array: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0))
    positions: np.ndarray | None = None
    axis: int = 0
    backup: np.ndarray | None = None
    is_converted: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.variable.shape)

    @property
    def dtype(self) -> tf.DType:
        return copies(self.variable)[0].dtype

    def present_values_of_new_tokens(self) -> np.ndarray:
        assert self.positions is not None
        variable, new = copies(self.variable)[0], np.flatnonzero(self.positions < 0)
        if pieces.is_split(variable) and self.axis == 0:
            return variable.sparse_read(new).numpy()
        return np.take(variable.numpy(), new, self.axis)


def read(name: str, source: Source, tensor: str, *, for_variable: Variable | None = None) -> Any:
    """Returns the tensor for the variable `name`; as `InPieces` if it goes as it is to one that is split."""
    is_split = for_variable is not None and pieces.is_split(copies(for_variable)[0])
    try:
        return readers.read_tensor(source, tensor, in_pieces=is_split)
    except WarmStartError as error:
        raise ProblemError(name, str(error), "Use another copy, or leave it out with vars_to_warm_start.") from error


def transformed(name: str, transform: Transform, variable: Variable, array: np.ndarray) -> np.ndarray:
    """Calls the user's `transform`, which may write to the array."""
    result = transform(variable, np.require(array, requirements="W"))
    if result is None:
        raise ProblemError(name, f"transform returned None for {name}.", "Return the array, changed or not.")
    return np.asarray(result)


def check_shape(value: Value, found: tuple[int, ...], path: str, *, is_remapped: bool) -> None:
    """Raises `ShapeError` unless `found` is the variable's shape, but for the axis of a vocabulary."""
    expected = list(value.shape)
    if is_remapped and expected and len(found) == len(expected):
        expected[value.axis] = found[value.axis]
    if list(found) == expected:
        return
    if value.origin != value.name:
        path += f" (as {value.origin})"
    raise ShapeError(
        value.name,
        f"{value.name} is {value.shape} in the model and {found} in {path}.",
        "Leave it out with vars_to_warm_start, map it with var_name_to_prev_var_name, or use on_mismatch='skip'.",
        shapes=f"{value.shape} here, {found} in the source",
    )


def add_vocabulary(value: Value, info: VocabInfo, seed: int | None) -> None:
    """Works out where each row or column comes from. `seed` is for an initializer that has none."""
    try:
        value.positions = vocab_info.old_positions(info, value.shape[value.axis], value.array.shape[value.axis])
    except WarmStartError as error:
        raise ProblemError(value.name, f"{value.name}:", str(error)) from None
    new = np.flatnonzero(value.positions < 0)
    value.backup = table_remap.backup_values(info.backup_initializer, value.shape, value.axis, new, value.dtype, seed)


def cast(value: Value) -> None:
    """Gives the array the variable's dtype, if that changes no number."""
    array, dtype = value.array, value.dtype
    if array.dtype == dtype.as_numpy_dtype:
        return
    array = np.asarray(array)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            value.array = array.astype(dtype.as_numpy_dtype)
            both_are_nan = (array != array) & (value.array != value.array)
            if np.all((value.array.astype(array.dtype) == array) | both_are_nan):
                return
        except (TypeError, ValueError):
            pass
    raise ProblemError(
        value.name,
        f"{value.name} is {dtype.name} in the model and {array.dtype.name} in the source, and the cast would lose "
        "values.",
        "To accept that, cast it in transform.",
    )
