"""Nests of JSON values and arrays, stored and sent without pickle."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf


def split(value: Any, arrays: list[np.ndarray]) -> Any:
    """Returns `value` as JSON, and moves the arrays in it to the end of `arrays`."""
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        return value.item()
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, Mapping):
        return {"dict": [[split(key, arrays), split(item, arrays)] for key, item in value.items()]}
    if isinstance(value, (list, tuple)):
        return {"tuple" if isinstance(value, tuple) else "list": [split(item, arrays) for item in value]}
    if isinstance(value, tf.RaggedTensor):
        return {"ragged": split([value.flat_values, value.nested_row_splits], arrays)}
    if isinstance(value, tf.SparseTensor):
        return {"sparse": split([value.indices, value.values, value.dense_shape], arrays)}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if not hasattr(value, "__array__"):
        raise TypeError(f"Only JSON values and arrays can be kept. Received a {type(value).__name__}: {value!r}.")
    array = np.array(value)
    if array.dtype.kind in "OSU":
        return {"strings": split([array.shape, array.ravel().tolist()], arrays)}
    arrays.append(array)
    return {"array": len(arrays) - 1}


def join(tree: Any, arrays: Sequence[np.ndarray]) -> Any:
    """Undoes `split`."""
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    if kind == "array":
        return np.asarray(arrays[content])
    if kind == "bytes":
        return base64.b64decode(content)
    if kind == "dict":
        return {join(key, arrays): join(item, arrays) for key, item in content}
    if kind in ("list", "tuple"):
        items = [join(item, arrays) for item in content]
        return tuple(items) if kind == "tuple" else items
    parts = join(content, arrays)
    if kind == "strings":
        return np.array(parts[1], dtype=object).reshape(parts[0])
    return tf.RaggedTensor.from_nested_row_splits(*parts) if kind == "ragged" else tf.SparseTensor(*parts)


def copied(value: Any) -> Any:
    """Returns `value` as it would come back from a file, sharing nothing with the original."""
    arrays: list[np.ndarray] = []
    return join(split(value, arrays), arrays)


def dtype_named(name: str) -> np.dtype:
    """Returns a numeric dtype by name, bfloat16 included."""
    dtype = np.dtype(tf.as_dtype(name).as_numpy_dtype)
    if dtype.hasobject:
        raise ValueError(f"{name!r} is not a numeric dtype.")
    return dtype


def dumps(value: Any) -> str:
    arrays: list[np.ndarray] = []
    tree = split(value, arrays)
    return json.dumps([tree, [[a.dtype.name, a.shape, base64.b64encode(a.tobytes()).decode()] for a in arrays]])


def loads(text: str) -> Any:
    tree, packed = json.loads(text)
    arrays = [
        np.frombuffer(bytearray(base64.b64decode(raw)), dtype_named(dtype)).reshape(shape)
        for dtype, shape, raw in packed
    ]
    return join(tree, arrays)
