"""Numbers, arrays and images as the values of TensorBoard's summaries."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.summary_pb2 import Summary

from tf_hooks.common import checks

KINDS = ("scalar", "histogram", "image")
#: In a value's `node_name`, which TensorBoard ignores: that it is a summary, and no result of an evaluation.
MARK = "tf_hooks summary"
_BUCKETS = 30
_MAX_IMAGES = 3


def values_of(name: str, value: Any, kind: str | None = None) -> list[Summary.Value]:
    """Returns `value` as summaries: by default a scalar for one number, else a histogram."""
    array = np.asarray(value.values if isinstance(value, tf.IndexedSlices) else value)
    if array.dtype.kind in "OSU":
        raise ValueError(f"The summary {name!r} must be numeric. Received: {value!r}.")
    kind = checks.one_of("kind", kind or ("scalar" if array.size == 1 else "histogram"), KINDS)
    if kind == "image":
        return _images(name, array)
    if kind == "histogram":
        return [Summary.Value(tag=name, histo=_histogram(array))]
    if array.size != 1:
        raise ValueError(f"The scalar summary {name!r} has shape {array.shape}. Write it as a histogram.")
    return [Summary.Value(tag=name, simple_value=float(array.item()), node_name=MARK)]


def is_scalar(value: Summary.Value) -> bool:
    return bool(value.HasField("simple_value") or value.metadata.plugin_data.plugin_name == "scalars")


def number_in(value: Summary.Value) -> float:
    return float(value.simple_value if value.HasField("simple_value") else tf.make_ndarray(value.tensor))


def scalars_among(values: Iterable[Summary.Value]) -> dict[str, float]:
    return {value.tag: number_in(value) for value in values if is_scalar(value)}


def _histogram(array: np.ndarray) -> tf.compat.v1.HistogramProto:
    values = array.astype(np.float64).ravel()
    values = values[np.isfinite(values)]
    if not values.size:
        return tf.compat.v1.HistogramProto(bucket_limit=[0], bucket=[0])
    low, high = values.min(), values.max()
    counts, edges = np.histogram(values, np.linspace(low, high, _BUCKETS + 1 if high > low else 2))
    return tf.compat.v1.HistogramProto(
        min=low,
        max=high,
        num=values.size,
        sum=values.sum(),
        sum_squares=values @ values,
        bucket_limit=edges[1:],
        bucket=counts,
    )


def _images(name: str, array: np.ndarray) -> list[Summary.Value]:
    shape = array.shape
    if array.ndim == 2 or (array.ndim == 3 and shape[-1] > 4):
        array = array[..., None]
    if array.ndim == 3:
        array = array[None]
    if array.ndim != 4 or array.shape[-1] not in (1, 3, 4):
        raise ValueError(
            f"The image summary {name!r} has shape {shape}. Give it as (images, height, width, 1, 3 or 4)."
        )
    array = array[:_MAX_IMAGES]
    if array.dtype != np.uint8:
        array = np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0)
        low, high = array.min(initial=0), array.max(initial=1)
        array = np.round(255 * (array - low) / (high - low)).astype(np.uint8)
    return [
        Summary.Value(
            tag=name if index == 0 else f"{name}/{index}",
            image=Summary.Image(
                height=image.shape[0],
                width=image.shape[1],
                colorspace=image.shape[2],
                encoded_image_string=tf.io.encode_png(image).numpy(),
            ),
        )
        for index, image in enumerate(array)
    ]
