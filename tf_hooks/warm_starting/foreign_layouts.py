"""Weights that another implementation of a layer keeps in another arrangement: CuDNN's, Keras 1's and Theano's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np

from tf_hooks.frontends import keras_kinds
from tf_hooks.warm_starting.problems import LayerError
from tf_hooks.warm_starting.sources.source import Source
from tf_hooks.warm_starting.targets import Target

_LEAVE_IT_OUT = "or leave the layer out with vars_to_warm_start."


class Layout(NamedTuple):
    """An arrangement that is not the layer's own."""

    name: str
    #: Returns an array in the layer's arrangement. None where only the user's `transform` can do that.
    convert: Callable[[np.ndarray], np.ndarray] | None


def layout_of(
    target: Target, name: str, source: Source, tensor: str, beside: Callable[[str], str | None]
) -> Layout | None:
    """Returns how a tensor is arranged, or None if it is as its variable needs it.

    Args:
        target: What has the variable.
        name: The variable.
        source: What has the tensor.
        tensor: The tensor.
        beside: Returns another tensor of the same saved layer, given a label such as "bias".

    Raises:
        LayerError: If no arrangement of the saved weights would make the layer compute the same.
    """
    layer, label = target.layer_of(name), target.label_of(name)
    if keras_kinds.is_a(layer, "layers.LSTMCell", "layers.GRUCell"):
        return _of_a_cell(name, layer, label, source, beside)
    is_a_convolution = hasattr(layer, "kernel_size") and label.endswith("kernel")
    if is_a_convolution and source.is_from_theano:
        return Layout("Theano", None)
    if is_a_convolution and source.is_from_keras1:
        shape = source.tensors[tensor].shape
        if keras_kinds.is_a(layer, "layers.Conv1D") and len(shape) == 4 and shape[1] == 1:
            return Layout("Keras 1", lambda kernel: kernel[:, 0])
        if keras_kinds.is_a(layer, "layers.Conv2DTranspose") and len(shape) == 4:
            return Layout("Keras 1", lambda kernel: kernel.swapaxes(2, 3))
    return None


def _of_a_cell(
    name: str, cell: keras.Layer, label: str, source: Source, beside: Callable[[str], str | None]
) -> Layout | None:
    is_gru = keras_kinds.is_a(cell, "layers.GRUCell")
    gates = 3 if is_gru else 4
    width = gates * cell.units
    saved_bias, recurrent = beside("bias"), beside("recurrent_kernel")
    if saved_bias is None or recurrent is None or source.tensors[recurrent].shape != (cell.units, width):
        return None
    bias = source.tensors[saved_bias].shape
    # The only sign of CuDNN is its bias: one for the inputs and one for the state, end to end.
    is_cudnn = bias == (2 * width,)
    if is_gru and (is_cudnn or bias in ((width,), (2, width))):
        resets_after = bias != (width,)
        if resets_after != cell.reset_after:
            raise LayerError(
                name,
                f"{name} is of a GRU with reset_after={cell.reset_after}, and {source.path} has the other kind.",
                f"Build the GRU with reset_after={resets_after}, {_LEAVE_IT_OUT}",
            )
    if not is_cudnn:
        return None
    if label == "bias":
        return Layout("CuDNN", _two_rows if is_gru else _sum_of_halves)
    return Layout("CuDNN", functools.partial(_gates_transposed, gates))


def _two_rows(bias: np.ndarray) -> np.ndarray:
    return bias.reshape(2, -1)


def _sum_of_halves(bias: np.ndarray) -> np.ndarray:
    return _two_rows(bias).sum(axis=0)


def _gates_transposed(gates: int, kernel: np.ndarray) -> np.ndarray:
    """CuDNN's columns for one gate, read row by row, are that gate's matrix of (units, inputs)."""
    inputs = len(kernel)
    return np.concatenate([block.reshape(-1, inputs).T for block in np.split(kernel, gates, axis=1)], axis=1)


def converted(name: str, layout: Layout, saved: np.ndarray, transformed: np.ndarray | None) -> np.ndarray:
    """Returns the array in the layer's own arrangement, converted once.

    Args:
        name: The variable.
        layout: How `saved` is arranged.
        saved: The tensor as the file has it.
        transformed: What the user's `transform` has made of it, which may include the conversion; or None.

    Raises:
        LayerError: If the array cannot be converted, or it is unclear whether it has been.
    """
    is_untouched = transformed is None or _is_close(transformed, saved)
    array = saved if transformed is None else transformed
    if layout.convert is None:
        if transformed is None:
            raise LayerError(
                name,
                f"{name} was saved under {layout.name}, whose convolutions mirror their kernels.",
                f"Reverse each kernel's spatial axes in transform, {_LEAVE_IT_OUT}",
            )
        return array
    if is_untouched:
        return layout.convert(array)
    if array.shape != saved.shape or _is_close(array, layout.convert(saved)):
        return array
    raise LayerError(
        name,
        f"{name} is saved in the layout of {layout.name}, and transform has changed it in some other way.",
        "Have transform return it as it is, and it will be converted.",
    )


def _is_close(array: np.ndarray, other: np.ndarray) -> bool:
    """Whether `array` is `other`, perhaps after a cast."""
    return array.shape == other.shape and np.array_equal(array, other.astype(array.dtype), equal_nan=True)
